//! Finds out when a peer has read the pages that were lent to its socket.
//!
//! TCP cannot tell: on this host, bytes are acknowledged while they still lie in the lent pages. But
//! to answer a PING, a peer must have read all that came before it, however many relays lie between.

use std::{
    rc::Rc,
    task::{Context, Poll},
};

use h2::{Ping, PingPong};

use super::lending::Loans;

pub struct Receipts {
    pub loans: Rc<Loans>,
    pings: Option<PingPong>,
    /// The last PING follows this position.
    asked_until: u64,
    is_waiting: bool,
    /// Whether the answer has gone unread for so long that it should wake the connection.
    is_overdue: bool,
}

impl Receipts {
    pub fn new(loans: Rc<Loans>, pings: Option<PingPong>) -> Self {
        Self { loans, pings, asked_until: 0, is_waiting: false, is_overdue: false }
    }

    /// Takes an answer that has come, and says whether it has left h2 a new PING to write. h2 has
    /// written `waiting_bytes` that the socket has not seen, and the PING can share their segment.
    pub fn ask(&mut self, cx: &mut Context<'_>, (waiting_bytes, has_large): (usize, bool)) -> bool {
        let Some(pings) = &mut self.pings else { return false };
        if self.is_waiting {
            if !matches!(pings.poll_pong(cx), Poll::Ready(Ok(_))) {
                return false;
            }
            self.loans.shelf.confirm(self.asked_until);
        }
        let shelf = self.loans.shelf.status();
        let is_due = shelf.lent_until > self.asked_until || (has_large && shelf.is_in_use);
        let until = self.loans.position() + waiting_bytes as u64;
        self.is_waiting =
            is_due && until > self.asked_until && pings.send_ping(Ping::opaque()).is_ok();
        if self.is_waiting {
            (self.asked_until, self.is_overdue) = (until, false);
        }
        self.is_waiting
    }

    /// Whether an answer is coming that nothing waits for, and so can be read with the next request.
    pub fn can_wait(&self) -> bool {
        self.is_waiting && !self.is_overdue && !self.loans.shelf.status().is_in_use
    }

    pub fn review(&mut self) {
        self.is_overdue = true;
        self.loans.trim();
    }
}
