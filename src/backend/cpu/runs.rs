//! Copies many runs of one length, in plain Rust. The length picks a routine once, outside the loop.
//!
//! Nothing here assumes alignment. Every function needs the ranges that it is told to read and
//! write to be valid and not to overlap.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{Ordering, compiler_fence},
};

use crate::{
    plan::{BLANK, Fill},
    prefetch::{self, FOR_WRITE, L2},
};

/// From here on the C library's copy repays its call.
const LIBRARY_BYTES: usize = 2048;
/// Shorter runs have too many partial cache lines to be written past the cache.
pub const MIN_STREAMING_BYTES: usize = 512;
/// How far ahead of its copying a gather prefetches rows, in cache lines.
const PREFETCH_LINES: usize = 96;
/// How far ahead of their writing runs with gaps between them are prefetched.
const RUNS_AHEAD: usize = 6;

/// Evenly spaced runs.
#[derive(Clone, Copy)]
pub struct Strided {
    pub src: *const u8,
    pub src_stride: usize,
    pub dst: *mut u8,
    pub dst_stride: usize,
    pub count: usize,
}

impl Strided {
    pub fn once(src: *const u8, dst: *mut u8) -> Self {
        Self { src, src_stride: 0, dst, dst_stride: 0, count: 1 }
    }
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
    /// Whether destinations with gaps between them are prefetched for write.
    pub prefetches_for_write: bool,
}

/// A way of visiting runs.
pub trait Walk: Copy {
    /// Whether the bytes that follow a run's source are likely to be read too.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 reads it"))]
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
                prefetch::run::<FOR_WRITE>(later, bytes, false);
            }
            // SAFETY: the caller vouches for each of the runs.
            unsafe {
                let src = self.src.add(at * self.src_stride);
                run.copy(src, self.dst.add(at * self.dst_stride), bytes);
            }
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
            prefetch::run::<L2>(start(row), wanted, aligned);
        }
        let sparse = self.prefetches_for_write && is_sparse(bytes, self.dst_stride);
        for (at, &row) in self.index.iter().enumerate() {
            if sparse {
                let later = self.dst.wrapping_add((at + RUNS_AHEAD) * self.dst_stride);
                prefetch::run::<FOR_WRITE>(later, bytes, false);
            }
            if let Some(&later) = self.index.get(at + ahead) {
                prefetch::run::<L2>(start(later), wanted, aligned);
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

/// Inlined into one function for each instruction set, which decides the registers used.
#[inline(always)]
pub unsafe fn by_length(walk: impl Walk, bytes: usize) {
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
