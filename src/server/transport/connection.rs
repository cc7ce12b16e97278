//! One HTTP/2 connection. It and all its calls stay on one thread.

use std::{convert::Infallible, future::poll_fn, io, pin::pin, task::Poll};

use bytes::Bytes;
use http::{Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tower::Service;

use super::{Incoming, ReplyBody, Socket, authority::Lenient, call, coalesce::Coalesced};

/// Large frames cost much less for each byte than HTTP/2's default of 16 KiB.
const MAX_FRAME_BYTES: u32 = 1 << 20;
/// Two frames, so that one can arrive while the other is read.
const STREAM_WINDOW_BYTES: u32 = 2 * MAX_FRAME_BYTES;
const MAX_STREAMS: u32 = 512;
const MAX_HEADER_BYTES: u32 = 16 << 10;

/// A service that answers every call, in gRPC's terms if it fails.
pub trait CallService:
    Service<Request<Incoming>, Response = Response<ReplyBody>, Error = Infallible> + Clone + 'static
{
}

impl<
    S: Service<Request<Incoming>, Response = Response<ReplyBody>, Error = Infallible>
        + Clone
        + 'static,
> CallService for S
{
}

/// Serves until the peer hangs up, or until `draining` fires and the calls in flight have ended.
pub async fn serve_connection(
    socket: Socket,
    service: impl CallService,
    draining: CancellationToken,
) -> io::Result<()> {
    match socket {
        Socket::Tcp(socket) => {
            serve(tokio::net::TcpStream::from_std(socket)?, service, draining).await
        }
        Socket::Unix(socket) => {
            serve(Lenient::new(tokio::net::UnixStream::from_std(socket)?), service, draining).await
        }
    }
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    service: impl CallService,
    draining: CancellationToken,
) -> io::Result<()> {
    let (socket, flusher) = Coalesced::pair(socket);
    let mut calls = pin!(accept_calls(socket, service, draining));
    poll_fn(|cx| {
        let ended = calls.as_mut().poll(cx).map_err(io::Error::other);
        // If the socket is full, this task is woken when it has room, and comes here again.
        match flusher.poll_send(cx) {
            Poll::Ready(Err(error)) if ended.is_pending() => Poll::Ready(Err(error)),
            _ => ended,
        }
    })
    .await
}

async fn accept_calls(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    service: impl CallService,
    draining: CancellationToken,
) -> Result<(), h2::Error> {
    let handshake = h2::server::Builder::new()
        .max_frame_size(MAX_FRAME_BYTES)
        .initial_window_size(STREAM_WINDOW_BYTES)
        // Room for every stream's window, so that streams which wait for memory cannot starve the
        // ones whose bytes would free it.
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // A client whose deadlines pass resets many calls at once, and h2 ends the whole connection
        // if more than this many are reset before they are accepted.
        .max_pending_accept_reset_streams(4 * MAX_STREAMS as usize)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_send_buffer_size(STREAM_WINDOW_BYTES as usize)
        .handshake::<_, Bytes>(socket);
    let Some(connection) = draining.run_until_cancelled(handshake).await else { return Ok(()) };
    let mut connection = connection?;
    let mut drain = pin!(draining.cancelled());
    let mut told_to_go = false;
    loop {
        tokio::select! {
            biased;
            accepted = connection.accept() => match accepted.transpose()? {
                Some((request, respond)) => drop(tokio::task::spawn_local(call::answer(service.clone(), request, respond))),
                None => return Ok(()),
            },
            () = &mut drain, if !told_to_go => {
                told_to_go = true;
                connection.graceful_shutdown();
            }
        }
    }
}
