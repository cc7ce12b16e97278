//! Sleeps through the arrival of a large frame, rather than waking for each of its segments.
//!
//! h2 can use nothing of a frame until it has all of it, and nothing else can come meanwhile. So
//! while it waits for the rest of one, the socket's low-water mark is raised to as many bytes.

use std::{
    fs,
    io::{self, IoSlice},
    os::fd::AsRawFd,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::framing::Framing;

/// Less than a segment on loopback would spare no waking.
const MIN_MARK_BYTES: usize = 64 << 10;

/// Whether the system wakes a reader whose buffer fills below the mark. Older ones could hang.
static IS_SAFE: LazyLock<bool> = LazyLock::new(|| {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).ge([5, 12])
});

/// A socket that carries HTTP/2 as it is, without TLS.
pub struct LowWater {
    socket: TcpStream,
    /// `None` if the mark is to be left alone.
    framing: Option<Framing>,
    is_raised: bool,
}

impl LowWater {
    pub fn new(socket: TcpStream) -> Self {
        Self { socket, framing: IS_SAFE.then(Framing::new), is_raised: false }
    }

    #[allow(unsafe_code)]
    fn set_mark(&mut self, bytes: usize) -> io::Result<()> {
        // A frame's length has 24 bits.
        let (socket, mark) = (self.socket.as_raw_fd(), bytes as libc::c_int);
        let (value, size) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
        // SAFETY: this option reads one int. No safe wrapper has it.
        if unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        self.is_raised = bytes > 1;
        Ok(())
    }
}

impl AsyncRead for LowWater {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // It is lowered before any byte is read, so it never asks for more than the frame has left.
        if self.is_raised {
            ready!(self.socket.poll_read_ready(cx))?;
            self.set_mark(1)?;
        }
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.socket).poll_read(cx, buffer);
        let Some(framing) = &mut self.framing else { return outcome };
        let mut rest = &buffer.filled()[before..];
        while !rest.is_empty() {
            rest = &rest[framing.pass(rest).0..];
        }
        if let (Poll::Pending, left @ MIN_MARK_BYTES..) = (&outcome, framing.payload_left()) {
            self.set_mark(left)?;
        }
        outcome
    }
}

impl AsyncWrite for LowWater {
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

    /// A connection that lingers after this must see every byte, to know that its peer still sends.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.framing.take().is_some() && self.is_raised {
            self.set_mark(1)?;
        }
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpSocket},
        time::timeout,
    };

    use super::*;

    /// Only turns a hang into a failure.
    const PATIENCE: Duration = Duration::from_secs(60);

    fn frame(length: usize) -> Vec<u8> {
        [&(length as u32).to_be_bytes()[1..], &[0; 6], &vec![0xff; length]].concat()
    }

    /// A connection past its preface, or `None` if this system gets no mark.
    async fn pair(receive_buffer: Option<u32>) -> Option<(TcpStream, LowWater)> {
        if !*IS_SAFE {
            eprintln!("skipped: the low-water mark needs Linux 5.12");
            return None;
        }
        let socket = TcpSocket::new_v4().unwrap();
        receive_buffer.inspect(|&bytes| socket.set_recv_buffer_size(bytes).unwrap());
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener: TcpListener = socket.listen(1).unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.set_nodelay(true).unwrap();
        let mut server = LowWater::new(listener.accept().await.unwrap().0);
        client.write_all(&[b'P'; 24]).await.unwrap();
        server.read_exact(&mut [0; 24]).await.unwrap();
        Some((client, server))
    }

    /// Sends the first bytes of a frame, and leaves the server waiting for more.
    async fn begin(client: &mut TcpStream, server: &mut LowWater, bytes: &[u8]) {
        client.write_all(bytes).await.unwrap();
        server.read_exact(&mut vec![0; bytes.len()]).await.unwrap();
        assert!(server.read_u8().now_or_never().is_none());
    }

    #[tokio::test]
    async fn every_frame_is_read_with_nothing_behind_it_however_small_the_buffer() {
        let mut rng = fastrand::Rng::with_seed(2);
        for receive_buffer in [None, Some(100_000)] {
            let Some((mut client, mut server)) = pair(receive_buffer).await else { return };
            for length in [512 << 10, 0, 8, MIN_MARK_BYTES + 100, 1, 300_000, 5000, 512 << 10] {
                let frame = frame(length);
                let (start, rest) = frame.split_at(rng.usize(9..=frame.len().min(109)));
                begin(&mut client, &mut server, start).await;
                assert_eq!(server.is_raised, length > MIN_MARK_BYTES);
                let write = async {
                    for piece in rest.chunks(rng.usize(1000..100_000)) {
                        client.write_all(piece).await.unwrap();
                        tokio::task::yield_now().await;
                    }
                };
                let mut read = vec![0; rest.len()];
                let both = async { tokio::join!(write, server.read_exact(&mut read)).1 };
                timeout(PATIENCE, both).await.unwrap().unwrap();
                assert!(read == rest);
            }
        }
    }

    #[tokio::test]
    async fn bytes_below_the_mark_are_read_once_either_end_has_shut_down() {
        for is_client in [true, false] {
            let Some((mut client, mut server)) = pair(None).await else { return };
            begin(&mut client, &mut server, &frame(200_000)[..20]).await;
            assert!(server.is_raised);
            client.write_u8(7).await.unwrap();
            if is_client { client.shutdown().await } else { server.shutdown().await }.unwrap();
            assert_eq!(timeout(PATIENCE, server.read_u8()).await.unwrap().unwrap(), 7);
        }
    }
}
