//! Tells a slow peer from a stalled one.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

use super::Progress;

/// Within each timeout a peer must move this fraction of the most that it has owed. If any byte would
/// do, a byte now and then could hold a large reservation for ever.
const SHARE: u64 = 256;
/// On a slow link a call's bytes queue behind other calls'. So while the link is backed up, all that
/// crosses it counts, up to this much between two of the call's own moves.
const MAX_EXCUSED_BYTES: u64 = 64 << 20;

/// A clock that runs while the server waits for a peer. It costs nothing until then.
pub struct StallTimer {
    timeout: Duration,
    timer: Option<Pin<Box<Sleep>>>,
    /// The bytes that will stop the clock; zero while it is stopped.
    due_bytes: u64,
    /// Since the peer last owed nothing.
    most_owed_bytes: u64,
    /// What had crossed the link when the clock started, and when this timeout did.
    link_bytes_at_start: u64,
    link_bytes: u64,
}

impl StallTimer {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            timer: None,
            due_bytes: 0,
            most_owed_bytes: 0,
            link_bytes_at_start: 0,
            link_bytes: 0,
        }
    }

    pub fn moved(&mut self, bytes: u64) {
        self.due_bytes = self.due_bytes.saturating_sub(bytes);
    }

    /// For when the peer owes nothing, or the server is the one that keeps it waiting.
    pub fn stop(&mut self) {
        (self.due_bytes, self.most_owed_bytes) = (0, 0);
    }

    /// Starts the clock if it is stopped. Gives the timeout once the peer has stalled.
    pub fn poll_stalled(
        &mut self,
        cx: &mut Context<'_>,
        owed_bytes: u64,
        link: impl Fn() -> Progress,
    ) -> Poll<Duration> {
        let end = || Instant::now() + self.timeout;
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(end())));
        if self.due_bytes == 0 {
            self.most_owed_bytes = self.most_owed_bytes.max(owed_bytes);
            self.due_bytes = (self.most_owed_bytes / SHARE).min(owed_bytes).max(1);
            self.link_bytes = link().moved_bytes;
            self.link_bytes_at_start = self.link_bytes;
            timer.as_mut().reset(end());
        }
        while timer.as_mut().poll(cx).is_ready() {
            let Progress { moved_bytes, backed_up_at } = link();
            let is_excused = backed_up_at.is_some_and(|at| at + self.timeout >= timer.deadline())
                && moved_bytes > self.link_bytes + self.most_owed_bytes / SHARE
                && moved_bytes <= self.link_bytes_at_start + MAX_EXCUSED_BYTES;
            if !is_excused {
                return Poll::Ready(self.timeout);
            }
            self.link_bytes = moved_bytes;
            timer.as_mut().reset(end());
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    /// How many seconds a peer that owes 256,000 bytes lasts at these rates, up to a minute.
    async fn seconds_allowed(bytes_a_second: u64, on_link: u64, is_backed_up: bool) -> u64 {
        let mut stall_timer = StallTimer::new(Duration::from_millis(9500));
        for second in 0..60 {
            let link = || Progress {
                moved_bytes: second * on_link,
                backed_up_at: is_backed_up.then(Instant::now),
            };
            if stall_timer
                .poll_stalled(&mut Context::from_waker(Waker::noop()), 256_000, link)
                .is_ready()
            {
                return second;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            stall_timer.moved(bytes_a_second);
        }
        60
    }

    #[tokio::test(start_paused = true)]
    async fn a_trickle_is_a_stall_but_a_slow_flow_is_not() {
        assert_eq!(seconds_allowed(0, 0, false).await, 10);
        assert_eq!(seconds_allowed(99, 99, true).await, 10);
        assert_eq!(seconds_allowed(100, 100, false).await, 60);
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_may_wait_its_turn_on_a_slow_link_but_not_hide_behind_other_calls() {
        assert_eq!(seconds_allowed(0, 200, true).await, 60);
        assert_eq!(seconds_allowed(0, 200, false).await, 10);
        assert_eq!(seconds_allowed(0, MAX_EXCUSED_BYTES / 15, true).await, 20);
    }

    #[tokio::test(start_paused = true)]
    async fn what_is_due_does_not_shrink_with_what_is_left() {
        let (mut stall_timer, mut due) = (StallTimer::new(Duration::from_secs(1)), Vec::new());
        for owed_bytes in [256_000, 2560, 10] {
            let _ = stall_timer.poll_stalled(
                &mut Context::from_waker(Waker::noop()),
                owed_bytes,
                Progress::default,
            );
            due.push(stall_timer.due_bytes);
            stall_timer.moved(stall_timer.due_bytes);
        }
        assert_eq!(due, [1000, 1000, 10]);
    }
}
