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
use tokio_util::sync::CancellationToken;
use tower::Service;

use super::{
    Allowance, Incoming, Link, MAX_STREAM_CALLS, Pace, Reply,
    authority::Lenient,
    call::{self, Open},
    coalesce::Coalesced,
    lending::{Lending, Loans},
    link::{MAX_CALLS, Queued, Traffic},
    listener::{Socket, Unsent},
    low_water::{self, LowWater},
    receipts::Receipts,
    windows::{MAX_FRAME_BYTES, Windows},
};
use crate::{
    memory::Shelves,
    metrics::{self, Side},
};

const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Reply bytes that h2 may hold for one call: two large frames.
const SEND_BUFFER_BYTES: usize = 2 << 20;
/// What h2 may spend on keeping small frames. They are taken from it on every turn, so this only has
/// to hold one turn's worth from a client that sends a frame for each tiny message.
const SMALL_FRAME_BYTES: usize = 32 << 20;
/// How often a wide, lending or leaving connection is looked at. A peer that is told to go away and
/// has no call open gets this long to agree.
const REVIEW: Duration = Duration::from_millis(500);

/// What all connections share.
pub struct Settings {
    pub tls: Option<TlsAcceptor>,
    pub stall_timeout: Duration,
    pub allowance: Arc<Allowance>,
    pub shelves: Shelves,
}

/// A connection that has not yet been read from.
pub struct Accepted {
    pub socket: Socket,
    pub peer: String,
    pub guest: bool,
    pub leaving: CancellationToken,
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

pub trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Io for S {}

type Wire = Coalesced<Box<dyn Io>>;

/// Serves until the peer hangs up or stalls, or until it is leaving and its calls have ended.
pub async fn serve_connection(
    Accepted { socket, peer, guest, leaving }: Accepted,
    settings: Arc<Settings>,
    service: impl CallService,
) -> io::Result<()> {
    let unsent = socket.unsent_probe();
    let (traffic, loans) = (Rc::default(), Loans::new(settings.shelves.shelf()));
    let opening = time::timeout(
        settings.stall_timeout,
        open(socket, settings.tls.as_ref(), &traffic, &loans),
    );
    let Some(opened) = leaving.run_until_cancelled(opening).await else { return Ok(()) };
    let (mut connection, wire, certified) = opened??;
    let link = Rc::new(Link {
        peer,
        certified,
        guest,
        leaving: leaving.clone(),
        stream_slots: Arc::new(Semaphore::new(MAX_STREAM_CALLS)),
        shelf: Arc::clone(&loans.shelf),
        traffic,
        settings,
    });
    let mut driver = Driver {
        receipts: Receipts::new(loans, connection.ping_pong()),
        connection,
        wire,
        service,
        windows: Windows::new(Arc::clone(&link.settings.allowance)),
        review: Box::pin(time::sleep(REVIEW)),
        pace: Pace::new(link.settings.stall_timeout),
        paced_bytes: 0,
        told_to_go: false,
        link,
    };
    let mut leave = pin!(leaving.cancelled());
    poll_fn(|cx| {
        if !driver.told_to_go && leave.as_mut().poll(cx).is_ready() {
            driver.tell_to_go();
        }
        driver.poll(cx)
    })
    .await?;
    let Driver { mut wire, link, told_to_go, receipts, .. } = { driver };
    if (told_to_go || receipts.is_waiting()) && link.traffic.written_bytes.get() > 0 {
        link.traffic.sleep.set(low_water::Sleep::Lightly);
        // Running out of time here loses nothing more than closing at once would.
        let _ = time::timeout(link.settings.stall_timeout, linger(&mut wire, unsent)).await;
    }
    Ok(())
}

/// Makes the handshakes. Also says whether the peer showed a certificate.
async fn open(
    socket: Socket,
    tls: Option<&TlsAcceptor>,
    traffic: &Rc<Traffic>,
    loans: &Rc<Loans>,
) -> io::Result<(h2::server::Connection<Wire, Queued>, Wire, bool)> {
    let (mut io, local): (Box<dyn Io>, bool) = match socket {
        Socket::Tcp(socket) if tls.is_some() => (Box::new(TcpStream::from_std(socket)?), false),
        Socket::Tcp(socket) => {
            let (reader, writer) = TcpStream::from_std(socket)?.into_split();
            let reader = LowWater::new(reader, Rc::clone(traffic));
            (Box::new(tokio::io::join(reader, Lending::new(writer, Rc::clone(loans)))), false)
        }
        Socket::Unix(socket) => (Box::new(UnixStream::from_std(socket)?), true),
    };
    let mut certified = false;
    if let Some(tls) = tls {
        let secured = tls.accept(io).await?;
        certified = secured.get_ref().1.peer_certificates().is_some();
        io = Box::new(secured);
    }
    if local {
        io = Box::new(Lenient::new(io));
    }
    let (for_h2, wire) = Coalesced::for_replies(io, Rc::clone(traffic));
    let mut handshake = h2::server::Builder::new()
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
        let all_taken = unsent.is_empty();
        match time::timeout(REVIEW, wire.read(&mut ignored)).await {
            Ok(Ok(1..)) => {}
            Err(_) if !all_taken => {}
            _ => return,
        }
    }
}

