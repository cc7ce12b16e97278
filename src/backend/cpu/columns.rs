//! Copies the columns of the same rows, tile by tile, asking for memory ahead of its use.
//!
//! Most hardware cannot follow dozens of lanes at once, nor a wide side that is written a column at a
//! time. So each column's turn also asks for a later column's lane, and for its share of the next
//! tile's wide rows.
#![allow(unsafe_code)]

use super::{
    Isa,
    runs::{self, Strided},
};
use crate::plan::Direction;

/// How a pass of plain columns is walked.
#[derive(Clone, Copy)]
pub struct Shape {
    pub direction: Direction,
    pub tile_rows: usize,
    /// How many columns ahead a lane is asked for. A few lanes are left to the hardware, and their
    /// tiles are so small that the next one is wanted in the first-level cache.
    pub lookahead: Option<usize>,
    /// Whether two tiles of wide rows fit the second-level cache.
    pub prefetch_wide: bool,
    /// Set for a join whose lanes, however many, are left to the hardware.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 takes turns"))]
    pub turns: Option<Turns>,
}

/// How many rows of a column are joined at a time: few, unless that would be only a few bytes.
#[derive(Clone, Copy)]
pub enum Turns {
    Short = 4,
    Long = 16,
}

/// One move's first row.
#[derive(Clone, Copy)]
pub struct Column {
    pub lane: *mut u8,
    pub wide: *mut u8,
    pub width: usize,
}

/// Every column's `rows` runs must be valid: end to end in its lane, and `wide_stride` apart.
pub unsafe fn copy(isa: Isa, shape: Shape, columns: &[Column], wide_stride: usize, rows: usize) {
    // SAFETY: an `Isa` has AVX2 only where it was detected; the caller vouches for the columns.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if isa.has_avx2() {
            use super::avx2::{self, join_by_turns};
            return match shape.turns.filter(|&turns| rows >= turns as usize) {
                Some(Turns::Short) => {
                    join_by_turns::<{ Turns::Short as usize }>(columns, wide_stride, rows)
                }
                Some(Turns::Long) => {
                    join_by_turns::<{ Turns::Long as usize }>(columns, wide_stride, rows)
                }
                None => avx2::columns(shape, columns, wide_stride, rows),
            };
        }
        let _ = isa;
        by_tiles(shape, columns, wide_stride, rows);
    }
}

#[inline(always)]
pub(super) unsafe fn by_tiles(shape: Shape, columns: &[Column], wide_stride: usize, rows: usize) {
    let Shape { direction, tile_rows, lookahead, prefetch_wide, .. } = shape;
    let (mut later, mut later_row) = lookahead
        .map_or((0, rows), |ahead| (ahead % columns.len(), ahead / columns.len() * tile_rows));
    for row in (0..rows).step_by(tile_rows) {
        let count = tile_rows.min(rows - row);
        let mut next_tile = columns[0].wide.wrapping_add((row + tile_rows) * wide_stride);
        for &Column { lane, wide, width } in columns {
            if later_row < rows {
                let Column { lane, width, .. } = columns[later];
                let start = lane.wrapping_add(later_row * width);
                (0..count * width)
                    .step_by(64)
                    .for_each(|at| runs::prefetch(start.wrapping_add(at)));
                later += 1;
                if later == columns.len() {
                    (later, later_row) = (0, later_row + tile_rows);
                }
            }
            if prefetch_wide && row + tile_rows < rows {
                let lines = (0..count * width).step_by(64).map(|at| next_tile.wrapping_add(at));
                match lookahead {
                    Some(_) => lines.for_each(|line| runs::prefetch_far(line)),
                    None => lines.for_each(|line| runs::prefetch(line)),
                }
                next_tile = next_tile.wrapping_add(count * width);
            }
            let in_lane = (lane.wrapping_add(row * width), width);
            let in_wide = (wide.wrapping_add(row * wide_stride), wide_stride);
            let ((src, src_stride), (dst, dst_stride)) = direction.orient(in_lane, in_wide);
            // SAFETY: these are `count` of the column's rows.
            unsafe { runs::by_length(Strided { src, src_stride, dst, dst_stride, count }, width) };
        }
    }
}
