//! Copies the columns of the same rows with AVX2: by byte shuffles, by short turns, by tiles or by rows.

use std::{arch::x86_64::*, ops::Range};

use super::tiles::blocks;
use crate::{
    backend::cpu::{
        columns::{self, Column, LONG_TURN, SHORT_TURN, Shape},
        runs::{self, Run, Walk},
        shuffles::{BLOCK, MAX_ROW_BYTES, Spot, Vector},
    },
    prefetch::{self, L1},
};

/// The shape must have been worked out for these columns.
pub unsafe fn columns(shape: &Shape, columns: &[Column], rows: usize) {
    // SAFETY: the caller vouches for the columns, and each routine gets the rows that it needs.
    unsafe {
        if !shape.shuffles.is_empty() && rows >= 2 * BLOCK {
            return shuffle(&shape.shuffles, columns, rows);
        }
        match shape.turn_rows.filter(|&turn_rows| rows >= turn_rows) {
            Some(SHORT_TURN) => join_by_turns::<SHORT_TURN>(shape, columns, rows),
            Some(LONG_TURN) => join_by_turns::<LONG_TURN>(shape, columns, rows),
            _ => by_tiles(shape, columns, rows),
        }
    }
}

#[target_feature(enable = "avx2")]
unsafe fn by_tiles(shape: &Shape, columns: &[Column], rows: usize) {
    // SAFETY: the caller vouches for the columns.
    unsafe { columns::by_tiles(shape, columns, rows) }
}

#[target_feature(enable = "avx2")]
pub unsafe fn join_by_rows(columns: &[Column], rows: usize) -> usize {
    // SAFETY: the caller vouches for the columns.
    unsafe { columns::join_by_rows(columns, rows) }
}

/// Joins `ROWS` rows of each column in turn, and so needs that many at least. It prefetches the
/// wide side alone. Turns this short pay only with a constant length, which leaves no loop in them.
#[target_feature(enable = "avx2")]
unsafe fn join_by_turns<const ROWS: usize>(shape: &Shape, columns: &[Column], rows: usize) {
    let wide_stride = shape.wide_stride;
    let ahead_bytes = (ROWS * wide_stride).max(2048);
    for row in blocks(0, rows, ROWS) {
        let mut later = columns[0].wide.wrapping_add(row * wide_stride + ahead_bytes);
        for &Column { lane, wide, width } in columns {
            prefetch::run::<L1>(later, ROWS * width, true);
            later = later.wrapping_add(ROWS * width);
            let (src, dst) = (lane.wrapping_add(row * width), wide.wrapping_add(row * wide_stride));
            // SAFETY: these are `ROWS` of the column's rows.
            unsafe { runs::by_length(Turn::<ROWS> { src, dst, dst_stride: wide_stride }, width) };
        }
    }
}

/// Runs that lie end to end in their source.
#[derive(Clone, Copy)]
struct Turn<const ROWS: usize> {
    src: *const u8,
    dst: *mut u8,
    dst_stride: usize,
}

impl<const ROWS: usize> Walk for Turn<ROWS> {
    const READS_ON: bool = true;

    #[inline(always)]
    unsafe fn each(self, bytes: usize, run: impl Run) {
        for at in 0..ROWS {
            // SAFETY: the caller vouches for each of the runs.
            unsafe {
                run.copy(self.src.add(at * bytes), self.dst.add(at * self.dst_stride), bytes)
            };
        }
    }
}

/// Moves rows two blocks at a time, and so needs that many at least. The columns must fill the wide
/// rows, and be those that the vectors were worked out for.
#[target_feature(enable = "avx2")]
unsafe fn shuffle(vectors: &[Vector], columns: &[Column], rows: usize) {
    /// Both sides of a tile stay in the first-level cache while every vector is written.
    const TILE_ROWS: usize = 512;
    let mut lines = [(columns[0].wide, vectors.len()); MAX_ROW_BYTES + 1];
    lines.iter_mut().zip(columns).for_each(|(line, each)| *line = (each.lane, each.width));
    for first in (0..rows).step_by(TILE_ROWS) {
        let end = rows.min(first + TILE_ROWS);
        for vector in vectors {
            // SAFETY: the tile is within `rows`, and ends two blocks or more from their start.
            unsafe {
                // A constant count lets the compiler keep the masks in registers.
                match vector.picks.len() {
                    2 => shuffle_tile(vector, 2, &lines, first..end),
                    3 => shuffle_tile(vector, 3, &lines, first..end),
                    4 => shuffle_tile(vector, 4, &lines, first..end),
                    picks => shuffle_tile(vector, picks, &lines, first..end),
                }
            }
        }
    }
}

/// Writes one vector of each block. `lines` gives each line's start, and its bytes in a row.
#[inline(always)]
unsafe fn shuffle_tile(
    vector: &Vector,
    picks: usize,
    lines: &[(*mut u8, usize)],
    tile: Range<usize>,
) {
    let place = |Spot { line, offset }| (lines[line].0.wrapping_add(offset), lines[line].1);
    let to = place(vector.to);
    // SAFETY: every spot starts 16 bytes of its line's block, and both blocks are within the rows.
    unsafe {
        let mut sources = [(to, _mm256_setzero_si256()); MAX_ROW_BYTES];
        for (source, pick) in sources.iter_mut().zip(&vector.picks[..picks]) {
            let mask = _mm_loadu_si128(pick.mask.as_ptr().cast());
            *source = (place(pick.from), _mm256_broadcastsi128_si256(mask));
        }
        for row in blocks(tile.start, tile.end, 2 * BLOCK) {
            let low = |(start, width): (*mut u8, usize)| start.add(row * width).cast::<__m128i>();
            // A block of a line is as many vectors as a row of it is bytes.
            let high = |place: (*mut u8, usize)| low(place).add(place.1);
            let mut bytes = _mm256_setzero_si256();
            for &(from, mask) in &sources[..picks] {
                let loaded = _mm256_loadu2_m128i(high(from), low(from));
                bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(loaded, mask));
            }
            _mm256_storeu2_m128i(high(to), low(to), bytes);
        }
    }
}
