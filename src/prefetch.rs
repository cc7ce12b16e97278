//! Prefetches cache lines, which is only a hint and so is safe at any address.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, compiler_fence};

pub const LINE_BYTES: usize = 64;

/// Into the first-level cache, for a line that is about to be used.
pub const L1: i32 = 3;
/// Into the second-level cache, for a line that would only crowd the first until it is used.
pub const L2: i32 = 2;
/// Into the first-level cache and for write, which takes the line from any other core that has it.
pub const FOR_WRITE: i32 = 7;

/// Prefetches every line of a short run, which takes one more unless it is known to start on a line.
#[inline(always)]
pub fn run<const LOCALITY: i32>(start: *const u8, bytes: usize, aligned: bool) {
    let mut at = 0;
    while at < bytes {
        line::<LOCALITY>(start.wrapping_add(at));
        // Without this the compiler unrolls the loop, which costs a short run more than it saves.
        compiler_fence(Ordering::SeqCst);
        at += LINE_BYTES;
    }
    if !aligned {
        line::<LOCALITY>(start.wrapping_add(bytes).wrapping_sub(1));
    }
}

/// Prefetches a part of a tile. This loop may be unrolled, which is worth up to a tenth to a transpose.
#[inline(always)]
pub fn lines<const LOCALITY: i32>(start: *const u8, bytes: usize) {
    (0..bytes).step_by(LINE_BYTES).for_each(|at| line::<LOCALITY>(start.wrapping_add(at)));
}

#[inline(always)]
pub fn line<const LOCALITY: i32>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, which never faults. An x86-64 that lacks one passes over it.
    unsafe {
        match LOCALITY {
            // The intrinsic would give a plain prefetch, unless built for one processor.
            FOR_WRITE => std::arch::asm!(
                "prefetchw [{}]",
                in(reg) address,
                options(nostack, readonly, preserves_flags)
            ),
            _ => std::arch::x86_64::_mm_prefetch::<LOCALITY>(address.cast()),
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
