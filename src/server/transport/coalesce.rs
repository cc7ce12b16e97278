//! Gathers writes into one system call.
//!
//! h2 flushes after every data frame of 256 bytes or more, which makes a write for each small
//! reply. This socket ignores those flushes. The connection flushes it when h2 has nothing more to do.
//! One large piece of a reply waits too, uncopied, so that the trailers behind it go in the same write.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BufMut, BytesMut};
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use super::link::{LARGE_PIECE_BYTES, Queued, Traffic};

const MAX_GATHERED_BYTES: usize = LARGE_PIECE_BYTES;

pub struct Coalesced<S>(Rc<RefCell<State<S>>>);

struct State<S> {
    socket: S,
    gathered: Vec<u8>,
    /// The large piece, and how many of the gathered bytes go before it.
    held: Option<(Queued, usize)>,
    traffic: Rc<Traffic>,
    is_blocked: bool,
    /// What [`Coalesced::read_ahead`] has read, and h2 has not.
    ahead: BytesMut,
}

/// What h2 has written and the socket has not seen.
#[derive(Clone, Copy)]
pub(super) struct Backlog {
    pub bytes: usize,
    pub has_large_piece: bool,
    /// Whether h2 has more that was not taken. It then reads nothing while it owes a control frame.
    pub is_blocked: bool,
}

impl<S: AsyncWrite + Unpin> Coalesced<S> {
    /// Two handles: one for h2, and one to flush with.
    pub fn pair(socket: S) -> (Self, Self) {
        Self::for_replies(socket, Rc::default())
    }

    /// A pair that can hold the large pieces that are queued on `traffic`.
    pub(super) fn for_replies(socket: S, traffic: Rc<Traffic>) -> (Self, Self) {
        let state = Rc::new(RefCell::new(State {
            socket,
            gathered: Vec::new(),
            held: None,
            traffic,
            is_blocked: false,
            ahead: BytesMut::new(),
        }));
        (Self(Rc::clone(&state)), Self(state))
    }

    pub(super) fn backlog(&self) -> Backlog {
        let State { gathered, held, is_blocked, .. } = &*self.0.borrow();
        let bytes = gathered.len() + held.as_ref().map_or(0, |(held, _)| held.remaining());
        Backlog { bytes, has_large_piece: held.is_some(), is_blocked: *is_blocked }
    }

    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.borrow_mut();
        while !state.gathered.is_empty() || state.held.is_some() {
            ready!(state.poll_write_through(cx, &[]))?;
        }
        Pin::new(&mut state.socket).poll_flush(cx)
    }
}

impl<S: AsyncWrite + Unpin> State<S> {
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        if length > MAX_GATHERED_BYTES && self.hold(slices, length).is_some() {
            return Poll::Ready(Ok(length));
        }
        while self.gathered.len() + length > MAX_GATHERED_BYTES {
            if let written @ 1.. = ready!(self.poll_write_through(cx, slices))? {
                return Poll::Ready(Ok(written));
            }
        }
        slices.iter().for_each(|slice| self.gathered.extend_from_slice(slice));
        Poll::Ready(Ok(length))
    }

    /// Writes what has gathered and then `more`, and returns how much of `more` went.
    fn poll_write_through(
        &mut self,
        cx: &mut Context<'_>,
        more: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (held, at) =
            self.held.as_ref().map_or((&[][..], 0), |(held, at)| (held.as_slice(), *at));
        let own = [&self.gathered[..at], held, &self.gathered[at..]].map(IoSlice::new);
        let slices: SmallVec<[IoSlice<'_>; 6]> =
            own.iter().chain(more).filter(|slice| !slice.is_empty()).copied().collect();
        let mut written = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, &slices))?;
        drop(slices);
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        if let Some((held, before)) = &mut self.held {
            let of_held = written.saturating_sub(*before).min(held.remaining());
            held.advance(of_held);
            *before = before.saturating_sub(written);
            written -= of_held;
            self.held.take_if(|(held, _)| !held.has_remaining());
        }
        let own = written.min(self.gathered.len());
        self.gathered.drain(..own);
        Poll::Ready(Ok(written - own))
    }

    /// Takes a write whose last slice is a large piece of a reply, unless one is waiting already.
    fn hold(&mut self, slices: &[IoSlice<'_>], length: usize) -> Option<()> {
        let (last, others) = slices.split_last().filter(|_| self.held.is_none())?;
        let before = Some(self.gathered.len() + length - last.len());
        let before = before.filter(|&bytes| bytes <= MAX_GATHERED_BYTES)?;
        self.held = Some((self.traffic.share(last)?, before));
        others.iter().for_each(|slice| self.gathered.extend_from_slice(slice));
        Some(())
    }
}

