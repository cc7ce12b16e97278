//! A connection's place among `--max-connections`: what the acceptor knows of its use.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub struct Place {
    /// Fires when the connection is told to go away.
    pub leaving: CancellationToken,
    usage: Mutex<Usage>,
}

/// Health needs no credentials, so neither its checks nor its watches count as use.
#[derive(Clone, Copy)]
pub struct Usage {
    /// Whether no call of its has been let in yet.
    pub is_stranger: bool,
    pub open_calls: usize,
    /// When it came, or when its last call ended.
    pub idle_since: Instant,
    /// Whether it is to be closed without waiting for the peer.
    pub is_cut_off: bool,
}

/// Counts a call as open.
pub struct InUse(Arc<Place>);

impl Place {
    pub fn new(leaving: CancellationToken) -> Arc<Self> {
        let usage = Usage {
            is_stranger: true,
            open_calls: 0,
            idle_since: Instant::now(),
            is_cut_off: false,
        };
        Arc::new(Self { leaving, usage: Mutex::new(usage) })
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    /// For a call that has shown the credentials that the server needs.
    pub fn start_call(self: &Arc<Self>) -> InUse {
        let mut usage = self.usage.lock();
        (usage.is_stranger, usage.open_calls) = (false, usage.open_calls + 1);
        InUse(Arc::clone(self))
    }

    pub fn cut_off(&self) {
        self.usage.lock().is_cut_off = true;
        self.leaving.cancel();
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut usage = self.0.usage.lock();
        usage.open_calls -= 1;
        if usage.open_calls == 0 {
            usage.idle_since = Instant::now();
        }
    }
}
