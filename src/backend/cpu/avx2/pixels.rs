//! Joins lanes into wide rows of one or two AVX2 vectors, as the pixels of a block of channels are.
//!
//! Each row is made whole in registers, so it is written once and in order, with zeros where there
//! are too few lanes. A vector's halves are two groups of lanes.

use std::arch::x86_64::*;

use super::tiles::{blocks, can_stream_wide_rows, line_rows, transposed};
use crate::backend::cpu::{
    grid::{Grid, Lanes},
    isa::Mode,
};

#[inline(always)]
pub fn suits(grid: &Grid<impl Lanes>) -> bool {
    matches!((grid.width, grid.wide_stride), (2 | 4 | 8, 32 | 64))
        && grid.rows >= line_rows(grid.width)
}

/// Joins the grid and zeroes the rest of its wide rows, or returns false if its shape does not suit.
/// Needs AVX2, and the lanes and the whole wide rows to be valid.
#[target_feature(enable = "avx2")]
pub unsafe fn join_padded(mode: Mode, grid: Grid<impl Lanes>) -> bool {
    let streams = mode.streaming && can_stream_wide_rows(mode.isa, &grid);
    // SAFETY: the caller vouches for the grid; its shape and alignment are checked here.
    unsafe {
        match grid.width {
            _ if !suits(&grid) => return false,
            2 => join::<2, 8>(grid, streams),
            4 => join::<4, 4>(grid, streams),
            _ => join::<8, 2>(grid, streams),
        }
    }
    true
}

/// For a grid that [`suits`], where `N * W` is 16. To stream, its wide side must be aligned.
#[target_feature(enable = "avx2")]
pub unsafe fn join<const W: usize, const N: usize>(grid: Grid<impl Lanes>, streams: bool) {
    let with = |lane_count, wide_stride| Grid { lane_count, wide_stride, width: W, ..grid };
    // SAFETY: each arm has the caller's grid, with what is known of it as constants.
    unsafe {
        match (grid.wide_stride, grid.is_packed()) {
            (32, true) => by_rows::<W, N, 1>(with(2 * N, 32), streams),
            (32, false) => by_rows::<W, N, 1>(with(grid.lane_count, 32), streams),
            (_, true) => by_rows::<W, N, 2>(with(4 * N, 64), streams),
            (_, false) => by_rows::<W, N, 2>(with(grid.lane_count, 64), streams),
        }
    }
}

#[inline(always)]
unsafe fn by_rows<const W: usize, const N: usize, const VECTORS: usize>(
    grid: Grid<impl Lanes>,
    streams: bool,
) {
    let (tile_rows, rows_ahead) = (line_rows(W), grid.rows_ahead(line_rows(W)));
    let turns = tile_rows / N;
    let lanes_each = (2 * N * VECTORS).div_ceil(turns);
    for first_row in blocks(0, grid.rows, tile_rows) {
        for turn in 0..turns {
            // Prefetching all the lanes at once would hold the stores up.
            let later =
                (turn * lanes_each..).take(lanes_each).filter(|&lane| lane < grid.lane_count);
            later.for_each(|lane| {
                grid.prefetch_lanes(lane..lane + 1, first_row + rows_ahead, tile_rows)
            });
            let row = first_row + turn * N;
            // SAFETY: these `N` rows are within the grid, and only lanes that it has are read.
            unsafe {
                let mut squares = [[_mm256_setzero_si256(); N]; VECTORS];
                for (first, square) in (0..).step_by(2 * N).zip(&mut squares) {
                    for (lane, vector) in (first..).zip(&mut *square) {
                        let (low, high) = (load(&grid, lane, row), load(&grid, lane + N, row));
                        *vector = _mm256_set_m128i(high, low);
                    }
                    *square = transposed::<W, N>(*square);
                }
                for at in 0..N {
                    for (part, square) in squares.iter().enumerate() {
                        let place = grid.in_wide(2 * N * part, row + at).cast();
                        match streams {
                            true => _mm256_stream_si256(place, square[at]),
                            false => _mm256_storeu_si256(place, square[at]),
                        }
                    }
                }
            }
        }
    }
}

/// Sixteen bytes of a lane, or zeros past the last lane.
#[inline(always)]
unsafe fn load(grid: &Grid<impl Lanes>, lane: usize, row: usize) -> __m128i {
    // SAFETY: the caller vouches for these bytes of every lane.
    unsafe {
        match lane < grid.lane_count {
            true => _mm_loadu_si128(grid.in_lane(lane, row).cast()),
            false => _mm_setzero_si128(),
        }
    }
}
