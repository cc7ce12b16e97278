//! Lends a socket the pages of large replies, which spares it clearing as many and copying into them.
//!
//! Only what lies on the connection's [`Shelf`] is lent. `receipts` finds out when the peer has read it.

use std::{
    cell::{Cell, RefCell},
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
};

use ::metrics::Counter;
use smallvec::SmallVec;
use tokio::{
    io::AsyncWrite,
    net::{TcpStream, tcp::OwnedWriteHalf},
};

use super::{link::LARGE_PIECE_BYTES, pipe::Pipe};
use crate::{memory::Shelf, metrics};

/// What a connection shares with its socket.
pub struct Loans {
    pub shelf: Arc<Shelf>,
    /// The bytes that the socket has taken, lent or not.
    position: Cell<u64>,
    /// Open only while the shelf has blocks.
    pipe: RefCell<Option<Pipe>>,
}

impl Loans {
    pub fn new(shelf: Arc<Shelf>) -> Rc<Self> {
        Rc::new(Self { shelf, position: Cell::new(0), pipe: RefCell::new(None) })
    }

    pub fn position(&self) -> u64 {
        self.position.get()
    }

    /// See [`Pipe::take_sent`].
    pub fn take_sent(&self) -> u64 {
        self.pipe.borrow_mut().as_mut().map_or(0, Pipe::take_sent)
    }

    pub fn needs_trims(&self) -> bool {
        self.pipe.borrow().is_some() || self.shelf.status().needs_trims
    }

    pub fn trim(&self) {
        self.shelf.trim();
        self.pipe.borrow_mut().take_if(|pipe| pipe.is_empty() && !self.shelf.status().has_blocks);
    }
}

/// The writing half of a socket without TLS.
pub struct Lending {
    socket: OwnedWriteHalf,
    loans: Rc<Loans>,
    lent_bytes: Counter,
}

impl Lending {
    pub fn new(socket: OwnedWriteHalf, loans: Rc<Loans>) -> Self {
        Self { socket, loans, lent_bytes: metrics::lent_bytes() }
    }

    /// For each slice, whether it is to be lent. `None` if none is.
    fn choose(&self, slices: &[IoSlice<'_>]) -> Option<SmallVec<[bool; 8]>> {
        let mut end = self.loans.position();
        let lend = |slice: &IoSlice<'_>| {
            end += slice.len() as u64;
            slice.len() >= LARGE_PIECE_BYTES && self.loans.shelf.lend(slice, end)
        };
        let chosen: SmallVec<_> = slices.iter().map(lend).collect();
        chosen.contains(&true).then_some(())?;
        let pipe = &mut *self.loans.pipe.borrow_mut();
        if pipe.is_none() {
            match Pipe::open(self.socket.as_ref()) {
                Ok(opened) => *pipe = Some(opened),
                Err(error) => {
                    tracing::debug!(%error, "this connection's replies are copied");
                    self.loans.shelf.retire();
                }
            }
        }
        Some(chosen)
    }
}

fn poll_drain(
    pipe: &mut Pipe,
    socket: &TcpStream,
    cx: &mut Context<'_>,
    more: bool,
) -> Poll<io::Result<()>> {
    while !pipe.is_empty() {
        ready!(socket.poll_write_ready(cx))?;
        pipe.send(socket, more)?;
    }
    Poll::Ready(Ok(()))
}

/// Passes slices through an empty pipe until the socket is full, and says how many bytes it took.
fn pour<'a>(
    pipe: &mut Pipe,
    socket: &TcpStream,
    cx: &mut Context<'_>,
    slices: impl Iterator<Item = (&'a [u8], bool)>,
    lent_bytes: &Counter,
) -> io::Result<usize> {
    let mut taken = 0;
    'slices: for (mut rest, is_lent) in slices {
        while !rest.is_empty() {
            let count = if is_lent { pipe.lend(rest) } else { pipe.copy(rest) }?;
            (rest, taken) = (&rest[count..], taken + count);
            if is_lent {
                lent_bytes.increment(count as u64);
            }
            if !rest.is_empty() && poll_drain(pipe, socket, cx, true)?.is_pending() {
                break 'slices;
            }
        }
    }
    // What stays in the pipe goes with the next write or flush.
    let _ = poll_drain(pipe, socket, cx, false)?;
    Ok(taken)
}

impl AsyncWrite for Lending {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let chosen = self.choose(slices);
        let Self { socket, loans, lent_bytes, .. } = &mut *self;
        let taken = match chosen.zip(loans.pipe.borrow_mut().as_mut()) {
            Some((chosen, pipe)) => {
                let slices = slices.iter().map(|slice| &**slice).zip(chosen);
                pour(pipe, socket.as_ref(), cx, slices, lent_bytes)?
            }
            None => ready!(Pin::new(socket).poll_write_vectored(cx, slices))?,
        };
        loans.position.update(|position| position + taken as u64);
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut *self.loans.pipe.borrow_mut() {
            Some(pipe) => poll_drain(pipe, self.socket.as_ref(), cx, false),
            None => Poll::Ready(Ok(())),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::sockopt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;
    use crate::memory::Shelves;

    #[tokio::test]
    async fn lent_and_copied_slices_arrive_in_order_through_a_narrow_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut far = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let near = listener.accept().await.unwrap().0;
        if let Err(error) = Pipe::open(&near) {
            return eprintln!("skipped: this system lends no pages: {error}");
        }
        near.set_nodelay(true).unwrap();
        sockopt::set_socket_send_buffer_size(&near, 100_000).unwrap();
        let (loans, mut rng) =
            (Loans::new(Shelves::beside(1 << 30).shelf()), fastrand::Rng::with_seed(3));
        let mut socket = Lending::new(near.into_split().1, Rc::clone(&loans));
        let earn = |_| (loans.shelf.lend(&[0], 0), loans.shelf.take(1 << 20)).1;
        let (mut lent, mut copied) = ((0..100).find_map(earn).unwrap(), vec![0; 1 << 20]);
        rng.fill(&mut lent);
        rng.fill(&mut copied);
        let mut slice = || {
            let (source, most) =
                (rng.choice([&lent[..], &copied]).unwrap(), rng.choice([30, 900_000]));
            IoSlice::new(&source[rng.usize(..5000)..][..rng.usize(1..most.unwrap())])
        };
        let mut slices: Vec<IoSlice<'_>> = (0..120).map(|_| slice()).collect();
        let expected = slices.iter().map(|slice| &**slice).collect::<Vec<_>>().concat();
        let (mut received, mut left_in_pipe) = (Vec::new(), 0);
        let write = async {
            for mut rest in slices.chunks_mut(4) {
                while !rest.is_empty() {
                    let taken = socket.write_vectored(rest).await.unwrap();
                    IoSlice::advance_slices(&mut rest, taken);
                    left_in_pipe +=
                        loans.pipe.borrow().iter().filter(|pipe| !pipe.is_empty()).count();
                }
            }
            socket.shutdown().await.unwrap();
        };
        tokio::join!(write, far.read_to_end(&mut received)).1.unwrap();
        assert!(received == expected && left_in_pipe > 0);
        assert_eq!(loans.position(), expected.len() as u64);
        assert!((1 << 20..loans.position()).contains(&loans.take_sent()));

        drop(lent);
        loans.shelf.confirm(loans.position());
        let is_open = [(); 2].map(|()| (loans.trim(), loans.needs_trims()).1);
        assert_eq!(is_open, [true, false]);
    }
}
