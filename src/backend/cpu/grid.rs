//! Describes a transposition between contiguous lanes and wide rows; `plan::interleave` has the picture.

use std::ops::Range;

use crate::plan::Direction;
use crate::prefetch::{self, L1, LINE_BYTES};

/// Repays setting up the copy of one lane.
const MIN_TILE_ROWS: usize = 16;
/// How far ahead of their copying tiles are prefetched, if they are smaller than this.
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

/// The lines of one tensor: many short streams, done best in small tiles that are prefetched.
/// Larger tiles prefetch more lines at once than the processor can have on their way.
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

    /// Prefetches some lanes of the tile at `row`, and as large a share of its wide rows.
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
            let start = self.in_wide(0, row).wrapping_add(lanes.start * share);
            prefetch::lines::<L1>(start, lanes.len() * share);
        } else if self.wide_stride <= LINE_BYTES && lanes.start == 0 {
            // Part of a block of channels still touches every line.
            prefetch::lines::<L1>(self.in_wide(0, row), tile_rows * self.wide_stride);
        }
    }

    #[inline(always)]
    pub fn prefetch_lanes(&self, lanes: Range<usize>, row: usize, tile_rows: usize) {
        lanes.for_each(|lane| {
            prefetch::lines::<L1>(self.in_lane(lane, row), tile_rows * self.width)
        });
    }

    pub fn tile_rows(&self) -> usize {
        (L::TILE_BYTES / (self.lane_count * self.width))
            .max(L::LANE_BYTES / self.width)
            .max(MIN_TILE_ROWS)
            .next_power_of_two()
    }

    /// How many rows past the start of the tile at hand lies the one to prefetch.
    pub fn rows_ahead(&self, tile_rows: usize) -> usize {
        (LOOKAHEAD_BYTES / (tile_rows * self.lane_count * self.width)).max(1) * tile_rows
    }
}
