//! The ways in which a quantised table stores a row, whose values are `scale * code + bias`.
//!
//! ```text
//! int8_rowwise   | a byte for each column                | float32 scale | float32 bias |
//! int4_rowwise   | a nibble for each, even columns low   | float16 scale | float16 bias |
//! ```

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Int8Rowwise,
    Int4Rowwise,
}

impl Encoding {
    pub const ALL: [Self; 2] = [Self::Int8Rowwise, Self::Int4Rowwise];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|encoding| encoding.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Int8Rowwise => "int8_rowwise",
            Self::Int4Rowwise => "int4_rowwise",
        }
    }

    pub const fn codes_per_byte(self) -> u64 {
        match self {
            Self::Int8Rowwise => 1,
            Self::Int4Rowwise => 2,
        }
    }

    /// The size of the scale and the bias together.
    pub const fn trailer_bytes(self) -> u64 {
        8 / self.codes_per_byte()
    }

    /// Where a row's scale lies.
    pub const fn code_bytes(self, columns: u64) -> u64 {
        columns.div_ceil(self.codes_per_byte())
    }

    pub fn row_bytes(self, columns: u64) -> u64 {
        self.code_bytes(columns).saturating_add(self.trailer_bytes())
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
