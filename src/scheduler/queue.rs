//! The queue, as a plain state machine with no locks, clocks or threads.

use std::collections::VecDeque;

/// Enough to spread a launch's cost thin, and few enough that the first job is not kept long.
pub const MAX_BATCH_JOBS: usize = 256;

/// Holds whole jobs `W`, and handles `S` to jobs that are shared out in parts. Its length is
/// bounded by the memory budget, of which every job holds some.
pub struct Queue<W, S> {
    entries: VecDeque<Entry<W, S>>,
    batch_cost: u64,
}

enum Entry<W, S> {
    Whole { job: W, cost: u64 },
    Shared { job: S, next: usize, parts: usize },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Turn<W, S> {
    Batch(Vec<W>),
    Part(S, usize),
}

impl<W, S: Clone> Queue<W, S> {
    pub fn new(batch_cost: u64) -> Self {
        Self { entries: VecDeque::new(), batch_cost }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn push_whole(&mut self, job: W, cost: u64) {
        self.entries.push_back(Entry::Whole { job, cost });
    }

    pub fn push_shared(&mut self, job: S, parts: usize) {
        self.entries.push_back(Entry::Shared { job, next: 0, parts });
    }

    /// The whole jobs at the front, up to the cost limit and always one at least; or one part of a
    /// shared job, which then goes to the back so that others get in between its parts.
    pub fn take(&mut self) -> Option<Turn<W, S>> {
        match self.entries.pop_front()? {
            Entry::Shared { job, next, parts } => {
                if next + 1 < parts {
                    self.entries.push_back(Entry::Shared {
                        job: job.clone(),
                        next: next + 1,
                        parts,
                    });
                }
                Some(Turn::Part(job, next))
            }
            Entry::Whole { job, cost } => {
                let (mut batch, mut room) = (vec![job], self.batch_cost.saturating_sub(cost));
                while batch.len() < MAX_BATCH_JOBS
                    && let Some(Entry::Whole { job, cost }) = self.entries.pop_front_if(
                        |next| matches!(next, Entry::Whole { cost, .. } if *cost <= room),
                    )
                {
                    batch.push(job);
                    room -= cost;
                }
                Some(Turn::Batch(batch))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(mut queue: Queue<u32, char>) -> Vec<Turn<u32, char>> {
        std::iter::from_fn(|| queue.take()).collect()
    }

    #[test]
    fn a_backlog_is_batched_up_to_the_cost_limit() {
        let mut queue = Queue::new(100);
        [(1, 40), (2, 60), (3, 1), (4, 500), (5, 1)]
            .into_iter()
            .for_each(|(job, cost)| queue.push_whole(job, cost));
        assert_eq!(drain(queue), [vec![1, 2], vec![3], vec![4], vec![5]].map(Turn::Batch));
    }

    #[test]
    fn jobs_that_cost_nothing_still_make_bounded_batches() {
        let mut queue = Queue::new(100);
        (0..=MAX_BATCH_JOBS as u32).for_each(|job| queue.push_whole(job, 0));
        assert_eq!(drain(queue)[1], Turn::Batch(vec![MAX_BATCH_JOBS as u32]));
    }

    #[test]
    fn others_get_in_between_the_parts_of_a_large_job() {
        let mut queue = Queue::new(100);
        queue.push_shared('a', 3);
        queue.push_whole(1, 10);
        queue.push_shared('b', 1);
        let parts = |job, part| Turn::Part(job, part);
        assert_eq!(
            drain(queue),
            [parts('a', 0), Turn::Batch(vec![1]), parts('b', 0), parts('a', 1), parts('a', 2)]
        );
    }
}
