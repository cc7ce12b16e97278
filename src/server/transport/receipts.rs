//! Finds out when a peer has read the pages that were lent to its socket.
//!
//! TCP cannot tell: on this host, bytes are acknowledged while they still lie in the lent pages. But
//! to answer a PING, a peer must have read all that came before it, however many relays lie between.

use std::{
    rc::Rc,
    task::{Context, Poll},
};

use h2::{Ping, PingPong};

use super::{coalesce::Backlog, lending::Loans};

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

    /// Takes an answer that has come, and says whether it has left h2 a new PING to write. Asking
    /// before the backlog is sent lets the PING share its segment.
    pub fn ask(&mut self, cx: &mut Context<'_>, backlog: Backlog) -> bool {
        let Some(pings) = &mut self.pings else { return false };
        if self.is_waiting {
            if !matches!(pings.poll_pong(cx), Poll::Ready(Ok(_))) {
                return false;
            }
            self.loans.shelf.confirm(self.asked_until);
        }
        let shelf = self.loans.shelf.status();
        let is_due =
            shelf.lent_until > self.asked_until || (backlog.has_large_piece && shelf.is_in_use);
        let until = self.loans.position() + backlog.bytes as u64;
        let can_ask = !backlog.is_blocked && until > self.asked_until;
        self.is_waiting = is_due && can_ask && pings.send_ping(Ping::opaque()).is_ok();
        if self.is_waiting {
            (self.asked_until, self.is_overdue) = (until, false);
        }
        self.is_waiting
    }

    pub fn is_waiting(&self) -> bool {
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

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use futures_util::FutureExt;

    use super::*;
    use crate::memory::Shelves;

    #[tokio::test]
    async fn an_answer_frees_only_what_was_lent_before_its_ping() {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (mut server, (_calls, mut peer)) =
            tokio::try_join!(h2::server::handshake(near), h2::client::handshake(far)).unwrap();
        let shelf = Shelves::beside(1 << 30).shelf();
        let mut receipts = Receipts::new(Loans::new(shelf.clone()), server.ping_pong());
        let ask = |receipts: &mut Receipts, bytes, is_blocked| {
            let backlog = Backlog { bytes, has_large_piece: false, is_blocked };
            receipts.ask(&mut Context::from_waker(Waker::noop()), backlog)
        };
        let mut exchange = || {
            for _ in 0..4 {
                assert!(server.accept().now_or_never().is_none());
                assert!((&mut peer).now_or_never().is_none());
            }
        };
        let earn = || (0..100).find_map(|_| (shelf.lend(&[0], 0), shelf.take(1 << 20)).1).unwrap();
        let free = || std::iter::from_fn(|| shelf.take(1 << 20)).collect::<Vec<_>>().len();
        let (first, second) = (earn(), earn());

        assert!(shelf.lend(&{ first }, 100));
        assert!(!ask(&mut receipts, 100, true) && ask(&mut receipts, 100, false));
        assert!(!receipts.can_wait() && shelf.lend(&{ second }, 200));
        assert!(!ask(&mut receipts, 200, false) && receipts.can_wait() && free() == 0);
        receipts.review();
        assert!(!receipts.can_wait());
        exchange();
        assert_eq!((ask(&mut receipts, 200, false), free()), (true, 1));
        exchange();
        assert_eq!((ask(&mut receipts, 200, false), free()), (false, 2));
    }
}
