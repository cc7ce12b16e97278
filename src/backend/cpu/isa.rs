//! What this processor offers, found at run time.

use std::{fmt, fs};

use super::family::{Family, Profile};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    vectors: Vectors,
    pub family: Family,
}

/// Each has all that those before it have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has them"))]
pub(super) enum Vectors {
    Portable,
    /// With FMA and F16C.
    Avx2,
    /// Only the routines that compute use it. Copies gain nothing from it.
    Avx512,
}

/// How one job's copies are made.
#[derive(Clone, Copy)]
pub struct Mode {
    pub isa: Isa,
    pub streaming: bool,
}

impl Isa {
    /// Plain Rust, for any processor.
    pub const PORTABLE: Self = Self { vectors: Vectors::Portable, family: Family::Other };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            let has_avx512 = is_x86_feature_detected!("avx512f");
            let vectors = if has_avx512 { Vectors::Avx512 } else { Vectors::Avx2 };
            return Self { vectors, family: super::family::detect() };
        }
        Self::PORTABLE
    }

    /// The same processor, taken to have AVX2 at most.
    #[cfg(test)]
    pub fn without_avx512(self) -> Self {
        Self { vectors: self.vectors.min(Vectors::Avx2), ..self }
    }

    pub(super) fn vectors(self) -> Vectors {
        self.vectors
    }

    pub(super) fn has_avx2(self) -> bool {
        self.vectors >= Vectors::Avx2
    }

    pub(super) fn profile(self) -> Profile {
        self.family.profile()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.vectors {
            Vectors::Portable => "portable",
            Vectors::Avx2 => "AVX2",
            Vectors::Avx512 => "AVX-512",
        })
    }
}

/// The cache that one job can count on. Past 32 MiB it is shared among too many cores to count.
pub(super) fn last_level_cache_bytes() -> u64 {
    const MOST: u64 = 32 << 20;
    let size = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok();
    let kib = size.and_then(|text| text.trim().strip_suffix('K')?.parse::<u64>().ok());
    kib.map_or(MOST, |kib| MOST.min(kib << 10))
}
