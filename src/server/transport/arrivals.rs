//! Follows the frames that a client sends, below h2, which shows a frame only once it is whole.
//!
//! That lets the stall timers see a large frame arrive, and lets a Unix socket's authority be mended.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{authority, state::Traffic};

const PREFACE_BYTES: usize = 24;
const HEAD_BYTES: usize = 9;
const DATA_FRAME: u8 = 0;
const HEADERS_FRAME: u8 = 1;
/// The authority is among a call's first headers, and a socket's path has about a hundred bytes.
const MAX_MENDED_BYTES: usize = 4096;

pub struct Arrivals<S> {
    socket: S,
    scanner: Scanner,
    /// Mended bytes that h2 has yet to take.
    ready: Bytes,
}

impl<S> Arrivals<S> {
    pub(super) fn new(socket: S, traffic: Rc<Traffic>, mends_authority: bool) -> Self {
        let scanner = Scanner {
            traffic,
            mends_authority,
            head: [u8::MAX; HEAD_BYTES],
            head_bytes: 0,
            payload_left: PREFACE_BYTES,
            to_mend: 0,
            held: Vec::new(),
        };
        Self { socket, scanner, ready: Bytes::new() }
    }
}

/// It checks nothing, and works however the reads are cut.
struct Scanner {
    traffic: Rc<Traffic>,
    mends_authority: bool,
    head: [u8; HEAD_BYTES],
    head_bytes: usize,
    payload_left: usize,
    /// How much of this frame's payload is yet to be mended, as one piece.
    to_mend: usize,
    /// The start of that piece, while the rest has not come.
    held: Vec<u8>,
}

impl Scanner {
    /// Returns how many of the bytes may be passed on. The rest are held, and must come again.
    fn scan(&mut self, bytes: &mut [u8]) -> usize {
        let (mut at, mut data_bytes, mut has_ended_frame) = (0, 0, false);
        while at < bytes.len() {
            let rest = &mut bytes[at..];
            if self.to_mend > rest.len() {
                self.held = rest.to_vec();
                break;
            } else if self.to_mend > 0 {
                authority::mend(self.head[4], &mut rest[..std::mem::take(&mut self.to_mend)]);
            } else if self.payload_left > 0 {
                let count = self.payload_left.min(rest.len());
                (self.payload_left, at) = (self.payload_left - count, at + count);
                data_bytes += if self.head[3] == DATA_FRAME { count } else { 0 };
                has_ended_frame |= self.payload_left == 0;
            } else {
                at += self.take_head(rest);
            }
        }
        let is_in_data = self.payload_left > 0 && self.head[3] == DATA_FRAME;
        self.traffic.link.received(data_bytes, has_ended_frame, is_in_data);
        at
    }

    fn take_head(&mut self, bytes: &[u8]) -> usize {
        let count = bytes.len().min(HEAD_BYTES - self.head_bytes);
        self.head[self.head_bytes..][..count].copy_from_slice(&bytes[..count]);
        self.head_bytes = (self.head_bytes + count) % HEAD_BYTES;
        if let (0, [high, middle, low, kind, ..]) = (self.head_bytes, self.head) {
            self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
            if self.mends_authority && kind == HEADERS_FRAME {
                self.to_mend = self.payload_left.min(MAX_MENDED_BYTES);
            }
        }
        count
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Arrivals<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (Self { socket, scanner, ready }, before) = (&mut *self, buffer.filled().len());
        while ready.is_empty() {
            ready!(Pin::new(&mut *socket).poll_read(cx, buffer))?;
            let fresh = &mut buffer.filled_mut()[before..];
            if fresh.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let mut passed = 0;
            if scanner.held.is_empty() {
                passed = scanner.scan(fresh);
            } else {
                let mut joined = [&std::mem::take(&mut scanner.held)[..], fresh].concat();
                let count = scanner.scan(&mut joined);
                *ready = Bytes::from(joined).slice(..count);
            }
            buffer.set_filled(before + passed);
            if passed > 0 {
                return Poll::Ready(Ok(()));
            }
        }
        buffer.put_slice(&ready.copy_to_bytes(ready.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Arrivals<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    fn connection(authority: &str) -> Vec<u8> {
        let header = |value: &str| [&[0x41, value.len() as u8], value.as_bytes()].concat();
        let frame = |kind: u8, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, 1], payload].concat()
        };
        // The data frames hold what looks like the header, and must come through untouched.
        let (data, headers) = (frame(DATA_FRAME, &header("a/b")), frame(1, &header(authority)));
        let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        [preface, frame(4, &[]), data.clone(), headers.clone(), headers, data].concat()
    }

    #[tokio::test]
    async fn only_the_authority_changes_and_only_data_counts_however_the_reads_fall() {
        let sent = connection("/tmp/s.sock");
        for size in 1..=sent.len() {
            let traffic = Rc::<Traffic>::default();
            let mut socket = Arrivals::new(&sent[..], Rc::clone(&traffic), true);
            let (mut received, mut piece) = (Vec::new(), vec![0; size]);
            while let count @ 1.. = socket.read(&mut piece).await.unwrap() {
                received.extend_from_slice(&piece[..count]);
            }
            assert_eq!(received, connection("XXXXXXXXXXX"));
            assert_eq!(traffic.link.inbound().moved_bytes, 10);
        }
    }
}
