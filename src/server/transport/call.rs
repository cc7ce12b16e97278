//! One call on a connection: awaits the service's reply and pumps it out.
//!
//! The reply's pieces go to h2 only as the peer's window allows, and the call's task lives until
//! the last has gone. So a reset, a deadline or a stall drops the work and its memory at any stage.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::stream;
use h2::{Reason, SendStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Response, header::CONTENT_TYPE};
use http_body::{Body, Frame};
use smallvec::SmallVec;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout_at},
};
use tonic::Status;

use super::{Answers, ConnectionState, InUse, StallTimer, boundary::Boundary, state::Queued};
use crate::{
    error::{Error, error},
    metrics::{self, Side},
};

type ReplyBody = Pin<Box<dyn Body<Data = Bytes, Error = Status>>>;

pub struct Reply {
    pub head: Response<()>,
    /// `None` if the head has the status.
    body: Option<ReplyBody>,
    pub deadline: Option<Instant>,
    /// Held until the reply has ended.
    pub slots: SmallVec<[OwnedSemaphorePermit; 2]>,
    pub in_use: Option<InUse>,
}

impl Reply {
    /// A body of messages. It ends with `OK` unless it ends with [`trailers`] or an error.
    pub fn new(body: impl Body<Data = Bytes, Error = Status> + 'static) -> Self {
        let mut head = Response::new(());
        head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        Self {
            head,
            body: Some(Box::pin(body)),
            deadline: None,
            slots: SmallVec::new(),
            in_use: None,
        }
    }

    /// A reply whose bytes are all at hand.
    pub fn of(pieces: impl IntoIterator<Item = Bytes>) -> Self {
        Self::new(Answers::new(pieces.into_iter().collect(), stream::empty()))
    }

    pub fn failure(status: impl Into<Status>) -> Self {
        let head = status.into().into_http();
        Self { head, body: None, deadline: None, slots: SmallVec::new(), in_use: None }
    }
}

/// The frame that ends a reply.
pub fn trailers(failure: Option<Status>) -> Frame<Bytes> {
    Frame::trailers(status_headers(failure))
}

fn status_headers(failure: Option<Status>) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(1);
    let code = match failure.map(|status| status.add_header(&mut headers)) {
        Some(Ok(())) => return headers,
        Some(Err(_)) => "13",
        None => "0",
    };
    headers.insert(Status::GRPC_STATUS, HeaderValue::from_static(code));
    headers
}

pub fn deadline_passed() -> Error {
    error!(DeadlineExceeded, "the call's deadline passed")
}

/// Counts a call as open on its connection.
pub(super) struct Open(Rc<ConnectionState>);

impl Open {
    pub fn new(connection: &Rc<ConnectionState>) -> Self {
        connection.traffic.open_calls.update(|calls| calls + 1);
        Self(Rc::clone(connection))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.traffic.open_calls.update(|calls| calls - 1);
    }
}

pub(super) async fn answer(
    reply: impl Future<Output = Result<Reply, Infallible>>,
    mut respond: SendResponse<Queued>,
    open: Open,
) {
    let Ok(reply) = tokio::select! {
        biased;
        reply = reply => reply,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return,
    };
    if let Err(error) = send(reply, &mut respond, &open.0).await {
        tracing::debug!(reason = ?error.reason(), "a reply was cut off");
    }
}

async fn send(
    Reply { head, body, deadline, slots: _slots, in_use: _in_use }: Reply,
    respond: &mut SendResponse<Queued>,
    connection: &Rc<ConnectionState>,
) -> Result<(), h2::Error> {
    let stream = respond.send_response(head, body.is_none())?;
    let Some(body) = body else { return Ok(()) };
    let mut pump = Pump {
        stream,
        connection,
        boundary: Boundary::default(),
        stall_timer: StallTimer::new(connection.settings.stall_timeout),
    };
    let end = match deadline {
        None => pump.run(body, None).await?,
        Some(at) => timeout_at(at, pump.run(body, deadline))
            .await
            .unwrap_or_else(|_| Ok(status_headers(Some(deadline_passed().into()))))?,
    };
    if !pump.boundary.is_between_messages() {
        // A client would take trailers here for a corrupt message, so gRPC resets the stream instead.
        pump.stream.send_reset(Reason::CANCEL);
        return Ok(());
    }
    pump.stream.send_trailers(end)
}

struct Pump<'a> {
    stream: SendStream<Queued>,
    connection: &'a Rc<ConnectionState>,
    boundary: Boundary,
    stall_timer: StallTimer,
}

impl Pump<'_> {
    /// Sends the body's data, and returns the trailers.
    async fn run(
        &mut self,
        mut body: ReplyBody,
        deadline: Option<Instant>,
    ) -> Result<HeaderMap, h2::Error> {
        loop {
            let next = poll_fn(|cx| {
                let frame = body.as_mut().poll_frame(cx);
                // With nothing to send, it is the server that keeps the peer waiting.
                if frame.is_pending() {
                    self.stall_timer.stop();
                }
                frame
            });
            let frame = tokio::select! {
                biased;
                frame = next => frame,
                reset = poll_fn(|cx| self.stream.poll_reset(cx)) => return Err(reset?.into()),
            };
            let frame = frame.unwrap_or_else(|| Ok(trailers(None)));
            let mut data = match frame.unwrap_or_else(|status| trailers(Some(status))).into_data() {
                Ok(data) => data,
                Err(frame) => return Ok(frame.into_trailers().unwrap_or_default()),
            };
            // The timer is not looked at while there is work to do.
            if deadline.is_some_and(|at| at <= Instant::now()) {
                return Ok(status_headers(Some(deadline_passed().into())));
            }
            self.stream.reserve_capacity(data.len());
            if let Err(stalled) = poll_fn(|cx| self.poll_send(cx, &mut data, &body)).await? {
                return Ok(status_headers(Some(stalled.into())));
            }
        }
    }

    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        data: &mut Bytes,
        rest: &ReplyBody,
    ) -> Poll<Result<Result<(), Error>, h2::Error>> {
        while !data.is_empty() {
            let room = self.stream.capacity().min(data.len());
            if room > 0 {
                self.stall_timer.moved(room as u64);
                self.boundary.pass(&data[..room]);
                self.stream
                    .send_data(Queued::new(data.split_to(room), &self.connection.traffic), false)?;
            } else if let Poll::Ready(change) = self.stream.poll_capacity(cx) {
                change.ok_or(Reason::CANCEL)??;
            } else {
                let owed_bytes = data.len() as u64 + rest.size_hint().lower();
                let link = || self.connection.traffic.link.outbound();
                let timeout = ready!(self.stall_timer.poll_stalled(cx, owed_bytes, link));
                metrics::record_stall(Side::Reader);
                return Poll::Ready(Ok(Err(error!(
                    Stalled,
                    "the caller stopped reading for --stall-timeout ({timeout:?})"
                ))));
            }
        }
        Poll::Ready(Ok(Ok(())))
    }
}
