//! Refuses new work while the server is shutting down, and on connections past the bound.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use super::{Answer, Concern, refuse};
use crate::{
    error::{Result, ensure},
    server::method::Call,
};

#[derive(Clone, Default)]
pub struct Gate {
    closed: Arc<AtomicBool>,
}

impl Gate {
    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    fn check(&self, call: &Call) -> Result<()> {
        ensure!(!self.closed.load(Ordering::Acquire), ShuttingDown, "the server is shutting down");
        ensure!(
            !call.connection.is_overflow,
            Overloaded,
            "the server is at --max-connections; retry"
        );
        Ok(())
    }
}

impl Concern for Gate {
    fn handle(&self, call: Call, next: impl FnOnce(Call) -> Answer) -> Answer {
        match if call.method.is_probe() { Ok(()) } else { self.check(&call) } {
            Ok(()) => next(call),
            Err(error) => refuse(error),
        }
    }
}
