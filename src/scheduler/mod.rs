//! Batches jobs onto a device's workers. There is no timer: a worker takes what is waiting, so a
//! lone job never waits and batches grow with load.

mod job;
mod queue;
#[cfg(test)]
mod simulation;
mod workers;

pub use job::{Done, Job, Owner, run_batch};
pub use queue::MAX_BATCH_JOBS;
pub use workers::Workers;
