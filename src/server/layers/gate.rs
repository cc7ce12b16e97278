//! Refuses new work while the server is shutting down, and on connections past the bound.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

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

    pub fn check(&self, call: &Call) -> Result<()> {
        ensure!(!self.closed.load(Ordering::Acquire), ShuttingDown, "the server is shutting down");
        ensure!(
            !call.connection.is_overflow,
            Overloaded,
            "the server is at --max-connections; retry"
        );
        Ok(())
    }
}
