//! Gathers writes into one system call.
//!
//! h2 flushes after every data frame of 256 bytes or more, which makes a write for each small
//! reply. This socket ignores those flushes. The connection flushes it when h2 has nothing more to do.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Below this, copying costs less than the system call that it saves.
const MAX_GATHERED_BYTES: usize = 64 << 10;

pub struct Coalesced<S>(Rc<RefCell<State<S>>>);

struct State<S> {
    socket: S,
    gathered: Vec<u8>,
}

impl<S: AsyncWrite + Unpin> Coalesced<S> {
    /// Two handles: one for h2, and one to flush with.
    pub fn pair(socket: S) -> (Self, Self) {
        let state = Rc::new(RefCell::new(State { socket, gathered: Vec::new() }));
        (Self(Rc::clone(&state)), Self(state))
    }

    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.borrow_mut();
        while !state.gathered.is_empty() {
            ready!(state.poll_write_through(cx, &[]))?;
        }
        Pin::new(&mut state.socket).poll_flush(cx)
    }
}

impl<S: AsyncWrite + Unpin> State<S> {
    /// Writes what has gathered and then `more`, and returns how much of `more` went.
    fn poll_write_through(
        &mut self,
        cx: &mut Context<'_>,
        more: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let all = [IoSlice::new(&self.gathered)].into_iter().chain(more.iter().copied());
        let slices: SmallVec<[IoSlice<'_>; 4]> = all.filter(|slice| !slice.is_empty()).collect();
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, &slices))?;
        drop(slices);
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        let own = written.min(self.gathered.len());
        self.gathered.drain(..own);
        Poll::Ready(Ok(written - own))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Coalesced<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.borrow_mut().socket).poll_read(cx, buffer)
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
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        while state.gathered.len() + length > MAX_GATHERED_BYTES {
            if let written @ 1.. = ready!(state.poll_write_through(cx, slices))? {
                return Poll::Ready(Ok(written));
            }
        }
        slices.iter().for_each(|slice| state.gathered.extend_from_slice(slice));
        Poll::Ready(Ok(length))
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
    use bytes::{Buf, Bytes};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn writes_of_any_size_arrive_in_order_through_a_narrow_socket() {
        let mut rng = fastrand::Rng::with_seed(1);
        let sent: Bytes = (0..4_000_000).map(|_| rng.u8(..)).collect();
        let (near, mut far) = tokio::io::duplex(10_000);
        let (mut socket, _) = Coalesced::pair(near);
        let write = async {
            let mut rest = sent.clone();
            while !rest.is_empty() {
                let most = if rng.bool() { 300 } else { 3 * MAX_GATHERED_BYTES };
                let head = rest.split_to(rng.usize(..rest.len().min(20)));
                let piece = rest.split_to(rng.usize(1..=most.min(rest.len())));
                socket.write_all_buf(&mut head.chain(piece)).await.unwrap();
            }
            socket.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        tokio::join!(write, far.read_to_end(&mut received)).1.unwrap();
        assert!(received == sent);
    }
}
