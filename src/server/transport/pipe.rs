//! A pipe through which pages pass to a socket by reference.

use std::{io, os::fd::OwnedFd};

use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};
use tokio::{io::Interest, net::TcpStream};

/// Larger than the usual 64 KiB, which saves calls. With the bound on shelves, all pipes take a quarter
/// at most of what Linux allows one user's.
const BYTES: usize = 512 << 10;

/// It never blocks. Filling it gives the bytes taken, which are too few once it is full.
pub struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    bytes: usize,
    sent_bytes: u64,
}

impl Pipe {
    /// Fails where a sandbox lacks or forbids the calls, so that no byte is stranded in it.
    pub fn open(socket: &TcpStream) -> io::Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC)?;
        pipe::splice(&reader, None, socket, None, 0, SpliceFlags::NONBLOCK)?;
        // If this is refused, the usual size works too.
        let _ = pipe::fcntl_setpipe_size(&writer, BYTES);
        let mut pipe = Self { reader, writer, bytes: 0, sent_bytes: 0 };
        pipe.lend(&[]).map(|_| pipe)
    }

    /// The bytes that have gone on to the socket since the last call.
    pub fn take_sent(&mut self) -> u64 {
        std::mem::take(&mut self.sent_bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn copy(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.count(rustix::io::write(&self.writer, bytes))
    }

    /// The peer gets whatever these bytes are when it reads them.
    #[allow(unsafe_code)]
    pub fn lend(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let slices = [IoSliceRaw::from_slice(bytes)];
        // SAFETY: at a pipe's writing end the call only reads, and it keeps the pages alive itself.
        self.count(unsafe { pipe::vmsplice(&self.writer, &slices, SpliceFlags::NONBLOCK) })
    }

    fn count(&mut self, taken: rustix::io::Result<usize>) -> io::Result<usize> {
        let is_full = taken == Err(rustix::io::Errno::AGAIN) && !self.is_empty();
        let taken = if is_full { 0 } else { taken? };
        self.bytes += taken;
        Ok(taken)
    }

    /// Moves what the socket will take. With `more`, a part-filled segment waits for what follows.
    pub fn send(&mut self, socket: &TcpStream, more: bool) -> io::Result<()> {
        let flags =
            SpliceFlags::NONBLOCK | if more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        let splice = || Ok(pipe::splice(&self.reader, None, socket, None, self.bytes, flags)?);
        match socket.try_io(Interest::WRITABLE, splice) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(sent) => {
                (self.bytes, self.sent_bytes) = (self.bytes - sent, self.sent_bytes + sent as u64)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
