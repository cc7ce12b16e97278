//! Jobs, and how they are run and answered: whole in a batch, or shared out in parts.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use crate::{
    backend::{Task, Work, Worker},
    error::{Error, Result, error},
    memory::Buffer,
    metrics::{DeviceMetrics, OpLabel},
    plan::Part,
};

/// Whoever waits for a job. It is told the outcome exactly once, unless it has stopped waiting.
pub trait Owner: Send + Sync {
    fn is_waiting(&self) -> bool;

    fn finish(self: Box<Self>, outcome: Result<Done>);
}

pub struct Done {
    pub output: Buffer,
    pub batch_jobs: usize,
    pub queue_time: Duration,
    pub kernel_time: Duration,
}

pub struct Job<T> {
    /// Before the owner, so that a dropped job frees its memory before its reservation.
    pub work: Work<T>,
    owner: Box<dyn Owner>,
    op: OpLabel,
    queued_at: Instant,
}

impl<T> Job<T> {
    pub fn new(work: Work<T>, op: OpLabel, owner: Box<dyn Owner>) -> Self {
        Self { work, owner, op, queued_at: Instant::now() }
    }

    fn finish(
        self,
        metrics: &DeviceMetrics,
        batch_jobs: usize,
        started: Instant,
        kernel_time: Result<Duration>,
    ) {
        let queue_time = started.saturating_duration_since(self.queued_at);
        let Self { work, owner, op, .. } = self;
        owner.finish(kernel_time.map(|kernel_time| {
            metrics.record_job(op, queue_time, kernel_time, work.plan().moved_bytes());
            Done { output: work.into_output(), batch_jobs, queue_time, kernel_time }
        }));
    }
}

/// Runs and answers the jobs that are still wanted, and leaves the list empty.
pub fn run_batch<T>(worker: &mut impl Worker<T>, metrics: &DeviceMetrics, jobs: &mut Vec<Job<T>>) {
    jobs.retain(|job| job.owner.is_waiting());
    let count = jobs.len();
    if count == 0 {
        return;
    }
    let started = Instant::now();
    let mut tasks: SmallVec<[Task<'_, T>; 4]> =
        jobs.iter().map(|job| Task::whole(&job.work)).collect();
    let outcome = run_guarded(worker, &mut tasks);
    let times: SmallVec<[Duration; 4]> = tasks.into_iter().map(|task| task.kernel_time).collect();
    metrics.record_batch(count);
    for (job, time) in jobs.drain(..).zip(times) {
        job.finish(metrics, count, started, outcome.clone().map(|()| time));
    }
}

/// A panic fails these tasks alone, and the thread lives on.
fn run_guarded<T>(worker: &mut impl Worker<T>, tasks: &mut [Task<'_, T>]) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| worker.run(tasks)))
        .unwrap_or_else(|_| Err(error!(Internal, "a worker panicked while running this batch")))
}

/// A large job that several workers run at once. The last to let go of it answers it.
pub struct SharedJob<T> {
    job: Job<T>,
    parts: Vec<Part>,
    started: OnceLock<Instant>,
    failure: OnceLock<Error>,
}

impl<T> SharedJob<T> {
    pub fn new(job: Job<T>, parts: Vec<Part>) -> Arc<Self> {
        Arc::new(Self { job, parts, started: OnceLock::new(), failure: OnceLock::new() })
    }

    pub fn run_part(
        self: Arc<Self>,
        index: usize,
        worker: &mut impl Worker<T>,
        metrics: &DeviceMetrics,
    ) {
        let started = *self.started.get_or_init(Instant::now);
        if self.failure.get().is_none() {
            let task = Task { part: self.parts[index].clone(), ..Task::whole(&self.job.work) };
            let outcome = match self.job.owner.is_waiting() {
                true => run_guarded(worker, &mut [task]),
                false => Err(error!(Cancelled, "the caller went away")),
            };
            if let Err(error) = outcome {
                self.failure.get_or_init(|| error);
            }
        }
        if let Some(Self { job, failure, .. }) = Arc::into_inner(self) {
            metrics.record_batch(1);
            job.finish(
                metrics,
                1,
                started,
                failure.into_inner().map_or(Ok(started.elapsed()), Err),
            );
        }
    }
}
