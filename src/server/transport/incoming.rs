//! A request's body. The peer's window reopens only as it is read, which is the back-pressure.

use std::{
    mem,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::RecvStream;

use super::{ConnectionState, Progress, windows::NARROW_BYTES};
use crate::error::{Error, Result, ensure, error};

/// Where a call's request bytes come from.
pub trait Source {
    /// The next bytes, or `None` at the end. The last ones have been dealt with.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes>>>;

    /// Keeps what arrives while the reader waits for something else. Ready once it cannot.
    fn poll_set_aside(&mut self, _: &mut Context<'_>) -> Poll<Error> {
        Poll::Pending
    }

    /// Says that this many bytes are about to be read, so that the window can be widened for them.
    fn expect(&mut self, _bytes: usize) {}

    /// Restates what the reader takes outside the budget, as for inflating. Fails if there is no room.
    fn count_overhead(&mut self, _bytes: usize) -> Result<()> {
        Ok(())
    }

    fn link(&self) -> Progress {
        Progress::default()
    }
}

/// Bytes that are all at hand.
impl<I: Iterator<Item = Bytes>> Source for I {
    fn poll_read(&mut self, _: &mut Context<'_>) -> Poll<Option<Result<Bytes>>> {
        Poll::Ready(self.next().map(Ok))
    }
}

pub struct Incoming {
    stream: RecvStream,
    connection: Rc<ConnectionState>,
    /// The size of the piece that the reader has. Its window reopens when the next is asked for.
    handed_bytes: usize,
    /// Copied together, since each small frame would keep a much larger buffer alive.
    backlog: Vec<u8>,
    /// How much of those two is counted against the allowance.
    aside_bytes: usize,
    /// Counted against the allowance too.
    overhead_bytes: usize,
}

fn gone(_: h2::Error) -> Error {
    error!(Cancelled, "the caller went away")
}

impl Incoming {
    pub(super) fn new(stream: RecvStream, connection: Rc<ConnectionState>) -> Self {
        Self {
            stream,
            connection,
            handed_bytes: 0,
            backlog: Vec::new(),
            aside_bytes: 0,
            overhead_bytes: 0,
        }
    }

    pub fn connection(&self) -> &Rc<ConnectionState> {
        &self.connection
    }

    /// Restates what is set aside. False if the allowance has no room for it.
    fn count_aside(&mut self, bytes: usize) -> bool {
        let ConnectionState { settings, traffic, .. } = &*self.connection;
        match bytes.checked_sub(self.aside_bytes) {
            Some(0) => return true,
            Some(more) if settings.allowance.take(more) => {}
            Some(_) => return false,
            None => settings.allowance.give_back(self.aside_bytes - bytes),
        }
        traffic.aside_bytes.update(|total| total + bytes - self.aside_bytes);
        traffic.wake_connection();
        self.aside_bytes = bytes;
        true
    }
}

impl Source for Incoming {
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes>>> {
        if self.handed_bytes > 0 {
            self.count_aside(self.aside_bytes.min(self.backlog.len()));
            let handed_bytes = mem::take(&mut self.handed_bytes);
            self.stream.flow_control().release_capacity(handed_bytes).map_err(gone)?;
        }
        let data = match self.backlog.is_empty() {
            true => ready!(self.stream.poll_data(cx)).transpose().map_err(gone)?,
            false => Some(mem::take(&mut self.backlog).into()),
        };
        self.handed_bytes = data.as_ref().map_or(0, Bytes::len);
        self.connection.traffic.read_bytes.update(|read| read.saturating_add(self.handed_bytes));
        Poll::Ready(data.map(Ok))
    }

    fn poll_set_aside(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        while let Poll::Ready(Some(data)) = self.stream.poll_data(cx) {
            match data {
                Ok(data) => self.backlog.extend_from_slice(&data),
                Err(cause) => return Poll::Ready(gone(cause)),
            }
        }
        match self.count_aside(self.handed_bytes + self.backlog.len()) {
            true => Poll::Pending,
            false => Poll::Ready(error!(
                Overloaded,
                "too many streams are waiting for --memory-budget; retry"
            )),
        }
    }

    fn expect(&mut self, bytes: usize) {
        let traffic = &self.connection.traffic;
        if bytes > traffic.message_bytes.get().max(NARROW_BYTES / 2) {
            traffic.message_bytes.set(bytes);
            traffic.wake_connection();
        }
    }

    fn count_overhead(&mut self, bytes: usize) -> Result<()> {
        let allowance = &self.connection.settings.allowance;
        allowance.give_back(mem::take(&mut self.overhead_bytes));
        let has_room = bytes == 0 || allowance.take(bytes);
        ensure!(has_room, Overloaded, "too many refused messages are still arriving; retry");
        self.overhead_bytes = bytes;
        Ok(())
    }

    fn link(&self) -> Progress {
        self.connection.traffic.link.inbound()
    }
}

impl Drop for Incoming {
    /// h2 would keep unread bytes in the connection's window until the reply had ended too.
    fn drop(&mut self) {
        self.count_aside(0);
        if self.overhead_bytes > 0 {
            self.connection.settings.allowance.give_back(self.overhead_bytes);
        }
        if self.handed_bytes > 0 || !self.stream.is_end_stream() {
            let _ =
                self.stream.flow_control().release_capacity(self.handed_bytes + self.backlog.len());
        }
    }
}
