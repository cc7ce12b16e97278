//! When to try again what has failed.

use std::time::{Duration, Instant};

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Backoff {
    wait: Duration,
    until: Instant,
}

impl Backoff {
    /// Each failure in a row doubles the wait.
    pub fn after(earlier: Option<Self>, now: Instant) -> Self {
        let wait = earlier.map_or(FIRST_WAIT, |earlier| LONGEST_WAIT.min(2 * earlier.wait));
        Self { wait, until: now + wait }
    }

    pub fn is_over(self, now: Instant) -> bool {
        now >= self.until
    }
}
