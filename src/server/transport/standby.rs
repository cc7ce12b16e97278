//! Which connections keep a wide window without using it. Such a window holds no bytes, and so is
//! counted apart from the allowance.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::Allowance;

/// Five minutes.
const REVIEWS: u32 = 600;
/// There is a place for a new connection for each this much of the allowance, and two for those that were busy.
const BYTES_A_PLACE: usize = 8 << 20;

enum Claim {
    None,
    Newcomer,
    /// The last few tickets are valid, so each new one displaces the oldest.
    Ticket(usize),
}

pub(super) struct Standby {
    allowance: Arc<Allowance>,
    claim: Claim,
    reviews_left: u32,
}

impl Standby {
    pub fn for_newcomer(allowance: Arc<Allowance>) -> Self {
        let take = |taken| (taken < allowance.limit / BYTES_A_PLACE).then_some(taken + 1);
        let taken = allowance.standby_newcomers.fetch_update(Relaxed, Relaxed, take);
        let claim = taken.map_or(Claim::None, |_| Claim::Newcomer);
        Self { allowance, claim, reviews_left: REVIEWS }
    }

    pub fn is_on(&self) -> bool {
        match self.claim {
            Claim::None => false,
            Claim::Newcomer => true,
            Claim::Ticket(ticket) => {
                let places = 2 * (self.allowance.limit / BYTES_A_PLACE);
                self.allowance.standby_tickets.load(Relaxed) - ticket <= places
            }
        }
    }

    /// For a connection that has just ceased to need its share.
    pub fn renew(&mut self) {
        self.end();
        self.claim = Claim::Ticket(self.allowance.standby_tickets.fetch_add(1, Relaxed));
        self.reviews_left = REVIEWS;
    }

    pub fn review(&mut self) {
        self.reviews_left = self.reviews_left.saturating_sub(1);
        if self.reviews_left == 0 {
            self.end();
        }
    }

    pub fn end(&mut self) {
        if let Claim::Newcomer = std::mem::replace(&mut self.claim, Claim::None) {
            self.allowance.standby_newcomers.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.end();
    }
}
