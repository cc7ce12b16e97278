//! Pools bags: reads their members' rows, reduces them, and writes each result once.
//!
//! The sums of up to sixteen vectors of columns stay in registers, and those of a wider row in the
//! first-level cache. No width needs a partial vector, since the last one overlaps its neighbour.
//!
//! Instructions count here although memory is the limit: the fewer lie between two members, the
//! more of their misses the processor has in flight at once.

use std::{array::from_fn, ops::Range, slice};

use super::{
    band::{Band, Routine},
    formats::{Row, store},
    lanes::Lanes,
    lookahead::Lookahead,
};
use crate::{
    plan::{BLANK, Combine, Divisor, Reduction},
    tensor::Dtype,
};

/// A row of more vectors than this is done in several blocks, each over all the bags.
const BLOCK_VECTORS: usize = 64;

pub struct Reduce<'a> {
    pub band: Band,
    pub reduction: Reduction,
    /// Where each bag starts among the members, and where the last ends.
    pub offsets: &'a [u64],
    pub members: &'a [u64],
    pub weights: Option<&'a [f32]>,
}

/// [`Combine`], as a constant for the compiler to specialise on.
const ADD: u8 = 0;
const FMA: u8 = 1;
const MAX: u8 = 2;

impl Routine for Reduce<'_> {
    fn band(&self) -> &Band {
        &self.band
    }

    unsafe fn run<V: Lanes, R: Row>(&self) {
        let columns = &self.band.columns;
        for first in columns.clone().step_by(BLOCK_VECTORS * V::COUNT) {
            let block = first..columns.end.min(first + BLOCK_VECTORS * V::COUNT);
            // SAFETY: these are some of the band's columns, and the band is a vector wide at least.
            unsafe {
                match self.reduction.combine {
                    Combine::Add => self.by_vectors::<V, R, ADD>(block),
                    Combine::Fma => self.by_vectors::<V, R, FMA>(block),
                    Combine::Max => self.by_vectors::<V, R, MAX>(block),
                }
            }
        }
    }
}

