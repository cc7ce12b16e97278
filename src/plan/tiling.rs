//! Cuts a plan into parts of like size that write disjoint bytes, for workers to share.

use std::ops::Range;

use super::Plan;

/// One of `of` near-equal shares of a step that is too large to be a part by itself. Each move is
/// shared along its longest loop, or along its run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    index: u64,
    of: u64,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, of: 1 };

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

    /// Parts that write about `part_bytes` each, and together every output byte once.
    pub fn parts(&self, part_bytes: u64) -> Vec<Part> {
        let mut parts = Vec::new();
        // Small passes gather here until they are worth a part.
        let (mut first_small, mut small_bytes) = (0, 0);
        for (index, (pass, map)) in self.passes().enumerate() {
            let bytes = map.steps() * pass.step_bytes();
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
            let shares = pass.step_bytes().div_ceil(part_bytes);
            let stride = match (part_bytes / pass.step_bytes()).max(1) {
                many @ 64.. => many / 64 * 64,
                few => few,
            };
            for first in (0..map.steps()).step_by(stride as usize) {
                parts.extend((0..shares).map(|share| Part {
                    passes: index..index + 1,
                    steps: first..first + stride,
                    share: Share { index: share, of: shares },
                }));
            }
        }
        if small_bytes > 0 {
            parts.push(Part::whole(first_small..self.passes().len()));
        }
        parts
    }
}
