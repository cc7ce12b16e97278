//! The bound on request bytes that connections hold outside the budget.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

const MIN_ALLOWANCE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Allowance {
    pub(super) limit: usize,
    used: AtomicUsize,
    /// The new connections that have a window on standby, and the tickets for one that were ever given out.
    pub(super) standby_newcomers: AtomicUsize,
    pub(super) standby_tickets: AtomicUsize,
}

impl Allowance {
    pub fn beside(budget_bytes: u64) -> Arc<Self> {
        let limit = (budget_bytes / 4).max(MIN_ALLOWANCE_BYTES) as usize;
        Arc::new(Self { limit, ..Self::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn take(&self, bytes: usize) -> bool {
        self.take_within(bytes, self.limit)
    }

    pub(super) fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn take_within(&self, bytes: usize, limit: usize) -> bool {
        let grow = |used: usize| Some(used + bytes).filter(|&total| total <= limit);
        self.used.fetch_update(Relaxed, Relaxed, grow).is_ok()
    }
}
