//! The budget's accounts, as a plain state machine with no locks, clocks or tasks.
//!
//! A request's size is only fully known once it is decoded, so a holder may have to wait for more.
//! These rules keep that free of deadlock, and keep small and large requests from crowding each other out:
//!
//! 1. A holder may wait only if its total fits beside what all waiting holders hold. So the latest
//!    of them is served, at worst, once everyone who is not waiting has finished.
//! 2. Waiting holders go first. Newcomers wait behind them, in order.
//! 3. Others may pass the waiters only with bytes that no waiting holder, nor the first newcomer,
//!    will need. What a holder is served ahead of other waiters counts as having passed them, so a
//!    flow of requests that enter small and then swell dries up before it can starve anyone.
//! 4. A request leaves some headroom free, for smaller ones. Requests that never wait may use the
//!    headroom of the waiters, which delays none of them. They may use a sixteenth of the budget in any
//!    case, since a waiter that needs nearly all of it may be kept long by a slow caller.

use std::{collections::VecDeque, task::Waker};

/// What one request holds.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub bytes: u64,
    /// How many of the bytes were taken past a waiter.
    pub passed: u64,
    /// And how many from a waiter's headroom.
    pub borrowed: u64,
}

impl Holding {
    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.passed += other.passed;
        self.borrowed += other.borrowed;
    }

    pub fn split_off(&mut self, bytes: u64) -> Self {
        let passed = self.passed.min(bytes);
        let borrowed = self.borrowed.min(bytes - passed);
        self.bytes -= bytes;
        self.passed -= passed;
        self.borrowed -= borrowed;
        Self { bytes, passed, borrowed }
    }
}

/// What a request asks for beside what it holds.
#[derive(Clone, Copy)]
pub struct Growth {
    pub bytes: u64,
    /// What must still be free afterwards.
    pub headroom: u64,
}

impl Growth {
    fn with_headroom(self) -> u64 {
        self.bytes + self.headroom
    }
}

pub type Ticket = u64;

struct Waiter {
    ticket: Ticket,
    held: u64,
    growth: Growth,
    waker: Option<Waker>,
}

