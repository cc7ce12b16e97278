//! `Run`: one message in, one out. It never waits for memory: a full budget gives `UNAVAILABLE`.

use std::{iter, rc::Rc};

use prost::Message;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    engine,
    error::{Result, error},
    server::{
        layers::Intake,
        local::{Local, Prompt},
        record::Record,
        transport::Reply,
        wire::{decode, encode::Outbox, fields::malformed, prescan, proto},
    },
};

pub async fn run(local: Rc<Local>, intake: Intake, deadline: Option<Instant>) -> Result<Reply> {
    let mut record = Record::start(deadline);
    let outcome = respond(&local, intake, &mut record).await;
    record.finish(outcome.as_ref().err());
    Ok(outcome.map_or_else(Reply::failure, |mut outbox| {
        Reply::of(iter::from_fn(move || outbox.next_piece()))
    }))
}

async fn respond(local: &Local, intake: Intake, record: &mut Record) -> Result<Outbox> {
    let (message, mut held) = intake.only_message(&prescan::RUN_REQUEST).await?;
    let message = proto::RunRequest::decode(message).map_err(malformed)?;
    record.op = decode::label(&message);
    let (request, chunked) = local.engine.resolve(decode::request(message)?)?;
    if let Some(at) = chunked.first() {
        return Err(error!(
            BadRequest,
            "{}: input {at} is marked chunked, which only Stream allows",
            record.op.name()
        ));
    }
    let ready = local.prepare(request, &mut held, &mut Prompt(local)).await?;
    let (sender, receiver) = oneshot::channel();
    local.submit(ready, held.reservation, sender);
    let response = receiver.await.map_err(|_| engine::lost())??;
    // The LoDs' size on the wire is known only now that they are built.
    let mut outbox = Outbox::default();
    local.check_reply_size(outbox.response(&response) as u64)?;
    Ok(outbox)
}
