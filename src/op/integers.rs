//! The second input of a row op: indices, counts or lengths, of any integer dtype.

use bytes::Bytes;

use crate::{
    error::{Result, ensure, error},
    tensor::{Integers, Tensor},
};

pub fn of<'a>(tensor: &'a Tensor, role: &str) -> Result<Integers<'a>> {
    let dtype = tensor.spec.dtype();
    Integers::new(dtype, &tensor.data).ok_or_else(|| {
        error!(DtypeMismatch, "input 1 ({role}) must have an integer dtype, but is {dtype}")
    })
}

/// A vector with one integer for each of the first input's rows.
pub fn for_rows<'a>(tensor: &'a Tensor, role: &str, rows: u64) -> Result<Integers<'a>> {
    let (integers, shape) = (of(tensor, role)?, tensor.spec.shape());
    ensure!(
        shape.len() == 1,
        ShapeMismatch,
        "input 1 ({role}) must have rank 1, but has shape {shape}"
    );
    ensure!(
        shape[0] == rows,
        ShapeMismatch,
        "input 1 ({role}) has length {}, but input 0's row count is {rows}",
        shape[0]
    );
    Ok(integers)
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
