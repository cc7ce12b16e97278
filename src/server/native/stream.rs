//! `Stream`, the reading half: admits requests, places their chunks and submits them.
//!
//! It runs beside the writing half, so a caller that sends before it reads is held back only by
//! the budget and the bound on ids.

use std::{collections::HashMap, pin::pin, rc::Rc};

use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    skim::{self, Envelope},
    stream_reply::{Replies, Ticket, Tickets},
    upload::Upload,
};
use crate::{
    engine::{self, Recipient, Request},
    error::{Error, Result, error},
    limits::MAX_IDS_IN_FLIGHT,
    memory::Reservation,
    server::{
        layers::{Held, Intake},
        local::{Local, Patience},
        record::Record,
        transport::Source,
        wire::{
            decode,
            fields::malformed,
            frames::Messages,
            prescan,
            proto::{self, stream_request},
        },
    },
};

pub fn stream(
    local: Rc<Local>,
    intake: Intake<impl Source + 'static>,
    deadline: Option<Instant>,
    leaving: CancellationToken,
) -> Replies {
    Replies::start(|tickets| {
        Reader { local, intake, tickets, deadline, leaving, uploads: HashMap::new(), owed_bytes: 0 }
            .run()
    })
}

struct Reader<S> {
    local: Rc<Local>,
    intake: Intake<S>,
    tickets: Tickets,
    deadline: Option<Instant>,
    leaving: CancellationToken,
    uploads: HashMap<u64, Uploading>,
    /// What the uploads still lack.
    owed_bytes: u64,
}

/// An id that awaits chunks. Its memory is dropped before its reservation.
struct Uploading {
    upload: Upload,
    held: Held,
    ticket: Ticket,
}

fn shutting_down() -> Error {
    error!(ShuttingDown, "the server is shutting down")
}

/// An `Err` from these methods ends the stream, once the results owed have been sent. An error
/// that concerns one id goes to that id's ticket.
impl<S: Source> Reader<S> {
    async fn run(mut self) -> Result<()> {
        let outcome = self.read_all().await;
        for (_, Uploading { upload, ticket, .. }) in self.uploads.drain() {
            // No upload is left here complete, so at a half-close `finish` says what it lacks.
            let error = outcome.clone().and_then(|()| upload.finish()).err();
            ticket.deliver(Err(error.unwrap_or_else(engine::lost)));
        }
        outcome
    }

    async fn read_all(&mut self) -> Result<()> {
        let leaving = self.leaving.clone();
        let mut leave = pin!(leaving.cancelled());
        loop {
            self.wait_for_a_free_id().await?;
            if self.uploads.is_empty() && !self.intake.messages.has_bytes() {
                tokio::select! {
                    biased;
                    arrival = self.intake.messages.arrival() => arrival?,
                    () = &mut leave => return Err(shutting_down()),
                }
            }
            let messages = &mut self.intake.messages;
            let Some(length) = messages.next_length(self.owed_bytes).await? else { return Ok(()) };
            match skim::chunk_head(messages.peek(length.min(skim::HEAD_BYTES)).await?, length) {
                Some(head) => {
                    messages.skip(head.head_bytes).await?;
                    self.take_chunk(head.id, head.tensor, length - head.head_bytes, None).await?;
                }
                None if self.uploads.is_empty() && leaving.is_cancelled() => {
                    return Err(shutting_down());
                }
                None => self.take_message(length).await?,
            }
        }
    }

    /// While an admitted id awaits chunks, not reading could keep its memory from ever being freed.
    fn may_wait(&self) -> bool {
        self.uploads.is_empty()
    }

