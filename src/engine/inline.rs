//! Small CPU jobs that one thread has decoded and will run itself, as one batch.

use super::device::Device;
use crate::{
    backend::{
        Backend,
        cpu::{Cpu, Tuning},
    },
    scheduler::{Job, MAX_BATCH_JOBS, run_batch},
};

/// Handing a job to another thread and back takes about 40 µs, in which half of this is copied.
const MAX_COST: u64 = 1 << 20;

#[derive(Default)]
pub struct InlineBatch {
    jobs: Vec<Job<Tuning>>,
    cost: u64,
}

impl InlineBatch {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(super) fn add(&mut self, cpu: &Device<Cpu>, job: Job<Tuning>) {
        let cost = cpu.backend.cost(&job.work);
        if cost > MAX_COST.min(cpu.backend.part_bytes) {
            return cpu.workers.push(job, cost);
        }
        self.jobs.push(job);
        self.cost += cost;
        // Running before the batch is full keeps its inputs and outputs in cache.
        if self.cost >= MAX_COST / 4 || self.jobs.len() == MAX_BATCH_JOBS {
            self.run(cpu);
        }
    }

    pub(super) fn run(&mut self, cpu: &Device<Cpu>) {
        self.cost = 0;
        run_batch(&mut cpu.backend.clone(), cpu.workers.metrics(), &mut self.jobs);
    }
}
