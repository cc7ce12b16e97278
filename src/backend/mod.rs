//! Backends run plans, and know nothing of ops or tensors.

pub mod cpu;
pub mod cuda;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{
    error::{Result, ensure},
    memory::{Buffer, SharedBuffer, SharedRange},
    plan::{Part, Pattern, Plan},
};

pub type Inputs = SmallVec<[Bytes; 4]>;

/// One device.
pub trait Backend: Send + Sync + 'static {
    /// The routines and tile shapes chosen for a pattern.
    type Tuning: Send + Sync + 'static;

    /// What a job takes of a batch's room, in bytes.
    fn cost(&self, work: &Work<Self::Tuning>) -> u64;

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

/// Where an output slot lies.
#[derive(Clone)]
pub enum Target {
    /// At this offset in the job's buffer.
    Buffer(u64),
    Shared(SharedRange),
}

pub type Targets = SmallVec<[Target; 1]>;

/// A plan with memory of the sizes that it was checked against.
pub struct Work<T> {
    plan: Arc<Plan<T>>,
    inputs: Inputs,
    output: SharedBuffer,
    targets: Targets,
    /// Outputs that the host has computed, and that a GPU's worker is to write.
    uploads: Vec<(SharedRange, Bytes)>,
}

impl<T> Work<T> {
    /// Targets in the buffer come in order. Shared ones overlap no other target, nor an input. Only
    /// the GPU that a range is on may be given work that has it.
    pub fn new(
        plan: Arc<Plan<T>>,
        inputs: Inputs,
        output: Buffer,
        targets: Targets,
    ) -> Result<Self> {
        let sized =
            inputs.iter().map(|input| input.len() as u64).eq(plan.input_bytes().iter().copied());
        let mut end = 0;
        let placed = targets.iter().zip(plan.output_bytes()).all(|(target, &bytes)| match target {
            Target::Buffer(offset) => {
                *offset >= std::mem::replace(&mut end, offset.saturating_add(bytes))
            }
            Target::Shared(range) => {
                range.size() == bytes && (range.gpu().is_some() || !range.as_mut_ptr().is_null())
            }
        });
        ensure!(
            sized
                && placed
                && targets.len() == plan.output_bytes().len()
                && end <= output.len() as u64,
            Internal,
            "a plan does not match its buffers"
        );
        Ok(Self { plan, inputs, output: SharedBuffer::new(output), targets, uploads: Vec::new() })
    }

    /// Writing to a GPU blocks, so that is left to the worker.
    pub fn write_computed(&mut self, range: &SharedRange, bytes: &Bytes) -> Result<()> {
        if range.gpu().is_none() {
            return range.write(bytes);
        }
        self.uploads.push((range.clone(), bytes.clone()));
        Ok(())
    }

    /// Null for a target on a GPU.
    fn output_start(&self, slot: usize) -> *mut u8 {
        match &self.targets[slot] {
            Target::Buffer(offset) => self.output.as_mut_ptr().wrapping_add(*offset as usize),
            Target::Shared(range) => range.as_mut_ptr(),
        }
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
