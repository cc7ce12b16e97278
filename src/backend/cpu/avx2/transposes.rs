//! Moves a grid with vector shuffles, by the routine that suits its shape.

use std::{arch::x86_64::*, mem::MaybeUninit, ptr, sync::OnceLock};

use super::{
    streams,
    tiles::{FOLLOWED_LANES, block, blocks, is_few_blocks, line_rows},
};
use crate::{
    backend::cpu::{
        grid::{Grid, Lanes},
        isa::Mode,
    },
    plan::Direction,
    prefetch::{self, L1, L2, LINE_BYTES},
};

/// Moves the grid with vector shuffles, or returns false if its shape does not suit them.
///
/// The routines hold 32 bytes of a lane in a vector. Its halves belong to two groups of wide
/// rows, and never mix, since AVX2 shuffles only within halves.
#[target_feature(enable = "avx2")]
pub unsafe fn transpose(mode: Mode, grid: Grid<impl Lanes>) -> bool {
    if !matches!(grid.width, 1 | 2 | 4 | 8 | 16 | 32 | 64 | 128) || grid.rows * grid.width < 32 {
        return false;
    }
    // SAFETY: each routine's conditions on the shape are checked here.
    unsafe {
        match (grid.width, grid.lane_count) {
            (1, 16..) => by_vectors::<1, 16, _>(mode, grid),
            (2, 8..) => by_vectors::<2, 8, _>(mode, grid),
            (4, 4..) => by_vectors::<4, 4, _>(mode, grid),
            (8, 2..) => by_vectors::<8, 2, _>(mode, grid),
            (16, _) => by_vectors::<16, 1, _>(mode, grid),
            (32, _) => by_vectors::<32, 1, _>(mode, grid),
            (64, _) => by_vectors::<64, 1, _>(mode, grid),
            (128, _) => by_vectors::<128, 1, _>(mode, grid),
            _ if !grid.is_packed() => return false,
            // A constant count lets the compiler keep the masks in registers.
            (_, 2) => by_masks(grid, 2),
            (_, 3) => by_masks(grid, 3),
            (_, 4) => by_masks(grid, 4),
            (_, 8) => by_masks(grid, 8),
            (_, lanes) => by_masks(grid, lanes),
        }
    }
    true
}

/// For `N` lanes or more of `W` bytes, where `N * W` is 16 or else `N` is 1.
#[inline(always)]
unsafe fn by_vectors<const W: usize, const N: usize, L: Lanes>(mode: Mode, grid: Grid<L>) {
    let towards = |direction| Grid { direction, width: W, ..grid };
    // SAFETY: the caller vouches for the grid, and all but `by_tiles` get a whole tile or more.
    unsafe {
        // With a constant direction, the compiler leaves no branch in the loops.
        match grid.direction {
            Direction::Split if !L::PREFETCHED && waits_for_lanes(mode, &grid) => {
                by_tiles::<W, N>(towards(Direction::Split), true)
            }
            _ if !L::PREFETCHED || grid.rows < line_rows(W) => by_tiles::<W, N>(grid, false),
            _ if mode.streaming && streams::transpose::<W, N>(mode.isa, grid) => {}
            Direction::Join => by_lines::<W, N>(towards(Direction::Join)),
            Direction::Split => by_lines::<W, N>(towards(Direction::Split)),
        }
    }
}

/// Whether a split's stores would wait for lines that the hardware has not fetched by itself.
#[inline(always)]
fn waits_for_lanes(mode: Mode, grid: &Grid<impl Lanes>) -> bool {
    let least = mode.isa.profile().min_prefetched_split_bytes;
    least.is_some_and(|least| grid.rows * grid.wide_stride >= least)
}

/// Visits each lane for long, in tiles that stay in cache. Needs 32 bytes of each at least.
#[inline(always)]
unsafe fn by_tiles<const W: usize, const N: usize>(grid: Grid<impl Lanes>, prefetch_lanes: bool) {
    const MOST_AHEAD_BYTES: usize = 1 << 10;
    let tile_rows = grid.tile_rows();
    let ahead_bytes = MOST_AHEAD_BYTES.min(tile_rows * W);
    for first_row in (0..grid.rows).step_by(tile_rows) {
        let end_row = grid.rows.min(first_row + tile_rows);
        for lane in blocks(0, grid.lane_count, N) {
            let lanes: [*mut u8; N] = std::array::from_fn(|at| grid.in_lane(lane + at, 0));
            // Many lanes visit the wide rows in too many turns for the hardware to follow.
            if grid.lane_count > FOLLOWED_LANES && grid.is_packed() {
                let share = grid.in_wide(0, end_row).wrapping_add(lane * tile_rows * W);
                prefetch::lines::<L2>(share, N * tile_rows * W);
            }
            for row in blocks(first_row, end_row, (32 / W).max(1)) {
                let in_lane = |at: usize| lanes[at].wrapping_add(row * W);
                if prefetch_lanes {
                    let later = |at| in_lane(at).wrapping_add(ahead_bytes);
                    (0..N).for_each(|at| prefetch::line::<L1>(later(at)));
                }
                // SAFETY: these lanes and rows are within the grid.
                unsafe { block::<W, N>(&grid, in_lane, grid.in_wide(lane, row)) };
            }
        }
    }
}

