//! What a move does for each row that it writes: copy bytes, convert elements, or reduce a bag.

use crate::tensor::{Dtype, Encoding};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Copy,
    Convert(Conversion),
    /// Only under a map of bags, and from a format that [`Format::fits_float32`].
    Reduce(Conversion, Reduction),
}

/// How a source holds its elements. A quantised run is a whole row, with its scale and bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Plain(Dtype),
    Quantised(Encoding),
}

/// Every rounding is to nearest even, and every NaN becomes the one quiet NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conversion {
    pub from: Format,
    /// A 16-bit float that values are rounded to on their way, where two casts were fused.
    pub via: Option<Dtype>,
    pub to: Dtype,
}

/// In float32, and in the order of the bag's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    pub combine: Combine,
    pub divisor: Divisor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// `acc + x`, from +0.
    Add,
    /// `fma(w, x, acc)`, or for a quantised row `fma(w * scale, code, acc + w * bias)`. Bags without
    /// weights have `w` = 1.
    Fma,
    /// The first row, replaced where `x > acc`.
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Divisor {
    One,
    Count,
    RootOfCount,
}

impl Format {
    pub fn new(dtype: Dtype, encoding: Option<Encoding>) -> Self {
        encoding.map_or(Self::Plain(dtype), Self::Quantised)
    }

    /// Whether its values are floats that float32 holds exactly.
    pub fn fits_float32(self) -> bool {
        matches!(
            self,
            Self::Quantised(_) | Self::Plain(Dtype::Float16 | Dtype::Bfloat16 | Dtype::Float32)
        )
    }

    /// The size of a run of this many elements. Saturates.
    pub fn bytes(self, elements: u64) -> u64 {
        match self {
            Self::Plain(dtype) => elements.saturating_mul(dtype.bytes()),
            Self::Quantised(encoding) => encoding.row_bytes(elements),
        }
    }
}

impl Conversion {
    pub fn new(from: Format, to: Dtype) -> Self {
        Self { from, via: None, to }
    }

    /// This and then a cast to a float, if one conversion gives the same bits.
    fn then(self, to: Dtype) -> Option<Self> {
        match self.to {
            _ if !self.from.fits_float32() || !to.is_float() => None,
            Dtype::Float32 | Dtype::Float64 => Some(Self { to, ..self }),
            half if self.via.is_none_or(|via| via == half) => {
                Some(Self { via: Some(half), to, ..self })
            }
            _ => None,
        }
    }
}

impl Kernel {
    pub fn conversion(self) -> Option<Conversion> {
        match self {
            Self::Copy => None,
            Self::Convert(conversion) | Self::Reduce(conversion, _) => Some(conversion),
        }
    }

    pub fn is_quantised(self) -> bool {
        self.conversion().is_some_and(|conversion| matches!(conversion.from, Format::Quantised(_)))
    }

    /// The bytes of a source's row that it reads to write this many.
    pub fn source_bytes(self, run_bytes: u64) -> u64 {
        self.conversion().map_or(run_bytes, |it| it.from.bytes(run_bytes / it.to.bytes()))
    }

    /// The kernel that does this one's work and then another's on its result, if there is one.
    pub fn then(self, next: Self) -> Option<Self> {
        match (self, next) {
            (Self::Copy, only) | (only, Self::Copy) => Some(only),
            (Self::Convert(first), Self::Convert(cast)) => first.then(cast.to).map(Self::Convert),
            (Self::Reduce(first, reduction), Self::Convert(cast)) => {
                Some(Self::Reduce(first.then(cast.to)?, reduction))
            }
            (Self::Convert(first), Self::Reduce(pooled, reduction)) => {
                let is_exact =
                    first.from.fits_float32() && first.via.is_none() && first.to == Dtype::Float32;
                // On codes, `Fma` rounds otherwise than it does on the values that they stand for.
                let agrees = !(self.is_quantised() && reduction.combine == Combine::Fma);
                let fused = Conversion { from: first.from, ..pooled };
                (is_exact && agrees).then_some(Self::Reduce(fused, reduction))
            }
            (Self::Reduce(..), Self::Reduce(..)) => None,
        }
    }
}