impl<S: AsyncRead + Unpin> Coalesced<S> {
    /// Reads on h2's behalf, until so many bytes wait for it.
    pub(super) fn read_ahead(&self, cx: &mut Context<'_>, most_bytes: usize) -> io::Result<()> {
        let State { socket, ahead, .. } = &mut *self.0.borrow_mut();
        let room = most_bytes.saturating_sub(ahead.len());
        if let Poll::Ready(1..) = poll_read_buf(Pin::new(socket), cx, &mut ahead.limit(room))? {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Coalesced<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let State { socket, ahead, .. } = &mut *self.0.borrow_mut();
        if ahead.is_empty() {
            return Pin::new(socket).poll_read(cx, buffer);
        }
        buffer.put_slice(&ahead.split_to(buffer.remaining().min(ahead.len())));
        if ahead.is_empty() {
            *ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Coalesced<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.borrow_mut();
        let outcome = state.poll_take(cx, slices);
        state.is_blocked = outcome.is_pending();
        outcome
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.0.borrow_mut().socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::poll_fn};

    use bytes::Bytes;
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn writes_of_any_size_arrive_in_order_through_a_narrow_socket() {
        let mut rng = fastrand::Rng::with_seed(1);
        let sent: Bytes = (0..4_000_000).map(|_| rng.u8(..)).collect();
        let (near, mut far) = tokio::io::duplex(10_000);
        let (traffic, mut held, mut queued_bytes) = (Rc::default(), 0, 0);
        let (mut socket, flusher) = Coalesced::for_replies(near, Rc::clone(&traffic));
        let write = async {
            let mut rest = sent.clone();
            while !rest.is_empty() {
                let most = if rng.bool() { 300 } else { 3 * MAX_GATHERED_BYTES };
                let head = rest.split_to(rng.usize(..rest.len().min(20)));
                let piece = rest.split_to(rng.usize(1..=most.min(rest.len())));
                match rng.u8(..4) {
                    0 => socket.write_all_buf(&mut head.chain(piece)).await,
                    _ => {
                        queued_bytes += piece.len() as u64;
                        socket.write_all_buf(&mut head.chain(Queued::new(piece, &traffic))).await
                    }
                }
                .unwrap();
                held += usize::from(flusher.0.borrow().held.is_some());
            }
            poll_fn(|cx| flusher.poll_send(cx)).await.unwrap();
        };
        let mut received = vec![0; sent.len()];
        tokio::join!(write, far.read_exact(&mut received)).1.unwrap();
        assert!(received == sent && held > 10);
        assert_eq!(
            [&traffic.queued_bytes, &traffic.written_bytes].map(Cell::get),
            [0, queued_bytes]
        );
        assert!(sent.is_unique());
    }

    #[tokio::test]
    async fn reading_ahead_frees_the_peer_within_its_bound_and_keeps_the_order() {
        let sent: Vec<u8> = (0..=255).cycle().take(50_000).collect();
        let (near, mut far) = tokio::io::duplex(1000);
        let (mut socket, helper) = Coalesced::pair(near);
        let help = || {
            poll_fn(|cx| helper.read_ahead(cx, 30_000).map_or(Poll::Ready(()), |()| Poll::Pending))
        };
        tokio::select! {
            written = far.write_all(&sent[..31_000]) => written.unwrap(),
            () = help() => panic!("reading ahead failed"),
        }
        (0..10).for_each(|_| assert!(help().now_or_never().is_none()));
        assert_eq!(helper.0.borrow().ahead.len(), 30_000);
        let mut received = vec![0; sent.len()];
        tokio::try_join!(far.write_all(&sent[31_000..]), socket.read_exact(&mut received)).unwrap();
        assert!(received == sent);
    }
}
