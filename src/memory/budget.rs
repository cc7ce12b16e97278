//! The memory budget: bytes are reserved before they are allocated, and given back on drop.

use std::{future::poll_fn, mem, sync::Arc, task::Poll};

use bytes::Bytes;
use parking_lot::Mutex;

use super::ledger::{Holding, Ledger, Ticket};
use crate::error::{Error, Result, ensure, error};

pub struct Budget {
    limit: u64,
    ledger: Mutex<Ledger>,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, ledger: Mutex::new(Ledger::new(limit)) })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn reserved(&self) -> u64 {
        self.ledger.lock().reserved()
    }

    /// A reservation of nothing, to be grown.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { budget: Arc::clone(self), holding: Holding::default() }
    }

    /// Refuses an amount that no amount of waiting would free.
    pub fn check_possible(&self, bytes: u64) -> Result<()> {
        let limit = self.limit;
        ensure!(
            bytes <= limit,
            TooLarge,
            "the request and its result need {bytes} bytes, but --memory-budget is {limit}"
        );
        Ok(())
    }
}

pub struct Reservation {
    budget: Arc<Budget>,
    holding: Holding,
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.holding.bytes
    }

    /// Holds at least `bytes`, or fails at once and holds what it held.
    pub fn try_hold(&mut self, bytes: u64) -> Result<()> {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes()) else { return Ok(()) };
        self.budget.check_possible(bytes)?;
        let grown = self.budget.ledger.lock().try_grow(&mut self.holding, more);
        if grown { Ok(()) } else { Err(self.overloaded(bytes)) }
    }

    /// Holds at least `bytes`, waiting for them unless that could deadlock.
    pub async fn hold(&mut self, bytes: u64) -> Result<()> {
        if self.try_hold(bytes).is_ok() {
            return Ok(());
        }
        self.budget.check_possible(bytes)?;
        let more = bytes - self.bytes();
        let ticket = self.budget.ledger.lock().wait(&self.holding, more);
        let ticket = ticket.ok_or_else(|| self.overloaded(bytes))?;
        let waiting = Waiting { budget: &self.budget, ticket };
        poll_fn(|cx| {
            match self.budget.ledger.lock().collect(ticket, &mut self.holding, cx.waker()) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
        mem::forget(waiting);
        Ok(())
    }

    /// Gives back whatever is held beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        if let Some(fewer @ 1..) = self.bytes().checked_sub(bytes) {
            self.budget.ledger.lock().shrink(&mut self.holding, fewer);
        }
    }

    /// Ties this reservation to some bytes: it is given back when their last slice is dropped.
    pub fn cover<T: AsRef<[u8]> + Send + 'static>(self, bytes: T) -> Bytes {
        Bytes::from_owner(Covered { bytes, _reservation: self })
    }

    #[cold]
    fn overloaded(&self, bytes: u64) -> Error {
        let limit = self.budget.limit;
        error!(
            Overloaded,
            "the memory budget of {limit} bytes has no room for {bytes} more now; retry"
        )
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Withdraws a ticket when the task that waits on it is dropped.
struct Waiting<'a> {
    budget: &'a Budget,
    ticket: Ticket,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.budget.ledger.lock().cancel(self.ticket);
    }
}

/// Fields drop in order, so the memory is free before the budget says so.
struct Covered<T> {
    bytes: T,
    _reservation: Reservation,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Covered<T> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Waker},
    };

    use super::*;
    use crate::error::Reason;

    #[test]
    fn a_full_budget_differs_from_one_that_is_too_small() {
        let budget = Budget::new(100);
        let mut held = budget.reservation();
        held.try_hold(60).unwrap();
        let reason = |bytes| budget.reservation().try_hold(bytes).unwrap_err().reason();
        assert_eq!((reason(41), reason(101)), (Reason::Overloaded, Reason::TooLarge));
    }

    #[test]
    fn covered_bytes_stay_reserved_until_their_last_slice_is_gone() {
        let budget = Budget::new(100);
        let mut held = budget.reservation();
        held.try_hold(10).unwrap();
        let slice = held.cover(vec![0u8; 10]).slice(2..3);
        assert_eq!(budget.reserved(), 10);
        drop(slice);
        assert_eq!(budget.reserved(), 0);
    }

    #[test]
    fn a_waiter_dropped_after_being_served_leaks_nothing() {
        let budget = Budget::new(100);
        let (mut held, mut waiter) = (budget.reservation(), budget.reservation());
        held.try_hold(100).unwrap();
        {
            let mut waiting = pin!(waiter.hold(50));
            assert!(waiting.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            drop(held);
            assert_eq!(budget.reserved(), 50);
        }
        assert_eq!((budget.reserved(), waiter.bytes()), (0, 0));
    }
}
