//! Transposes between contiguous lanes and wide rows, in tiles; `plan::weave` has the picture.
#![allow(unsafe_code)]

use std::{ops::Range, ptr};

use super::runs::{self, Mode, Strided};
use crate::plan::{Direction, Fill};

pub const LINE_BYTES: usize = 64;
/// Repays setting up the copy of one lane.
const MIN_TILE_ROWS: usize = 16;
/// How far ahead of their copying tiles are asked for, if they are smaller than this.
const LOOKAHEAD_BYTES: usize = 3 << 10;

/// Where each lane starts. The pointers are written through only when splitting.
pub trait Lanes: Copy {
    /// A tile's wide rows stay in the first-level cache while every lane visits them.
    const TILE_BYTES: usize;
    /// The least of a lane that a tile covers.
    const LANE_BYTES: usize;
    const PREFETCHED: bool;

    fn start(self, lane: usize) -> *mut u8;
}

/// Separate tensors: long streams, which the hardware follows best in long visits.
impl Lanes for &[*mut u8] {
    const TILE_BYTES: usize = 16 << 10;
    const LANE_BYTES: usize = 256;
    const PREFETCHED: bool = false;

    #[inline(always)]
    fn start(self, lane: usize) -> *mut u8 {
        self[lane]
    }
}

#[derive(Clone, Copy)]
pub struct Spaced {
    pub first: *mut u8,
    pub stride: usize,
}

/// The lines of one tensor: many short streams, done best in small tiles that are asked for ahead.
/// Larger tiles ask for more lines at once than the processor can have on their way.
impl Lanes for Spaced {
    const TILE_BYTES: usize = 1 << 10;
    const LANE_BYTES: usize = LINE_BYTES;
    const PREFETCHED: bool = true;

    #[inline(always)]
    fn start(self, lane: usize) -> *mut u8 {
        self.first.wrapping_add(lane * self.stride)
    }
}

/// Row `r` of lane `l` lies at `lanes.start(l) + r * width`, and at `wide + r * wide_stride + l * width`.
#[derive(Clone, Copy)]
pub struct Grid<L> {
    pub direction: Direction,
    pub lanes: L,
    pub lane_count: usize,
    pub wide: *mut u8,
    pub wide_stride: usize,
    pub rows: usize,
    pub width: usize,
}

impl<L: Lanes> Grid<L> {
    #[inline(always)]
    pub fn in_lane(&self, lane: usize, row: usize) -> *mut u8 {
        self.lanes.start(lane).wrapping_add(row * self.width)
    }

    #[inline(always)]
    pub fn in_wide(&self, lane: usize, row: usize) -> *mut u8 {
        self.wide.wrapping_add(row * self.wide_stride + lane * self.width)
    }

    /// Whether the lanes fill the wide rows.
    #[inline(always)]
    pub fn is_packed(&self) -> bool {
        self.lane_count * self.width == self.wide_stride
    }

    /// Asks for some lanes of the tile that starts at `row`, and for as large a share of its wide
    /// rows.
    #[inline(always)]
    pub fn prefetch(&self, lanes: Range<usize>, row: usize, tile_rows: usize) {
        if L::PREFETCHED {
            self.prefetch_wide(lanes.clone(), row, tile_rows);
            self.prefetch_lanes(lanes, row, tile_rows);
        }
    }

    #[inline(always)]
    pub fn prefetch_wide(&self, lanes: Range<usize>, row: usize, tile_rows: usize) {
        let share = tile_rows * self.width;
        if self.is_packed() {
            ask_for(self.in_wide(0, row).wrapping_add(lanes.start * share), lanes.len() * share);
        } else if self.wide_stride <= LINE_BYTES && lanes.start == 0 {
            // Part of a block of channels still touches every line.
            ask_for(self.in_wide(0, row), tile_rows * self.wide_stride);
        }
    }

    #[inline(always)]
    pub fn prefetch_lanes(&self, lanes: Range<usize>, row: usize, tile_rows: usize) {
        lanes.for_each(|lane| ask_for(self.in_lane(lane, row), tile_rows * self.width));
    }

    pub fn tile_rows(&self) -> usize {
        (L::TILE_BYTES / (self.lane_count * self.width))
            .max(L::LANE_BYTES / self.width)
            .max(MIN_TILE_ROWS)
            .next_power_of_two()
    }

    /// How many rows past the start of the tile at hand lies the one to ask for.
    pub fn rows_ahead(&self, tile_rows: usize) -> usize {
        (LOOKAHEAD_BYTES / (tile_rows * self.lane_count * self.width)).max(1) * tile_rows
    }
}

/// Unlike the loop in `runs`, this one may be unrolled, which is worth up to a tenth here.
#[inline(always)]
fn ask_for(start: *mut u8, bytes: usize) {
    (0..bytes).step_by(LINE_BYTES).for_each(|at| runs::prefetch(start.wrapping_add(at)));
}

/// Moves every run of the grid, all of which must be valid on both sides.
pub unsafe fn transpose(mode: Mode, grid: Grid<impl Lanes>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the grid.
    if mode.isa.has_avx2() && unsafe { super::transposes::transpose(mode, grid) } {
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
            unsafe {
                runs::copy(mode, Strided { src, src_stride, dst, dst_stride, count }, grid.width)
            };
        }
    }
}

/// Joins the grid, and zeroes the rest of each wide row. The lanes and the whole rows must be valid.
pub unsafe fn join_padded(mode: Mode, grid: Grid<impl Lanes>) {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the grid.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if mode.isa.has_avx2() && super::pixels::join_padded(mode, grid) {
            return;
        }
        transpose(mode, grid);
        let (dst, dst_stride) = (grid.in_wide(grid.lane_count, 0), grid.wide_stride);
        let walk = Strided { src: ptr::null(), src_stride: 0, dst, dst_stride, count: grid.rows };
        runs::fill_each(mode, Fill::ZERO, walk, dst_stride - grid.lane_count * grid.width);
    }
}
