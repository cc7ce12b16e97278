//! The one table of tuning values that differ between processors, and how a processor's row is found.
//!
//! The values change only speed: every row gives the same bytes on every processor.

/// The values that routines read. None of them knows which family it runs on.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 reads some"))]
pub struct Profile {
    /// An output is large from the last-level cache's size divided by this.
    pub large_output_divisor: u64,
    /// Whether large outputs get streaming stores. If not, they get a copy that prefetches both sides.
    pub streaming_stores: bool,
    /// Whether a streaming copy prefetches its source a page ahead, unless it is a gather.
    pub stream_prefetches_source: bool,
    /// Whether a large layout change is streamed into many lanes, as it is into wide rows.
    pub streams_lanes: bool,
    /// Whether a gather prefetches for write. Where that does not pay, it crowds out the rows.
    pub gather_prefetches_for_write: bool,
    /// From this many columns, a join takes short turns and leaves its lanes to the hardware.
    pub min_columns_for_turns: Option<usize>,
    /// From this size, a split by vector transposes prefetches its lanes. Those of a smaller one are
    /// likely in the second-level cache, where prefetching only costs time.
    pub min_prefetched_split_bytes: Option<usize>,
}

/// A row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(any(test, target_arch = "x86_64")), expect(dead_code, reason = "no Xeon"))]
pub enum Family {
    /// Skylake to Cooper Lake Xeons. One core writes to memory faster through its cache than with
    /// streaming stores. That leaves the output in cache, and so pays from a smaller size.
    Skylake,
    /// Sapphire and Emerald Rapids Xeons. They follow hundreds of lanes by themselves and stream
    /// to many lanes as fast as to one, but read memory faster if it is prefetched.
    SapphireRapids,
    Other,
}

impl Family {
    #[cfg(test)]
    pub const ALL: [Self; 3] = [Self::Skylake, Self::SapphireRapids, Self::Other];

    pub(super) fn profile(self) -> Profile {
        let usual = Profile {
            large_output_divisor: 8,
            streaming_stores: true,
            stream_prefetches_source: false,
            streams_lanes: false,
            gather_prefetches_for_write: false,
            min_columns_for_turns: None,
            min_prefetched_split_bytes: None,
        };
        match self {
            Self::Other => usual,
            Self::Skylake => Profile {
                large_output_divisor: 16,
                streaming_stores: false,
                gather_prefetches_for_write: true,
                ..usual
            },
            Self::SapphireRapids => Profile {
                stream_prefetches_source: true,
                streams_lanes: true,
                gather_prefetches_for_write: true,
                min_columns_for_turns: Some(9),
                min_prefetched_split_bytes: Some(512 << 10),
                ..usual
            },
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) fn detect() -> Family {
    use std::{arch::x86_64::__cpuid_count, sync::LazyLock};

    // CPUID is slow in a virtual machine.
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

#[cfg(target_arch = "x86_64")]
#[cfg(test)]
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
