//! The columns that one call of a computing routine reads and writes.

use std::ops::Range;

use super::{formats::Row, lanes::Lanes};
use crate::{
    backend::cpu::runs,
    plan::{Conversion, Fill},
};

/// Some columns of evenly spaced rows, on both sides.
pub struct Band {
    pub conversion: Conversion,
    pub src: *const u8,
    pub src_stride: usize,
    pub dst: *mut u8,
    pub dst_stride: usize,
    /// Of a whole row, after which a quantised one has its scale.
    pub row_columns: usize,
    /// The ones to do. They start at a multiple of 64.
    pub columns: Range<usize>,
    pub fill: Fill,
}

/// Work on a band, written once for any lanes and any format of row.
pub trait Routine {
    fn band(&self) -> &Band;

    /// The band must be as wide as the lanes, and its source in that format.
    unsafe fn run<V: Lanes, R: Row>(&self);
}

impl Band {
    #[inline(always)]
    pub fn src_row(&self, row: u64) -> *const u8 {
        self.src.wrapping_add(row as usize * self.src_stride)
    }

    #[inline(always)]
    pub fn dst_row(&self, row: usize) -> *mut u8 {
        self.dst.wrapping_add(row * self.dst_stride)
    }

    /// Where its columns lie in a destination row.
    #[inline(always)]
    pub fn dst_bytes(&self) -> Range<usize> {
        let size = self.conversion.to.bytes() as usize;
        self.columns.start * size..self.columns.end * size
    }

    /// The row must be one of the band's.
    pub unsafe fn fill_row(&self, row: usize) {
        let bytes = self.dst_bytes();
        // SAFETY: these are the band's columns of that row.
        unsafe { runs::fill(self.fill, self.dst_row(row).add(bytes.start), bytes.len()) }
    }
}
