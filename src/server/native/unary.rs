//! `Run`: one message in, one out. It never waits for memory: a full budget gives `UNAVAILABLE`.

use std::rc::Rc;

use bytes::Bytes;
use prost::Message;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    engine::{self, Request},
    error::{Result, error},
    server::{
        layers::Intake,
        local::{Local, Patience, Prompt},
        record::Record,
        transport::Reply,
        wire::{decode, encode::Outbox, fields::malformed, prescan, proto},
    },
};

pub async fn run(local: Rc<Local>, intake: Intake, deadline: Option<Instant>) -> Result<Reply> {
    let mut record = Record::start(deadline);
    let outcome = respond(&local, intake, &mut record).await;
    record.finish(outcome.as_ref().err());
    Ok(outcome.map_or_else(Reply::failure, |outbox| Reply::of(outbox.into_pieces())))
}

async fn respond(local: &Local, mut intake: Intake, record: &mut Record) -> Result<Outbox> {
    let (message, mut held) = intake.only_message().await?;
    let (sender, receiver) = oneshot::channel();
    let repeat = local.repeats.borrow().find(&message);
    if let Some(repeat) = &repeat
        && let template = &repeat.template
        && local.allows(&held, template.working_bytes, template.inline_bytes)
        && let Some(filled) = repeat.fill(&local.engine, &message, 0)
    {
        drop(message);
        record.op = template.label;
        Prompt(local).hold(&mut held, template.working_bytes, template.inline_bytes).await?;
        local.submit_filled(filled, held.reservation, intake.shelf.as_ref(), sender);
    } else {
        intake.scan(&message, &prescan::RUN_REQUEST, &mut held, false).await??;
        let request = decode_request(local, message, record)?;
        let ready = local.prepare(request, &mut held, &mut Prompt(local)).await?;
        local.submit(ready, held.reservation, intake.shelf.as_ref(), sender);
    }
    drop(intake);
    let response = receiver.await.map_err(|_| engine::lost())??;
    // The LoDs' size on the wire is known only now that they are built.
    let mut outbox = Outbox::default();
    local.check_reply_size(outbox.response(&response) as u64)?;
    Ok(outbox)
}

fn decode_request(local: &Local, message: Bytes, record: &mut Record) -> Result<Request> {
    let decoded = proto::RunRequest::decode(message.clone()).map_err(malformed)?;
    record.op = decode::label(&decoded);
    let (request, chunked) = local.engine.resolve(decode::request(decoded)?)?;
    if let Some(at) = chunked.first() {
        let op = record.op.name();
        return Err(error!(
            BadRequest,
            "{op}: input {at} is marked chunked, which only Stream allows"
        ));
    }
    local.repeats.borrow_mut().learn(&local.engine, &message, &request);
    Ok(request)
}
