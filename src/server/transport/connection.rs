//! One HTTP/2 connection, from its handshakes to its last byte. It and its calls stay on one thread.

use std::{
    convert::Infallible,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use h2::Reason;
use http::Request;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::{TcpStream, UnixStream},
    sync::Semaphore,
    time::{self, Instant, Sleep},
};
use tokio_rustls::TlsAcceptor;
use tower::Service;

use super::{
    ConnectionState, Incoming, MAX_STREAM_CALLS, Place, Reply, Settings, StallTimer,
    arrivals::Arrivals,
    call::{self, Open},
    coalesce::Coalesced,
    link::Link,
    listener::{Socket, Unsent},
    state::{MAX_CALLS, Queued, Traffic},
    windows::{MAX_FRAME_BYTES, Windows},
};
use crate::metrics::{self, Side};

const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Reply bytes that h2 may hold for one call: two large frames.
const SEND_BUFFER_BYTES: usize = 2 << 20;
/// What h2 may spend on keeping small frames. They are taken from it on every turn, so this only has
/// to hold one turn's worth from a client that sends a frame for each tiny message.
const SMALL_FRAME_BYTES: usize = 32 << 20;
/// How often a connection that is in use or leaving is looked at. A peer that is told to go away and
/// has no call open gets this long to agree.
const REVIEW: Duration = Duration::from_millis(500);

/// A connection that has not yet been read from.
pub struct Accepted {
    pub socket: Socket,
    pub peer: String,
    pub is_overflow: bool,
    pub place: Arc<Place>,
}

/// A service that is always ready, and answers every call, in gRPC's terms if it fails.
pub trait CallService:
    Service<Request<Incoming>, Response = Reply, Error = Infallible, Future: 'static>
{
}

impl<S: Service<Request<Incoming>, Response = Reply, Error = Infallible, Future: 'static>>
    CallService for S
{
}

trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Io for S {}

type Wire = Coalesced<Arrivals<Box<dyn Io>>>;

/// Serves until the peer hangs up or stalls, or until it is leaving and its calls have ended.
pub async fn serve_connection(
    Accepted { socket, peer, is_overflow, place }: Accepted,
    settings: Arc<Settings>,
    service: impl CallService,
) -> io::Result<()> {
    let (unsent, leaving) = (socket.unsent_probe(), place.leaving.clone());
    let traffic = Traffic::new(Link::new(unsent));
    let windows = Windows::new(Arc::clone(&settings.allowance));
    let tls = settings.tls.as_ref().map(|tls| tls.read().clone());
    let opening = time::timeout(settings.stall_timeout, open(socket, tls, &traffic, &windows));
    let Some(opened) = leaving.run_until_cancelled(opening).await else { return Ok(()) };
    let (http, wire, certified) = opened??;
    let mut driver = Driver {
        http,
        wire,
        service,
        windows,
        review: Box::pin(time::sleep(REVIEW)),
        stall_timer: StallTimer::new(settings.stall_timeout),
        timed_bytes: 0,
        told_to_go: false,
        state: Rc::new(ConnectionState {
            peer,
            certified,
            is_overflow,
            place,
            account: Arc::default(),
            stream_slots: Arc::new(Semaphore::new(MAX_STREAM_CALLS)),
            traffic,
            settings,
        }),
    };
    let mut leave = pin!(leaving.cancelled());
    poll_fn(|cx| {
        if !driver.told_to_go && leave.as_mut().poll(cx).is_ready() {
            driver.tell_to_go();
            if driver.state.place.usage().is_cut_off {
                return Poll::Ready(Err(io::Error::other("a newcomer took its place")));
            }
        }
        driver.poll(cx)
    })
    .await?;
    let Driver { mut wire, state, told_to_go, .. } = { driver };
    if told_to_go && state.traffic.link.written_bytes.get() > 0 {
        // Running out of time here loses nothing more than closing at once would.
        let _ = time::timeout(state.settings.stall_timeout, linger(&mut wire, unsent)).await;
    }
    Ok(())
}

