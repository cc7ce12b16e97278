//! Sizes HTTP/2's windows, which are promises to hold bytes that the budget has not yet seen.
//!
//! - A connection that a narrow window would hold back gets the one that it needs, for a share of the
//!   [`Allowance`]. A share is a fraction of what the others leave, so a newcomer always finds one.
//! - Widening takes a round trip. So some connections keep a wide window on standby, for a few minutes
//!   after they came or last needed one.
//! - A call that waits sets its unread bytes aside and counts them against the allowance. The
//!   connection's window grows by as much, so waiting calls never starve those that would free memory.
//! - Past half of the allowance, connections with waiting calls are narrowed again. Past all of it,
//!   a call may not wait.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    Allowance,
    state::{Queued, Traffic},
};

/// HTTP/2's default, which a peer may use before it has read the server's settings.
pub const NARROW_BYTES: usize = 65_535;
const WIDE_BYTES: usize = 1 << 20;
/// A large upload then seldom waits for the window, and takes up to a tenth less CPU.
const WIDEST_BYTES: usize = 4 << 20;
/// Large frames cost much less for each byte than the default of 16 KiB. Two fit a wide window, so
/// that one can arrive while the other is read.
pub const MAX_FRAME_BYTES: u32 = WIDE_BYTES as u32 / 2;
/// A connection may take this fraction of what the others leave of half the allowance.
const SHARE: usize = 8;
/// Five minutes.
const STANDBY_REVIEWS: u32 = 600;

/// One connection's windows.
pub(super) struct Windows {
    allowance: Arc<Allowance>,
    /// Its share of the allowance. A narrow one has none.
    share_bytes: usize,
    /// For how many more reviews it stays wide without a share.
    standby_reviews: u32,
    /// Whether a call has waited since the last review.
    has_waited: bool,
    /// What the peer was last told, for each stream and for the connection.
    pub stream_bytes: u32,
    pub connection_bytes: u32,
}

/// Twice the longest message, since a window is reopened by halves. Or half of what was read since
/// the last review, which is more than a window allows at round trips of up to a quarter of a second.
/// Only the second earns more than a wide window, since on a slow link that would just lengthen the queue.
fn needed_bytes(traffic: &Traffic) -> usize {
    match (2 * traffic.message_bytes.get()).min(WIDE_BYTES).max(traffic.read_bytes.get() / 2) {
        ..=NARROW_BYTES => 0,
        bytes => bytes.min(WIDEST_BYTES).next_power_of_two(),
    }
}

impl Windows {
    pub fn new(allowance: Arc<Allowance>) -> Self {
        let mut windows = Self {
            allowance,
            share_bytes: 0,
            standby_reviews: 0,
            has_waited: false,
            stream_bytes: 0,
            connection_bytes: 0,
        };
        // Half of the room for standby is kept for connections that have shown their need.
        windows.stand_by(windows.allowance.limit / 8);
        windows.stream_bytes = windows.window_bytes();
        windows.connection_bytes = 2 * windows.stream_bytes;
        windows
    }

    fn window_bytes(&self) -> u32 {
        let least = if self.standby_reviews > 0 { WIDE_BYTES } else { NARROW_BYTES };
        self.share_bytes.max(least) as u32
    }

    pub fn needs_review(&self, traffic: &Traffic) -> bool {
        self.share_bytes > 0 || self.standby_reviews > 0 || traffic.read_bytes.get() > 0
    }

    /// Narrows a connection to what it has needed since the last review, and to its share.
    pub fn review(&mut self, traffic: &Traffic) {
        self.narrow_to(needed_bytes(traffic).min(self.allowed_bytes()));
        match self.standby_reviews {
            _ if self.share_bytes > 0 => self.stand_by(self.allowance.limit / 4),
            0 | 1 => self.end_standby(),
            _ => self.standby_reviews -= 1,
        }
        self.has_waited = false;
        traffic.read_bytes.set(0);
        traffic.message_bytes.set(0);
    }

