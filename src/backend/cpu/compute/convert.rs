//! Converts rows: consecutive ones, or those that an index names.

use std::slice;

use super::{
    band::{Band, Routine},
    formats::{Row, store},
    lanes::Lanes,
};
use crate::{
    plan::BLANK,
    prefetch::{L2, LINE_BYTES},
    tensor::{Dtype, convert},
};

/// How far ahead of their converting an index's rows are prefetched, in cache lines.
const PREFETCH_LINES: usize = 96;
/// The hardware takes over within a longer row, once it has seen the start.
const MAX_PREFETCHED_BYTES: usize = 1024;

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

    #[inline(always)]
    unsafe fn run<V: Lanes, R: Row>(&self) {
        let (band, index) = (&self.band, self.index.unwrap_or_default());
        let (conversion, columns) = (band.conversion, band.columns.clone());
        let (start, trailer) = (R::bytes(columns.start), R::bytes(band.row_columns));
        let wanted = R::bytes(columns.len()).min(MAX_PREFETCHED_BYTES);
        let ahead = PREFETCH_LINES / (wanted / LINE_BYTES + 1);
        for &row in index.iter().take(ahead) {
            R::prefetch::<L2>(band.src_row(row), start, wanted, trailer);
        }
        for row in 0..self.rows {
            if let Some(&later) = index.get(row + ahead) {
                R::prefetch::<L2>(band.src_row(later), start, wanted, trailer);
            }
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
                    store(conversion, R::values(src, column, affine), dst, column);
                }
            }
        }
    }
}
