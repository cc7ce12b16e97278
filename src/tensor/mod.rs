//! Tensors and their parts: types that are checked when built, and trusted after.

pub mod companions;
mod dtype;
mod input;
mod integers;
mod layout;
mod lod;
mod shape;
mod table;

use std::sync::Arc;

use bytes::Bytes;
pub use dtype::Dtype;
pub use input::{Input, NamedRange, Payload};
pub use integers::Integers;
pub use layout::Layout;
pub use lod::{Level, Lod};
pub use shape::{Shape, product};
use smallvec::SmallVec;
pub use table::{Keys, Table};

use crate::{
    error::{Result, ensure, error},
    limits::MAX_EXTENT,
};

/// Everything about a tensor but its bytes. The parts agree, and the size fits an `i64`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    dtype: Dtype,
    shape: Shape,
    layout: Layout,
    lod: Lod,
    bytes: u64,
}

impl Spec {
    pub fn new(dtype: Dtype, shape: Shape, layout: Layout) -> Result<Self> {
        layout.check_rank(&shape)?;
        let bytes = layout.elements(&shape).saturating_mul(dtype.bytes());
        ensure!(bytes <= MAX_EXTENT, BadTensor, "{dtype} {shape} is 2^63 bytes or more");
        Ok(Self { dtype, shape, layout, lod: Lod::NONE, bytes })
    }

    pub fn with_lod(mut self, lod: Lod) -> Result<Self> {
        self.set_lod(lod)?;
        Ok(self)
    }

    pub fn set_lod(&mut self, lod: Lod) -> Result<()> {
        lod.check_rows(&self.shape)?;
        self.lod = lod;
        Ok(())
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn lod(&self) -> &Lod {
        &self.lod
    }

    /// The size of the data, block padding included.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Refuses data of any other size than this tensor's.
    pub fn check_data(&self, bytes: u64) -> Result<()> {
        if bytes == self.bytes {
            return Ok(());
        }
        let Self { dtype, shape, layout, bytes: needed, .. } = self;
        Err(error!(BadTensor, "{layout} {dtype} {shape} needs {needed} bytes, but {bytes} came"))
    }
}

#[derive(Clone, Debug)]
pub struct Tensor {
    pub spec: Spec,
    pub data: Bytes,
    /// Set if the server holds it.
    pub table: Option<Arc<Table>>,
}

impl Tensor {
    pub fn new(spec: Spec, data: Bytes) -> Self {
        Self { spec, data, table: None }
    }

    /// As ops take their inputs.
    pub fn borrowed(tensors: &[Self]) -> SmallVec<[&Self; 4]> {
        tensors.iter().collect()
    }

    /// False for one whose bytes have yet to come or to be built.
    pub fn has_data(&self) -> bool {
        self.data.len() as u64 == self.spec.bytes()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.spec == other.spec && self.data == other.data
    }
}
