//! The primitive cache's key: all that decides a plan's moves, and nothing that only counts rows.

use super::{
    program::Fused,
    splice::{Piece, Splice},
};
use crate::{
    error::Result,
    metrics::OpLabel,
    plan::{Direction, Fill, Move, Pass, Pattern, Place},
    tensor::{Shape, product},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub(super) op: OpLabel,
    pub(super) element_bytes: u64,
    pub(super) form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    Splice(Splice),
    /// Whole rows from each of the first `sources` inputs to the one output, by a row map each.
    Rows {
        row: Shape,
        sources: usize,
        fill: Fill,
    },
    Fused(Fused),
}

impl Form {
    /// Rows of these dims from the first input.
    pub fn rows(row: &[u64]) -> Result<Self> {
        Ok(Self::Rows { row: Shape::joined(&[row])?, sources: 1, fill: Fill::ZERO })
    }
}

impl Key {
    pub fn lower(&self) -> Pattern {
        match &self.form {
            Form::Splice(splice) => splice.lower(self.element_bytes),
            Form::Fused(fused) => fused.lower(),
            Form::Rows { row, sources, fill } => {
                let row_stride = product(row).saturating_mul(self.element_bytes);
                let place = |slot| Place { slot, offset: 0, row_stride };
                let copy = |slot| Move::new(Some(place(slot)), place(0), row_stride, []);
                Pattern::new(
                    (0..*sources).map(|slot| Pass::mapped(vec![copy(slot)], *fill)).collect(),
                )
            }
        }
    }

    pub fn heap_bytes(&self) -> u64 {
        match &self.form {
            Form::Splice(splice) => (splice.pieces.capacity() * size_of::<Piece>()) as u64,
            Form::Rows { .. } => 0,
            Form::Fused(fused) => fused.heap_bytes(),
        }
    }

    /// How many of the first inputs the plan reads. The rest are indices, which binding consumes.
    pub fn sources(&self) -> usize {
        match &self.form {
            Form::Splice(splice) if splice.direction == Direction::Join => splice.pieces.len(),
            Form::Splice(_) => 1,
            Form::Rows { sources, .. } => *sources,
            Form::Fused(_) => usize::MAX,
        }
    }
}
