//! One call on a connection: hands the request to the service and pumps the reply out.
//!
//! The reply's pieces go to h2 only as the peer's window allows, and the call's task lives until
//! the last has gone. So a reset drops the work and its memory at once, at any stage.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Request, Response, header::CONTENT_TYPE};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tonic::Status;
use tower::ServiceExt;

use super::connection::CallService;

pub type ReplyBody = Pin<Box<dyn Body<Data = Bytes, Error = Status>>>;

/// A request's body. The peer's window reopens only as it is read, which is the back-pressure.
pub struct Incoming(RecvStream);

impl Body for Incoming {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        Poll::Ready(ready!(self.0.poll_data(cx)).map(|data| {
            let data = data?;
            self.0.flow_control().release_capacity(data.len())?;
            Ok(Frame::data(data))
        }))
    }
}

pub fn grpc_response(
    body: impl Body<Data = Bytes, Error = Status> + 'static,
) -> Response<ReplyBody> {
    let mut response = Response::new(Box::pin(body) as ReplyBody);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// The frame that ends a reply.
pub fn trailers(failure: Option<Status>) -> Frame<Bytes> {
    let mut headers = HeaderMap::with_capacity(1);
    let code = match failure.map(|status| status.add_header(&mut headers)) {
        Some(Ok(())) => return Frame::trailers(headers),
        Some(Err(_)) => "13",
        None => "0",
    };
    headers.insert(Status::GRPC_STATUS, HeaderValue::from_static(code));
    Frame::trailers(headers)
}

pub(super) async fn answer(
    service: impl CallService,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) {
    let Ok(response) = tokio::select! {
        biased;
        response = service.oneshot(request.map(Incoming)) => response,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return,
    };
    if let Err(error) = send(response, &mut respond).await {
        tracing::debug!(%error, "a reply was cut off");
    }
}

async fn send(
    response: Response<ReplyBody>,
    respond: &mut SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let (head, mut body) = response.into_parts();
    let ends = body.is_end_stream();
    let mut stream = respond.send_response(Response::from_parts(head, ()), ends)?;
    if ends {
        return Ok(());
    }
    loop {
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            reset = poll_fn(|cx| stream.poll_reset(cx)) => return Err(reset?.into()),
        };
        let Some(frame) = frame else { return stream.send_data(Bytes::new(), true) };
        match frame.unwrap_or_else(|status| trailers(Some(status))).into_data() {
            Ok(data) => send_data(&mut stream, data).await?,
            Err(frame) => return stream.send_trailers(frame.into_trailers().unwrap_or_default()),
        }
    }
}

async fn send_data(stream: &mut SendStream<Bytes>, mut data: Bytes) -> Result<(), h2::Error> {
    stream.reserve_capacity(data.len());
    while !data.is_empty() {
        let room = match stream.capacity() {
            0 => poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or(Reason::CANCEL)??,
            room => room,
        };
        if room > 0 {
            stream.send_data(data.split_to(room.min(data.len())), false)?;
        }
    }
    Ok(())
}