/// For a grid that [`is_few_blocks`]. Goes through the wide side in order, and prefetches it alone.
#[inline(always)]
unsafe fn in_order<const W: usize>(grid: Grid<impl Lanes>) {
    const AHEAD_BYTES: usize = 4 << 10;
    let (turn_rows, turn_bytes) = (LINE_BYTES.div_ceil(W), LINE_BYTES.max(W));
    for first_row in blocks(0, grid.rows, turn_rows) {
        let later = grid.in_wide(0, first_row).wrapping_add(AHEAD_BYTES);
        for lane in 0..grid.lane_count {
            prefetch::lines::<L1>(later.wrapping_add(lane * turn_bytes), turn_bytes);
            for row in first_row..first_row + turn_rows {
                // SAFETY: this lane and row are within the grid.
                unsafe {
                    block::<W, 1>(&grid, |_| grid.in_lane(lane, row), grid.in_wide(lane, row))
                };
            }
        }
    }
}

/// Takes a cache line of each lane in turn, and for each prefetches a later line on either side. This
/// is bound by memory only while its loops are short and of a constant length.
#[inline(always)]
unsafe fn by_lines<const W: usize, const N: usize>(grid: Grid<impl Lanes>) {
    if is_few_blocks(&grid) {
        // SAFETY: the caller vouches for the grid, whose rows make a turn or more.
        return unsafe { in_order::<W>(grid) };
    }
    let (tile_rows, block_rows) = (line_rows(W), (32 / W).max(1));
    let rows_ahead = grid.rows_ahead(tile_rows);
    for first_row in blocks(0, grid.rows, tile_rows) {
        for lane in blocks(0, grid.lane_count, N) {
            grid.prefetch(lane..lane + N, first_row + rows_ahead, tile_rows);
            for row in (0..tile_rows / block_rows).map(|at| first_row + at * block_rows) {
                let in_lane = |at: usize| grid.in_lane(lane + at, row);
                // SAFETY: these lanes and rows are within the grid.
                unsafe { block::<W, N>(&grid, in_lane, grid.in_wide(lane, row)) };
            }
        }
    }
}

/// For wide rows that are packed and under 16 bytes, as RGB pixels are. Sixteen bytes of each lane
/// then fill `lanes` whole vectors of rows, each of which is picked out of the others by masks.
#[inline(always)]
unsafe fn by_masks(grid: Grid<impl Lanes>, lanes: usize) {
    let masks = &masks(grid.direction, lanes, grid.width)[..lanes * lanes];
    let mut starts = [ptr::null_mut(); 16];
    (0..lanes).for_each(|lane| starts[lane] = grid.in_lane(lane, 0));
    for offset in blocks(0, grid.rows * grid.width, 32) {
        // SAFETY: 32 bytes from `offset` are within each lane, and the same rows take
        // `32 * lanes` bytes from `offset * lanes` on the wide side.
        unsafe {
            let wide = grid.wide.add(offset * lanes);
            let halves = |at: usize| {
                (wide.add((lanes + at) * 16).cast::<__m128i>(), wide.add(at * 16).cast::<__m128i>())
            };
            let mut loaded = [MaybeUninit::uninit(); 16];
            for at in 0..lanes {
                loaded[at].write(match grid.direction {
                    Direction::Join => _mm256_loadu_si256(starts[at].add(offset).cast()),
                    Direction::Split => _mm256_loadu2_m128i(halves(at).0, halves(at).1),
                });
            }
            for to in 0..lanes {
                let mut vector = _mm256_setzero_si256();
                for from in 0..lanes {
                    let mask = _mm256_loadu_si256(masks[to * lanes + from].as_ptr().cast());
                    let picked = _mm256_shuffle_epi8(loaded[from].assume_init(), mask);
                    vector = _mm256_or_si256(vector, picked);
                }
                match grid.direction {
                    Direction::Join => _mm256_storeu2_m128i(halves(to).0, halves(to).1, vector),
                    Direction::Split => _mm256_storeu_si256(starts[to].add(offset).cast(), vector),
                }
            }
        }
    }
}

/// Entry `to * lanes + from` picks the bytes that output vector `to` takes from input vector `from`.
fn masks(direction: Direction, lanes: usize, width: usize) -> &'static [[u8; 32]] {
    type Masks = OnceLock<Vec<[u8; 32]>>;
    static BUILT: [[[Masks; 16]; 3]; 2] =
        [const { [const { [const { OnceLock::new() }; 16] }; 3] }; 2];
    BUILT[direction as usize][width.ilog2() as usize][lanes].get_or_init(|| {
        // A mask byte with its top bit set gives zero.
        let mut masks = vec![[0x80; 32]; lanes * lanes];
        for byte in 0..16 * lanes {
            let element = byte / width;
            let wide = (byte / 16, byte % 16);
            let lane = (element % lanes, element / lanes * width + byte % width);
            let (to, from) = if direction == Direction::Join { (wide, lane) } else { (lane, wide) };
            let mask = &mut masks[to.0 * lanes + from.0];
            (mask[to.1], mask[to.1 + 16]) = (from.1 as u8, from.1 as u8);
        }
        masks
    })
}
