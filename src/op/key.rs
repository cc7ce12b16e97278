//! The primitive cache's key: all that decides a plan's moves, and nothing that only counts rows.

use std::sync::Arc;

use super::{
    fused::Fused,
    splice::{Piece, Splice},
};
use crate::{
    plan::{Direction, Fill, Move, Pass, Pattern, Place},
    tensor::{Shape, product},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Splice(Splice),
    /// Whole rows from each of the first `sources` inputs to the one output, by a row map each.
    Rows {
        element_bytes: u64,
        row: Shape,
        sources: usize,
        fill: Option<Fill>,
    },
    Fused(Arc<Fused>),
}

impl Key {
    pub fn lower(&self) -> Pattern {
        match self {
            Self::Splice(splice) => splice.lower(),
            Self::Fused(fused) => fused.lower(),
            Self::Rows { element_bytes, row, sources, fill } => {
                let row_stride = product(row).saturating_mul(*element_bytes);
                let place = |slot| Place { slot, offset: 0, row_stride };
                let copy = |slot| Move::new(Some(place(slot)), place(0), row_stride, []);
                let pass = |slot| Pass::mapped(vec![copy(slot)], fill.unwrap_or(Fill::ZERO));
                Pattern::new((0..*sources).map(pass).collect())
            }
        }
    }

    pub fn heap_bytes(&self) -> u64 {
        match self {
            Self::Splice(splice) => (splice.pieces.capacity() * size_of::<Piece>()) as u64,
            Self::Rows { .. } => 0,
            Self::Fused(fused) => fused.heap_bytes,
        }
    }

    /// How many of the first inputs the plan reads. The rest are indices, which binding consumes.
    pub fn sources(&self) -> usize {
        match self {
            Self::Splice(splice) if splice.direction == Direction::Join => splice.pieces.len(),
            Self::Splice(_) => 1,
            Self::Rows { sources, .. } => *sources,
            Self::Fused(_) => usize::MAX,
        }
    }
}
