//! The routines that use AVX2. Each needs a processor that has it, and valid runs or a valid grid.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, ops::Range, ptr, sync::OnceLock};

use super::{
    columns::{self, Column, Shape},
    runs::{self, Run, Walk},
    shuffles::{BLOCK, MAX_ROW_BYTES, Spot, Vector},
    weave::{Grid, Lanes},
};
use crate::plan::Direction;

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

/// Copies runs of 64 bytes or more past the cache. [`fence`] must follow before anyone reads them.
#[target_feature(enable = "avx2")]
pub unsafe fn stream(walk: impl Walk, bytes: usize) {
    // SAFETY: the caller vouches for the runs.
    unsafe { walk.each(bytes, Streaming) }
}

/// Orders streaming stores before whatever this thread does next.
pub fn fence() {
    // SAFETY: every x86-64 has the instruction.
    unsafe { _mm_sfence() }
}

#[derive(Clone, Copy)]
struct Streaming;

impl Run for Streaming {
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

/// Moves the grid with vector shuffles, or returns false if its shape does not suit them.
///
/// Both routines hold 32 bytes of a lane in a vector. Its halves belong to two groups of wide
/// rows, and never mix, since AVX2 shuffles only within halves.
#[target_feature(enable = "avx2")]
pub unsafe fn transpose(grid: Grid<impl Lanes>) -> bool {
    let row_bytes = grid.lane_count * grid.width;
    if !matches!(grid.width, 1 | 2 | 4 | 8) || grid.rows * grid.width < 32 {
        return false;
    }
    // SAFETY: each routine's conditions on the shape are checked here.
    unsafe {
        match (grid.width, grid.lane_count) {
            (1, 16..) => by_squares::<1, 16>(grid),
            (2, 8..) => by_squares::<2, 8>(grid),
            (4, 4..) => by_squares::<4, 4>(grid),
            (8, 2..) => by_squares::<8, 2>(grid),
            _ if row_bytes != grid.wide_stride => return false,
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

/// The starts of blocks that cover `first..end`. The last steps back to stay within `0..end`,
/// and so writes some bytes a second time, with the same values.
#[inline(always)]
fn blocks(first: usize, end: usize, block: usize) -> impl Iterator<Item = usize> {
    (0..(end - first).div_ceil(block)).map(move |at| (first + at * block).min(end - block))
}

/// Transposes squares of `N` by `N` elements of `W` bytes, two at a time, where `N * W` is 16.
/// Needs `N` lanes and `2N` rows at least.
#[inline(always)]
unsafe fn by_squares<const W: usize, const N: usize>(grid: Grid<impl Lanes>) {
    let (tile_rows, rows_ahead) = (grid.tile_rows(), grid.rows_ahead());
    let stride = grid.wide_stride;
    for first_row in (0..grid.rows).step_by(tile_rows) {
        let end_row = grid.rows.min(first_row + tile_rows);
        for lane in blocks(0, grid.lane_count, N) {
            grid.prefetch(lane..lane + N, first_row + rows_ahead, tile_rows);
            let lanes: [*mut u8; N] = std::array::from_fn(|at| grid.in_lane(lane + at, 0));
            for row in blocks(first_row, end_row, 2 * N) {
                let wide = grid.in_wide(lane, row);
                // SAFETY: lanes `lane..lane + N` and rows `row..row + 2N` are within the grid.
                unsafe {
                    let mut square = [_mm256_setzero_si256(); N];
                    for (at, vector) in square.iter_mut().enumerate() {
                        *vector = match grid.direction {
                            Direction::Join => _mm256_loadu_si256(lanes[at].add(row * W).cast()),
                            Direction::Split => _mm256_loadu2_m128i(
                                wide.add((at + N) * stride).cast(),
                                wide.add(at * stride).cast(),
                            ),
                        };
                    }
                    for (at, vector) in transposed::<W, N>(square).into_iter().enumerate() {
                        match grid.direction {
                            Direction::Join => _mm256_storeu2_m128i(
                                wide.add((at + N) * stride).cast(),
                                wide.add(at * stride).cast(),
                                vector,
                            ),
                            Direction::Split => {
                                _mm256_storeu_si256(lanes[at].add(row * W).cast(), vector)
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Zipping the first half of the vectors with the second, log2(N) times, transposes them.
#[inline(always)]
unsafe fn transposed<const W: usize, const N: usize>(mut square: [__m256i; N]) -> [__m256i; N] {
    for _ in 0..N.ilog2() {
        let before = square;
        for at in 0..N / 2 {
            let (a, b) = (before[at], before[at + N / 2]);
            // SAFETY: the caller vouches for AVX2.
            (square[2 * at], square[2 * at + 1]) = unsafe {
                match W {
                    1 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
                    2 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                    4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                    _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
                }
            };
        }
    }
    square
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
            let mut loaded = [std::mem::MaybeUninit::uninit(); 16];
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
                    vector = _mm256_or_si256(
                        vector,
                        _mm256_shuffle_epi8(loaded[from].assume_init(), mask),
                    );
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
