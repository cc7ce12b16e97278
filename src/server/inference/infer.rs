//! `ModelInfer` and `ModelStreamInfer`.

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{models::Model, reply::Asked, request};
use crate::{
    engine::{self, Response},
    error::{Result, ensure},
    server::{
        pipeline::{Caller, Decoded, Held, Pipeline},
        record::Record,
        transport::{Answers, Pieces, Reply},
        wire::{
            Failure,
            fields::malformed,
            frames,
            inference::{ModelInferRequest, ModelStreamInferResponse},
            prescan,
        },
    },
};

/// Requests that one stream reads ahead. Failed ones hold no reservation, so this bounds them too.
const MAX_QUEUED: usize = 32;

type Submitted = oneshot::Receiver<Result<Response>>;

/// A request that has been submitted or refused.
struct Started {
    record: Record,
    asked: Asked,
    outcome: Result<Submitted>,
}

/// Takes an admitted message into the pipeline. Fills in `record` and `asked` as far as it gets.
async fn submit(
    caller: &mut Caller,
    (message, mut held): (Bytes, Held),
    record: &mut Record,
    asked: &mut Asked,
) -> Result<Submitted, Failure> {
    caller.intake.scan(&message, &prescan::INFER_REQUEST, &mut held).await?;
    let mut request =
        ModelInferRequest::decode(message).map_err(|cause| Failure::Request(malformed(cause)))?;
    *asked = Asked::of(&request)?;
    let pipeline = Rc::clone(&caller.pipeline);
    let (engine, catalog) = (&pipeline.engine, pipeline.engine.catalog.snapshot());
    record.attribute(&catalog, &request.model_name);
    let model = Model::find(&catalog, &request.model_name, &request.model_version)?;
    record.op = model.label();
    request::drop_values_suffixes(&model, &mut request);
    asked.place_lods(engine, &request)?;
    held.input_bytes = held.input_bytes.saturating_add(request::list_bytes(&model, &request));
    caller.hold(&mut held, 0, 0).await?;
    let draft = if request::has_lists_on_gpu(engine, &model, &request) {
        let (engine, catalog) = (Arc::clone(engine), Arc::clone(&catalog));
        let draft = move || (request::draft(&engine, &catalog, &model, request), held);
        let drafting = caller.intake.messages.pause_for(tokio::task::spawn_blocking(draft));
        let draft;
        (draft, held) = drafting.await?.map_err(|_| engine::lost())?;
        draft?
    } else {
        request::draft(engine, &catalog, &model, request)?
    };
    let decoded = Decoded::Draft { draft, catalog: Some(catalog), skeleton: None };
    let job = caller.prepare(decoded, held).await?.job()?;
    let (sender, receiver) = oneshot::channel();
    pipeline.submit(job.keeping(asked.bytes()), sender);
    Ok(receiver)
}

impl Started {
    fn new(record: Record, mut asked: Asked, outcome: Result<Submitted>) -> Self {
        if outcome.is_err() {
            asked.forget_outputs();
        }
        Self { record, asked, outcome }
    }

    /// On a stream, a failure is a message too.
    async fn finish(self, pipeline: &Pipeline, streamed: bool) -> Result<Pieces> {
        let Self { record, asked, outcome } = self;
        let answer = async {
            let response = outcome?.await.map_err(|_| engine::lost())??;
            let (outbox, length) = asked.answer(&response, streamed).await?;
            pipeline.check_reply_size(length as u64).map(|()| outbox)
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

pub async fn infer(mut caller: Caller) -> Result<Reply> {
    let (mut record, mut asked) = (Record::start(caller.deadline), Asked::default());
    let outcome = async {
        let admitted = caller.intake.only_message().await?;
        submit(&mut caller, admitted, &mut record, &mut asked).await.map_err(Failure::into_error)
    };
    let (outcome, Caller { pipeline, .. }) = (outcome.await, caller);
    let answer = Started::new(record, asked, outcome).finish(&pipeline, false).await;
    Ok(answer.map_or_else(Reply::failure, Reply::of))
}

/// Requests are read and submitted ahead, so that they batch, and are answered in order.
pub fn stream_infer(mut caller: Caller, leaving: CancellationToken) -> Reply {
    caller.intake.become_stream();
    let ((queue, queued), pipeline) = (mpsc::channel(MAX_QUEUED), Rc::clone(&caller.pipeline));
    let reader = AbortOnDropHandle::new(tokio::task::spawn_local(read_all(caller, leaving, queue)));
    let answers = stream::unfold(Some((pipeline, queued, reader)), async |state| {
        let (pipeline, mut queued, reader) = state?;
        match queued.recv().await {
            Some(started) => {
                Some((started.finish(&pipeline, true).await, Some((pipeline, queued, reader))))
            }
            None => Some((Err(reader.await.unwrap_or_else(|_| Err(engine::lost())).err()?), None)),
        }
    });
    Reply::new(Answers::new(Pieces::new(), Box::pin(answers.map_err(Into::into))))
}

/// An `Err` ends the stream, after the replies owed.
async fn read_all(
    mut caller: Caller,
    leaving: CancellationToken,
    queue: mpsc::Sender<Started>,
) -> Result<()> {
    loop {
        caller.intake.wait_to_read_ahead().await;
        let messages = &mut caller.intake.messages;
        let Ok(place) = messages.pause_for(queue.reserve()).await? else { return Ok(()) };
        let arrival = leaving.run_until_cancelled(messages.arrival()).await;
        ensure!(arrival.transpose()?.is_some(), ShuttingDown, "the server is shutting down");
        let Some(prefix) = messages.next_prefix(0).await? else { return Ok(()) };
        let (mut record, mut asked) = (Record::start(caller.deadline), Asked::default());
        let outcome = match caller.intake.admit(prefix).await {
            Ok(admitted) => submit(&mut caller, admitted, &mut record, &mut asked).await,
            Err(refusal @ Failure::Request(_)) => caller
                .intake
                .messages
                .skip_message(prefix)
                .await
                .map_err(Failure::Call)
                .and(Err(refusal)),
            Err(failure) => Err(failure),
        };
        if let Err(Failure::Call(error)) = outcome {
            return Err(record.fail(error));
        }
        place.send(Started::new(record, asked, outcome.map_err(Failure::into_error)));
    }
}
