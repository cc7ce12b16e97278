//! `Run`: one message in, one out. It never waits for memory: a full budget gives `UNAVAILABLE`.

use std::{iter, rc::Rc};

use prost::Message;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    engine,
    error::{Result, ensure, error},
    server::{
        layers::{Held, Intake},
        local::Local,
        record::Record,
        transport::Reply,
        wire::{
            decode::{self, Decoded},
            encode::Outbox,
            fields::malformed,
            prescan, proto,
        },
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
    let engine = &local.engine;
    let (message, Held { mut reservation, input_bytes }) =
        intake.only_message(&prescan::RUN_REQUEST).await?;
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
        (checked.output_bytes(), input_bytes.saturating_add(checked.working_bytes()));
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
