//! Shapes: at most nine dims, none negative.

use std::{fmt, ops::Deref};

use smallvec::SmallVec;

use crate::{
    error::{Result, ensure},
    limits::{MAX_EXTENT, MAX_RANK},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape(SmallVec<[u64; 4]>);

/// The product of some dims. It saturates, and is exact whenever a dim is zero, however large the
/// others: `[0, 2^40, 2^40]` is a valid tensor of no bytes.
pub fn product(dims: &[u64]) -> u64 {
    dims.iter().fold(1, |product, &dim| product.saturating_mul(dim))
}

impl Shape {
    pub fn from_signed(dims: &[i64]) -> Result<Self> {
        check_rank(dims.len())?;
        ensure!(dims.iter().all(|&dim| dim >= 0), BadTensor, "shape {dims:?} has a negative dim");
        Ok(Self(dims.iter().map(|&dim| dim as u64).collect()))
    }

    /// As protobuf carries it.
    pub fn signed(&self) -> Vec<i64> {
        self.iter().map(|&dim| dim as i64).collect()
    }

    /// The shape whose dims are these lists, one after another.
    pub fn joined(lists: &[&[u64]]) -> Result<Self> {
        let mut dims = SmallVec::new();
        lists.iter().for_each(|list| dims.extend_from_slice(list));
        check_rank(dims.len())?;
        ensure!(
            dims.iter().all(|&dim| dim <= MAX_EXTENT),
            TooLarge,
            "a dim would be 2^63 or more, which no flag allows"
        );
        Ok(Self(dims))
    }

    /// This shape with another extent on one axis.
    pub fn with_dim(&self, axis: usize, dim: u64) -> Result<Self> {
        Self::joined(&[&self[..axis], &[dim], &self[axis + 1..]])
    }

    /// Whether the two have one rank and the same dims on every axis but this one.
    pub fn agrees_except(&self, other: &Self, axis: usize) -> bool {
        self.len() == other.len()
            && self.iter().zip(other.iter()).enumerate().all(|(at, (a, b))| at == axis || a == b)
    }
}

fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, BadTensor, "rank {rank} is over the limit of {MAX_RANK}");
    Ok(())
}

impl Deref for Shape {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self.0[..])
    }
}
