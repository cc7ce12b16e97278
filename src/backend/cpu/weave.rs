//! Transposes between contiguous lanes and wide rows, in tiles; `plan::weave` has the picture.
#![allow(unsafe_code)]

use super::runs::{self, Mode, Strided};
use crate::plan::Direction;

/// A tile's wide rows stay in the first-level cache while every lane visits them.
const TILE_BYTES: usize = 16 << 10;
/// The least of a lane that a tile covers.
const LANE_BYTES: usize = 256;

/// Where each lane starts. The pointers are written through only when splitting.
pub trait Lanes: Copy {
    fn start(self, lane: usize) -> *mut u8;
}

impl Lanes for &[*mut u8] {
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

impl Lanes for Spaced {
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

    pub fn tile_rows(&self) -> usize {
        (TILE_BYTES / (self.lane_count * self.width))
            .max(LANE_BYTES / self.width)
            .max(1)
            .next_power_of_two()
    }
}

/// Moves every run of the grid, all of which must be valid on both sides.
pub unsafe fn transpose(mode: Mode, grid: Grid<impl Lanes>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the grid.
    if mode.isa.has_avx2() && unsafe { super::avx2::transpose(grid) } {
        return;
    }
    let tile_rows = grid.tile_rows();
    for row in (0..grid.rows).step_by(tile_rows) {
        let count = tile_rows.min(grid.rows - row);
        for lane in 0..grid.lane_count {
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
