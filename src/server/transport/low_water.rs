//! Sleeps through bytes that there is no use in waking for, by the socket's low-water mark.
//!
//! h2 can use nothing of a frame until it has all of it, and nothing else can come meanwhile. So
//! while it waits for the rest of a large one, the mark is raised to as many bytes.

use std::{
    fs, io,
    os::fd::AsRawFd,
    pin::Pin,
    rc::Rc,
    sync::LazyLock,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    net::tcp::OwnedReadHalf,
};

use super::{framing::Framing, link::Traffic};

/// Less than a segment on loopback would spare no waking.
const MIN_MARK_BYTES: usize = 64 << 10;
/// The frame that answers a PING.
const PONG_BYTES: usize = 17;

/// Whether the system wakes a reader whose buffer fills below the mark. Older ones could hang.
static IS_SAFE: LazyLock<bool> = LazyLock::new(|| {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).ge([5, 12])
});

/// How deeply a connection may sleep.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sleep {
    /// One that is leaving must see every byte, to know that its peer still sends.
    Lightly,
    #[default]
    ThroughFrames,
    /// The answer to a PING is on its way too. Any other frame passes the mark with it, at the latest.
    ThroughPong,
}

/// The reading half of a socket that carries HTTP/2 as it is, without TLS.
pub struct LowWater {
    socket: OwnedReadHalf,
    traffic: Rc<Traffic>,
    framing: Framing,
    mark: usize,
}

impl LowWater {
    pub(super) fn new(socket: OwnedReadHalf, traffic: Rc<Traffic>) -> Self {
        Self { socket, traffic, framing: Framing::new(), mark: 1 }
    }

    fn wanted_mark(&self) -> usize {
        match (self.traffic.sleep.get(), self.framing.payload_left()) {
            (Sleep::Lightly, _) => 1,
            (_, left @ MIN_MARK_BYTES..) => left,
            (Sleep::ThroughPong, 0) => PONG_BYTES + 1,
            _ => 1,
        }
    }

    #[allow(unsafe_code)]
    fn set_mark(&mut self, bytes: usize) -> io::Result<()> {
        // A frame's length has 24 bits.
        let (socket, mark) = (self.socket.as_ref().as_raw_fd(), bytes as libc::c_int);
        let (value, size) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
        // SAFETY: this option reads one int. No safe wrapper has it.
        if unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, size) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        self.mark = bytes;
        Ok(())
    }
}

impl AsyncRead for LowWater {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.socket).poll_read(cx, buffer);
        let mut rest = &buffer.filled()[before..];
        while !rest.is_empty() {
            rest = &rest[self.framing.pass(rest).0..];
        }
        // The mark matters only to a sleeper. Lowering it wakes one whose bytes have come already.
        let mark = self.wanted_mark();
        if outcome.is_pending() && mark != self.mark && *IS_SAFE {
            self.set_mark(mark)?;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpSocket, TcpStream},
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
        let (reader, writer) = listener.accept().await.unwrap().0.into_split();
        writer.forget();
        let mut server = LowWater::new(reader, Rc::default());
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
                assert_eq!(server.mark > 1, length > MIN_MARK_BYTES);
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
    async fn bytes_below_the_mark_are_read_once_either_end_is_leaving() {
        for is_client in [true, false] {
            let Some((mut client, mut server)) = pair(None).await else { return };
            begin(&mut client, &mut server, &frame(200_000)[..20]).await;
            assert!(server.mark > 1);
            client.write_u8(7).await.unwrap();
            match is_client {
                true => client.shutdown().await.unwrap(),
                false => server.traffic.sleep.set(Sleep::Lightly),
            }
            assert_eq!(timeout(PATIENCE, server.read_u8()).await.unwrap().unwrap(), 7);
        }
    }

    #[tokio::test]
    async fn a_pong_is_slept_through_until_the_least_frame_joins_it() {
        let Some((mut client, mut server)) = pair(None).await else { return };
        server.traffic.sleep.set(Sleep::ThroughPong);
        assert!(server.read_u8().now_or_never().is_none());
        client.write_all(&frame(8)).await.unwrap();
        assert!(timeout(Duration::from_millis(20), server.read_u8()).await.is_err());
        client.write_all(&frame(0)).await.unwrap();
        timeout(PATIENCE, server.read_exact(&mut [0; PONG_BYTES + 9])).await.unwrap().unwrap();
    }
}
