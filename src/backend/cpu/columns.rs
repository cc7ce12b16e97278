//! Copies the columns of the same rows, tile by tile, prefetching as it goes.
//!
//! Most hardware cannot follow dozens of lanes at once, nor a wide side that is written a column at a
//! time. So each column's turn also prefetches a later column's lane, and its share of the next
//! tile's wide rows.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{Ordering, compiler_fence},
};

use super::{
    runs::{self, Strided},
    shuffles::Vector,
};
use crate::{
    plan::Direction,
    prefetch::{self, L1, L2},
};

/// How many rows of a column are joined in one turn: few, unless that would be only a few bytes.
pub const SHORT_TURN: usize = 4;
pub const LONG_TURN: usize = 16;

/// How a pass of plain columns is walked.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 reads some"))]
pub struct Shape {
    pub direction: Direction,
    pub wide_stride: usize,
    pub tile_rows: usize,
    /// How many columns ahead a lane is prefetched. A few lanes are left to the hardware, and their
    /// tiles are so small that the next one is wanted in the first-level cache.
    pub lookahead: Option<usize>,
    /// Whether two tiles of wide rows fit the second-level cache.
    pub prefetch_wide: bool,
    /// Set for a join whose lanes, however many, are left to the hardware.
    pub turn_rows: Option<usize>,
    /// Empty unless the columns fill rows short enough for byte shuffles.
    pub shuffles: Vec<Vector>,
}

/// One move's first row.
#[derive(Clone, Copy)]
pub struct Column {
    pub lane: *mut u8,
    pub wide: *mut u8,
    pub width: usize,
}

/// Every column's `rows` runs must be valid: end to end in its lane, and `wide_stride` apart.
#[inline(always)]
pub unsafe fn by_tiles(shape: &Shape, columns: &[Column], rows: usize) {
    let Shape { direction, wide_stride, tile_rows, lookahead, prefetch_wide, .. } = *shape;
    let (mut later, mut later_row) = lookahead
        .map_or((0, rows), |ahead| (ahead % columns.len(), ahead / columns.len() * tile_rows));
    for row in (0..rows).step_by(tile_rows) {
        let count = tile_rows.min(rows - row);
        let mut next_tile = columns[0].wide.wrapping_add((row + tile_rows) * wide_stride);
        for &Column { lane, wide, width } in columns {
            if later_row < rows {
                let Column { lane, width, .. } = columns[later];
                prefetch::lines::<L1>(lane.wrapping_add(later_row * width), count * width);
                later += 1;
                if later == columns.len() {
                    (later, later_row) = (0, later_row + tile_rows);
                }
            }
            if prefetch_wide && row + tile_rows < rows {
                match lookahead {
                    Some(_) => prefetch::lines::<L2>(next_tile, count * width),
                    None => prefetch::lines::<L1>(next_tile, count * width),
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

/// The size of the blocks that [`join_by_rows`] copies.
const ROW_BLOCK_BYTES: usize = 32;

/// Joins columns that fill their wide rows, in the order of those rows' bytes, and returns how many
/// rows it has done. The others must be written afterwards.
///
/// Runs are copied in whole blocks, which leaves no branch on their lengths but the loop's. A run's
/// last block spills into the next, which then overwrites that. So it stops while the rows that are
/// left still hold a block of every lane.
#[inline(always)]
pub unsafe fn join_by_rows(columns: &[Column], rows: usize) -> usize {
    let wide_stride: usize = columns.iter().map(|column| column.width).sum();
    let narrowest = columns.iter().map(|column| column.width).min().unwrap_or(1);
    let done = rows.saturating_sub(ROW_BLOCK_BYTES.div_ceil(narrowest));
    for row in 0..done {
        for &Column { lane, wide, width } in columns {
            let (src, dst) = (lane.wrapping_add(row * width), wide.wrapping_add(row * wide_stride));
            let mut at = 0;
            while at < width {
                // SAFETY: the block starts within the run, and so ends within the rows that are left.
                unsafe { ptr::copy_nonoverlapping(src.add(at), dst.add(at), ROW_BLOCK_BYTES) };
                // Without this the compiler turns the loop into a library call.
                compiler_fence(Ordering::SeqCst);
                at += ROW_BLOCK_BYTES;
            }
        }
    }
    done
}