pub struct Ledger {
    limit: u64,
    reserved: u64,
    passed: u64,
    borrowed: u64,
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
            borrowed: 0,
            parked: 0,
            waiters: VecDeque::new(),
            served: Vec::new(),
            next_ticket: 0,
        }
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn free(&self) -> u64 {
        self.limit - self.reserved
    }

    /// Headroom that has been borrowed is serving its purpose, and so counts as free.
    fn fits(&self, growth: Growth) -> bool {
        growth.bytes + growth.headroom.saturating_sub(self.borrowed) <= self.free()
    }

    /// What may still be taken past the waiters, and what may be borrowed of their headroom.
    fn room_beside_waiters(&self) -> (u64, u64) {
        let holders = self.waiters.iter().take_while(|waiter| waiter.held > 0).count();
        let (mut bytes, mut needed) = (0, 0);
        for Waiter { growth, .. } in self.waiters.iter().take(holders + 1) {
            (bytes, needed) = (growth.bytes.max(bytes), growth.with_headroom().max(needed));
        }
        (
            self.limit.saturating_sub(self.passed + self.parked + needed),
            (needed - bytes).max(self.limit / 16).saturating_sub(self.borrowed),
        )
    }

    /// Grows a holding if that can be done now.
    pub fn try_grow(&mut self, holding: &mut Holding, growth: Growth, may_borrow: bool) -> bool {
        if !self.fits(growth) {
            return false;
        }
        let mut more = Holding { bytes: growth.bytes, passed: 0, borrowed: 0 };
        if !self.waiters.is_empty() {
            match self.room_beside_waiters() {
                (room, _) if growth.with_headroom() <= room => more.passed = growth.bytes,
                (_, room) if growth.with_headroom() <= room && may_borrow => {
                    more.borrowed = growth.bytes;
                }
                _ => return false,
            }
        }
        self.reserved += more.bytes;
        self.passed += more.passed;
        self.borrowed += more.borrowed;
        holding.add(more);
        true
    }

    /// Joins the waiters, unless waiting could deadlock.
    pub fn wait(&mut self, holding: &Holding, mut growth: Growth) -> Option<Ticket> {
        let held = holding.bytes;
        let beside = if held > 0 { self.parked } else { 0 };
        let left = (self.limit - beside - held).checked_sub(growth.bytes)?;
        growth.headroom = growth.headroom.min(left);
        self.next_ticket += 1;
        let waiter = Waiter { ticket: self.next_ticket, held, growth, waker: None };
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
            holding.add(served);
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
        let Holding { bytes, passed, borrowed } = holding.split_off(fewer);
        self.reserved -= bytes;
        self.passed -= passed;
        self.borrowed -= borrowed;
        self.serve();
    }

    fn serve(&mut self) {
        while self.waiters.front().is_some_and(|next| self.fits(next.growth)) {
            let has_passed = self.waiters[0].held > 0 && self.waiters.len() > 1;
            self.serve_at(0, has_passed);
        }
        if self.waiters.len() < 2 {
            return;
        }
        // The first may wait long for slow callers, so those behind it pass as newcomers would.
        let ((mut room, _), mut at) = (self.room_beside_waiters(), 1);
        while at < self.waiters.len() && room > 0 {
            let growth = self.waiters[at].growth;
            if growth.with_headroom() <= room && self.fits(growth) {
                room -= growth.bytes;
                self.serve_at(at, true);
            } else {
                at += 1;
            }
        }
    }

    fn serve_at(&mut self, at: usize, has_passed: bool) {
        let Some(Waiter { ticket, held, growth, waker }) = self.waiters.remove(at) else { return };
        let passed = if has_passed { growth.bytes } else { 0 };
        self.reserved += growth.bytes;
        self.passed += passed;
        self.parked -= held;
        self.served.push((ticket, Holding { bytes: growth.bytes, passed, borrowed: 0 }));
        waker.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn just(bytes: u64) -> Growth {
        Growth { bytes, headroom: 0 }
    }

    fn holding(ledger: &mut Ledger, bytes: u64) -> Holding {
        let mut holding = Holding::default();
        assert!(ledger.try_grow(&mut holding, just(bytes), true));
        holding
    }

    fn is_served(ledger: &mut Ledger, ticket: Ticket) -> bool {
        ledger.collect(ticket, &mut Holding::default(), Waker::noop())
    }

    #[test]
    fn a_request_that_passes_and_then_swells_keeps_the_next_from_passing() {
        let mut ledger = Ledger::new(100);
        let _old = holding(&mut ledger, 20);
        ledger.wait(&Holding::default(), just(90)).unwrap();
        let small = holding(&mut ledger, 1);
        let ticket = ledger.wait(&small, just(30)).unwrap();
        assert!(
            is_served(&mut ledger, ticket)
                && !ledger.try_grow(&mut Holding::default(), just(1), false)
        );
    }

    #[test]
    fn two_holders_never_wait_for_each_other() {
        let mut ledger = Ledger::new(100);
        let (first, mut second) = (holding(&mut ledger, 40), holding(&mut ledger, 40));
        let ticket = ledger.wait(&first, just(30)).unwrap();
        assert_eq!(ledger.wait(&second, just(30)), None);
        assert!(!is_served(&mut ledger, ticket));
        ledger.shrink(&mut second, 40);
        assert!(is_served(&mut ledger, ticket));
        assert_eq!(ledger.reserved(), 70);
    }

    #[test]
    fn small_requests_pass_a_large_waiter_without_delaying_it() {
        let mut ledger = Ledger::new(100);
        let mut old = holding(&mut ledger, 50);
        let ticket = ledger.wait(&Holding::default(), just(90)).unwrap();
        let _small = holding(&mut ledger, 10);
        assert!(!ledger.try_grow(&mut Holding::default(), just(1), false));
        ledger.shrink(&mut old, 50);
        assert!(is_served(&mut ledger, ticket));
    }

    #[test]
    fn a_withdrawn_ticket_gives_its_bytes_and_its_turn_to_the_next() {
        let mut ledger = Ledger::new(100);
        let mut old = holding(&mut ledger, 100);
        let tickets =
            [80, 70, 60].map(|bytes| ledger.wait(&Holding::default(), just(bytes)).unwrap());
        ledger.cancel(tickets[1]);
        ledger.shrink(&mut old, 100);
        ledger.cancel(tickets[0]);
        assert!(is_served(&mut ledger, tickets[2]));
        assert_eq!(ledger.reserved(), 60);
    }

    #[test]
    fn a_waiters_headroom_is_lent_to_those_that_never_wait_and_does_not_delay_it() {
        let mut ledger = Ledger::new(100);
        let (mut old, mut small) = (holding(&mut ledger, 30), Holding::default());
        let ticket = ledger.wait(&Holding::default(), Growth { bytes: 70, headroom: 30 }).unwrap();
        assert!(!is_served(&mut ledger, ticket) && !ledger.try_grow(&mut small, just(1), false));
        assert!(ledger.try_grow(&mut small, just(30), true));
        assert!(!ledger.try_grow(&mut small, just(1), true));
        ledger.shrink(&mut old, 30);
        assert!(is_served(&mut ledger, ticket));
    }

    #[test]
    fn a_waiter_for_nearly_everything_does_not_shut_out_those_that_never_wait() {
        let mut ledger = Ledger::new(160);
        let (_slow, mut small) = (holding(&mut ledger, 5), Holding::default());
        ledger.wait(&Holding::default(), just(160)).unwrap();
        assert!(ledger.try_grow(&mut small, just(10), true));
        assert!(!ledger.try_grow(&mut small, just(1), true));
    }

    #[test]
    fn a_small_waiter_is_not_kept_behind_a_large_one() {
        let mut ledger = Ledger::new(100);
        let mut slow = holding(&mut ledger, 100);
        let tickets =
            [80, 80, 5].map(|bytes| ledger.wait(&Holding::default(), just(bytes)).unwrap());
        ledger.shrink(&mut slow, 5);
        assert_eq!(tickets.map(|ticket| is_served(&mut ledger, ticket)), [false, false, true]);
    }
}
