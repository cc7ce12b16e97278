//! Lets clients built on gRPC's C core (Python, C++, Ruby) use a Unix socket.
//!
//! They send the socket's path, percent-encoded, as `:authority`, and h2 refuses any host with a
//! `%` in it before a service sees the call. They write that header as plain text, so this socket
//! swaps each `%` for a `-` in place. No length changes, so both ends' HPACK tables stay in step.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const PREFACE_BYTES: usize = 24;
const HEAD_BYTES: usize = 9;
const HEADERS_FRAME: u8 = 1;
/// The header's name as HPACK spells it out: its length, then its text.
const NAME: &[u8] = b"\x0a:authority";

pub struct Lenient<S> {
    socket: S,
    scanner: Scanner,
}

impl<S> Lenient<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, scanner: Scanner::new() }
    }
}

/// Follows the frames that a client sends, however its reads are cut. It checks nothing.
struct Scanner {
    head: Vec<u8>,
    payload_left: usize,
    /// `None` outside a HEADERS frame.
    header: Option<Header>,
}

#[derive(Clone, Copy)]
enum Header {
    /// This many bytes of `NAME` have just been seen.
    Name(usize),
    /// The second byte of a length of 127 or more.
    LongLength,
    /// This many bytes of the value are left.
    Value(usize),
}

impl Scanner {
    fn new() -> Self {
        Self { head: Vec::new(), payload_left: PREFACE_BYTES, header: None }
    }

    fn mend(&mut self, mut bytes: &mut [u8]) {
        while let Some(payload) = bytes.split_off_mut(..self.payload_left.min(bytes.len())) {
            self.payload_left -= payload.len();
            self.header = self.header.map(|header| payload.iter_mut().fold(header, Header::step));
            let Some(byte) = bytes.split_off_first_mut() else { return };
            self.head.push(*byte);
            if let Ok([high, middle, low, kind, ..]) = <[u8; HEAD_BYTES]>::try_from(&*self.head) {
                self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
                self.header = (kind == HEADERS_FRAME).then_some(Header::Name(0));
                self.head.clear();
            }
        }
    }
}

impl Header {
    fn step(self, byte: &mut u8) -> Self {
        match (self, *byte) {
            (Self::Name(seen), _) if NAME.get(seen) == Some(byte) => Self::Name(seen + 1),
            // A length with its top bit set is that of Huffman-coded text, which is left alone.
            (Self::Name(seen), length @ 1..127) if seen == NAME.len() => Self::Value(length.into()),
            (Self::Name(seen), 127) if seen == NAME.len() => Self::LongLength,
            (Self::LongLength, more @ ..128) => Self::Value(127 + usize::from(more)),
            (Self::Value(left @ 1..), _) => {
                *byte = if *byte == b'%' { b'-' } else { *byte };
                Self::Value(left - 1)
            }
            _ => Self::Name(usize::from(*byte == NAME[0])),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Lenient<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.scanner.mend(&mut buffer.filled_mut()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Lenient<S> {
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
    use super::*;

    fn connection(authority: &str) -> Vec<u8> {
        let header = |value: &str| {
            let length = if value.len() < 127 {
                vec![value.len() as u8]
            } else {
                vec![127, (value.len() - 127) as u8]
            };
            [b"\x40", NAME, &length, value.as_bytes(), b"\x40\x01x\x03100%"].concat()
        };
        let frame = |kind: u8, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, 1], payload].concat()
        };
        // The data frames hold what looks like the header, and must come through untouched.
        let data = frame(0, &header("a%2Fb"));
        [
            &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
            &frame(4, &[]),
            &data,
            &frame(HEADERS_FRAME, &header(authority)),
            &data,
        ]
        .concat()
    }

    #[test]
    fn only_the_authority_changes_however_the_reads_fall() {
        for path in ["tmp%2Fs.sock".to_owned(), "a%2F".repeat(40)] {
            for size in 1..100 {
                let (mut bytes, mut scanner) = (connection(&path), Scanner::new());
                bytes.chunks_mut(size).for_each(|piece| scanner.mend(piece));
                assert_eq!(bytes, connection(&path.replace('%', "-")));
            }
        }
    }
}
