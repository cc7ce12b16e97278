//! What a connection and its calls know of each other. All are on one thread.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    task::Waker,
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::{Allowance, Place, link::Link};
use crate::{memory::Account, server::reload::Current};

/// HTTP/2 streams on one connection. A client queues its calls past this.
pub(super) const MAX_CALLS: u32 = 1024;
/// The calls that may stay open for ever get half, so that health always finds room.
pub const MAX_STREAM_CALLS: usize = MAX_CALLS as usize / 2;

/// What all connections share.
pub struct Settings {
    pub tls: Option<Current<TlsAcceptor>>,
    pub stall_timeout: Duration,
    pub allowance: Arc<Allowance>,
}

pub struct ConnectionState {
    pub settings: Arc<Settings>,
    pub peer: String,
    /// Whether the peer showed a certificate that the client CA signed.
    pub certified: bool,
    /// Whether it came when the server could take no more connections, and so may only ask for health.
    pub is_overflow: bool,
    pub place: Arc<Place>,
    /// What its calls hold of the budget.
    pub account: Arc<Account>,
    pub stream_slots: Arc<Semaphore>,
    pub(super) traffic: Rc<Traffic>,
}

#[derive(Default)]
pub(super) struct Traffic {
    pub open_calls: Cell<usize>,
    /// Request bytes read since the windows were last reviewed.
    pub read_bytes: Cell<usize>,
    /// The longest message that a call has set out to read since then.
    pub message_bytes: Cell<usize>,
    /// Request bytes that waiting calls have set aside.
    pub aside_bytes: Cell<usize>,
    pub link: Link,
    connection: RefCell<Option<Waker>>,
}

impl Traffic {
    pub fn new(link: Link) -> Rc<Self> {
        Rc::new(Self { link, ..Self::default() })
    }

    pub fn register(&self, waker: &Waker) {
        self.connection.borrow_mut().get_or_insert_with(|| waker.clone());
    }

    pub fn wake_connection(&self) {
        self.connection.borrow().iter().for_each(Waker::wake_by_ref);
    }
}

/// Reply bytes in h2's hands. They hold their request's memory, even after its call has ended, so
/// the connection watches them go.
pub(super) struct Queued {
    bytes: Bytes,
    traffic: Rc<Traffic>,
}

impl Queued {
    pub fn new(bytes: Bytes, traffic: &Rc<Traffic>) -> Self {
        traffic.link.queued_bytes.update(|queued| queued + bytes.len() as u64);
        Self { bytes, traffic: Rc::clone(traffic) }
    }
}

impl Buf for Queued {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.traffic.link.queued_bytes.update(|queued| queued - count as u64);
        self.traffic.link.written_bytes.update(|written| written + count as u64);
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.traffic.link.queued_bytes.update(|queued| queued - self.bytes.len() as u64);
    }
}
