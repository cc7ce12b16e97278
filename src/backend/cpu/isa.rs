//! What this processor offers, found at run time.

use std::{fmt, fs};

use super::family::{Family, Profile};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
    pub family: Family,
}

/// How one job's copies are made.
#[derive(Clone, Copy)]
pub struct Mode {
    pub isa: Isa,
    pub streaming: bool,
}

impl Isa {
    /// Plain Rust, for any processor.
    pub const PORTABLE: Self = Self { avx2: false, family: Family::Other };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self { avx2: true, family: super::family::detect() };
        }
        Self::PORTABLE
    }

    pub(super) fn has_avx2(self) -> bool {
        self.avx2
    }

    pub(super) fn profile(self) -> Profile {
        self.family.profile()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.has_avx2() { "AVX2" } else { "portable" })
    }
}

/// The cache that one job can count on. Past 32 MiB it is shared among too many cores to count.
pub(super) fn last_level_cache_bytes() -> u64 {
    const MOST: u64 = 32 << 20;
    let size = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok();
    let kib = size.and_then(|text| text.trim().strip_suffix('K')?.parse::<u64>().ok());
    kib.map_or(MOST, |kib| MOST.min(kib << 10))
}
