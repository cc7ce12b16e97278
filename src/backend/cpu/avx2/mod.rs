//! The routines that use AVX2. Each needs a processor that has it, and valid runs, columns or a grid.
#![allow(unsafe_code)]

mod columns;
mod copies;
mod pixels;
mod streams;
mod tiles;
mod transposes;

pub use columns::{columns, join_by_rows};
pub use copies::{copy, copy_prefetching, stream};
pub use pixels::join_padded;
pub use transposes::transpose;
