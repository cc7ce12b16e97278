//! The passes that a fused program runs. They have no row count in them, and so are a cache key.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    sync::LazyLock,
};

use foldhash::fast::RandomState;

use crate::{
    plan::{Fill, Move, Pass, Pattern},
    tensor::{Dtype, convert},
};

/// What a pass's row map can be, whatever the row counts are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Identity,
    Ranged,
    /// With the fill of its blank rows, if it may have any.
    Mapped(Option<Fill>),
    /// Bags, with the fill of the empty ones.
    Pooled(Fill),
}

/// Copies are in bytes, so programs of any dtype that only copy share a primitive.
#[derive(Debug, PartialEq, Eq)]
pub struct Fused {
    /// Worked out once, since a recipe's is looked up at every call.
    hash: u64,
    pub heap_bytes: u64,
    passes: Vec<(Kind, Vec<Move>)>,
}

impl Kind {
    pub fn fill(self) -> Option<Fill> {
        if let Self::Mapped(fill) = self { fill } else { None }
    }

    /// For the same rows after a cast.
    pub fn cast(self, from: Dtype, to: Dtype) -> Self {
        let cast = |fill: Fill| {
            let element = &mut [0; 8][..to.bytes() as usize];
            convert(from, &fill.0[..from.bytes() as usize], to, element);
            Fill::repeating(element)
        };
        match self {
            Self::Identity | Self::Ranged => self,
            Self::Mapped(fill) => Self::Mapped(fill.map(cast)),
            Self::Pooled(fill) => Self::Pooled(cast(fill)),
        }
    }
}

impl Fused {
    pub fn new(passes: Vec<(Kind, Vec<Move>)>) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let moves: usize = passes.iter().map(|(_, moves)| 1 + moves.capacity()).sum();
        Self {
            hash: HASHER.hash_one(&passes),
            heap_bytes: (moves * size_of::<Move>()) as u64,
            passes,
        }
    }

    pub fn lower(&self) -> Pattern {
        let pass = |(kind, moves): &(Kind, Vec<Move>)| match kind {
            Kind::Identity | Kind::Ranged => Pass::ranged(moves.clone()),
            Kind::Mapped(fill) => Pass::mapped(moves.clone(), fill.unwrap_or(Fill::ZERO)),
            Kind::Pooled(fill) => Pass::mapped(moves.clone(), *fill),
        };
        Pattern::new(self.passes.iter().map(pass).collect())
    }
}

impl Hash for Fused {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
