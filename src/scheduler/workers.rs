//! One device's threads, and the queue that they pull from.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::{Condvar, Mutex};

use super::{
    job::{Job, SharedJob, run_batch},
    queue::{Queue, Turn},
};
use crate::{
    backend::{Backend, Worker},
    metrics::DeviceMetrics,
};

/// Dropping it finishes the queued jobs, then ends the threads.
pub struct Workers<T> {
    shared: Arc<Shared<T>>,
    part_bytes: Option<u64>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    work_waits: Condvar,
    metrics: DeviceMetrics,
}

struct State<T> {
    queue: Queue<Job<T>, Arc<SharedJob<T>>>,
    closed: bool,
}

impl<T: Send + Sync + 'static> Workers<T> {
    pub fn start(
        device: &str,
        backend: &impl Backend<Tuning = T>,
        workers: Vec<impl Worker<T>>,
    ) -> io::Result<Self> {
        let state = Mutex::new(State { queue: Queue::new(backend.batch_bytes()), closed: false });
        let shared = Arc::new(Shared {
            state,
            work_waits: Condvar::new(),
            metrics: DeviceMetrics::new(device),
        });
        let mut pool = Self { shared, part_bytes: backend.part_bytes(), threads: Vec::new() };
        for (number, worker) in workers.into_iter().enumerate() {
            let shared = Arc::clone(&pool.shared);
            let thread = thread::Builder::new().name(format!("{device}-{number}"));
            pool.threads.push(thread.spawn(move || shared.serve(worker))?);
        }
        Ok(pool)
    }

    pub fn count(&self) -> usize {
        self.threads.len()
    }

    pub fn metrics(&self) -> &DeviceMetrics {
        &self.shared.metrics
    }

    pub fn push(&self, job: Job<T>, cost: u64) {
        let plan = job.work.plan();
        match self.part_bytes.filter(|&bytes| plan.cost_bytes() > bytes) {
            Some(part_bytes) => {
                let parts = plan.parts(part_bytes);
                let count = parts.len();
                let job = SharedJob::new(job, parts);
                self.shared.state.lock().queue.push_shared(job, count);
            }
            None => self.shared.state.lock().queue.push_whole(job, cost),
        }
        self.shared.work_waits.notify_one();
    }
}

impl<T> Shared<T> {
    fn serve(&self, mut worker: impl Worker<T>) {
        while let Some(turn) = self.next_turn() {
            match turn {
                Turn::Batch(mut jobs) => run_batch(&mut worker, &self.metrics, &mut jobs),
                Turn::Part(job, index) => job.run_part(index, &mut worker, &self.metrics),
            }
        }
    }

    fn next_turn(&self) -> Option<Turn<Job<T>, Arc<SharedJob<T>>>> {
        let mut state = self.state.lock();
        self.work_waits.wait_while(&mut state, |state| state.queue.is_empty() && !state.closed);
        let turn = state.queue.take();
        // Each worker wakes the next, so only as many wake as there is work for.
        if !state.queue.is_empty() {
            self.work_waits.notify_one();
        }
        turn
    }
}

impl<T> Drop for Workers<T> {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.work_waits.notify_all();
        for thread in self.threads.drain(..) {
            // A thread that panicked has already said so on standard error.
            let _ = thread.join();
        }
    }
}