impl Reduce<'_> {
    /// A constant count of vectors lets the compiler keep the sums in registers.
    unsafe fn by_vectors<V: Lanes, R: Row, const COMBINE: u8>(&self, block: Range<usize>) {
        let vectors = block.len().div_ceil(V::COUNT);
        macro_rules! pool {
            ($room:expr, $vectors:expr) => {
                V::compiled(
                    #[inline(always)]
                    || self.pool::<V, R, COMBINE, { $room }>(block, $vectors),
                )
            };
        }
        // SAFETY: the caller vouches for the block, and each arm has room for its vectors.
        unsafe {
            match vectors {
                1 => pool!(1, 1),
                2 => pool!(2, 2),
                3 => pool!(3, 3),
                _ if V::COUNT <= 4 => pool!(BLOCK_VECTORS, vectors),
                4 => pool!(4, 4),
                5 => pool!(5, 5),
                6 => pool!(6, 6),
                7 => pool!(7, 7),
                8 => pool!(8, 8),
                9..=12 => pool!(12, 12),
                13..=16 => pool!(16, 16),
                _ => pool!(BLOCK_VECTORS, vectors),
            }
        }
    }

    #[inline(always)]
    unsafe fn pool<V: Lanes, R: Row, const COMBINE: u8, const ROOM: usize>(
        &self,
        block: Range<usize>,
        vectors: usize,
    ) {
        let &Self { ref band, reduction, offsets, members, weights } = self;
        let (src, src_stride, trailer) = (band.src, band.src_stride, R::bytes(band.row_columns));
        let (first, last) = (block.start, block.end - V::COUNT);
        // Where the last vector starts, or the last four if some may be surplus and so repeat it.
        let tail: [usize; 4] =
            from_fn(|at| (first + (vectors + at).saturating_sub(4) * V::COUNT).min(last));
        let tail = &tail[if matches!(ROOM, 12 | 16) { 0 } else { 3 }..];
        let takes_long = ROOM > 8 || (R::ENCODING.is_some() && ROOM >= 6);
        let lookahead =
            Lookahead::start::<R>(band, &block, (members, offsets[0] as usize), takes_long);
        let is_plain = (reduction.divisor, band.conversion.via, band.conversion.to)
            == (Divisor::One, None, Dtype::Float32);
        // SAFETY: the block lies within the band's columns, the bags are its rows, and every member
        // that is not blank is a row of its source.
        unsafe {
            let mut room = [V::splat(0.0); ROOM];
            let sums = &mut room[..vectors];
            for (row, ends) in offsets.windows(2).enumerate() {
                let (bag, dst) = (ends[0] as usize..ends[1] as usize, band.dst_row(row));
                if bag.is_empty() {
                    band.fill_row(row);
                    continue;
                }
                sums.fill(V::splat(0.0));
                for (at, &member) in bag.clone().zip(&members[bag.clone()]) {
                    lookahead.advance(at, R::bytes((vectors + 1 - tail.len()) * V::COUNT));
                    let weight = match weights {
                        Some(weights) if COMBINE == FMA => V::splat(weights[at]),
                        _ => V::splat(1.0),
                    };
                    let is_first = at == bag.start;
                    if member == BLANK {
                        for sum in &mut *sums {
                            *sum = combine::<V, COMBINE>(*sum, V::splat(0.0), weight, is_first);
                        }
                        continue;
                    }
                    let row = src.add(member as usize * src_stride);
                    let affine = R::scale_and_bias::<V>(row, trailer);
                    Member { row, affine, weight, is_first }
                        .add_to::<R, COMBINE>(sums, first, tail);
                }
                if is_plain {
                    for (vector, sum) in sums.iter().enumerate() {
                        let column = match vector.checked_sub(vectors - tail.len()) {
                            Some(at) => tail[at],
                            None => first + vector * V::COUNT,
                        };
                        sum.quieted().store_f32(dst.add(4 * column));
                    }
                } else if ROOM == BLOCK_VECTORS {
                    self.finish(sums, bag.len(), dst, (first, last));
                } else {
                    // A copy, since sums whose address is passed on could not stay in registers.
                    let mut copy = [V::splat(0.0); ROOM];
                    copy.copy_from_slice(sums);
                    self.finish(&mut copy, bag.len(), dst, (first, last));
                }
            }
        }
    }

    /// Divides, rounds and writes the sums of a bag of `count` members.
    #[inline(always)]
    unsafe fn finish<V: Lanes>(
        &self,
        sums: &mut [V],
        count: usize,
        row: *mut u8,
        (first, last): (usize, usize),
    ) {
        let (count, divisor) = (count as f32, self.reduction.divisor);
        // SAFETY: the caller vouches for the processor, and for the columns in this row.
        unsafe {
            V::compiled(
                #[inline(always)]
                || {
                    if divisor != Divisor::One {
                        let by =
                            V::splat(if divisor == Divisor::Count { count } else { count.sqrt() });
                        for sum in &mut *sums {
                            *sum = sum.div(by);
                        }
                    }
                    store(self.band.conversion, sums, row, first, last);
                },
            )
        }
    }
}

/// One row of a bag. The methods need it to have the columns that they are given.
#[derive(Clone, Copy)]
struct Member<V> {
    row: *const u8,
    /// Its scale and bias.
    affine: [V; 2],
    weight: V,
    is_first: bool,
}

impl<V: Lanes> Member<V> {
    /// Combines the sums with its vectors: side by side from column `first`, and then those at `tail`.
    #[inline(always)]
    unsafe fn add_to<R: Row, const COMBINE: u8>(
        self,
        sums: &mut [V],
        mut first: usize,
        tail: &[usize],
    ) {
        let (others, last_sums) = sums.split_at_mut(sums.len() - tail.len());
        let (fours, rest) = others.as_chunks_mut::<4>();
        // SAFETY: the caller vouches for the columns.
        unsafe {
            for four in fours {
                self.add_from::<R, COMBINE>(four, first);
                first += 4 * V::COUNT;
            }
            self.add_from::<R, COMBINE>(rest, first);
            for (sum, &column) in last_sums.iter_mut().zip(tail) {
                self.add_from::<R, COMBINE>(slice::from_mut(sum), column);
            }
        }
    }

    #[inline(always)]
    unsafe fn add_from<R: Row, const COMBINE: u8>(self, sums: &mut [V], first: usize) {
        let Self { row, affine: [scale, bias], weight, is_first } = self;
        for (vector, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the columns.
            *sum = unsafe {
                let loaded = R::load(row, first, vector);
                match COMBINE == FMA && R::ENCODING.is_some() {
                    true => weight.mul(scale).fma(loaded, sum.add(weight.mul(bias))),
                    false => combine::<V, COMBINE>(
                        *sum,
                        R::values(loaded, [scale, bias]),
                        weight,
                        is_first,
                    ),
                }
            };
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
