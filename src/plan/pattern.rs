//! Patterns and primitives: the part of a plan that does not depend on row counts.

use std::ops::Range;

use super::{MAX_LOOPS, Move, RowMap, Rows, moves::Extent};

/// What blank rows and sourceless moves write: 16 bytes, repeated from the start of each run.
/// Runs hold whole elements, so the pattern also carries on unbroken across adjacent runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fill(pub [u8; 16]);

impl Fill {
    pub const ZERO: Self = Self([0; 16]);

    /// Repeats one element, whose size divides 16. No bytes mean zero.
    pub fn repeating(element: &[u8]) -> Self {
        let mut fill = Self::ZERO;
        fill.0.iter_mut().zip(element.iter().cycle()).for_each(|(to, from)| *to = *from);
        fill
    }
}

/// Moves that share a row map, and so can be walked together, tile by tile.
#[derive(Debug)]
pub struct Pass {
    moves: Vec<Move>,
    extents: Vec<Extent>,
    fill: Fill,
    /// How many of this pass's rows make one row of the caller's; `None` if it takes any row map.
    fold: Option<u64>,
    step_bytes: u64,
    /// In bytes, for each step and for each member of a bag.
    step_cost: u64,
    member_cost: u64,
}

impl Pass {
    /// A pass that can be bound to any row map.
    pub fn mapped(moves: Vec<Move>, fill: Fill) -> Self {
        Self::new(without_empty(moves), fill, None)
    }

    /// A pass over a plain range of rows. An outer loop that all the moves share is folded into
    /// the rows, so that `[8, 1000, 4]` joined on its last axis is tiled as 8,000 short rows.
    pub fn ranged(moves: Vec<Move>) -> Self {
        let mut moves = without_empty(moves);
        let mut fold = 1u64;
        while let Some(count) = shared_outer_count(&moves) {
            fold = fold.saturating_mul(count);
            for each in &mut moves {
                let outer = each.loops.remove(0);
                each.dst.row_stride = outer.dst_stride;
                if let Some(src) = &mut each.src {
                    src.row_stride = outer.src_stride;
                }
            }
        }
        Self::new(moves, Fill::ZERO, Some(fold))
    }

    fn new(moves: Vec<Move>, fill: Fill, fold: Option<u64>) -> Self {
        let extents: Vec<Extent> = moves.iter().map(Move::extent).collect();
        let step_bytes = extents.iter().fold(0u64, |sum, each| sum.saturating_add(each.step_bytes));
        let (step_cost, member_cost) =
            moves.iter().map(Move::reading_cost).fold((step_bytes, 0u64), |sum, each| {
                (sum.0.saturating_add(each.0), sum.1.saturating_add(each.1))
            });
        Self { moves, extents, fill, fold, step_bytes, step_cost, member_cost }
    }

    pub fn moves(&self) -> &[Move] {
        &self.moves
    }

    pub fn fill(&self) -> Fill {
        self.fill
    }

    /// Whether every plan binds this pass to a plain range of rows.
    pub fn is_ranged(&self) -> bool {
        self.fold.is_some()
    }

    /// The bytes that all the moves write in one step.
    pub fn step_bytes(&self) -> u64 {
        self.step_bytes
    }

    /// What the bags of these steps read.
    pub(super) fn pooled_bytes(&self, map: &RowMap, steps: Range<u64>) -> u64 {
        let Rows::Bags { first_bag, bags, .. } = map.rows() else { return 0 };
        let offsets = bags.offsets(first_bag + steps.start..first_bag + steps.end);
        (offsets[offsets.len() - 1] - offsets[0]).saturating_mul(self.member_cost)
    }

    /// What these steps write and read, by which a job is sized and cut into parts.
    pub(super) fn cost_bytes(&self, map: &RowMap, steps: Range<u64>) -> u64 {
        let own = (steps.end - steps.start).saturating_mul(self.step_cost);
        own.saturating_add(self.pooled_bytes(map, steps))
    }

    pub(super) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// Restates a caller's row map in this pass's rows. A pass with nothing to move gets no steps,
    /// so that its cost does not grow with the row count.
    pub(super) fn fit(&self, map: &mut RowMap) -> Option<()> {
        if self.moves.is_empty() || map.steps() == 0 {
            *map = RowMap::EMPTY;
        } else if self.moves.iter().any(|each| each.loops.len() > MAX_LOOPS) {
            return None;
        } else if let Some(fold) = self.fold {
            *map = map.folded(fold)?;
        }
        Some(())
    }
}

fn without_empty(mut moves: Vec<Move>) -> Vec<Move> {
    moves.retain(|each| each.run_bytes > 0);
    moves
}

/// The count of the outermost loop, if it spans exactly one row on both sides of every move.
fn shared_outer_count(moves: &[Move]) -> Option<u64> {
    let count = moves.first()?.loops.first()?.count;
    let spans_row = |each: &Move| {
        each.loops.first().is_some_and(|outer| {
            outer.count == count
                && count.checked_mul(outer.dst_stride) == Some(each.dst.row_stride)
                && each
                    .src
                    .is_none_or(|src| count.checked_mul(outer.src_stride) == Some(src.row_stride))
        })
    };
    moves.iter().all(spans_row).then_some(count)
}

#[derive(Debug)]
pub struct Pattern {
    passes: Vec<Pass>,
}

impl Pattern {
    pub fn new(passes: Vec<Pass>) -> Self {
        Self { passes }
    }

    pub fn passes(&self) -> &[Pass] {
        &self.passes
    }
}

/// A pattern with the routines and tile shapes that one device chose for it. It is immutable and
/// holds no buffer.
pub struct Primitive<T> {
    pattern: Pattern,
    tuning: T,
}

impl<T> Primitive<T> {
    pub fn new(pattern: Pattern, tune: impl FnOnce(&Pattern) -> T) -> Self {
        let tuning = tune(&pattern);
        Self { pattern, tuning }
    }

    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    pub fn tuning(&self) -> &T {
        &self.tuning
    }

    /// A generous estimate of the memory held, taking a tuning to grow with the moves.
    pub fn weight_bytes(&self) -> u64 {
        let items: usize = self.pattern.passes.iter().map(|pass| 1 + pass.moves.capacity()).sum();
        512 * (1 + items as u64)
    }
}
