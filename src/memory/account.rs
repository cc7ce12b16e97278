//! What one connection or one stream holds of the budget, so that it can be kept to its share.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::{sync::Notify, time};

/// A share also grows when other callers let memory go. Waking for each of their calls would slow
/// them down, so a caller that is over its share looks again this often.
const RECHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Account {
    /// Requests that wait for more are left out. So all of this comes back without the budget's help,
    /// and waiting for it cannot deadlock.
    held_bytes: AtomicU64,
    watchers: AtomicUsize,
    shrunk: Notify,
    /// A stream's connection.
    parent: Option<Arc<Self>>,
}

impl Account {
    /// An account for one of this connection's streams.
    pub fn for_stream(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { parent: Some(Arc::clone(self)), ..Self::default() })
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes.load(SeqCst)
    }

    pub(super) fn connection(&self) -> &Self {
        self.parent.as_deref().unwrap_or(self)
    }

    pub(super) fn add(&self, bytes: u64) {
        self.held_bytes.fetch_add(bytes, SeqCst);
        self.parent.iter().for_each(|parent| parent.add(bytes));
    }

    pub(super) fn subtract(&self, bytes: u64) {
        self.held_bytes.fetch_sub(bytes, SeqCst);
        if self.watchers.load(SeqCst) > 0 {
            self.shrunk.notify_waiters();
        }
        self.parent.iter().for_each(|parent| parent.subtract(bytes));
    }

    /// Waits until what it holds is little enough, as nothing must be.
    pub(super) async fn wait_until(&self, is_little: impl Fn(u64) -> bool) {
        self.watchers.fetch_add(1, SeqCst);
        let _watching = Watching(self);
        loop {
            let shrunk = pin!(self.shrunk.notified());
            if is_little(self.held_bytes()) {
                return;
            }
            let _ = time::timeout(RECHECK, shrunk).await;
        }
    }
}

struct Watching<'a>(&'a Account);

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        self.0.watchers.fetch_sub(1, SeqCst);
    }
}
