//! Accepts connections, up to their bound.
//!
//! Past the bound, and during a drain, a few more are let in for a moment as overflow connections. So a probe
//! still gets its answer, and a caller is told why it is refused.

use std::{sync::Arc, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{sync::Semaphore, time};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{
    io_threads::IoThreads,
    transport::{Accepted, Listener},
};
use crate::metrics;

/// Accepting fails when descriptors run out; trying again at once would only spin.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
const MAX_OVERFLOW: usize = 64;
const OVERFLOW_STAY: Duration = Duration::from_secs(1);
/// Descriptors for all else: overflow connections, scrapes, runtimes, devices and files.
const SPARE_DESCRIPTORS: u64 = 512;

pub struct Acceptor {
    max_connections: u32,
    permits: Arc<Semaphore>,
    overflow_permits: Arc<Semaphore>,
    draining: CancellationToken,
}

impl Acceptor {
    pub fn new(max_connections: u32, max_regions: usize) -> Arc<Self> {
        allow_descriptors(u64::from(max_connections) + max_regions as u64 + SPARE_DESCRIPTORS);
        Arc::new(Self {
            max_connections,
            permits: Arc::new(Semaphore::new(max_connections as usize)),
            overflow_permits: Arc::new(Semaphore::new(MAX_OVERFLOW)),
            draining: CancellationToken::new(),
        })
    }

    pub fn connections(&self) -> usize {
        self.max_connections as usize - self.permits.available_permits()
    }

    pub async fn accept(self: Arc<Self>, listener: Listener, threads: Arc<IoThreads>) {
        loop {
            let (socket, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    warn!(%error, "cannot accept a connection");
                    time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let permit = Arc::clone(&self.permits).try_acquire_owned().ok();
            if let Some(permit) = permit.filter(|_| !self.draining.is_cancelled()) {
                let leaving = self.draining.child_token();
                threads.adopt(Accepted { socket, peer, is_overflow: false, leaving }, permit);
                continue;
            }
            metrics::record_refused_connection();
            if let Ok(permit) = Arc::clone(&self.overflow_permits).try_acquire_owned() {
                let leaving = CancellationToken::new();
                threads.adopt(
                    Accepted { socket, peer, is_overflow: true, leaving: leaving.clone() },
                    permit,
                );
                tokio::spawn(async move {
                    time::sleep(OVERFLOW_STAY).await;
                    leaving.cancel();
                });
            }
        }
    }

    /// Tells every connection to go away, and waits until they have. Overflow connections hold no work.
    pub async fn drain(&self) {
        self.draining.cancel();
        // The semaphore is never closed, so this cannot fail.
        let _ = self.permits.acquire_many(self.max_connections).await;
    }
}

/// Raises the soft limit on open files, which is often 1,024, to the hard one.
fn allow_descriptors(needed: u64) {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // A refusal shows in the limit that is read back.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    if let Some(allowed) = getrlimit(Resource::Nofile).current.filter(|&allowed| allowed < needed) {
        warn!(allowed, needed, "the limit on open files is too low for --max-connections");
    }
}