    pub fn adjust<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        connection: &mut h2::server::Connection<S, Queued>,
        traffic: &Traffic,
    ) {
        self.resize(traffic);
        let stream_bytes = self.window_bytes();
        // This fails while earlier settings are unacknowledged, and is then tried on the next turn.
        if stream_bytes != self.stream_bytes
            && connection.set_initial_window_size(stream_bytes).is_ok()
        {
            self.stream_bytes = stream_bytes;
        }
        let wanted_bytes = 2 * stream_bytes as usize + traffic.aside_bytes.get();
        // HTTP/2 has no larger window.
        let connection_bytes = wanted_bytes.min(i32::MAX as usize) as u32;
        if connection_bytes != self.connection_bytes {
            connection.set_target_window_size(connection_bytes);
            self.connection_bytes = connection_bytes;
        }
    }

    fn resize(&mut self, traffic: &Traffic) {
        if traffic.aside_bytes.get() > 0 {
            self.has_waited = true;
            self.narrow_to(self.allowed_bytes());
            if self.allowance.used() >= self.allowance.limit / 2 {
                self.end_standby();
            }
        } else if needed_bytes(traffic) > self.share_bytes {
            let bytes = needed_bytes(traffic).min(self.allowed_bytes());
            if bytes > self.share_bytes
                && self.allowance.take_within(bytes - self.share_bytes, self.allowance.limit / 2)
            {
                self.share_bytes = bytes;
            }
        }
    }

    /// Sizes are powers of two, so that the settings seldom change.
    fn allowed_bytes(&self) -> usize {
        let others = self.allowance.used() - self.share_bytes;
        // Each call that waits sets a whole window aside.
        let most = if self.has_waited { WIDE_BYTES } else { WIDEST_BYTES };
        match ((self.allowance.limit / 2).saturating_sub(others) / SHARE).min(most) {
            ..=NARROW_BYTES => 0,
            bytes => 1 << bytes.ilog2(),
        }
    }

    fn narrow_to(&mut self, bytes: usize) {
        if bytes < self.share_bytes {
            self.allowance.give_back(self.share_bytes - bytes);
            self.share_bytes = bytes;
        }
    }

    fn stand_by(&mut self, within: usize) {
        if self.standby_reviews > 0 || self.allowance.take_standby(WIDE_BYTES, within) {
            self.standby_reviews = STANDBY_REVIEWS;
        }
    }

    fn end_standby(&mut self) {
        if std::mem::take(&mut self.standby_reviews) > 0 {
            self.allowance.give_back_standby(WIDE_BYTES);
        }
    }
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.narrow_to(0);
        self.end_standby();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// A connection's window, after one review's time of reading this many messages of this size.
    fn after_reading(windows: &mut Windows, count: usize, bytes: usize) -> usize {
        let traffic = Traffic::default();
        traffic.read_bytes.set(count * bytes);
        traffic.message_bytes.set(bytes);
        windows.resize(&traffic);
        windows.review(&traffic);
        windows.window_bytes() as usize
    }

    fn connections(allowance: &Arc<Allowance>, count: usize) -> Vec<Windows> {
        (0..count).map(|_| Windows::new(Arc::clone(allowance))).collect()
    }

    #[test]
    fn a_share_follows_the_messages_and_the_rate_and_shrinks_for_a_waiting_call() {
        let allowance = Allowance::beside(0);
        let mut windows = Windows::new(Arc::clone(&allowance));
        for (count, bytes, share) in [
            (2, 21_000, 0),
            (1, 400_000, MIB),
            (400, 1000, MIB / 4),
            (0, 0, 0),
            (1, 3_000_000, 2 * MIB),
            (3, 3_000_000, 4 * MIB),
        ] {
            after_reading(&mut windows, count, bytes);
            assert_eq!(allowance.used(), share);
        }
        let waiting = Traffic::default();
        waiting.aside_bytes.set(1);
        windows.resize(&waiting);
        assert_eq!(allowance.used(), MIB);
        assert!(allowance.take(allowance.limit / 2));
        windows.resize(&waiting);
        assert_eq!(windows.window_bytes() as usize, NARROW_BYTES);
    }

    #[test]
    fn a_newcomer_gets_its_share_however_many_others_are_busy() {
        for (bytes, least) in [(21_000, 4 * MIB), (100_000, 4 * MIB), (64 * MIB, MIB / 2)] {
            let allowance = Allowance::beside(1 << 30);
            let mut others = connections(&allowance, 140);
            let traffic = Traffic::default();
            traffic.read_bytes.set(2 * bytes);
            traffic.message_bytes.set(bytes);
            // Each is reviewed twice, and any may widen in between.
            for turn in 0..2 * 140 {
                others.iter_mut().for_each(|other| other.resize(&traffic));
                after_reading(&mut others[turn % 140], 2, bytes);
            }
            let mut newcomer = Windows::new(Arc::clone(&allowance));
            assert!(after_reading(&mut newcomer, 3, 3_000_000) >= least, "beside {bytes}");
            assert!(allowance.used() <= allowance.limit / 2);
            drop((others, newcomer));
            assert_eq!(allowance.used(), 0);
        }
    }

    #[test]
    fn standby_is_bounded_keeps_room_for_those_that_needed_a_window_and_ends() {
        let mut all = connections(&Allowance::beside(0), 40);
        let wide = |all: &mut [Windows]| {
            all.iter_mut().map(|each| after_reading(each, 0, 0)).filter(|&it| it == MIB).count()
        };
        assert_eq!(wide(&mut all), 8);
        all[20..].iter_mut().for_each(|each| _ = after_reading(each, 1, 400_000));
        assert_eq!(wide(&mut all), 16);
        assert_eq!((0..STANDBY_REVIEWS).map(|_| wide(&mut all)).last(), Some(0));
    }
}
