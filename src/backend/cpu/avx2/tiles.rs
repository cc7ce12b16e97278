//! The parts that the tiled routines share: their sizes of tile, and the transposition of a square.

use std::{arch::x86_64::*, ptr};

use crate::{
    backend::cpu::{
        grid::{Grid, Lanes},
        isa::Isa,
    },
    plan::Direction,
    prefetch::LINE_BYTES,
};

/// The hardware follows this many lanes by itself, if each turn takes one line of them.
pub const FOLLOWED_LANES: usize = 16;

/// The starts of blocks that cover `first..end`. The last steps back to stay within `0..end`,
/// and so writes some bytes a second time, with the same values.
#[inline(always)]
pub fn blocks(first: usize, end: usize, block: usize) -> impl Iterator<Item = usize> {
    (0..(end - first).div_ceil(block)).map(move |at| (first + at * block).min(end - block))
}

/// The rows of a tile that takes a cache line of each lane. Wide elements get several lines, or else
/// lanes that share their cache sets would evict what was prefetched.
pub const fn line_rows(width: usize) -> usize {
    match width {
        ..4 => LINE_BYTES / width,
        4..32 => 16,
        _ => 512 / width,
    }
}

/// Whether a few lanes fill the wide rows and need no shuffles, as blocks of channels do.
#[inline(always)]
pub fn is_few_blocks(grid: &Grid<impl Lanes>) -> bool {
    grid.width >= 32 && grid.lane_count <= FOLLOWED_LANES && grid.is_packed()
}

#[inline(always)]
pub fn can_stream_wide_rows(isa: Isa, grid: &Grid<impl Lanes>) -> bool {
    isa.profile().streaming_stores && (grid.wide.addr() | grid.wide_stride).is_multiple_of(32)
}

/// Moves 32 bytes of each of `N` lanes, as two squares of `N` by `N` elements, or one wider element.
#[inline(always)]
pub unsafe fn block<const W: usize, const N: usize>(
    &Grid { direction, wide_stride, .. }: &Grid<impl Lanes>,
    in_lane: impl Fn(usize) -> *mut u8,
    wide: *mut u8,
) {
    let row = |at: usize| wide.wrapping_add(at * wide_stride).cast::<__m128i>();
    // SAFETY: the caller vouches for AVX2, and for these bytes on both sides.
    unsafe {
        if W >= 32 {
            let (src, dst) = direction.orient(in_lane(0), wide);
            return ptr::copy_nonoverlapping(src, dst, W);
        }
        let mut square = [_mm256_setzero_si256(); N];
        for (at, vector) in square.iter_mut().enumerate() {
            *vector = match direction {
                Direction::Join => _mm256_loadu_si256(in_lane(at).cast()),
                Direction::Split => _mm256_loadu2_m128i(row(at + N), row(at)),
            };
        }
        for (at, vector) in transposed::<W, N>(square).into_iter().enumerate() {
            match direction {
                Direction::Join => _mm256_storeu2_m128i(row(at + N), row(at), vector),
                Direction::Split => _mm256_storeu_si256(in_lane(at).cast(), vector),
            }
        }
    }
}

/// Zipping the first half of the vectors with the second, log2(N) times, transposes them.
#[inline(always)]
pub unsafe fn transposed<const W: usize, const N: usize>(mut square: [__m256i; N]) -> [__m256i; N] {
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
