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
    use std::{arch::x86_64::__cpuid_count, sync::LazyLock};

    // Asking is slow in a virtual machine.
    static ANSWER: LazyLock<Family> = LazyLock::new(|| {
        if &__cpuid_count(0, 0).ebx.to_le_bytes() != b"Genu" {
            return Family::Other;
        }
        // Every processor with AVX2 has leaf 7, whose missing sub-leaves read as zero.
        let has_amx = __cpuid_count(7, 0).edx & (1 << 24) != 0;
        let has_amx_fp16 = __cpuid_count(7, 1).eax & (1 << 21) != 0;
        intel_family(__cpuid_count(1, 0).eax, has_amx && !has_amx_fp16)
    });
    *ANSWER
}

/// A hypervisor may report another model than the real one. Only Sapphire and Emerald Rapids have
/// the first generation of AMX, so that gives them away.
#[cfg(target_arch = "x86_64")]
fn intel_family(signature: u32, has_first_amx: bool) -> Family {
    // Family 6, and its models 0x55, 0x8f and 0xcf.
    match (signature & 0xf_0ff0, has_first_amx) {
        (0x8_06f0 | 0xc_06f0, _) | (_, true) => Family::SapphireRapids,
        (0x5_0650, false) => Family::Skylake,
        _ => Family::Other,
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

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_xeon_is_known_by_its_model_or_else_by_its_features() {
        for (signature, has_first_amx, expected) in [
            (0x5_0657, false, Family::Skylake),
            (0x8_06f8, false, Family::SapphireRapids),
            (0xc_06f2, true, Family::SapphireRapids),
            (0xa_0678, true, Family::SapphireRapids),
            (0xa_0671, false, Family::Other),
        ] {
            assert_eq!(intel_family(signature, has_first_amx), expected, "{signature:#x}");
        }
    }
}
