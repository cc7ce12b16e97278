//! The primitive cache's key: all that decides a plan's moves, and nothing that only counts rows.

use std::sync::Arc;

use super::{
    elements::Elements,
    fused::Fused,
    splice::{Piece, Splice},
};
use crate::{
    plan::{Direction, Fill, Kernel, Move, Pass, Pattern, Place},
    tensor::{Shape, product},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Splice(Splice),
    /// Whole rows from each of the first `sources` inputs to the one output, by a row map each.
    Rows {
        /// Of the output.
        element_bytes: u64,
        kernel: Kernel,
        row: Shape,
        sources: usize,
        fill: Option<Fill>,
    },
    Elements(Elements),
    Fused(Arc<Fused>),
}

impl Key {
    pub fn lower(&self) -> Pattern {
        match self {
            Self::Splice(splice) => splice.lower(),
            Self::Fused(fused) => fused.lower(),
            Self::Elements(elements) => elements.lower(),
            Self::Rows { element_bytes, kernel, row, sources, fill } => {
                let row_bytes = product(row).saturating_mul(*element_bytes);
                let dst = Place { slot: 0, offset: 0, row_stride: row_bytes };
                let src = |slot| Place { slot, row_stride: kernel.source_bytes(row_bytes), ..dst };
                let each = |slot| Move::of_kernel(*kernel, Some(src(slot)), dst, row_bytes);
                let pass = |slot| Pass::mapped(vec![each(slot)], fill.unwrap_or(Fill::ZERO));
                Pattern::new((0..*sources).map(pass).collect())
            }
        }
    }

    pub fn heap_bytes(&self) -> u64 {
        match self {
            Self::Splice(splice) => (splice.pieces.capacity() * size_of::<Piece>()) as u64,
            Self::Rows { .. } | Self::Elements(_) => 0,
            Self::Fused(fused) => fused.heap_bytes,
        }
    }

    /// How many of the first inputs the plan reads. The rest are indices, which binding consumes.
    pub fn sources(&self) -> usize {
        match self {
            Self::Splice(splice) if splice.direction == Direction::Join => splice.pieces.len(),
            Self::Splice(_) | Self::Elements(_) => 1,
            Self::Rows { sources, .. } => *sources,
            Self::Fused(_) => usize::MAX,
        }
    }
}
