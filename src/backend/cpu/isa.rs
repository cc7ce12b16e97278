//! What this processor offers, found at run time.

use std::{fmt, fs};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
    /// Whether one core writes to memory faster through its cache than with streaming stores.
    pub slow_streaming: bool,
}

impl Isa {
    /// Plain Rust, for any processor.
    pub const PORTABLE: Self = Self { avx2: false, slow_streaming: false };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self { avx2: true, slow_streaming: is_skylake_server() };
        }
        Self::PORTABLE
    }

    pub(super) fn has_avx2(self) -> bool {
        self.avx2
    }
}

/// Skylake, Cascade Lake and Cooper Lake Xeons are all Intel's family 6, model 85.
#[cfg(target_arch = "x86_64")]
fn is_skylake_server() -> bool {
    use std::{arch::x86_64::__cpuid, sync::LazyLock};

    // Asking is slow in a virtual machine.
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        __cpuid(0).ebx.to_le_bytes() == *b"Genu" && __cpuid(1).eax & 0xf_0ff0 == 0x5_0650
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
