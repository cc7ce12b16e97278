//! A request's body. The peer's window reopens only as it is read, which is the back-pressure.

use std::{
    mem,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::RecvStream;

use super::ConnectionState;
use crate::error::{Error, Result, error};

/// Where a call's request bytes come from.
pub trait Source {
    /// The next bytes, or `None` at the end. The last ones have been dealt with.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes>>>;

    /// Keeps what arrives while the reader waits for something else. Ready once it cannot.
    fn poll_set_aside(&mut self, _: &mut Context<'_>) -> Poll<Error> {
        Poll::Pending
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
}

fn gone(_: h2::Error) -> Error {
    error!(Cancelled, "the caller went away")
}

impl Incoming {
    pub(super) fn new(stream: RecvStream, connection: Rc<ConnectionState>) -> Self {
        Self { stream, connection, handed_bytes: 0, backlog: Vec::new(), aside_bytes: 0 }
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
}

impl Drop for Incoming {
    /// h2 would keep unread bytes in the connection's window until the reply had ended too.
    fn drop(&mut self) {
        self.count_aside(0);
        if self.handed_bytes > 0 || !self.stream.is_end_stream() {
            let _ =
                self.stream.flow_control().release_capacity(self.handed_bytes + self.backlog.len());
        }
    }
}