    /// A stream that may not or cannot wait goes on to refuse ids past the bound. But refusals take
    /// room until they are sent, so behind a few of those it waits or ends.
    async fn wait_for_a_free_id(&mut self) -> Result<()> {
        let (may_wait, messages) = (self.may_wait(), &mut self.intake.messages);
        if self.tickets.has_many_refusals() {
            // The writing half gets its turn first, and may well make room.
            tokio::task::yield_now().await;
            messages.pause_for(self.tickets.wait_for_refusals_to_go()).await?;
        }
        if may_wait && self.tickets.in_flight() >= MAX_IDS_IN_FLIGHT {
            // If it cannot wait, the next id is refused.
            let _ = messages.pause_for(self.tickets.wait_for_fewer_than(MAX_IDS_IN_FLIGHT)).await;
        }
        Ok(())
    }

    async fn take_message(&mut self, length: usize) -> Result<()> {
        let (mut record, may_wait) = (Record::start(self.deadline), self.may_wait());
        let (mut message, mut held) = match self.intake.admit(length, may_wait).await {
            Ok(Ok(admitted)) => admitted,
            Ok(Err(refusal)) => {
                let envelope = skim::discard(&mut self.intake.messages, length).await?;
                return self.refuse(envelope, record, refusal);
            }
            Err(error) => return Err(record.fail(error)),
        };
        let head = skim::run_head(&message);
        if let Some((id, start)) = head
            && let Some(repeat) = { self.local.repeats.borrow().find(&message[start..]) }
            && self.local.allows(&held, repeat.template.working_bytes, 0)
            && let bytes = message.share(repeat.template.runs_at_once(held.room_bytes()))
            && let Some(filled) = repeat.fill(&self.local.engine, bytes, start)
        {
            drop(message);
            record.op = repeat.template.label;
            let Some(ticket) = self.issue(id, record)? else { return Ok(()) };
            match self.hold(&mut held, repeat.template.working_bytes, 0).await {
                Ok(()) => self.local.submit_filled(
                    filled,
                    held.reservation,
                    self.intake.shelf.as_ref(),
                    ticket,
                ),
                Err(error) => self.tickets.refuse(ticket, error),
            }
            return Ok(());
        }
        let message = message.keep();
        match self.intake.scan(&message, &prescan::STREAM_REQUEST, &mut held, may_wait).await {
            Ok(Ok(())) => {}
            Ok(Err(refusal)) => {
                let envelope = skim::discard(&mut Messages::at_hand(message), length).await?;
                return self.refuse(envelope, record, refusal);
            }
            Err(error) => return Err(record.fail(error)),
        }
        let encoded_run = head.map(|(_, start)| message.slice(start..));
        let proto::StreamRequest { id, body } = Message::decode(message).map_err(malformed)?;
        match body {
            Some(stream_request::Body::Run(run)) => {
                self.take_run(id, run, encoded_run, record, held).await
            }
            Some(stream_request::Body::Chunk(chunk)) => {
                record.discard();
                self.take_chunk(
                    id,
                    chunk.tensor,
                    chunk.data.len(),
                    Some((chunk.data, held.reservation)),
                )
                .await
            }
            None => {
                let refusal = error!(BadRequest, "the message has no body that this server knows");
                self.refuse(Envelope { id, is_chunk: false }, record, refusal)
            }
        }
    }

    fn refuse(&mut self, envelope: Envelope, record: Record, refusal: Error) -> Result<()> {
        if envelope.is_chunk {
            record.discard();
            self.fail_upload(envelope.id, refusal);
        } else {
            self.tickets.refuse(self.tickets.issue(envelope.id, record)?, refusal);
        }
        Ok(())
    }

    fn fail_upload(&mut self, id: u64, error: Error) {
        if let Some(Uploading { upload, held, ticket }) = self.uploads.remove(&id) {
            self.owed_bytes -= upload.missing_bytes();
            drop((upload, held));
            self.tickets.refuse(ticket, error);
        }
    }

    /// Puts an id in flight. `None` if it has been refused already.
    fn issue(&self, id: u64, record: Record) -> Result<Option<Ticket>> {
        let crowded = self.tickets.in_flight() >= MAX_IDS_IN_FLIGHT;
        let ticket = self.tickets.issue(id, record)?;
        let refusal = if crowded {
            error!(Overloaded, "this stream has {MAX_IDS_IN_FLIGHT} ids in flight; retry")
        } else if !self.uploads.is_empty() && self.leaving.is_cancelled() {
            // A leaving stream is read on only for its uploads' sake.
            shutting_down()
        } else {
            return Ok(Some(ticket));
        };
        self.tickets.refuse(ticket, refusal);
        Ok(None)
    }

