//! Counts and logs each request exactly once, however it ends.

use std::time::Instant;

use crate::{
    error::{Code, Error},
    metrics::{self, OpLabel},
};

/// Records its request when dropped: as cancelled, unless an outcome was set.
pub struct Record {
    pub op: OpLabel,
    code: Code,
    arrived: Instant,
}

impl Record {
    pub fn start() -> Self {
        Self { op: OpLabel::Unknown, code: Code::Cancelled, arrived: Instant::now() }
    }

    /// For a message that turned out not to start a request.
    pub fn discard(self) {
        std::mem::forget(self);
    }

    pub fn finish(mut self, failure: Option<&Error>) {
        self.code = failure.map_or(Code::Ok, |error| error.reason().code());
        let op = self.op.name();
        match failure {
            Some(error) if self.code == Code::Internal => {
                tracing::error!(op, %error, "request failed")
            }
            Some(error) => {
                tracing::debug!(op, reason = error.reason().name(), %error, "request refused")
            }
            None => {}
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        metrics::record_request(self.op, self.code, self.arrived.elapsed());
    }
}
