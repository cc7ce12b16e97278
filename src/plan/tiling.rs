//! Cuts a plan into parts of like size that write disjoint bytes, for workers to share.

use std::ops::Range;

use super::{Move, Pass, Plan, RowMap, Rows};

/// One of `of` near-equal shares of a step that is too large to be a part by itself. Each move is
/// shared along its longest loop, or along its run. So a bag is shared by columns, and each sum keeps its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    index: u64,
    of: u64,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, of: 1 };

    /// For a step of bags, whose moves are dealt out before any is cut: this share of one of them.
    pub fn of_bag_move(self, at: usize, moves: usize) -> Option<Self> {
        let hands = self.of.min(moves as u64);
        (at as u64 % hands == self.index % hands)
            .then_some(Self { index: self.index / hands, of: self.of / hands })
    }

    /// This share of `0..count`. Inner edges are multiples of 64, which keeps fills in phase and
    /// workers off each other's cache lines.
    pub fn range(self, count: u64) -> Range<u64> {
        if self == Self::WHOLE {
            return 0..count;
        }
        let each = count.div_ceil(self.of).next_multiple_of(64);
        (each * self.index).min(count)..(each * (self.index + 1)).min(count)
    }
}

/// Some whole passes, or some steps of one pass, or a share of one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub passes: Range<usize>,
    /// Clipped to each pass's own steps.
    pub steps: Range<u64>,
    pub share: Share,
}

impl Part {
    fn whole(passes: Range<usize>) -> Self {
        Self { passes, steps: 0..u64::MAX, share: Share::WHOLE }
    }
}

impl<T> Plan<T> {
    pub fn whole(&self) -> Part {
        Part::whole(0..self.passes().len())
    }

    /// Parts that cost about `part_bytes` each, and together every output byte once.
    pub fn parts(&self, part_bytes: u64) -> Vec<Part> {
        let mut parts = Vec::new();
        // Small passes gather here until they are worth a part.
        let (mut first_small, mut small_bytes) = (0, 0);
        for (index, (pass, map)) in self.passes().enumerate() {
            let bytes = pass.cost_bytes(map, 0..map.steps());
            if small_bytes + bytes <= part_bytes {
                small_bytes += bytes;
                continue;
            }
            if small_bytes > 0 {
                parts.push(Part::whole(first_small..index));
            }
            if bytes <= part_bytes {
                (first_small, small_bytes) = (index, bytes);
                continue;
            }
            (first_small, small_bytes) = (index + 1, 0);
            let mut first = 0;
            while first < map.steps() {
                let steps = first..first + steps_within(pass, map, first, part_bytes);
                let of =
                    if steps.end - first == 1 { shares(pass, map, first, part_bytes) } else { 1 };
                first = steps.end;
                parts.extend((0..of).map(|share| Part {
                    passes: index..index + 1,
                    steps: steps.clone(),
                    share: Share { index: share, of },
                }));
            }
        }
        if small_bytes > 0 {
            parts.push(Part::whole(first_small..self.passes().len()));
        }
        parts
    }
}

/// How many steps from `first` on make a part: one at least.
fn steps_within(pass: &Pass, map: &RowMap, first: u64, part_bytes: u64) -> u64 {
    if !matches!(map.rows(), Rows::Bags { .. }) {
        return match (part_bytes / pass.cost_bytes(map, 0..1)).max(1) {
            many @ 64.. => many / 64 * 64,
            few => few,
        };
    }
    let (mut fits, mut most) = (1, map.steps() - first);
    while fits < most {
        let middle = most - (most - fits) / 2;
        match pass.cost_bytes(map, first..first + middle) <= part_bytes {
            true => fits = middle,
            false => most = middle - 1,
        }
    }
    fits
}

/// How many shares one step is cut into. One of bags has no more than its moves and their columns
/// can fill, and the same number for each move if it has more than one.
fn shares(pass: &Pass, map: &RowMap, step: u64, part_bytes: u64) -> u64 {
    let wanted = pass.cost_bytes(map, step..step + 1).div_ceil(part_bytes);
    match (map.rows(), pass.moves().iter().map(Move::columns).max()) {
        (Rows::Bags { .. }, Some(widest)) => {
            let moves = pass.moves().len() as u64;
            wanted.min(moves) * wanted.div_ceil(moves).min(widest.div_ceil(64))
        }
        _ => wanted,
    }
}
