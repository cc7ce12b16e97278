//! Whether bytes are queued on a connection's link, and how many have crossed it.
//!
//! A call sees only whole frames of its own, which on a slow link may be far apart.

use std::{cell::Cell, time::Duration};

use tokio::time::Instant;

use super::listener::Unsent;

/// A frame that takes this long to arrive shows that the link is what holds calls up.
const SLOW_FRAME: Duration = Duration::from_millis(10);

/// One direction of a link.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// Of all calls together.
    pub moved_bytes: u64,
    /// When bytes were last known to be queued on it.
    pub backed_up_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Link {
    unsent: Option<Unsent>,
    /// Reply bytes that h2 holds, and those that it has written so far.
    pub queued_bytes: Cell<u64>,
    pub written_bytes: Cell<u64>,
    received_bytes: Cell<u64>,
    /// For a data frame of which only part has come.
    frame_started: Cell<Option<Instant>>,
    slow_frame_ended: Cell<Option<Instant>>,
}

impl Link {
    pub fn new(unsent: Unsent) -> Self {
        Self { unsent: Some(unsent), ..Self::default() }
    }

    /// Notes one read from the socket.
    pub fn received(&self, data_bytes: usize, has_ended_frame: bool, is_in_data: bool) {
        self.received_bytes.update(|received| received + data_bytes as u64);
        if has_ended_frame {
            self.slow_frame_ended.set(self.inbound().backed_up_at);
            self.frame_started.set(None);
        }
        if is_in_data {
            self.frame_started.update(|started| started.or_else(|| Some(Instant::now())));
        }
    }

    pub fn inbound(&self) -> Progress {
        let slow_frame = self.frame_started.get().filter(|started| started.elapsed() >= SLOW_FRAME);
        Progress {
            moved_bytes: self.received_bytes.get(),
            backed_up_at: slow_frame.map(|_| Instant::now()).or(self.slow_frame_ended.get()),
        }
    }

    /// The kernel takes megabytes at once, so bytes count as moved only once they have left it.
    pub fn outbound(&self) -> Progress {
        let unsent_bytes = self.unsent.map_or(0, Unsent::bytes);
        Progress {
            moved_bytes: self.written_bytes.get().saturating_sub(unsent_bytes),
            backed_up_at: (unsent_bytes + self.queued_bytes.get() > 0).then(Instant::now),
        }
    }
}