    async fn take_run(
        &mut self,
        id: u64,
        run: proto::RunRequest,
        encoded: Option<Bytes>,
        mut record: Record,
        mut held: Held,
    ) -> Result<()> {
        record.op = decode::label(&run);
        let Some(ticket) = self.issue(id, record)? else { return Ok(()) };
        let decoded = decode::request(run).and_then(|draft| self.local.engine.resolve(draft));
        if let (Some(encoded), Ok((request, chunked))) = (encoded, &decoded)
            && chunked.is_empty()
        {
            self.local.repeats.borrow_mut().learn(&self.local.engine, &encoded, request);
        }
        match decoded {
            Err(error) => self.tickets.refuse(ticket, error),
            Ok((request, chunked)) if Upload::bytes(&request, &chunked) == 0 => {
                self.submit(request, held, ticket).await
            }
            Ok((request, chunked)) => match self.admit_upload(request, &chunked, &mut held).await {
                Ok(upload) => {
                    self.owed_bytes += upload.missing_bytes();
                    self.uploads.insert(id, Uploading { upload, held, ticket });
                }
                Err(error) => self.tickets.refuse(ticket, error),
            },
        }
        Ok(())
    }

    /// Reserves for the inputs and the result in one step, and refuses a bad request before its
    /// bytes are sent. Only a result whose size is in those bytes has to be left for later.
    async fn admit_upload(
        &mut self,
        request: Request,
        chunked: &[usize],
        held: &mut Held,
    ) -> Result<Upload> {
        held.input_bytes = held.input_bytes.saturating_add(Upload::bytes(&request, chunked));
        self.hold(held, self.local.engine.forecast(&request)?, 0).await?;
        Upload::new(request, chunked, self.local.engine.pool())
    }

    /// Takes a chunk's data from `decoded`, or else straight from the wire.
    async fn take_chunk(
        &mut self,
        id: u64,
        tensor: u32,
        length: usize,
        decoded: Option<(Bytes, Reservation)>,
    ) -> Result<()> {
        let placed =
            self.uploads.get_mut(&id).map(|uploading| uploading.upload.place(tensor, length));
        match (placed, decoded) {
            (Some(Ok(place)), Some((data, _))) => place.copy_from_slice(&data),
            (Some(Ok(place)), None) => self.intake.messages.read_into(place).await?,
            (unplaced, decoded) => {
                if let Some(Err(error)) = unplaced {
                    self.fail_upload(id, error);
                }
                return self.intake.messages.skip(if decoded.is_some() { 0 } else { length }).await;
            }
        }
        self.owed_bytes -= length as u64;
        if self.uploads[&id].upload.missing_bytes() == 0
            && let Some(Uploading { upload, held, ticket }) = self.uploads.remove(&id)
        {
            self.submit(upload.finish()?, held, ticket).await;
        }
        Ok(())
    }

    async fn submit(&mut self, request: Request, mut held: Held, ticket: Ticket) {
        let local = Rc::clone(&self.local);
        match local.prepare(request, &mut held, self).await {
            Ok(ready) => local.submit(ready, held.reservation, self.intake.shelf.as_ref(), ticket),
            Err(error) => self.tickets.refuse(ticket, error),
        }
    }
}

/// The stream is not read meanwhile, which holds its caller back.
impl<S: Source> Patience for Reader<S> {
    async fn hold(&mut self, held: &mut Held, working_bytes: u64, _: u64) -> Result<()> {
        let bytes = held.input_bytes.saturating_add(working_bytes);
        self.intake.hold(&mut held.reservation, bytes, self.may_wait()).await
    }

    async fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        self.intake.messages.pause_for(event).await
    }
}
