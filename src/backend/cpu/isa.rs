//! What this processor offers, found at run time.

use std::{fmt, fs};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
    pub family: Family,
}

/// The processors on which other routines than the usual ones are faster. Any routine runs on any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Skylake to Cooper Lake Xeons. One core writes to memory faster through its cache than with
    /// streaming stores.
    Skylake,
    /// Sapphire and Emerald Rapids Xeons. They follow hundreds of lanes by themselves and stream
    /// to many lanes as fast as to one, but read memory faster if asked ahead.
    SapphireRapids,
    Other,
}

#[cfg(test)]
impl Family {
    pub const ALL: [Self; 3] = [Self::Skylake, Self::SapphireRapids, Self::Other];
}

impl Isa {
    /// Plain Rust, for any processor.
    pub const PORTABLE: Self = Self { avx2: false, family: Family::Other };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self { avx2: true, family: family() };
        }
        Self::PORTABLE
    }

    pub(super) fn has_avx2(self) -> bool {
        self.avx2
    }

    pub(super) fn streams_slowly(self) -> bool {
        self.family == Family::Skylake
    }
}

#[cfg(target_arch = "x86_64")]
fn family() -> Family {
    use std::{arch::x86_64::__cpuid, sync::LazyLock};

    // Asking is slow in a virtual machine.
    static ANSWER: LazyLock<Family> = LazyLock::new(|| {
        // Intel's family 6, and its models 0x55, 0x8f and 0xcf.
        match (&__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax & 0xf_0ff0) {
            (b"Genu", 0x5_0650) => Family::Skylake,
            (b"Genu", 0x8_06f0 | 0xc_06f0) => Family::SapphireRapids,
            _ => Family::Other,
        }
    });
    *ANSWER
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
