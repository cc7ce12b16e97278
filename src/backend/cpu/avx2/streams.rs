//! Moves a grid with streaming stores, after which a fence must come before it is read.
//!
//! The private routines need the grid's lanes to fill its wide rows.

use std::{
    arch::x86_64::*,
    mem::{self, MaybeUninit},
};

use super::{
    pixels,
    tiles::{block, blocks, can_stream_wide_rows, is_few_blocks, line_rows},
};
use crate::{
    backend::cpu::{
        grid::{Grid, Lanes},
        isa::Isa,
    },
    plan::Direction,
    prefetch::LINE_BYTES,
};

/// Tiles that are put together before they are written stay in the first-level cache.
const STAGE_BYTES: usize = 16 << 10;
/// Lanes are written two lines at a time, since one at a time takes up to half as long again.
const TURN_BYTES: usize = 2 * LINE_BYTES;

/// Moves a grid of [`line_rows`] or more, or returns false if streaming would not suit it.
#[inline(always)]
pub unsafe fn transpose<const W: usize, const N: usize>(isa: Isa, grid: Grid<impl Lanes>) -> bool {
    let grid = Grid { width: W, ..grid };
    // SAFETY: the caller vouches for the grid, and each routine's conditions are checked here.
    unsafe {
        match grid.direction {
            _ if !grid.is_packed() => return false,
            Direction::Join if !can_stream_wide_rows(isa, &grid) => return false,
            Direction::Join if is_few_blocks(&grid) => join_in_order::<W>(grid),
            Direction::Join if pixels::suits(&grid) => pixels::join::<W, N>(grid, true),
            Direction::Join if line_rows(W) * grid.wide_stride <= STAGE_BYTES => {
                join_by_stages::<W, N>(grid)
            }
            Direction::Split if can_stream_lanes(isa, &grid) => split_by_turns::<W, N>(grid),
            _ => return false,
        }
    }
    true
}

/// Narrower elements are bound by their shuffles, to which a stage would only add.
#[inline(always)]
fn can_stream_lanes(isa: Isa, grid: &Grid<impl Lanes>) -> bool {
    let lane_bytes = grid.rows * grid.width;
    let is_whole = |lane| (grid.in_lane(lane, 0).addr() | lane_bytes).is_multiple_of(LINE_BYTES);
    isa.profile().streams_lanes
        && grid.width >= 4
        && lane_bytes >= TURN_BYTES
        && (0..grid.lane_count).all(is_whole)
}

/// Copies whole vectors past the cache, to a place that is aligned for them.
#[inline(always)]
unsafe fn stream(src: *const u8, dst: *mut u8, bytes: usize) {
    for at in (0..bytes).step_by(32) {
        // SAFETY: the caller vouches for AVX2, for these bytes, and for the alignment.
        unsafe { _mm256_stream_si256(dst.add(at).cast(), _mm256_loadu_si256(src.add(at).cast())) };
    }
}

/// Writes the wide side from end to end, for a join that [`is_few_blocks`].
#[inline(always)]
unsafe fn join_in_order<const W: usize>(grid: Grid<impl Lanes>) {
    let grid = Grid { width: W, ..grid };
    for row in 0..grid.rows {
        for lane in 0..grid.lane_count {
            // SAFETY: this lane and row are within the grid, whose wide side is aligned.
            unsafe { stream(grid.in_lane(lane, row), grid.in_wide(lane, row), W) };
        }
    }
}

/// For a join whose tiles fit the stage. Streaming stores must fill one line after another, so each
/// tile is put together first. If two fit, one goes out bit by bit while the next is put together,
/// so that reading and writing overlap.
#[target_feature(enable = "avx2")]
unsafe fn join_by_stages<const W: usize, const N: usize>(grid: Grid<impl Lanes>) {
    let grid = Grid { direction: Direction::Join, width: W, ..grid };
    let (tile_rows, block_rows) = (line_rows(W), (32 / W).max(1));
    let (tile_bytes, rows_ahead) = (tile_rows * grid.wide_stride, grid.rows_ahead(tile_rows));
    let mut stages = MaybeUninit::<[__m256i; STAGE_BYTES / 32]>::uninit();
    let mut staged = Grid { wide: stages.as_mut_ptr().cast(), ..grid };
    let (mut full_stage, mut its_place) = (staged.wide.wrapping_add(tile_bytes), None::<*mut u8>);
    // SAFETY: these lanes and rows are within the grid, and a tile within its stage. The lanes fill
    // the wide rows, so the blocks write every byte of a tile before it goes out.
    unsafe {
        for first_row in blocks(0, grid.rows, tile_rows) {
            for lane in blocks(0, grid.lane_count, N) {
                grid.prefetch_lanes(lane..lane + N, first_row + rows_ahead, tile_rows);
                for row in (0..tile_rows / block_rows).map(|at| at * block_rows) {
                    let in_lane = |at: usize| grid.in_lane(lane + at, first_row + row);
                    block::<W, N>(&grid, in_lane, staged.in_wide(lane, row));
                }
                if let Some(place) = its_place {
                    let at = lane * tile_rows * W;
                    stream(full_stage.add(at), place.add(at), N * tile_rows * W);
                }
            }
            if 2 * tile_bytes <= STAGE_BYTES {
                its_place = Some(grid.in_wide(0, first_row));
                mem::swap(&mut staged.wide, &mut full_stage);
            } else {
                stream(staged.wide, grid.in_wide(0, first_row), tile_bytes);
            }
        }
        if let Some(place) = its_place {
            stream(full_stage, place, tile_bytes);
        }
    }
}

/// For a split into lanes of whole lines, each a turn or more. Puts a turn of `N` lanes together first.
#[target_feature(enable = "avx2")]
unsafe fn split_by_turns<const W: usize, const N: usize>(grid: Grid<impl Lanes>) {
    let grid = Grid { direction: Direction::Split, width: W, ..grid };
    let mut stage = MaybeUninit::<[[__m256i; TURN_BYTES / 32]; N]>::uninit();
    let stage: *mut u8 = stage.as_mut_ptr().cast();
    let (tile_rows, block_rows) = (TURN_BYTES / W, (32 / W).max(1));
    let rows_ahead = grid.rows_ahead(tile_rows);
    for first_row in blocks(0, grid.rows, tile_rows) {
        for lane in blocks(0, grid.lane_count, N) {
            grid.prefetch_wide(lane..lane + N, first_row + rows_ahead, tile_rows);
            // SAFETY: these lanes and rows are within the grid, and the blocks fill the stage. Lanes
            // are whole lines, so every turn starts on one.
            unsafe {
                for row in (0..tile_rows / block_rows).map(|at| at * block_rows) {
                    let in_stage = |at: usize| stage.wrapping_add(at * TURN_BYTES + row * W);
                    block::<W, N>(&grid, in_stage, grid.in_wide(lane, first_row + row));
                }
                for at in 0..N {
                    let place = grid.in_lane(lane + at, first_row);
                    stream(stage.add(at * TURN_BYTES), place, TURN_BYTES);
                }
            }
        }
    }
}
