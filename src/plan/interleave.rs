//! Finds the two shapes of work that devices do better than run by run. Both are a transposition
//! between *lanes*, each contiguous, and *wide rows*, which hold one run of every lane:
//!
//! ```text
//! lane 0  a0 a1 a2      Join       a0 b0 c0   wide row 0
//! lane 1  b0 b1 b2    -------->    a1 b1 c1   wide row 1
//! lane 2  c0 c1 c2    <--------    a2 b2 c2   wide row 2
//!                       Split
//! ```

use std::ops::Range;

use super::{Kernel, Loop, Move, Pass, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Join,
    Split,
}

impl Direction {
    /// For a transposition's two loops: the lines that lie farther apart serve best as its lanes.
    pub fn of(along_src: &Loop, along_dst: &Loop) -> Self {
        if along_dst.src_stride >= along_src.dst_stride { Self::Join } else { Self::Split }
    }

    /// Turns (source, destination) into (lane side, wide side), and back.
    pub fn orient<T>(self, first: T, second: T) -> (T, T) {
        match self {
            Self::Join => (first, second),
            Self::Split => (second, first),
        }
    }

    /// A move's lane side and wide side, if its rows are contiguous on the lane side.
    fn sides(self, each: &Move) -> Option<(Place, Place)> {
        let (lane, wide) = self.orient(each.src?, each.dst);
        let is_plain = each.kernel == Kernel::Copy && each.loops.is_empty();
        (is_plain && lane.row_stride == each.run_bytes).then_some((lane, wide))
    }
}

/// Two or more consecutive moves of a pass that are neighbouring columns of the same wide rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interleave {
    pub direction: Direction,
    pub moves: Range<usize>,
    pub wide_stride: u64,
}

/// Moves that a device runs as one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unit {
    /// One move, by its position.
    Single(usize),
    Interleave(Interleave),
}

impl Pass {
    /// Groups the moves. An interleave takes each lane for which `accept` holds, given the bytes of
    /// the first lane's run and of that lane's.
    pub fn units(&self, accept: impl Fn(u64, u64) -> bool) -> Vec<Unit> {
        let mut units = Vec::new();
        let mut at = 0;
        while let Some(first) = self.moves().get(at) {
            let found = self.interleave_at(at, |each| accept(first.run_bytes, each.run_bytes));
            let next = found.as_ref().map_or(at + 1, |found| found.moves.end);
            units.push(found.map_or(Unit::Single(at), Unit::Interleave));
            at = next;
        }
        units
    }

    fn interleave_at(&self, first: usize, accept: impl Fn(&Move) -> bool) -> Option<Interleave> {
        if !self.is_ranged() {
            return None;
        }
        [Direction::Join, Direction::Split].into_iter().find_map(|direction| {
            let (_, mut next) = direction.sides(&self.moves()[first])?;
            let lanes = self.moves()[first..].iter().take_while(|each| {
                let fits =
                    accept(each) && direction.sides(each).is_some_and(|(_, wide)| wide == next);
                next.offset = next.offset.saturating_add(each.run_bytes);
                fits
            });
            let (moves, wide_stride) = (first..first + lanes.count(), next.row_stride);
            (moves.len() >= 2).then_some(Interleave { direction, moves, wide_stride })
        })
    }
}

impl Move {
    /// If this move is a transposition, the position of the loop that steps through the source run
    /// by run. The last loop then does the same for the destination.
    pub fn transposed_loop(&self) -> Option<usize> {
        let (last, others) = self.loops.split_last()?;
        let along_src = others.iter().position(|each| each.src_stride == self.run_bytes)?;
        (self.src.is_some() && last.dst_stride == self.run_bytes).then_some(along_src)
    }
}
