//! Pools bags: reads their members' rows, reduces them in registers, and writes each result once.
//!
//! A bag is done in blocks of up to eight vectors of columns. While a member is read, the same columns
//! of a later one are prefetched, whichever bag that is in. No width needs a partial vector, since
//! the last one overlaps its neighbour.

use std::ops::Range;

use super::{
    band::{Band, Routine},
    formats::{Row, store},
    lanes::Lanes,
};
use crate::{
    plan::{BLANK, Combine, Divisor, Reduction},
    prefetch::{self, FOR_WRITE, L1, LINE_BYTES},
};

const BLOCK_VECTORS: usize = 8;
/// How far ahead of their use members are prefetched, in cache lines.
const PREFETCH_LINES: usize = 96;
const MIN_MEMBERS_AHEAD: usize = 4;
/// How far ahead of its writing a bag's row is prefetched.
const BAGS_AHEAD: usize = 4;

pub struct Reduce<'a> {
    pub band: Band,
    pub reduction: Reduction,
    /// Where each bag starts among the members, and where the last ends.
    pub offsets: &'a [u64],
    pub members: &'a [u64],
    pub weights: Option<&'a [f32]>,
}

/// Neighbouring vectors of columns.
#[derive(Clone, Copy)]
struct Block {
    first_column: usize,
    /// Where the last vector starts.
    last_column: usize,
}

impl Block {
    #[inline(always)]
    fn column<V: Lanes>(self, vector: usize, vectors: usize) -> usize {
        if vector + 1 == vectors { self.last_column } else { self.first_column + vector * V::COUNT }
    }
}

/// [`Combine`], as a constant for the compiler to specialise on.
const ADD: u8 = 0;
const FMA: u8 = 1;
const MAX: u8 = 2;

impl Routine for Reduce<'_> {
    fn band(&self) -> &Band {
        &self.band
    }

    #[inline(always)]
    unsafe fn run<V: Lanes, R: Row>(&self) {
        // SAFETY: the caller vouches for the band.
        unsafe {
            match self.reduction.combine {
                Combine::Add => self.bags::<V, R, ADD>(),
                Combine::Fma => self.bags::<V, R, FMA>(),
                Combine::Max => self.bags::<V, R, MAX>(),
            }
        }
    }
}

