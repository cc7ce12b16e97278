//! Sizes HTTP/2's windows, which are promises to hold bytes that the budget has not yet seen.
//!
//! - A connection starts narrow. It is widened while it is busy, for a share of the [`Allowance`].
//! - While the allowance is hardly used, one that uploads much and has no call waiting is widened again.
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
pub const NARROW_BYTES: u32 = 65_535;
const WIDE_BYTES: u32 = 1 << 20;
/// A large upload then seldom waits for the window, and takes up to a tenth less CPU.
const WIDEST_BYTES: u32 = 4 << 20;
/// Large frames cost much less for each byte than the default of 16 KiB. Two fit a wide window, so
/// that one can arrive while the other is read.
pub const MAX_FRAME_BYTES: u32 = WIDE_BYTES / 2;
/// Reading this much between two reviews makes a connection busy.
const BUSY_BYTES: usize = 16 << 10;
/// And this much, worth the widest window.
const HEAVY_BYTES: usize = 8 << 20;

/// One connection's windows.
pub(super) struct Windows {
    allowance: Arc<Allowance>,
    /// Its share of the allowance, which is also a stream's window. A narrow one has none.
    share_bytes: u32,
    /// What the peer was last told, for each stream and for the connection.
    stream_bytes: u32,
    connection_bytes: u32,
}

impl Windows {
    pub fn new(allowance: Arc<Allowance>) -> Self {
        Self {
            allowance,
            share_bytes: 0,
            stream_bytes: NARROW_BYTES,
            connection_bytes: NARROW_BYTES,
        }
    }

    pub fn is_wide(&self) -> bool {
        self.share_bytes > 0
    }

    /// Narrows a connection as far as its reading since the last review allows.
    pub fn review(&mut self, traffic: &Traffic) {
        match traffic.read_bytes.take() {
            ..BUSY_BYTES => self.narrow_to(0),
            BUSY_BYTES..HEAVY_BYTES => self.narrow_to(WIDE_BYTES),
            _ => {}
        }
    }

    pub fn adjust<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        connection: &mut h2::server::Connection<S, Queued>,
        traffic: &Traffic,
    ) {
        self.resize(traffic);
        let stream_bytes = self.share_bytes.max(NARROW_BYTES);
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
        let (has_waiting, limit) = (traffic.aside_bytes.get() > 0, self.allowance.limit);
        match (self.share_bytes, traffic.read_bytes.get()) {
            _ if has_waiting && self.allowance.used() > limit / 2 => self.narrow_to(0),
            (0, BUSY_BYTES..) => self.widen_to(WIDE_BYTES, limit / 2),
            (WIDE_BYTES, HEAVY_BYTES..) if !has_waiting => self.widen_to(WIDEST_BYTES, limit / 8),
            (WIDEST_BYTES, _) if has_waiting => {
                self.narrow_to(WIDE_BYTES);
                // It has to earn that window anew, or every short wait would change the settings.
                traffic.read_bytes.set(BUSY_BYTES);
            }
            _ => {}
        }
    }

    fn widen_to(&mut self, bytes: u32, within: usize) {
        if self.allowance.take_within((bytes - self.share_bytes) as usize, within) {
            self.share_bytes = bytes;
        }
    }

    fn narrow_to(&mut self, bytes: u32) {
        if bytes < self.share_bytes {
            self.allowance.give_back((self.share_bytes - bytes) as usize);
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

    /// A connection's share, once it has read this much more.
    fn after_reading(windows: &mut Windows, traffic: &Traffic, bytes: usize) -> usize {
        traffic.read_bytes.update(|read| read + bytes);
        (0..2).for_each(|_| windows.resize(traffic));
        windows.share_bytes as usize
    }

    #[test]
    fn a_window_follows_what_is_read_and_shrinks_for_a_waiting_call() {
        let (allowance, traffic) = (Allowance::beside(0), Traffic::default());
        let mut windows = Windows::new(Arc::clone(&allowance));
        for (read, aside, share) in [
            (100, 0, 0),
            (BUSY_BYTES, 0, MIB),
            (HEAVY_BYTES, 0, 4 * MIB),
            (0, 1, MIB),
            (MIB, 0, MIB),
            (HEAVY_BYTES, 1, MIB),
            (0, 0, 4 * MIB),
        ] {
            traffic.aside_bytes.set(aside);
            assert_eq!(after_reading(&mut windows, &traffic, read), share);
            assert_eq!(allowance.used(), share);
        }
        for (read, share) in [(HEAVY_BYTES, 4 * MIB), (MIB, MIB), (100, 0)] {
            traffic.read_bytes.set(read);
            windows.review(&traffic);
            assert_eq!(allowance.used(), share);
        }
    }

    #[test]
    fn the_widest_windows_leave_most_of_the_allowance_to_the_others() {
        let allowance = Allowance::beside(0);
        let mut all: Vec<Windows> = (0..40).map(|_| Windows::new(Arc::clone(&allowance))).collect();
        let heavy = |windows| after_reading(windows, &Traffic::default(), HEAVY_BYTES);
        let shares: Vec<usize> = all.iter_mut().map(heavy).collect();
        assert_eq!(shares, [&[4 * MIB; 2][..], &[MIB; 24], &[0; 14]].concat());
        drop(all);
        assert_eq!(allowance.used(), 0);
    }
}
