//! The records that the kernel reads, field for field as `kernel.cu` declares and explains them.

use bytemuck::{Pod, Zeroable};

pub const THREADS: u32 = 256;
pub const COPY_TILE_WORDS: u64 = 4 * THREADS as u64;
pub const INTERLEAVE_TILE_BYTES: u64 = 32768;
pub const NO_WEIGHTS: u64 = u64::MAX;
/// The formats that are no dtypes.
pub const INT8_ROWWISE: u32 = 64;
pub const INT4_ROWWISE: u32 = 65;

/// The kernel's arguments, and its number of blocks.
#[derive(Clone, Copy)]
pub struct Launch {
    pub origin: u64,
    pub tasks: u64,
    pub task_count: u32,
    pub tiles: u32,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Copy,
    ShiftedCopy,
    Join,
    Split,
    Convert,
    Reduce,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowsKind {
    Range,
    Index,
    Spans,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Task {
    pub first_tile: u32,
    pub kind: u32,
    pub record: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Divisor {
    value: u64,
    magic: u64,
}

impl Divisor {
    pub fn new(value: u64) -> Self {
        Self { value, magic: u64::MAX / value }
    }
}

/// For the kernel's `divide_small`.
pub fn small_magic(divisor: u64) -> u32 {
    (1u32 << 31) / divisor as u32 + 1
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Axis {
    pub count: Divisor,
    pub src_stride: u64,
    pub dst_stride: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub first_step: u64,
    pub dst_row: u64,
    pub src_row: u64,
    pub src_step: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Copy {
    pub src: u64,
    pub dst: u64,
    pub src_row_stride: u64,
    pub dst_row_stride: u64,
    pub words: u64,
    pub run_bytes: u64,
    pub run_words: Divisor,
    pub axes: u64,
    pub rows: u64,
    pub span_hints: u64,
    pub fill: [u8; 16],
    pub word_bytes: u32,
    pub axis_count: u32,
    pub rows_kind: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Compute {
    pub rows: Copy,
    pub offsets: u64,
    pub weights: u64,
    pub from: u32,
    pub via: u32,
    pub to: u32,
    pub combine: u32,
    pub divisor: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Interleave {
    pub wide_stride: u64,
    pub rows: u64,
    pub band_count: Divisor,
    pub row_tiles: Divisor,
    pub bands: u64,
    pub axes: u64,
    pub axis_count: u32,
    pub granule_bytes: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Band {
    pub wide: u64,
    pub lanes: u64,
    pub owners: u64,
    pub width: u32,
    pub width_magic: u32,
    pub word_bytes: u32,
    pub tile_rows: u32,
    pub tile_rows_magic: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Lane {
    pub start: u64,
    pub column: u16,
    pub width: u16,
    pub width_magic: u32,
}