impl Reduce<'_> {
    #[inline(always)]
    unsafe fn bags<V: Lanes, R: Row, const COMBINE: u8>(&self) {
        let (band, columns, dst_bytes) = (&self.band, &self.band.columns, self.band.dst_bytes());
        let (start, bytes) = (R::bytes(columns.start), R::bytes(columns.len()));
        let ahead = (PREFETCH_LINES / (bytes / LINE_BYTES + 1)).max(MIN_MEMBERS_AHEAD);
        for &row in self.members[self.offsets[0] as usize..].iter().take(ahead) {
            let wanted = bytes.min(PREFETCH_LINES / MIN_MEMBERS_AHEAD * LINE_BYTES);
            R::prefetch::<L1>(band.src_row(row), start, wanted, R::bytes(band.row_columns));
        }
        // SAFETY: every block lies within the band's columns, and the bags are its rows.
        unsafe {
            let mut pooled = [V::splat(0.0); BLOCK_VECTORS];
            for (row, ends) in self.offsets.windows(2).enumerate() {
                let bag = ends[0] as usize..ends[1] as usize;
                if bag.is_empty() {
                    band.fill_row(row);
                    continue;
                }
                let later = band.dst_row(row + BAGS_AHEAD).wrapping_add(dst_bytes.start);
                prefetch::run::<FOR_WRITE>(later, dst_bytes.len().min(1024), false);
                for first_column in columns.clone().step_by(BLOCK_VECTORS * V::COUNT) {
                    let end = columns.end.min(first_column + BLOCK_VECTORS * V::COUNT);
                    let block = Block { first_column, last_column: end - V::COUNT };
                    let (vectors, members) = ((end - first_column).div_ceil(V::COUNT), bag.clone());
                    match vectors {
                        1 => self.pool::<V, R, COMBINE, 1>(members, block, ahead, &mut pooled),
                        2 => self.pool::<V, R, COMBINE, 2>(members, block, ahead, &mut pooled),
                        3 => self.pool::<V, R, COMBINE, 3>(members, block, ahead, &mut pooled),
                        4 => self.pool::<V, R, COMBINE, 4>(members, block, ahead, &mut pooled),
                        5 => self.pool::<V, R, COMBINE, 5>(members, block, ahead, &mut pooled),
                        6 => self.pool::<V, R, COMBINE, 6>(members, block, ahead, &mut pooled),
                        7 => self.pool::<V, R, COMBINE, 7>(members, block, ahead, &mut pooled),
                        _ => self.pool::<V, R, COMBINE, 8>(members, block, ahead, &mut pooled),
                    }
                    self.finish(&pooled[..vectors], bag.len(), block, band.dst_row(row));
                }
            }
        }
    }

    /// Reduces one block of `N` vectors over a bag that is not empty.
    #[inline(always)]
    unsafe fn pool<V: Lanes, R: Row, const COMBINE: u8, const N: usize>(
        &self,
        bag: Range<usize>,
        block: Block,
        ahead: usize,
        pooled: &mut [V; BLOCK_VECTORS],
    ) {
        let (band, members) = (&self.band, self.members);
        let (start, trailer) = (R::bytes(block.first_column), R::bytes(band.row_columns));
        // SAFETY: the caller vouches for the block's columns in every member that is not blank.
        unsafe {
            let zero = V::splat(0.0);
            let mut sums = [zero; N];
            for (at, &member) in bag.clone().zip(&members[bag.clone()]) {
                if let Some(&later) = members.get(at + ahead) {
                    R::prefetch::<L1>(band.src_row(later), start, R::bytes(N * V::COUNT), trailer);
                }
                let weight = match self.weights {
                    Some(weights) if COMBINE == FMA => V::splat(weights[at]),
                    _ => V::splat(1.0),
                };
                let is_first = at == bag.start;
                if member == BLANK {
                    for sum in &mut sums {
                        *sum = combine::<V, COMBINE>(*sum, zero, weight, is_first);
                    }
                    continue;
                }
                let row = band.src_row(member);
                let [scale, bias] = R::scale_and_bias::<V>(row, trailer);
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let column = block.column::<V>(vector, N);
                    *sum = if COMBINE == FMA && R::ENCODING.is_some() {
                        weight.mul(scale).fma(R::load(row, column), sum.add(weight.mul(bias)))
                    } else {
                        let values = R::values(row, column, [scale, bias]);
                        combine::<V, COMBINE>(*sum, values, weight, is_first)
                    };
                }
            }
            pooled[..N].copy_from_slice(&sums);
        }
    }

    #[inline(always)]
    unsafe fn finish<V: Lanes>(&self, pooled: &[V], count: usize, block: Block, row: *mut u8) {
        let divisor = match self.reduction.divisor {
            Divisor::One => None,
            Divisor::Count => Some(count as f32),
            Divisor::RootOfCount => Some((count as f32).sqrt()),
        };
        for (vector, &sum) in pooled.iter().enumerate() {
            // SAFETY: the caller vouches for the block's columns in this row.
            unsafe {
                let result = if let Some(by) = divisor { sum.div(V::splat(by)) } else { sum };
                store(self.band.conversion, result, row, block.column::<V>(vector, pooled.len()));
            }
        }
    }
}

#[inline(always)]
unsafe fn combine<V: Lanes, const COMBINE: u8>(sum: V, values: V, weight: V, is_first: bool) -> V {
    // SAFETY: the caller vouches for the processor.
    unsafe {
        match COMBINE {
            ADD => sum.add(values),
            FMA => weight.fma(values, sum),
            _ if is_first => values,
            _ => values.max(sum),
        }
    }
}
