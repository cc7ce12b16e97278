//! Sizes HTTP/2's windows, which are promises to hold bytes that the budget has not yet seen.
//!
//! - A connection that a narrow window would hold back gets the one that it needs, for a share of the
//!   [`Allowance`]. A share is a fraction of what the others leave, so a newcomer always finds one.
//!   A long message earns less of it than a high rate, since it says less about who is held back.
//! - Widening takes a round trip. So some new connections, and those that last ceased to need a share,
//!   keep a wide window on [`Standby`].
//! - A call that waits sets its unread bytes aside and counts them against the allowance. The
//!   connection's window grows by as much, so waiting calls never starve those that would free memory.
//! - Past half of the allowance, connections with waiting calls are narrowed again. Past all of it,
//!   a call may not wait.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    Allowance,
    standby::Standby,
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
/// A connection may take this fraction of what the others leave.
const SHARE: usize = 8;

/// One connection's windows.
pub(super) struct Windows {
    allowance: Arc<Allowance>,
    /// Its share of the allowance. A narrow one has none.
    share_bytes: usize,
    standby: Standby,
    /// Whether a call has waited since the last review.
    has_waited: bool,
    /// What the peer was last told, for each stream and for the connection.
    pub stream_bytes: u32,
    pub connection_bytes: u32,
}

impl Windows {
    pub fn new(allowance: Arc<Allowance>) -> Self {
        let mut windows = Self {
            standby: Standby::for_newcomer(Arc::clone(&allowance)),
            allowance,
            share_bytes: 0,
            has_waited: false,
            stream_bytes: 0,
            connection_bytes: 0,
        };
        windows.stream_bytes = windows.window_bytes();
        windows.connection_bytes = 2 * windows.stream_bytes;
        windows
    }

    fn window_bytes(&self) -> u32 {
        let least = if self.standby.is_on() { WIDE_BYTES } else { NARROW_BYTES };
        self.share_bytes.max(least) as u32
    }

    pub fn needs_review(&self, traffic: &Traffic) -> bool {
        self.share_bytes > 0 || self.standby.is_on() || traffic.read_bytes.get() > 0
    }

    /// Narrows a connection to what it has earned since the last review.
    pub fn review(&mut self, traffic: &Traffic) {
        self.standby.review();
        let earned_bytes = self.earned_bytes(traffic);
        if self.share_bytes > 0 && earned_bytes == 0 && !self.has_waited {
            self.standby.renew();
        }
        self.narrow_to(earned_bytes);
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
        let half = self.allowance.limit / 2;
        if traffic.aside_bytes.get() > 0 {
            self.has_waited = true;
            self.narrow_to(self.allowed_bytes(WIDEST_BYTES, half));
            if self.allowance.used() >= half {
                self.standby.end();
            }
        } else if let Some(more @ 1..) = self.earned_bytes(traffic).checked_sub(self.share_bytes)
            && self.allowance.take_within(more, half)
        {
            self.share_bytes += more;
        }
    }

    /// Twice the longest message, since a window is reopened by halves. Or half of what was read since
    /// the last review, which is more than a window allows at round trips of up to a quarter of a second.
    /// Only the second earns more than a wide window, since on a slow link that would just lengthen the queue.
    fn earned_bytes(&self, traffic: &Traffic) -> usize {
        let for_message = (2 * traffic.message_bytes.get()).min(WIDE_BYTES);
        let (for_rate, limit) = (traffic.read_bytes.get() / 2, self.allowance.limit);
        self.allowed_bytes(for_message, limit / 4).max(self.allowed_bytes(for_rate, limit / 2))
    }

    /// Its share of this much of the allowance. Sizes are powers of two, so that the settings seldom change.
    fn allowed_bytes(&self, wanted: usize, within: usize) -> usize {
        if wanted <= NARROW_BYTES {
            return 0;
        }
        let others = self.allowance.used() - self.share_bytes;
        // Each call that waits sets a whole window aside.
        let most = if self.has_waited { WIDE_BYTES } else { WIDEST_BYTES };
        match (within.saturating_sub(others) / SHARE).min(wanted.min(most).next_power_of_two()) {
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
}

impl Drop for Windows {
    fn drop(&mut self) {
        self.narrow_to(0);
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
        for (bytes, least) in [(21_000, 4 * MIB), (280_000, 4 * MIB), (64 * MIB, MIB / 2)] {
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
    fn standby_is_bounded_goes_to_those_that_last_needed_a_window_and_ends() {
        let mut all = connections(&Allowance::beside(0), 60);
        let wide = |all: &mut [Windows]| -> Vec<usize> {
            (0..all.len()).filter(|&at| after_reading(&mut all[at], 0, 0) == MIB).collect()
        };
        assert_eq!(wide(&mut all), Vec::from_iter(0..8));
        for each in &mut all[20..] {
            after_reading(each, 1, 100_000);
            after_reading(each, 0, 0);
        }
        assert_eq!(wide(&mut all), Vec::from_iter((0..8).chain(44..60)));
        assert_eq!((0..600).map(|_| wide(&mut all)).last(), Some(vec![]));
    }
}
