//! Copies many runs of one length. The length picks a routine once, outside the loop.
//!
//! Nothing here assumes alignment. Every function needs the ranges that it is told to read and
//! write to be valid and not to overlap.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{Ordering, compiler_fence},
};

use super::Isa;
use crate::plan::{BLANK, Fill};

/// From here on the C library's copy repays its call.
const LIBRARY_BYTES: usize = 2048;
/// Shorter runs have too many partial cache lines to be written past the cache.
const MIN_STREAMING_BYTES: usize = 512;
/// How far ahead of its copying a gather asks for rows, in cache lines.
const PREFETCH_LINES: usize = 96;
/// How far ahead of their writing runs with gaps between them are asked for.
const RUNS_AHEAD: usize = 6;

/// The cache levels that a prefetch can ask for: the first, and the second.
const NEAR: i32 = 3;
const FAR: i32 = 2;
/// The first, with the right to write. A line that was lent to a socket is still in its reader's cache.
const TO_WRITE: i32 = 7;

/// How one job's copies are made.
#[derive(Clone, Copy)]
pub struct Mode {
    pub isa: Isa,
    pub streaming: bool,
}

/// Evenly spaced runs.
#[derive(Clone, Copy)]
pub struct Strided {
    pub src: *const u8,
    pub src_stride: usize,
    pub dst: *mut u8,
    pub dst_stride: usize,
    pub count: usize,
}

/// Runs from the rows that an index names, to evenly spaced places.
#[derive(Clone, Copy)]
pub struct Indexed<'a> {
    pub src: *const u8,
    pub src_stride: usize,
    pub dst: *mut u8,
    pub dst_stride: usize,
    pub index: &'a [u64],
    pub fill: Fill,
    /// Whether to ask ahead for places with gaps between them. That pays on Xeons, and elsewhere
    /// only crowds out the requests for rows.
    pub asks_for_places: bool,
}

/// A way of visiting runs.
pub trait Walk: Copy {
    /// Whether the bytes that follow a run's source are likely to be read too.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 asks"))]
    const READS_ON: bool;

    unsafe fn each(self, bytes: usize, run: impl Run);
}

/// A way of copying one run, valid for some range of lengths.
pub trait Run: Copy {
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize);
}

impl Walk for Strided {
    const READS_ON: bool = true;

    #[inline(always)]
    unsafe fn each(self, bytes: usize, run: impl Run) {
        let sparse = is_sparse(bytes, self.dst_stride);
        for at in 0..self.count {
            if sparse {
                let later = self.dst.wrapping_add((at + RUNS_AHEAD) * self.dst_stride);
                ask_for::<TO_WRITE>(later, bytes, false);
            }
            // SAFETY: the caller vouches for each of the runs.
            unsafe {
                run.copy(
                    self.src.add(at * self.src_stride),
                    self.dst.add(at * self.dst_stride),
                    bytes,
                )
            };
        }
    }
}

impl Walk for Indexed<'_> {
    const READS_ON: bool = false;

    #[inline(always)]
    unsafe fn each(self, bytes: usize, run: impl Run) {
        // The hardware takes over within a long row, once it has seen the start.
        let wanted = bytes.min(1024);
        let aligned = (self.src.addr() | self.src_stride).is_multiple_of(64);
        let start = |row: u64| self.src.wrapping_add((row as usize).wrapping_mul(self.src_stride));
        let ahead = PREFETCH_LINES / wanted.div_ceil(64).max(1);
        for &row in self.index.iter().take(ahead) {
            ask_for::<FAR>(start(row), wanted, aligned);
        }
        let sparse = self.asks_for_places && is_sparse(bytes, self.dst_stride);
        for (at, &row) in self.index.iter().enumerate() {
            if sparse {
                let later = self.dst.wrapping_add((at + RUNS_AHEAD) * self.dst_stride);
                ask_for::<TO_WRITE>(later, bytes, false);
            }
            if let Some(&later) = self.index.get(at + ahead) {
                ask_for::<FAR>(start(later), wanted, aligned);
            }
            // SAFETY: the caller vouches for each destination, and for each row that is not blank.
            unsafe {
                let dst = self.dst.add(at * self.dst_stride);
                match row {
                    BLANK => fill(self.fill, dst, bytes),
                    row => run.copy(self.src.add(row as usize * self.src_stride), dst, bytes),
                }
            }
        }
    }
}

/// Whether runs are written with gaps that the hardware cannot follow, as a fused program's bands are.
#[inline(always)]
fn is_sparse(bytes: usize, stride: usize) -> bool {
    (128..MIN_STREAMING_BYTES).contains(&bytes) && stride > bytes
}

/// Asks for every line of a run, which takes one more unless it is known to start on a line.
#[inline(always)]
fn ask_for<const LOCALITY: i32>(start: *const u8, bytes: usize, aligned: bool) {
    let mut at = 0;
    while at < bytes {
        hint::<LOCALITY>(start.wrapping_add(at));
        // Without this the compiler unrolls the loop, which costs a short run more than it saves.
        compiler_fence(Ordering::SeqCst);
        at += 64;
    }
    if !aligned {
        hint::<LOCALITY>(start.wrapping_add(bytes).wrapping_sub(1));
    }
}

/// Asks for a line every 64 bytes, for stretches that follow one another and are about to be used.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn ask_for_lines(start: *const u8, bytes: usize) {
    ask_for::<NEAR>(start, bytes, true);
}

/// Asks for a line that is about to be used.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    hint::<NEAR>(address);
}

/// Asks for a line that would only crowd the first-level cache until it is used.
#[inline(always)]
pub fn prefetch_far(address: *const u8) {
    hint::<FAR>(address);
}

