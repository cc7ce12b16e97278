//! `Run`: one message in, one out. It never waits for memory: a full budget gives `UNAVAILABLE`.

use std::{iter, rc::Rc};

use prost::Message;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    engine,
    error::{Result, ensure, error},
    server::{
        layers::{Held, Intake},
        local::{Local, Patience},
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

struct Prompt<'a>(&'a Local);

impl Patience for Prompt<'_> {
    async fn hold(&mut self, held: &mut Held, working_bytes: u64, inline_bytes: u64) -> Result<()> {
        let bytes = held.input_bytes.saturating_add(working_bytes);
        self.0.engine.budget().check_possible(bytes)?;
        check_reply_size(self.0, inline_bytes)?;
        held.reservation.try_hold(bytes)
    }

    async fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        Ok(event.await)
    }
}
