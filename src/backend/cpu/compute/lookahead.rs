//! Prefetches the rows that an index will soon name, whichever bags they are in.
//!
//! A row of a large table also misses the TLB, and a prefetch that does holds up all that follows it
//! until the page is found. Only prefetches that lie close together find their pages at once. So where
//! a row takes many instructions, the first lines of rows further ahead are also prefetched in bursts.

use std::ops::Range;

use super::{band::Band, formats::Row};
use crate::prefetch::{self, L1, L2, LINE_BYTES};

/// How far ahead of their use whole rows are prefetched, in cache lines.
const NEAR_LINES: usize = 64;
const MIN_NEAR_ROWS: usize = 4;
const BURST_ROWS: usize = 8;
/// The hardware takes over within a longer row, once it has seen the start.
const MAX_ROW_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub struct Lookahead<'a> {
    bursts: bool,
    /// The index, from the entry that is prefetched whole while the first is read.
    later: &'a [u64],
    /// The first wanted byte of row 0, and the distance from there to the last.
    src: *const u8,
    last_byte: usize,
    src_stride: usize,
}

impl<'a> Lookahead<'a> {
    /// Prefetches what [`Lookahead::advance`] will be too late for, if it starts at entry `first`.
    #[inline(always)]
    pub fn start<R: Row>(
        band: &Band,
        columns: &Range<usize>,
        (index, first): (&'a [u64], usize),
        bursts: bool,
    ) -> Self {
        let (start, bytes) = (R::bytes(columns.start), R::bytes(columns.len()).min(MAX_ROW_BYTES));
        let end = match R::ENCODING {
            Some(encoding) => R::bytes(band.row_columns) + encoding.trailer_bytes() as usize,
            None => start + bytes,
        };
        let (src, src_stride) = (band.src.wrapping_add(start), band.src_stride);
        let all = Self { bursts, later: index, src, last_byte: end - start - 1, src_stride };
        let near_rows = (NEAR_LINES / (bytes / LINE_BYTES + 1)).max(MIN_NEAR_ROWS);
        if bursts {
            all.burst(first, near_rows + 3 * BURST_ROWS);
        }
        index[first..].iter().take(near_rows).for_each(|&row| all.whole(row, bytes));
        Self { later: index.get(near_rows..).unwrap_or_default(), ..all }
    }

    /// For each entry, before this many bytes of its row are read.
    #[inline(always)]
    pub fn advance(self, at: usize, bytes: usize) {
        if self.bursts && at.is_multiple_of(BURST_ROWS) {
            self.burst(at + 2 * BURST_ROWS, BURST_ROWS);
        }
        if let Some(&row) = self.later.get(at) {
            self.whole(row, bytes.min(MAX_ROW_BYTES));
        }
    }

    /// It wraps for a blank, which may still be prefetched.
    #[inline(always)]
    fn row(self, row: u64) -> *const u8 {
        self.src.wrapping_add((row as usize).wrapping_mul(self.src_stride))
    }

    #[inline(always)]
    fn burst(self, first: usize, rows: usize) {
        let some = self.later.get(first..).unwrap_or_default();
        match some.get(..rows) {
            Some(all) => all.iter().for_each(|&row| prefetch::line::<L2>(self.row(row))),
            None => some.iter().for_each(|&row| prefetch::line::<L2>(self.row(row))),
        }
    }

    #[inline(always)]
    fn whole(self, row: u64, bytes: usize) {
        prefetch::lines::<L1>(self.row(row), bytes);
        prefetch::line::<L1>(self.row(row).wrapping_add(self.last_byte));
    }
}