#[inline(always)]
fn hint<const LOCALITY: i32>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, which never faults. An x86-64 that lacks one passes over it.
    unsafe {
        match LOCALITY {
            // The intrinsic would give a plain prefetch, unless built for one processor.
            TO_WRITE => std::arch::asm!(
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

/// Exactly `N` bytes.
#[derive(Clone, Copy)]
struct Exact<const N: usize>;

/// `N` to `2N` bytes, as two words that may overlap.
#[derive(Clone, Copy)]
struct Pair<const N: usize>;

/// 64 bytes or more, in blocks of which the last may overlap.
#[derive(Clone, Copy)]
struct Blocks;

#[derive(Clone, Copy)]
struct Library;

impl<const N: usize> Run for Exact<N> {
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, _: usize) {
        // SAFETY: the run is `N` bytes long.
        unsafe { ptr::copy_nonoverlapping(src, dst, N) }
    }
}

impl<const N: usize> Run for Pair<N> {
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        // SAFETY: `bytes >= N`, so both words are within the run.
        unsafe {
            ptr::copy_nonoverlapping(src, dst, N);
            ptr::copy_nonoverlapping(src.add(bytes - N), dst.add(bytes - N), N);
        }
    }
}

impl Run for Blocks {
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        let last = bytes - 64;
        let mut at = 0;
        // SAFETY: every block starts at or before `last`, and so ends within the run.
        unsafe {
            while at < last {
                ptr::copy_nonoverlapping(src.add(at), dst.add(at), 64);
                // Without this the compiler turns the loop back into a library call.
                compiler_fence(Ordering::SeqCst);
                at += 64;
            }
            ptr::copy_nonoverlapping(src.add(last), dst.add(last), 64);
        }
    }
}

impl Run for Library {
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        // SAFETY: this is the run itself.
        unsafe { ptr::copy_nonoverlapping(src, dst, bytes) }
    }
}

/// Copies every run of a walk, each `bytes` long.
#[inline]
pub unsafe fn copy(mode: Mode, walk: impl Walk, bytes: usize) {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the runs.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if mode.isa.has_avx2() {
            return match mode.streaming && bytes >= MIN_STREAMING_BYTES {
                true if mode.isa.streams_slowly() => super::avx2::copy_asking_ahead(walk, bytes),
                true => super::avx2::stream(mode.isa.family, walk, bytes),
                false => super::avx2::copy(walk, bytes),
            };
        }
        let _ = mode.streaming;
        copy_portable(walk, bytes);
    }
}

/// A plain copy, for a part of something that is too large to stay in cache.
pub fn copy_past_cache(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    let walk = Strided {
        src: from.as_ptr(),
        src_stride: 0,
        dst: to.as_mut_ptr(),
        dst_stride: 0,
        count: 1,
    };
    // SAFETY: the one run is the two slices, which are as long and cannot overlap.
    unsafe { copy(Mode { isa: Isa::detect(), streaming: true }, walk, from.len()) };
    #[cfg(target_arch = "x86_64")]
    super::avx2::fence();
}

#[inline(never)]
unsafe fn copy_portable(walk: impl Walk, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { by_length(walk, bytes) }
}

/// Inlined into one function for each instruction set, which decides the registers used.
#[inline(always)]
pub(super) unsafe fn by_length(walk: impl Walk, bytes: usize) {
    // SAFETY: each routine gets only lengths in its range; the caller vouches for the runs.
    unsafe {
        match bytes {
            0 => {}
            1 => walk.each(1, Exact::<1>),
            2 => walk.each(2, Exact::<2>),
            3 => walk.each(3, Exact::<3>),
            4 => walk.each(4, Exact::<4>),
            5..8 => walk.each(bytes, Pair::<4>),
            8 => walk.each(8, Exact::<8>),
            9..16 => walk.each(bytes, Pair::<8>),
            16 => walk.each(16, Exact::<16>),
            17..32 => walk.each(bytes, Pair::<16>),
            32 => walk.each(32, Exact::<32>),
            33..64 => walk.each(bytes, Pair::<32>),
            64 => walk.each(64, Exact::<64>),
            65..128 => walk.each(bytes, Pair::<64>),
            // The usual widths of an embedding. As constants, they leave no loop within a row.
            128 => walk.each(128, Pair::<64>),
            256 => walk.each(256, Blocks),
            129..LIBRARY_BYTES => walk.each(bytes, Blocks),
            _ => walk.each(bytes, Library),
        }
    }
}

/// Writes a fill over one run.
pub unsafe fn fill(pattern: Fill, dst: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for the run, and nothing else refers to it meanwhile.
    let run = unsafe { std::slice::from_raw_parts_mut(dst, bytes) };
    if pattern == Fill::ZERO {
        return run.fill(0);
    }
    let (words, rest) = run.as_chunks_mut();
    words.fill(pattern.0);
    rest.copy_from_slice(&pattern.0[..rest.len()]);
}

/// Writes a fill over evenly spaced runs; the walk's source is not used.
pub unsafe fn fill_each(mode: Mode, pattern: Fill, walk: Strided, bytes: usize) {
    let block = [pattern.0; 8];
    // SAFETY: the caller vouches for the destinations, and the block holds a short run.
    unsafe {
        if bytes <= size_of_val(&block) {
            return copy(
                mode,
                Strided { src: block.as_ptr().cast(), src_stride: 0, ..walk },
                bytes,
            );
        }
        (0..walk.count).for_each(|at| fill(pattern, walk.dst.add(at * walk.dst_stride), bytes));
    }
}
