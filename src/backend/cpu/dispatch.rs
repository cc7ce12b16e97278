//! Sends each kind of work to its AVX2 routine if there is one, and to the portable one if not.
#![allow(unsafe_code)]

use std::ptr;

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::{
    columns::{self, Column, Shape},
    grid::{Grid, Lanes},
    isa::{Isa, Mode},
    runs::{self, Strided, Walk},
};
use crate::plan::Fill;

/// Copies every run of a walk, each `bytes` long.
#[inline]
pub unsafe fn copy(mode: Mode, walk: impl Walk, bytes: usize) {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the runs.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if mode.isa.has_avx2() {
            return match mode.streaming && bytes >= runs::MIN_STREAMING_BYTES {
                true if mode.isa.profile().streaming_stores => avx2::stream(mode.isa, walk, bytes),
                true => avx2::copy_prefetching(walk, bytes),
                false => avx2::copy(walk, bytes),
            };
        }
        let _ = mode.streaming;
        copy_portable(walk, bytes);
    }
}

#[inline(never)]
unsafe fn copy_portable(walk: impl Walk, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { runs::by_length(walk, bytes) }
}

/// A plain copy, for a part of something that is too large to stay in cache.
pub fn copy_past_cache(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    let walk = Strided::once(from.as_ptr(), to.as_mut_ptr());
    // SAFETY: the one run is the two slices, which are as long and cannot overlap.
    unsafe { copy(Mode { isa: Isa::detect(), streaming: true }, walk, from.len()) };
    fence();
}

/// Orders streaming stores before whatever this thread does next.
pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

/// Writes a fill over evenly spaced runs; the walk's source is not used.
pub unsafe fn fill_each(mode: Mode, pattern: Fill, walk: Strided, bytes: usize) {
    let block = [pattern.0; 8];
    // SAFETY: the caller vouches for the destinations, and the block holds a short run.
    unsafe {
        if bytes <= size_of_val(&block) {
            let from_block = Strided { src: block.as_ptr().cast(), src_stride: 0, ..walk };
            return copy(mode, from_block, bytes);
        }
        for at in 0..walk.count {
            runs::fill(pattern, walk.dst.add(at * walk.dst_stride), bytes);
        }
    }
}

/// Every column's `rows` runs must be valid, and the shape must have been worked out for them.
pub unsafe fn columns(isa: Isa, shape: &Shape, columns: &[Column], rows: usize) {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the columns.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if isa.has_avx2() {
            return avx2::columns(shape, columns, rows);
        }
        let _ = isa;
        columns::by_tiles(shape, columns, rows);
    }
}

/// Every column's `rows` runs must be valid, and the columns must fill their wide rows, in order.
/// Returns how many rows it has done.
pub unsafe fn join_by_rows(isa: Isa, columns: &[Column], rows: usize) -> usize {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the columns.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if isa.has_avx2() {
            return avx2::join_by_rows(columns, rows);
        }
        let _ = isa;
        columns::join_by_rows(columns, rows)
    }
}

/// Moves every run of the grid, all of which must be valid on both sides.
pub unsafe fn transpose(mode: Mode, grid: Grid<impl Lanes>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the grid.
    if mode.isa.has_avx2() && unsafe { avx2::transpose(mode, grid) } {
        return;
    }
    let tile_rows = grid.tile_rows();
    let rows_ahead = grid.rows_ahead(tile_rows);
    for row in (0..grid.rows).step_by(tile_rows) {
        let count = tile_rows.min(grid.rows - row);
        for lane in 0..grid.lane_count {
            grid.prefetch(lane..lane + 1, row + rows_ahead, tile_rows);
            let in_lane = (grid.in_lane(lane, row), grid.width);
            let in_wide = (grid.in_wide(lane, row), grid.wide_stride);
            let ((src, src_stride), (dst, dst_stride)) = grid.direction.orient(in_lane, in_wide);
            // SAFETY: these are `count` rows of one lane of the grid.
            unsafe { copy(mode, Strided { src, src_stride, dst, dst_stride, count }, grid.width) };
        }
    }
}

/// Joins the grid, and zeroes the rest of each wide row. The lanes and the whole rows must be valid.
pub unsafe fn join_padded(mode: Mode, grid: Grid<impl Lanes>) {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the grid.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if mode.isa.has_avx2() && avx2::join_padded(mode, grid) {
            return;
        }
        transpose(mode, grid);
        let (dst, dst_stride) = (grid.in_wide(grid.lane_count, 0), grid.wide_stride);
        let walk = Strided { src: ptr::null(), src_stride: 0, dst, dst_stride, count: grid.rows };
        fill_each(mode, Fill::ZERO, walk, dst_stride - grid.lane_count * grid.width);
    }
}