struct Driver<S> {
    connection: h2::server::Connection<Wire, Queued>,
    wire: Wire,
    service: S,
    link: Rc<Link>,
    windows: Windows,
    receipts: Receipts,
    review: Pin<Box<Sleep>>,
    pace: Pace,
    /// The written bytes that `pace` knows of.
    paced_bytes: u64,
    told_to_go: bool,
}

impl<S: CallService> Driver<S> {
    fn tell_to_go(&mut self) {
        self.told_to_go = true;
        self.connection.graceful_shutdown();
        self.review.as_mut().reset(Instant::now() + REVIEW);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.traffic.register(cx.waker());
        self.windows.adjust(&mut self.connection, &self.link.traffic);
        loop {
            if self.poll_calls(cx).map_err(io::Error::other)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            if !self.receipts.ask(cx, self.wire.backlog()) {
                break;
            }
        }
        // If the socket is full, this task is woken when it has room, and comes here again.
        let flushed = self.wire.poll_send(cx)?.is_ready();
        let traffic = &self.link.traffic;
        let all_sent = flushed && traffic.queued_bytes.get() == 0;
        self.choose_sleep(cx);
        // A peer may read no more until it has written its answer, and h2 until it has answered that
        // peer's own PING. If neither can write, both would wait for ever.
        if self.receipts.is_waiting() && self.wire.backlog().is_blocked {
            self.wire.read_ahead(cx, self.windows.most_in_flight())?;
        }
        let loans = &self.receipts.loans;
        let piped_bytes = loans.take_sent();
        let is_reviewed = self.windows.is_wide() || self.told_to_go || loans.needs_trims();
        if is_reviewed && self.review.as_mut().poll(cx).is_ready() {
            self.review.as_mut().reset(Instant::now() + REVIEW);
            self.windows.review(traffic);
            self.receipts.review();
            if self.told_to_go && all_sent && traffic.open_calls.get() == 0 {
                self.connection.abrupt_shutdown(Reason::NO_ERROR);
            }
            cx.waker().wake_by_ref();
        }
        if all_sent {
            self.pace.stop();
            return Poll::Pending;
        }
        let written_bytes = traffic.written_bytes.get();
        let new_bytes = written_bytes - std::mem::replace(&mut self.paced_bytes, written_bytes);
        // Bytes count as written on entering the pipe, but a slow peer shows only in their leaving it.
        self.pace.moved(new_bytes.max(piped_bytes));
        // However many calls have bytes queued, no more is asked of the peer than for one.
        let owed_bytes = traffic.queued_bytes.get().min(SEND_BUFFER_BYTES as u64);
        ready!(self.pace.poll_stalled(cx, owed_bytes));
        metrics::record_stall(Side::Reader);
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the peer stopped reading")))
    }

    fn choose_sleep(&self, cx: &Context<'_>) {
        let sleep = match self.told_to_go {
            true => low_water::Sleep::Lightly,
            false if self.receipts.can_wait() => low_water::Sleep::ThroughPong,
            false => low_water::Sleep::ThroughFrames,
        };
        // The socket learns of it when it is next read.
        if self.link.traffic.sleep.replace(sleep) != sleep {
            cx.waker().wake_by_ref();
        }
    }

    /// Does h2's reading and writing, and starts the calls that have come.
    fn poll_calls(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        while let Some(call) = ready!(pin!(self.connection.accept()).poll(cx)) {
            let (request, respond) = call?;
            let reply =
                self.service.call(request.map(|body| Incoming::new(body, Rc::clone(&self.link))));
            tokio::task::spawn_local(call::answer(reply, respond, Open::new(&self.link)));
        }
        Poll::Ready(Ok(()))
    }
}
