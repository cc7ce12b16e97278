//! `Run`: one message in, one out. It never waits for memory: a full budget gives `UNAVAILABLE`.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame};
use prost::Message;
use tokio::sync::oneshot;
use tonic::Status;

use super::{Local, record::Record};
use crate::{
    engine,
    error::{Result, ensure, error},
    server::{
        transport::{Incoming, ReplyBody, grpc_response, trailers},
        wire::{
            decode::{self, Decoded},
            encode::Outbox,
            fields::malformed,
            frames::Messages,
            prescan, proto,
        },
    },
};

pub async fn run(local: Rc<Local>, body: Incoming) -> Result<http::Response<ReplyBody>> {
    let mut record = Record::start();
    let outcome = respond(&local, body, &mut record).await;
    record.finish(outcome.as_ref().err());
    Ok(grpc_response(Reply(Some(outcome?))))
}

async fn respond(local: &Local, body: Incoming, record: &mut Record) -> Result<Outbox> {
    let engine = &local.engine;
    let mut messages = Messages::new(body, local.max_message_bytes);
    let length = messages
        .next_length()
        .await?
        .ok_or_else(|| error!(BadRequest, "Run takes one message, but none came"))?;
    let mut reservation = engine.budget().reservation();
    reservation.try_hold(local.first_charge(length)?)?;
    let message = messages.read(length, engine.pool()).await?;
    ensure!(
        messages.next_length().await?.is_none(),
        BadRequest,
        "Run takes one message, but more came"
    );
    drop(messages);

    let held = length as u64 + prescan::measure(&prescan::RUN_REQUEST, &message)??;
    reservation.try_hold(held)?;
    let message = proto::RunRequest::decode(message).map_err(malformed)?;
    record.op = decode::label(&message);
    let Decoded { request, chunked } = decode::request(message)?;
    if let Some(at) = chunked.first() {
        return Err(error!(
            BadRequest,
            "{}: input {at} is marked chunked, which only Stream allows",
            record.op.name()
        ));
    }
    let checked = engine.check(&request)?;
    let (data_bytes, needed) =
        (checked.output_bytes(), held.saturating_add(checked.working_bytes()));
    engine.budget().check_possible(needed)?;
    check_reply_size(local, data_bytes)?;
    reservation.try_hold(needed)?;

    let (sender, receiver) = oneshot::channel();
    local.submit(request, checked, reservation, sender);
    let response = receiver.await.map_err(|_| engine::lost())??;
    // The LoDs' size on the wire is known only now that they are built.
    let mut outbox = Outbox::default();
    check_reply_size(local, outbox.response(&response) as u64)?;
    Ok(outbox)
}

fn check_reply_size(local: &Local, bytes: u64) -> Result<()> {
    let limit = local.max_message_bytes;
    ensure!(
        bytes <= limit as u64,
        TooLarge,
        "a result of {bytes} bytes is over --max-message-size ({limit}); Stream returns it in chunks"
    );
    Ok(())
}

/// The reply's pieces, then its trailers.
struct Reply(Option<Outbox>);

impl Body for Reply {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(match self.0.as_mut().and_then(Outbox::next_piece) {
            Some(piece) => Some(Ok(Frame::data(piece))),
            None => self.0.take().map(|_| Ok(trailers(None))),
        })
    }
}
