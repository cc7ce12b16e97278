//! The CPU backend: walks each pass in tiles that stay in cache, with routines chosen by run length.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod columns;
mod compute;
mod dispatch;
mod execute;
mod family;
mod grid;
mod isa;
mod runs;
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 runs them"))]
mod shuffles;
mod tuning;

use std::time::Instant;

pub use dispatch::copy_past_cache;
#[cfg(test)]
pub use family::Family;
pub use isa::Isa;
pub use tuning::Tuning;

use self::isa::Mode;
use super::{Backend, Task, Work, Worker};
use crate::{error::Result, plan::Pattern};

/// About 100 µs of copying: long enough to repay taking it from the queue, and short enough that
/// a small job behind it hardly waits.
const PART_BYTES: u64 = 1 << 20;

/// It has no state, so it is its own worker.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub isa: Isa,
    /// Outputs of this size or more are written past the cache, which they would only flush, or where
    /// that is slow, prefetched before they are written.
    pub streaming_bytes: u64,
    pub part_bytes: u64,
}

impl Cpu {
    pub fn detect() -> Self {
        let isa = Isa::detect();
        let streaming_bytes = isa::last_level_cache_bytes() / isa.profile().large_output_divisor;
        Self { isa, streaming_bytes, part_bytes: PART_BYTES }
    }
}

impl Backend for Cpu {
    type Tuning = Tuning;

    /// Roughly the plan's time, as the bytes that a plain copy would move meanwhile.
    fn cost(&self, work: &Work<Tuning>) -> u64 {
        let passes = work.plan().passes();
        let runs: u64 =
            passes.map(|(pass, map)| pass.moves().len() as u64 * (16 + map.steps())).sum();
        work.plan().cost_bytes() + 2 * runs
    }

    fn batch_bytes(&self) -> u64 {
        2 * PART_BYTES
    }

    fn part_bytes(&self) -> Option<u64> {
        Some(self.part_bytes)
    }

    fn tune(&self, pattern: &Pattern) -> Tuning {
        Tuning::new(self.isa.profile(), pattern)
    }
}

impl Worker<Tuning> for Cpu {
    fn run(&mut self, batch: &mut [Task<'_, Tuning>]) -> Result<()> {
        let mut start = Instant::now();
        for task in batch {
            let streaming = task.work.plan().moved_bytes() >= self.streaming_bytes;
            execute::run(Mode { isa: self.isa, streaming }, task.work, &task.part);
            let end = Instant::now();
            task.kernel_time = end - start;
            start = end;
        }
        Ok(())
    }
}
