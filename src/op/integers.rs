//! The second input of a row op: an int32 or int64 vector of indices, counts or lengths.

use bytes::Bytes;

use crate::{
    error::{Result, ensure},
    tensor::{Dtype, Tensor},
};

#[derive(Clone, Copy)]
pub struct Integers<'a>(&'a Tensor);

impl<'a> Integers<'a> {
    pub fn new(tensor: &'a Tensor, role: &str) -> Result<Self> {
        let (dtype, shape) = (tensor.spec.dtype(), tensor.spec.shape());
        ensure!(
            matches!(dtype, Dtype::Int32 | Dtype::Int64),
            DtypeMismatch,
            "input 1 ({role}) must be int32 or int64, but is {dtype}"
        );
        ensure!(
            shape.len() == 1,
            ShapeMismatch,
            "input 1 ({role}) must have rank 1, but has shape {shape}"
        );
        Ok(Self(tensor))
    }

    /// One integer for each of the first input's rows.
    pub fn for_rows(tensor: &'a Tensor, role: &str, rows: u64) -> Result<Self> {
        let integers = Self::new(tensor, role)?;
        let count = integers.count();
        ensure!(
            count == rows,
            ShapeMismatch,
            "input 1 ({role}) has length {count}, but input 0's row count is {rows}"
        );
        Ok(integers)
    }

    pub fn count(self) -> u64 {
        self.0.spec.shape()[0]
    }

    pub fn iter(self) -> impl ExactSizeIterator<Item = i64> + 'a {
        let (narrow, wide) = self.words();
        (0..narrow.len() + wide.len()).map(move |at| match wide.get(at) {
            Some(word) => i64::from_le_bytes(*word),
            None => i32::from_le_bytes(narrow[at]).into(),
        })
    }

    /// A copy as row numbers, in which a negative entry is 2^63 or more and so beyond any table.
    pub fn to_rows(self) -> Vec<u64> {
        match self.words() {
            ([], wide) => wide.iter().map(|word| u64::from_le_bytes(*word)).collect(),
            (narrow, _) => {
                narrow.iter().map(|word| i64::from(i32::from_le_bytes(*word)) as u64).collect()
            }
        }
    }

    /// The data as words of its own width; the other list is empty.
    fn words(self) -> (&'a [[u8; 4]], &'a [[u8; 8]]) {
        match self.0.spec.dtype() {
            Dtype::Int32 => (self.0.data.as_chunks().0, &[]),
            _ => (&[], self.0.data.as_chunks().0),
        }
    }
}

/// The bytes of an int64 output.
pub fn to_bytes(values: Vec<u64>) -> Bytes {
    struct Words(Vec<u64>);

    impl AsRef<[u8]> for Words {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    Bytes::from_owner(Words(values.into_iter().map(u64::to_le).collect()))
}
