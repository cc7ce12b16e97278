//! Sizes HTTP/2's windows, which are promises to hold bytes that the budget has not yet seen.
//!
//! - A connection starts narrow. It is widened while it is busy, for a share of the [`Allowance`].
//! - A call that waits sets its unread bytes aside and counts them against the allowance. The
//!   connection's window grows by as much, so waiting calls never starve those that would free memory.
//! - Past half of the allowance, connections with waiting calls are narrowed again. Past all of it,
//!   a call may not wait.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::io::{AsyncRead, AsyncWrite};

use super::link::{Queued, Traffic};

/// HTTP/2's default, which a peer may use before it has read the server's settings.
pub const NARROW_BYTES: u32 = 65_535;
const WIDE_BYTES: u32 = 1 << 20;
/// Large frames cost much less for each byte than the default of 16 KiB. Two fit a wide window, so
/// that one can arrive while the other is read.
pub const MAX_FRAME_BYTES: u32 = WIDE_BYTES / 2;
/// Reading this much between two reviews makes a connection busy.
const BUSY_BYTES: usize = 16 << 10;
const MIN_ALLOWANCE_BYTES: u64 = 64 << 20;

/// The memory that all connections may use for request bytes outside the budget.
pub struct Allowance {
    limit: usize,
    used: AtomicUsize,
}

impl Allowance {
    pub fn beside(budget_bytes: u64) -> Arc<Self> {
        let limit = (budget_bytes / 4).max(MIN_ALLOWANCE_BYTES) as usize;
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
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

    fn take_within(&self, bytes: usize, limit: usize) -> bool {
        let grow = |used: usize| Some(used + bytes).filter(|&total| total <= limit);
        self.used.fetch_update(Relaxed, Relaxed, grow).is_ok()
    }
}

/// One connection's windows.
pub(super) struct Windows {
    allowance: Arc<Allowance>,
    wide: bool,
    /// What the peer was last told, for each stream and for the connection.
    stream_bytes: u32,
    connection_bytes: u32,
}

impl Windows {
    pub fn new(allowance: Arc<Allowance>) -> Self {
        Self { allowance, wide: false, stream_bytes: NARROW_BYTES, connection_bytes: NARROW_BYTES }
    }

    pub fn is_wide(&self) -> bool {
        self.wide
    }

    /// Narrows a connection that has not been busy since the last review.
    pub fn review(&mut self, traffic: &Traffic) {
        if traffic.read_bytes.take() < BUSY_BYTES {
            self.narrow();
        }
    }

    pub fn adjust<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        connection: &mut h2::server::Connection<S, Queued>,
        traffic: &Traffic,
    ) {
        let (aside_bytes, half) = (traffic.aside_bytes.get(), self.allowance.limit / 2);
        if aside_bytes > 0 && self.allowance.used() > half {
            self.narrow();
        } else if !self.wide && traffic.read_bytes.get() >= BUSY_BYTES {
            self.wide = self.allowance.take_within(WIDE_BYTES as usize, half);
        }
        let stream_bytes = if self.wide { WIDE_BYTES } else { NARROW_BYTES };
        // This fails while earlier settings are unacknowledged, and is then tried on the next turn.
        if stream_bytes != self.stream_bytes
            && connection.set_initial_window_size(stream_bytes).is_ok()
        {
            self.stream_bytes = stream_bytes;
        }
        // At most MAX_STREAM_CALLS windows are set aside, which is well within HTTP/2's 2 GiB.
        let connection_bytes = 2 * stream_bytes + aside_bytes as u32;
        if connection_bytes != self.connection_bytes {
            connection.set_target_window_size(connection_bytes);
            self.connection_bytes = connection_bytes;
        }
    }

    fn narrow(&mut self) {
        if std::mem::take(&mut self.wide) {
            self.allowance.give_back(WIDE_BYTES as usize);
        }
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.narrow();
    }
}
