//! The CPU backend: walks each pass in tiles that stay in cache, with routines chosen by run length.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod columns;
mod execute;
mod isa;
#[cfg(target_arch = "x86_64")]
mod pixels;
mod runs;
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 runs them"))]
mod shuffles;
#[cfg(target_arch = "x86_64")]
mod streams;
#[cfg(target_arch = "x86_64")]
mod transposes;
mod tuning;
mod weave;

use std::time::Instant;

pub use isa::{Family, Isa};
pub use runs::copy_past_cache;
pub use tuning::Tuning;

use super::{Backend, Task, Work, Worker};
use crate::{
    error::Result,
    plan::{Pattern, Plan},
};

/// About 100 µs of copying: long enough to repay taking it from the queue, and short enough that
/// a small job behind it hardly waits.
const PART_BYTES: u64 = 1 << 20;

/// It has no state, so it is its own worker.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub isa: Isa,
    /// Outputs of this size or more are written past the cache, which they would only flush, or where
    /// that is slow, asked for ahead of their writing.
    pub streaming_bytes: u64,
    pub part_bytes: u64,
}

impl Cpu {
    pub fn detect() -> Self {
        let isa = Isa::detect();
        Self {
            isa,
            // A copy that asks ahead leaves its output in cache, and so can be used sooner.
            streaming_bytes: isa::last_level_cache_bytes()
                / if isa.streams_slowly() { 16 } else { 8 },
            part_bytes: PART_BYTES,
        }
    }

    /// Roughly the plan's time, as the bytes that a plain copy would move meanwhile.
    pub fn cost_of(plan: &Plan<Tuning>) -> u64 {
        let runs: u64 =
            plan.passes().map(|(pass, map)| pass.moves().len() as u64 * (16 + map.steps())).sum();
        plan.moved_bytes() + 2 * runs
    }
}

impl Backend for Cpu {
    type Tuning = Tuning;

    fn cost(&self, work: &Work<Tuning>) -> u64 {
        Self::cost_of(work.plan())
    }

    fn batch_bytes(&self) -> u64 {
        2 * PART_BYTES
    }

    fn part_bytes(&self) -> Option<u64> {
        Some(self.part_bytes)
    }

    fn tune(&self, pattern: &Pattern) -> Tuning {
        Tuning::new(self.isa, pattern)
    }
}

impl Worker<Tuning> for Cpu {
    fn run(&mut self, batch: &mut [Task<'_, Tuning>]) -> Result<()> {
        let mut start = Instant::now();
        for task in batch {
            execute::run(self, task.work, &task.part);
            let end = Instant::now();
            task.kernel_time = end - start;
            start = end;
        }
        Ok(())
    }
}
