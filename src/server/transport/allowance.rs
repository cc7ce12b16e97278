//! The bound on request bytes that connections hold outside the budget.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

const MIN_ALLOWANCE_BYTES: u64 = 64 << 20;

pub struct Allowance {
    pub(super) limit: usize,
    used: AtomicUsize,
    /// The windows that connections keep without using them. They hold no bytes, and so are apart.
    standby: AtomicUsize,
}

impl Allowance {
    pub fn beside(budget_bytes: u64) -> Arc<Self> {
        let limit = (budget_bytes / 4).max(MIN_ALLOWANCE_BYTES) as usize;
        Arc::new(Self { limit, used: AtomicUsize::new(0), standby: AtomicUsize::new(0) })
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
        add_within(&self.used, bytes, limit)
    }

    pub(super) fn take_standby(&self, bytes: usize, limit: usize) -> bool {
        add_within(&self.standby, bytes, limit)
    }

    pub(super) fn give_back_standby(&self, bytes: usize) {
        self.standby.fetch_sub(bytes, Relaxed);
    }
}

fn add_within(count: &AtomicUsize, bytes: usize, limit: usize) -> bool {
    let grow = |used: usize| Some(used + bytes).filter(|&total| total <= limit);
    count.fetch_update(Relaxed, Relaxed, grow).is_ok()
}