/// Makes the handshakes. Also says whether the peer showed a certificate.
async fn open(
    socket: Socket,
    tls: Option<TlsAcceptor>,
    traffic: &Rc<Traffic>,
    windows: &Windows,
) -> io::Result<(h2::server::Connection<Wire, Queued>, Wire, bool)> {
    let (mut io, local): (Box<dyn Io>, bool) = match socket {
        Socket::Tcp(socket) => (Box::new(TcpStream::from_std(socket)?), false),
        Socket::Unix(socket) => (Box::new(UnixStream::from_std(socket)?), true),
    };
    let mut certified = false;
    if let Some(tls) = tls {
        let secured = tls.accept(io).await?;
        certified = secured.get_ref().1.peer_certificates().is_some();
        io = Box::new(secured);
    }
    let (for_h2, wire) = Coalesced::pair(Arrivals::new(io, Rc::clone(traffic), local));
    let mut handshake = h2::server::Builder::new()
        .initial_window_size(windows.stream_bytes)
        .initial_connection_window_size(windows.connection_bytes)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS)
        // A client whose deadlines pass resets many calls at once, and h2 ends the whole connection
        // if more than this many are reset before they are accepted.
        .max_pending_accept_reset_streams(4 * MAX_CALLS as usize)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_send_buffer_size(SEND_BUFFER_BYTES)
        .data_frame_budget(SMALL_FRAME_BYTES)
        .handshake(for_h2);
    let connection = poll_fn(|cx| {
        let connection = Pin::new(&mut handshake).poll(cx).map_err(io::Error::other)?;
        // Some clients wait for the server's settings before they send their own.
        let _ = wire.poll_send(cx)?;
        connection.map(Ok::<_, io::Error>)
    });
    Ok((connection.await?, wire, certified))
}

/// Reads on until the peer closes, or has taken everything and falls silent. Bytes that reach a closed
/// socket are answered with a reset, which would cost the peer the end of a reply.
async fn linger(wire: &mut Wire, unsent: Unsent) {
    let mut ignored = vec![0; 16 << 10];
    loop {
        let all_taken = unsent.bytes() == 0;
        match time::timeout(REVIEW, wire.read(&mut ignored)).await {
            Ok(Ok(1..)) => {}
            Err(_) if !all_taken => {}
            _ => return,
        }
    }
}

struct Driver<S> {
    http: h2::server::Connection<Wire, Queued>,
    wire: Wire,
    service: S,
    state: Rc<ConnectionState>,
    windows: Windows,
    review: Pin<Box<Sleep>>,
    stall_timer: StallTimer,
    /// The written bytes that the stall timer knows of.
    timed_bytes: u64,
    told_to_go: bool,
}

impl<S: CallService> Driver<S> {
    fn tell_to_go(&mut self) {
        self.told_to_go = true;
        self.http.graceful_shutdown();
        self.review.as_mut().reset(Instant::now() + REVIEW);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.state.traffic.register(cx.waker());
        self.windows.adjust(&mut self.http, &self.state.traffic);
        if self.poll_calls(cx).map_err(io::Error::other)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        // If the socket is full, this task is woken when it has room, and comes here again.
        let flushed = self.wire.poll_send(cx)?.is_ready();
        let traffic = &self.state.traffic;
        let all_sent = flushed && traffic.link.queued_bytes.get() == 0;
        if (self.windows.needs_review(traffic) || self.told_to_go)
            && self.review.as_mut().poll(cx).is_ready()
        {
            self.review.as_mut().reset(Instant::now() + REVIEW);
            self.windows.review(traffic);
            if self.told_to_go && all_sent && traffic.open_calls.get() == 0 {
                self.http.abrupt_shutdown(Reason::NO_ERROR);
            }
            cx.waker().wake_by_ref();
        }
        if all_sent {
            self.stall_timer.stop();
            return Poll::Pending;
        }
        let written_bytes = traffic.link.written_bytes.get();
        self.stall_timer
            .moved(written_bytes - std::mem::replace(&mut self.timed_bytes, written_bytes));
        // However many calls have bytes queued, no more is asked of the peer than for one.
        let owed_bytes = traffic.link.queued_bytes.get().min(SEND_BUFFER_BYTES as u64);
        ready!(self.stall_timer.poll_stalled(cx, owed_bytes, || traffic.link.outbound()));
        metrics::record_stall(Side::Reader);
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the peer stopped reading")))
    }

    /// Does h2's reading and writing, and starts the calls that have come.
    fn poll_calls(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        while let Some(call) = ready!(pin!(self.http.accept()).poll(cx)) {
            let (request, respond) = call?;
            let request = request.map(|body| Incoming::new(body, Rc::clone(&self.state)));
            let reply = self.service.call(request);
            tokio::task::spawn_local(call::answer(reply, respond, Open::new(&self.state)));
        }
        Poll::Ready(Ok(()))
    }
}
