//! Converts rows: consecutive ones, or those that an index names.

use std::slice;

use super::{
    band::{Band, Routine},
    formats::{Row, store},
    lanes::Lanes,
    lookahead::Lookahead,
};
use crate::{
    plan::BLANK,
    tensor::{Dtype, convert},
};

pub struct Convert<'a> {
    pub band: Band,
    pub rows: usize,
    /// The source of each row. Without it they are the band's rows in turn.
    pub index: Option<&'a [u64]>,
}

impl Convert<'_> {
    #[inline(always)]
    fn source_of(&self, row: usize) -> u64 {
        self.index.map_or(row as u64, |index| index[row])
    }

    /// For a source that float32 lanes cannot hold. The band's rows must be valid.
    pub unsafe fn run_without_lanes(&self, from: Dtype) {
        let (band, size) = (&self.band, from.bytes() as usize);
        let (columns, bytes) = (&band.columns, band.dst_bytes());
        for row in 0..self.rows {
            // SAFETY: these are the band's columns of one row on each side, which do not overlap.
            unsafe {
                match self.source_of(row) {
                    BLANK => band.fill_row(row),
                    source => {
                        let src = band.src_row(source).add(columns.start * size);
                        let dst = band.dst_row(row).add(bytes.start);
                        let source = slice::from_raw_parts(src, columns.len() * size);
                        let target = slice::from_raw_parts_mut(dst, bytes.len());
                        convert(from, source, band.conversion.to, target);
                    }
                }
            }
        }
    }
}

impl Routine for Convert<'_> {
    fn band(&self) -> &Band {
        &self.band
    }

    unsafe fn run<V: Lanes, R: Row>(&self) {
        // SAFETY: the caller vouches for the processor and the band.
        unsafe {
            V::compiled(
                #[inline(always)]
                || self.each_row::<V, R>(),
            )
        }
    }
}

impl Convert<'_> {
    #[inline(always)]
    unsafe fn each_row<V: Lanes, R: Row>(&self) {
        let (band, index) = (&self.band, self.index.unwrap_or_default());
        let (conversion, columns) = (band.conversion, band.columns.clone());
        let (lookahead, trailer) =
            (Lookahead::start::<R>(band, &columns, (index, 0), true), R::bytes(band.row_columns));
        for row in 0..self.rows {
            lookahead.advance(row, R::bytes(columns.len()));
            // SAFETY: every vector lies within the band's columns. The last may overlap the one before.
            unsafe {
                let (src, dst) = match self.source_of(row) {
                    BLANK => {
                        band.fill_row(row);
                        continue;
                    }
                    source => (band.src_row(source), band.dst_row(row)),
                };
                let (affine, last) = (R::scale_and_bias::<V>(src, trailer), columns.end - V::COUNT);
                for column in columns.clone().step_by(V::COUNT) {
                    let column = column.min(last);
                    store(
                        conversion,
                        &mut [R::values(R::load(src, column, 0), affine)],
                        dst,
                        column,
                        column,
                    );
                }
            }
        }
    }
}
