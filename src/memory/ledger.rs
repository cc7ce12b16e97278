//! The budget's accounts, as a plain state machine with no locks, clocks or tasks.
//!
//! A request's size is only fully known once it is decoded, so a holder may have to wait for more.
//! Three rules keep that free of deadlock, and keep small requests from crowding out a large one:
//!
//! 1. A holder may wait only if its total fits beside what all waiting holders hold. So the latest
//!    of them is served, at worst, once everyone who is not waiting has finished.
//! 2. Waiting holders go first. Newcomers wait behind them, in order.
//! 3. Others may pass the waiters only with bytes that no waiting holder, nor the first newcomer,
//!    will need. What a holder is served ahead of other waiters counts as having passed them, so a
//!    flow of requests that enter small and then swell dries up before it can starve anyone.

use std::{collections::VecDeque, task::Waker};

/// What one request holds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub bytes: u64,
    /// How many of the bytes were taken past a waiter.
    pub passed: u64,
}

pub type Ticket = u64;

struct Waiter {
    ticket: Ticket,
    held: u64,
    more: u64,
    waker: Option<Waker>,
}

pub struct Ledger {
    limit: u64,
    reserved: u64,
    passed: u64,
    /// The bytes held by waiters.
    parked: u64,
    /// Holders, latest first, and then newcomers, earliest first.
    waiters: VecDeque<Waiter>,
    /// What has been served but not yet collected.
    served: Vec<(Ticket, Holding)>,
    next_ticket: Ticket,
}

impl Ledger {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            reserved: 0,
            passed: 0,
            parked: 0,
            waiters: VecDeque::new(),
            served: Vec::new(),
            next_ticket: 0,
        }
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Adds `more` to a holding if that can be done now.
    pub fn try_grow(&mut self, holding: &mut Holding, more: u64) -> bool {
        if more > self.limit - self.reserved {
            return false;
        }
        let holders = self.waiters.iter().take_while(|waiter| waiter.held > 0).count();
        if let Some(needed) = self.waiters.iter().take(holders + 1).map(|waiter| waiter.more).max()
        {
            if self.passed + more + self.parked + needed > self.limit {
                return false;
            }
            self.passed += more;
            holding.passed += more;
        }
        self.reserved += more;
        holding.bytes += more;
        true
    }

    /// Joins the waiters, unless waiting could deadlock.
    pub fn wait(&mut self, holding: &Holding, more: u64) -> Option<Ticket> {
        let held = holding.bytes;
        let beside = if held > 0 { self.parked } else { 0 };
        if more > self.limit - beside - held {
            return None;
        }
        self.next_ticket += 1;
        let waiter = Waiter { ticket: self.next_ticket, held, more, waker: None };
        if held > 0 {
            self.waiters.push_front(waiter);
        } else {
            self.waiters.push_back(waiter);
        }
        self.parked += held;
        self.serve();
        Some(self.next_ticket)
    }

    /// Whether the ticket has been served; if so, its bytes are added to the holding.
    pub fn collect(&mut self, ticket: Ticket, holding: &mut Holding, waker: &Waker) -> bool {
        if let Some(at) = self.served.iter().position(|each| each.0 == ticket) {
            let (_, served) = self.served.swap_remove(at);
            holding.bytes += served.bytes;
            holding.passed += served.passed;
            return true;
        }
        if let Some(waiter) = self.waiters.iter_mut().find(|each| each.ticket == ticket) {
            waiter.waker = Some(waker.clone());
        }
        false
    }

    /// Withdraws a ticket that has not been collected.
    pub fn cancel(&mut self, ticket: Ticket) {
        let mut served = Holding::default();
        if self.collect(ticket, &mut served, Waker::noop()) {
            self.reserved -= served.bytes;
            self.passed -= served.passed;
        } else if let Some(at) = self.waiters.iter().position(|each| each.ticket == ticket) {
            self.parked -= self.waiters[at].held;
            self.waiters.remove(at);
        }
        self.serve();
    }

    pub fn shrink(&mut self, holding: &mut Holding, fewer: u64) {
        let passed = holding.passed.min(fewer);
        holding.passed -= passed;
        holding.bytes -= fewer;
        self.passed -= passed;
        self.reserved -= fewer;
        self.serve();
    }

    fn serve(&mut self) {
        while let Some(next) =
            self.waiters.pop_front_if(|next| next.more <= self.limit - self.reserved)
        {
            self.reserved += next.more;
            self.parked -= next.held;
            let passed = if next.held > 0 && !self.waiters.is_empty() { next.more } else { 0 };
            self.passed += passed;
            self.served.push((next.ticket, Holding { bytes: next.more, passed }));
            if let Some(waker) = next.waker {
                waker.wake();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(ledger: &mut Ledger, bytes: u64) -> Holding {
        let mut holding = Holding::default();
        assert!(ledger.try_grow(&mut holding, bytes));
        holding
    }

    fn is_served(ledger: &mut Ledger, ticket: Ticket) -> bool {
        ledger.collect(ticket, &mut Holding::default(), Waker::noop())
    }

    #[test]
    fn a_request_that_passes_and_then_swells_keeps_the_next_from_passing() {
        let mut ledger = Ledger::new(100);
        let _old = holding(&mut ledger, 20);
        ledger.wait(&Holding::default(), 90).unwrap();
        let small = holding(&mut ledger, 1);
        let ticket = ledger.wait(&small, 30).unwrap();
        assert!(is_served(&mut ledger, ticket) && !ledger.try_grow(&mut Holding::default(), 1));
    }

    #[test]
    fn two_holders_never_wait_for_each_other() {
        let mut ledger = Ledger::new(100);
        let (first, mut second) = (holding(&mut ledger, 40), holding(&mut ledger, 40));
        let ticket = ledger.wait(&first, 30).unwrap();
        assert_eq!(ledger.wait(&second, 30), None);
        assert!(!is_served(&mut ledger, ticket));
        ledger.shrink(&mut second, 40);
        assert!(is_served(&mut ledger, ticket));
        assert_eq!(ledger.reserved(), 70);
    }

    #[test]
    fn small_requests_pass_a_large_waiter_without_delaying_it() {
        let mut ledger = Ledger::new(100);
        let mut old = holding(&mut ledger, 50);
        let ticket = ledger.wait(&Holding::default(), 90).unwrap();
        let _small = holding(&mut ledger, 10);
        assert!(!ledger.try_grow(&mut Holding::default(), 1));
        ledger.shrink(&mut old, 50);
        assert!(is_served(&mut ledger, ticket));
    }

    #[test]
    fn a_withdrawn_ticket_gives_its_bytes_and_its_turn_to_the_next() {
        let mut ledger = Ledger::new(100);
        let mut old = holding(&mut ledger, 100);
        let tickets = [80, 70, 60].map(|bytes| ledger.wait(&Holding::default(), bytes).unwrap());
        ledger.cancel(tickets[1]);
        ledger.shrink(&mut old, 100);
        ledger.cancel(tickets[0]);
        assert!(is_served(&mut ledger, tickets[2]));
        assert_eq!(ledger.reserved(), 60);
    }
}
