//! Accepts connections, up to their bound.
//!
//! At the bound an idle connection makes way. If there is none, and during a drain, a few more are let in
//! for a moment as overflow connections. So a probe still gets its answer, and a caller is told why it is refused.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{sync::Semaphore, time};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tracing::warn;

use super::{
    io_threads::IoThreads,
    roster::Roster,
    transport::{Accepted, Listener, Place},
};
use crate::metrics;

/// Accepting fails when descriptors run out; trying again at once would only spin.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
const MAX_OVERFLOW: usize = 64;
const OVERFLOW_STAY: Duration = Duration::from_secs(1);
/// Descriptors for all else: overflow and evicted connections, scrapes, runtimes, devices and files.
const SPARE_DESCRIPTORS: u64 = 768;

pub struct Acceptor {
    roster: Mutex<Roster>,
    /// All but overflow connections, which hold no work.
    open: TaskTracker,
    overflow_permits: Arc<Semaphore>,
    draining: CancellationToken,
}

impl Acceptor {
    pub fn new(max_connections: u32, max_regions: usize) -> Arc<Self> {
        allow_descriptors(u64::from(max_connections) + max_regions as u64 + SPARE_DESCRIPTORS);
        Arc::new(Self {
            roster: Mutex::new(Roster::new(max_connections as usize)),
            open: TaskTracker::new(),
            overflow_permits: Arc::new(Semaphore::new(MAX_OVERFLOW)),
            draining: CancellationToken::new(),
        })
    }

    pub fn connections(&self) -> usize {
        self.roster.lock().count()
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
            let place = Place::new(self.draining.child_token());
            if let Some(permit) = self.admit(&place) {
                threads.adopt(Accepted { socket, peer, is_overflow: false, place }, permit);
                continue;
            }
            metrics::record_refused_connection();
            if let Ok(permit) = Arc::clone(&self.overflow_permits).try_acquire_owned() {
                let leaving = CancellationToken::new();
                let place = Place::new(leaving.clone());
                threads.adopt(Accepted { socket, peer, is_overflow: true, place }, permit);
                tokio::spawn(async move {
                    time::sleep(OVERFLOW_STAY).await;
                    leaving.cancel();
                });
            }
        }
    }

    fn admit(self: &Arc<Self>, place: &Arc<Place>) -> Option<Permit> {
        if self.draining.is_cancelled() {
            return None;
        }
        let number = self.roster.lock().add(place)?;
        Some(Permit { acceptor: Arc::clone(self), number, _open: self.open.token() })
    }

    /// Tells every connection to go away, and waits until they have.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.open.close();
        self.open.wait().await;
    }
}

/// Keeps a connection on the roster until it has closed.
struct Permit {
    acceptor: Arc<Acceptor>,
    number: u64,
    _open: TaskTrackerToken,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.acceptor.roster.lock().remove(self.number);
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
