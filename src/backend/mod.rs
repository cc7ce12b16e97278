//! Backends run plans, and know nothing of ops or tensors.

pub mod cpu;
pub mod cuda;

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{
    error::{Result, ensure},
    memory::{Buffer, SharedBuffer},
    plan::{Part, Pattern, Plan},
};

pub type Inputs = SmallVec<[Bytes; 4]>;

/// One device.
pub trait Backend: Send + Sync + 'static {
    /// The routines and tile shapes chosen for a pattern.
    type Tuning: Send + Sync + 'static;

    /// What a plan takes of a batch's room, in bytes.
    fn cost(&self, plan: &Plan<Self::Tuning>) -> u64;

    /// The most that the jobs of one batch may cost together.
    fn batch_bytes(&self) -> u64;

    /// The size of the parts that a larger job is cut into, if workers can share a job.
    fn part_bytes(&self) -> Option<u64>;

    fn tune(&self, pattern: &Pattern) -> Self::Tuning;
}

/// One thread's means of running batches on a device.
pub trait Worker<T>: Send + 'static {
    /// Runs every task and sets its kernel time. An error fails the whole batch.
    fn run(&mut self, batch: &mut [Task<'_, T>]) -> Result<()>;
}

/// A plan with memory of the sizes that it was checked against.
pub struct Work<T> {
    plan: Plan<T>,
    inputs: Inputs,
    output: SharedBuffer,
}

impl<T> Work<T> {
    pub fn new(plan: Plan<T>, inputs: Inputs, output: Buffer) -> Result<Self> {
        let sized =
            inputs.iter().map(|input| input.len() as u64).eq(plan.input_bytes().iter().copied());
        ensure!(
            sized && output.len() as u64 >= plan.buffer_bytes(),
            Internal,
            "a plan does not match its buffers"
        );
        Ok(Self { plan, inputs, output: SharedBuffer::new(output) })
    }

    pub fn plan(&self) -> &Plan<T> {
        &self.plan
    }

    pub fn into_output(self) -> Buffer {
        self.output.into_inner()
    }
}

/// A job, or a part of one. Whoever makes tasks never runs two with the same part at once.
pub struct Task<'a, T> {
    pub work: &'a Work<T>,
    pub part: Part,
    pub kernel_time: Duration,
}

impl<'a, T> Task<'a, T> {
    pub fn whole(work: &'a Work<T>) -> Self {
        Self { work, part: work.plan.whole(), kernel_time: Duration::ZERO }
    }
}
