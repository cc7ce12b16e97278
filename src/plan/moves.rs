//! A move: one run of bytes, repeated by a nest of strided loops, for each row of a pass.

use smallvec::SmallVec;

use super::kernel::Kernel;

/// Reading a row of a bag takes as long as a cache line, however short it is.
const MIN_MEMBER_BYTES: u64 = 64;
/// Converting an element outside float32 lanes takes as long as copying this much.
const SCALAR_ELEMENT_BYTES: u64 = 16;

/// The loops within a row. With the loop over rows, a move has six at most.
pub const MAX_LOOPS: usize = 5;

/// Where a move's first run lies: `offset + row * row_stride` bytes into a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub slot: usize,
    pub offset: u64,
    pub row_stride: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    pub count: u64,
    pub src_stride: u64,
    pub dst_stride: u64,
}

/// Sizes here may have saturated, which happens only for tensors with no rows. Binding such a
/// move to any rows fails the bounds check.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Move {
    /// One that computes has a source, and no loops.
    pub kernel: Kernel,
    /// An input slot, or `None` to write the pass's fill.
    pub src: Option<Place>,
    /// An output slot.
    pub dst: Place,
    /// As it is written.
    pub run_bytes: u64,
    /// Outermost first.
    pub loops: SmallVec<[Loop; 2]>,
}

/// What one step of a move touches, counted from the start of its row.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub src_reach: u64,
    pub dst_reach: u64,
    pub step_bytes: u64,
}

impl Move {
    /// Builds a move in normal form: no unit loops, sorted by destination stride, neighbours
    /// merged with each other and into the run.
    pub fn new(
        src: Option<Place>,
        dst: Place,
        mut run_bytes: u64,
        loops: impl IntoIterator<Item = Loop>,
    ) -> Self {
        let mut sorted: SmallVec<[Loop; 10]> =
            loops.into_iter().filter(|each| each.count != 1).collect();
        if sorted.iter().any(|each| each.count == 0) {
            return Self { kernel: Kernel::Copy, src, dst, run_bytes: 0, loops: SmallVec::new() };
        }
        sorted.sort_by_key(|each| each.dst_stride);
        let continues = |outer: &Loop, count: u64, src_stride: u64, dst_stride: u64| {
            outer.dst_stride == count.saturating_mul(dst_stride)
                && (src.is_none() || outer.src_stride == count.saturating_mul(src_stride))
        };
        let mut loops: SmallVec<[Loop; 2]> = SmallVec::new();
        for outer in sorted {
            match loops.last_mut() {
                None if continues(&outer, run_bytes, 1, 1) => {
                    run_bytes = run_bytes.saturating_mul(outer.count);
                }
                Some(inner)
                    if continues(&outer, inner.count, inner.src_stride, inner.dst_stride) =>
                {
                    inner.count = inner.count.saturating_mul(outer.count);
                }
                _ => loops.push(outer),
            }
        }
        loops.reverse();
        Self { kernel: Kernel::Copy, src, dst, run_bytes, loops }
    }

    /// One run of each row. Without a source there is nothing to compute, and it writes the fill.
    pub fn of_kernel(kernel: Kernel, src: Option<Place>, dst: Place, run_bytes: u64) -> Self {
        let kernel = if src.is_some() { kernel } else { Kernel::Copy };
        Self { kernel, src, dst, run_bytes, loops: SmallVec::new() }
    }

    /// The size of a run as it is read.
    pub fn source_bytes(&self) -> u64 {
        self.kernel.source_bytes(self.run_bytes)
    }

    /// The elements in a run that is computed, or the bytes in one that is copied.
    pub fn columns(&self) -> u64 {
        self.run_bytes / self.kernel.conversion().map_or(1, |conversion| conversion.to.bytes())
    }

    /// Whether consecutive rows are one unbroken stretch on both sides.
    pub fn is_contiguous(&self) -> bool {
        self.loops.is_empty()
            && !self.kernel.is_quantised()
            && self.dst.row_stride == self.run_bytes
            && self.src.is_none_or(|src| src.row_stride == self.source_bytes())
    }

    /// What it costs beside its writing, in bytes: for each step, and for each member of a bag.
    pub(super) fn reading_cost(&self) -> (u64, u64) {
        match self.kernel {
            Kernel::Copy => (0, 0),
            Kernel::Convert(it) if it.from.fits_float32() => (self.source_bytes(), 0),
            Kernel::Convert(_) => (self.columns().saturating_mul(SCALAR_ELEMENT_BYTES), 0),
            Kernel::Reduce(..) => (0, self.source_bytes().max(MIN_MEMBER_BYTES)),
        }
    }

    pub(super) fn extent(&self) -> Extent {
        let reach = |place: Place, run_bytes: u64, stride: fn(&Loop) -> u64| {
            self.loops.iter().fold(place.offset.saturating_add(run_bytes), |reach, each| {
                reach.saturating_add((each.count - 1).saturating_mul(stride(each)))
            })
        };
        Extent {
            src_reach: self
                .src
                .map_or(0, |src| reach(src, self.source_bytes(), |each| each.src_stride)),
            dst_reach: reach(self.dst, self.run_bytes, |each| each.dst_stride),
            step_bytes: self
                .loops
                .iter()
                .fold(self.run_bytes, |bytes, each| bytes.saturating_mul(each.count)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACE: Place = Place { slot: 0, offset: 0, row_stride: 1000 };

    fn nest(count: u64, src_stride: u64, dst_stride: u64) -> Loop {
        Loop { count, src_stride, dst_stride }
    }

    #[test]
    fn normalising_drops_sorts_and_merges_loops() {
        let loops = [nest(5, 12, 20), nest(1, 7, 9), nest(3, 4, 4), nest(2, 60, 100)];
        let normal = Move::new(Some(PLACE), PLACE, 4, loops);
        assert_eq!((normal.run_bytes, &normal.loops[..]), (12, &[nest(10, 12, 20)][..]));
    }

    #[test]
    fn a_loop_of_no_turns_leaves_nothing_to_move() {
        assert_eq!(Move::new(Some(PLACE), PLACE, 4, [nest(0, 4, 4)]).run_bytes, 0);
    }
}
