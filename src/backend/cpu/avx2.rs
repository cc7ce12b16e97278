//! The copies that use AVX2. Each needs a processor that has it, and valid runs or columns.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, ops::Range, ptr};

use super::{
    Family,
    columns::{self, Column, Shape},
    runs::{self, Run, Walk},
    shuffles::{BLOCK, MAX_ROW_BYTES, Spot, Vector},
    transposes::blocks,
};

#[target_feature(enable = "avx2")]
pub unsafe fn copy(walk: impl Walk, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { runs::by_length(walk, bytes) }
}

#[target_feature(enable = "avx2")]
pub unsafe fn columns(shape: Shape, columns: &[Column], wide_stride: usize, rows: usize) {
    // SAFETY: the caller vouches for the columns.
    unsafe { columns::by_tiles(shape, columns, wide_stride, rows) }
}

/// Joins `ROWS` rows of each column in turn, and so needs that many at least. It asks ahead for the
/// wide side alone. Turns this short pay only with a constant length, which leaves no loop in them.
#[target_feature(enable = "avx2")]
pub unsafe fn join_by_turns<const ROWS: usize>(
    columns: &[Column],
    wide_stride: usize,
    rows: usize,
) {
    let ahead_bytes = (ROWS * wide_stride).max(2048);
    for row in blocks(0, rows, ROWS) {
        let mut later = columns[0].wide.wrapping_add(row * wide_stride + ahead_bytes);
        for &Column { lane, wide, width } in columns {
            runs::ask_for_lines(later, ROWS * width);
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

/// Copies runs of 64 bytes or more past the cache. [`fence`] must follow before anyone reads them.
#[target_feature(enable = "avx2")]
pub unsafe fn stream<W: Walk>(family: Family, walk: W, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe {
        match W::READS_ON && family == Family::SapphireRapids {
            true => walk.each(bytes, Streaming::<true>),
            false => walk.each(bytes, Streaming::<false>),
        }
    }
}

/// Copies runs of 64 bytes or more, for a processor on which that is faster than [`stream`].
#[target_feature(enable = "avx2")]
pub unsafe fn copy_asking_ahead<W: Walk>(walk: W, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { walk.each(bytes, AskingAhead { reads_on: W::READS_ON }) }
}

#[derive(Clone, Copy)]
struct AskingAhead {
    reads_on: bool,
}

impl Run for AskingAhead {
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        const AHEAD_BYTES: usize = 2048;
        for at in blocks(0, bytes, 64) {
            if self.reads_on || at + AHEAD_BYTES < bytes {
                runs::prefetch(src.wrapping_add(at + AHEAD_BYTES));
            }
            runs::prefetch(dst.wrapping_add(at + AHEAD_BYTES));
            // SAFETY: every block is within the run.
            unsafe { ptr::copy_nonoverlapping(src.add(at), dst.add(at), 64) };
        }
    }
}

/// Orders streaming stores before whatever this thread does next.
pub fn fence() {
    // SAFETY: every x86-64 has the instruction.
    unsafe { _mm_sfence() }
}

/// With `ASKS`, it asks for its source a page ahead, which the hardware does not.
#[derive(Clone, Copy)]
struct Streaming<const ASKS: bool>;

impl<const ASKS: bool> Run for Streaming<ASKS> {
    /// Streams the whole cache lines, and stores the partial ones at either end as usual.
    #[inline(always)]
    unsafe fn copy(self, src: *const u8, dst: *mut u8, bytes: usize) {
        let head = dst.addr().wrapping_neg() % 64;
        let end = head + (bytes - head) / 64 * 64;
        // SAFETY: the three stretches make up the run, and the middle one is aligned.
        unsafe {
            if head > 0 {
                ptr::copy_nonoverlapping(src, dst, head);
            }
            for at in (head..end).step_by(64) {
                if ASKS {
                    runs::prefetch_far(src.wrapping_add(at + 4096));
                }
                let low = _mm256_loadu_si256(src.add(at).cast());
                let high = _mm256_loadu_si256(src.add(at + 32).cast());
                _mm256_stream_si256(dst.add(at).cast(), low);
                _mm256_stream_si256(dst.add(at + 32).cast(), high);
            }
            if end < bytes {
                ptr::copy_nonoverlapping(src.add(end), dst.add(end), bytes - end);
            }
        }
    }
}

/// Moves rows two blocks at a time, and so needs that many at least. The columns must fill the wide
/// rows, and be those that the vectors were worked out for.
#[target_feature(enable = "avx2")]
pub unsafe fn shuffle(vectors: &[Vector], columns: &[Column], rows: usize) {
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
