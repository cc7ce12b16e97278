//! Copies runs with AVX2: through the cache, past it, or with both sides prefetched.

use std::{arch::x86_64::*, ptr};

use super::tiles::blocks;
use crate::{
    backend::cpu::{
        isa::Isa,
        runs::{self, Run, Walk},
    },
    prefetch::{self, L1, L2},
};

#[target_feature(enable = "avx2")]
pub unsafe fn copy(walk: impl Walk, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { runs::by_length(walk, bytes) }
}

/// Copies runs of 64 bytes or more past the cache. A fence must follow before anyone reads them.
#[target_feature(enable = "avx2")]
pub unsafe fn stream<W: Walk>(isa: Isa, walk: W, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe {
        match W::READS_ON && isa.profile().stream_prefetches_source {
            true => walk.each(bytes, Streaming::<true>),
            false => walk.each(bytes, Streaming::<false>),
        }
    }
}

/// Copies runs of 64 bytes or more, for a processor on which that is faster than [`stream`].
#[target_feature(enable = "avx2")]
pub unsafe fn copy_prefetching<W: Walk>(walk: W, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { walk.each(bytes, Prefetching { reads_on: W::READS_ON }) }
}

#[derive(Clone, Copy)]
struct Prefetching {
    reads_on: bool,
}

impl Run for Prefetching {
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        const AHEAD_BYTES: usize = 2048;
        for at in blocks(0, bytes, 64) {
            if self.reads_on || at + AHEAD_BYTES < bytes {
                prefetch::line::<L1>(src.wrapping_add(at + AHEAD_BYTES));
            }
            prefetch::line::<L1>(dst.wrapping_add(at + AHEAD_BYTES));
            // SAFETY: every block is within the run.
            unsafe { ptr::copy_nonoverlapping(src.add(at), dst.add(at), 64) };
        }
    }
}

/// With `PREFETCHES`, it prefetches its source a page ahead, which the hardware does not.
#[derive(Clone, Copy)]
struct Streaming<const PREFETCHES: bool>;

impl<const PREFETCHES: bool> Run for Streaming<PREFETCHES> {
    /// Streams the whole cache lines, and stores the partial ones at either end as usual.
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        let head = dst.addr().wrapping_neg() % 64;
        let end = head + (bytes - head) / 64 * 64;
        // SAFETY: the three stretches make up the run, and the middle one is aligned.
        unsafe {
            if head > 0 {
                ptr::copy_nonoverlapping(src, dst, head);
            }
            for at in (head..end).step_by(64) {
                if PREFETCHES {
                    prefetch::line::<L2>(src.wrapping_add(at + 4096));
                }
                let low = _mm256_loadu_si256(src.add(at).cast());
                let high = _mm256_loadu_si256(src.add(at + 32).cast());
                _mm256_stream_si256(dst.add(at).cast(), low);
                _mm256_stream_si256(dst.add(at + 32).cast(), high);
            }
            if end < bytes {
                ptr::copy_nonoverlapping(src.add(end), dst.add(end), bytes - end);
            }
        }
    }
}
