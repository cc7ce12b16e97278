//! `ModelInfer` and `ModelStreamInfer`.

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use prost::Message;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{models::Model, reply::Asked, request};
use crate::{
    engine::{self, Response},
    error::{Error, Result, ensure},
    memory::Shelf,
    server::{
        layers::{Held, Intake},
        local::{Local, Patience, Prompt},
        record::Record,
        transport::{Answers, Pieces, Reply},
        wire::{
            fields::malformed,
            frames,
            inference::{ModelInferRequest, ModelStreamInferResponse},
            prescan,
        },
    },
};

/// Requests that one stream reads ahead. Failed ones hold no reservation, so this bounds them too.
const MAX_QUEUED: usize = 32;

/// A request that has been submitted or refused.
struct Started {
    record: Record,
    asked: Asked,
    outcome: Result<oneshot::Receiver<Result<Response>>>,
}

impl Started {
    fn refused(record: Record, error: Error) -> Self {
        Self { record, asked: Asked::default(), outcome: Err(error) }
    }

    async fn new(
        local: &Local,
        mut record: Record,
        message: Bytes,
        mut held: Held,
        shelf: Option<Arc<Shelf>>,
        patience: &mut impl Patience,
    ) -> Self {
        let request = match ModelInferRequest::decode(message) {
            Ok(request) => request,
            Err(cause) => return Self::refused(record, malformed(cause)),
        };
        let (engine, mut asked) = match Asked::of(&request) {
            Ok(asked) => (&local.engine, asked),
            Err(error) => return Self::refused(record, error),
        };
        let submit = async {
            let catalog = engine.catalog.snapshot();
            let model = Model::find(&catalog, &request.model_name, &request.model_version)?;
            record.op = model.label();
            asked.place_lods(engine, &request)?;
            held.input_bytes =
                held.input_bytes.saturating_add(request::list_bytes(&model, &request));
            patience.hold(&mut held, 0, 0).await?;
            let draft = request::draft(engine, &catalog, &model, request)?;
            let (request, _) = engine.resolve_in(|| catalog, draft)?;
            let ready = local.prepare(request, &mut held, patience).await?.keeping(asked.bytes());
            let (sender, receiver) = oneshot::channel();
            local.submit(ready, held.reservation, shelf.as_ref(), sender);
            Ok(receiver)
        };
        let outcome = submit.await;
        if outcome.is_err() {
            asked.forget_outputs();
        }
        Self { record, asked, outcome }
    }

    /// On a stream, a failure is a message too.
    async fn finish(self, local: &Local, streamed: bool) -> Result<Pieces> {
        let Self { record, asked, outcome } = self;
        let answer = async {
            let response = outcome?.await.map_err(|_| engine::lost())??;
            let (outbox, length) = asked.answer(&response, streamed)?;
            local.check_reply_size(length as u64).map(|()| outbox)
        };
        let answer = answer.await;
        record.finish(answer.as_ref().err());
        match answer {
            Ok(outbox) => Ok(outbox.into_pieces().collect()),
            Err(error) if streamed => {
                let error_message = format!("{}: {error}", error.reason().name());
                let failure = ModelStreamInferResponse {
                    error_message,
                    infer_response: Some(asked.head(true)),
                };
                Ok(Pieces::from_iter([frames::framed(&failure.encode_to_vec())]))
            }
            Err(error) => Err(error),
        }
    }
}

pub async fn infer(
    local: Rc<Local>,
    mut intake: Intake,
    deadline: Option<Instant>,
) -> Result<Reply> {
    let (record, shelf) = (Record::start(deadline), intake.shelf.take());
    let scanned = async move {
        let (message, mut held) = intake.only_message().await?;
        intake.scan(&message, &prescan::INFER_REQUEST, &mut held, false).await??;
        Ok((message, held))
    };
    let started = match scanned.await {
        Ok((message, held)) => {
            Started::new(&local, record, message, held, shelf, &mut Prompt(&local)).await
        }
        Err(error) => Started::refused(record, error),
    };
    Ok(started.finish(&local, false).await.map_or_else(Reply::failure, Reply::of))
}

/// Requests are read and submitted ahead, so that they batch, and are answered in order.
pub fn stream_infer(
    local: Rc<Local>,
    intake: Intake,
    deadline: Option<Instant>,
    leaving: CancellationToken,
) -> Reply {
    let (queue, queued) = mpsc::channel(MAX_QUEUED);
    let reader = Reader { local: Rc::clone(&local), intake, deadline, leaving, queue };
    let reader = AbortOnDropHandle::new(tokio::task::spawn_local(reader.run()));
    let answers = stream::unfold(Some((local, queued, reader)), async |state| {
        let (local, mut queued, reader) = state?;
        match queued.recv().await {
            Some(started) => {
                Some((started.finish(&local, true).await, Some((local, queued, reader))))
            }
            None => Some((Err(reader.await.unwrap_or_else(|_| Err(engine::lost())).err()?), None)),
        }
    });
    Reply::new(Answers::new(Pieces::new(), Box::pin(answers.map_err(Into::into))))
}

struct Reader {
    local: Rc<Local>,
    intake: Intake,
    deadline: Option<Instant>,
    leaving: CancellationToken,
    queue: mpsc::Sender<Started>,
}

impl Reader {
    /// An `Err` ends the stream, after the replies owed.
    async fn run(mut self) -> Result<()> {
        let (local, queue) = (Rc::clone(&self.local), self.queue.clone());
        loop {
            let messages = &mut self.intake.messages;
            let Ok(place) = messages.pause_for(queue.reserve()).await? else { return Ok(()) };
            let arrival = self.leaving.run_until_cancelled(messages.arrival()).await;
            ensure!(arrival.transpose()?.is_some(), ShuttingDown, "the server is shutting down");
            let Some(length) = messages.next_length(0).await? else { return Ok(()) };
            let record = Record::start(self.deadline);
            place.send(match self.receive(length).await {
                Ok(Ok((message, held))) => {
                    let shelf = self.intake.shelf.clone();
                    Started::new(&local, record, message, held, shelf, &mut self).await
                }
                Ok(Err(refusal)) => Started::refused(record, refusal),
                Err(error) => return Err(record.fail(error)),
            });
        }
    }

    /// The inner error refuses this message alone.
    async fn receive(&mut self, length: usize) -> Result<Result<(Bytes, Held)>> {
        match self.intake.admit(length, true).await? {
            Ok((message, mut held)) => {
                let message = message.keep();
                let scanned =
                    self.intake.scan(&message, &prescan::INFER_REQUEST, &mut held, true).await?;
                Ok(scanned.map(|()| (message, held)))
            }
            Err(refusal) => self.intake.messages.skip(length).await.map(|()| Err(refusal)),
        }
    }
}

impl Patience for Reader {
    async fn hold(&mut self, held: &mut Held, working_bytes: u64, inline_bytes: u64) -> Result<()> {
        let bytes = self.local.check_possible(held, working_bytes, inline_bytes)?;
        self.intake.hold(&mut held.reservation, bytes, true).await
    }

    async fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        self.intake.messages.pause_for(event).await
    }
}
