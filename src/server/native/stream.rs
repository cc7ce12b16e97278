//! `Stream`, the reading half: admits requests, places their chunks and submits them.
//!
//! It runs beside the writing half, so a caller that sends before it reads is held back only by
//! its share of the budget and the bound on ids.

use std::{collections::HashMap, pin::pin};

use bytes::Bytes;
use prost::Message;
use tokio_util::sync::CancellationToken;

use super::{
    envelope::{self, Body, ChunkHead, Envelope},
    run::decode_run,
    stream_reply::{Replies, Ticket, Tickets},
};
use crate::{
    engine::{self, Recipient},
    error::{Error, Result, error},
    limits::MAX_IDS_IN_FLIGHT,
    server::{
        pipeline::{Caller, Held, Prepared, Upload, WaitPolicy},
        record::Record,
        transport::Source,
        wire::{Failure, fields::malformed, frames::Prefix, proto},
    },
};

pub fn stream(mut caller: Caller<impl Source + 'static>, leaving: CancellationToken) -> Replies {
    caller.has_chunks = true;
    caller.intake.become_stream();
    Replies::start(|tickets| {
        Reader { caller, tickets, leaving, uploads: HashMap::new(), owed_bytes: 0 }.run()
    })
}

struct Reader<S> {
    caller: Caller<S>,
    tickets: Tickets,
    leaving: CancellationToken,
    /// The ids that await chunks.
    uploads: HashMap<u64, (Upload, Ticket)>,
    /// What the uploads still lack.
    owed_bytes: u64,
}

fn shutting_down() -> Error {
    error!(ShuttingDown, "the server is shutting down")
}

/// An `Err` from these methods ends the stream, once the results owed have been sent. An error
/// that concerns one id goes to that id's ticket.
impl<S: Source> Reader<S> {
    async fn run(mut self) -> Result<()> {
        let outcome = self.read_all().await;
        for (_, (upload, ticket)) in self.uploads.drain() {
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
            if self.uploads.is_empty() {
                self.caller.intake.wait_to_read_ahead().await;
            }
            if self.uploads.is_empty() && !self.caller.intake.messages.has_bytes() {
                tokio::select! {
                    biased;
                    arrival = self.caller.intake.messages.arrival() => arrival?,
                    () = &mut leave => return Err(shutting_down()),
                }
            }
            let messages = &mut self.caller.intake.messages;
            let Some(prefix) = messages.next_prefix(self.owed_bytes).await? else { return Ok(()) };
            match self.chunk_head(prefix).await? {
                Some(head) => {
                    self.caller.intake.messages.skip(head.head_bytes).await?;
                    self.take_chunk(head.id, head.tensor, head.data_bytes, None).await?;
                }
                None if self.uploads.is_empty() && leaving.is_cancelled() => {
                    return Err(shutting_down());
                }
                None => self.take_message(prefix).await?,
            }
        }
    }

    /// For a message whose data can go straight to its tensor.
    async fn chunk_head(&mut self, prefix: Prefix) -> Result<Option<ChunkHead>> {
        let (messages, length) = (&mut self.caller.intake.messages, prefix.length);
        if prefix.encoding.is_none() {
            let head = envelope::chunk_head(messages.peek(length.min(envelope::HEAD_BYTES)).await?);
            return Ok(head.filter(|head| head.head_bytes + head.data_bytes == length));
        }
        if self.uploads.is_empty() {
            return Ok(None);
        }
        // Whether a compressed message ends with its data shows only afterwards.
        messages.start_inflating(prefix);
        let head = envelope::chunk_head(messages.peek(envelope::HEAD_BYTES).await?);
        Ok(head.filter(|head| self.uploads.contains_key(&head.id)))
    }

    /// While an admitted id awaits chunks, not reading could keep its memory from ever being freed.
    fn choose_wait_policy(&mut self) {
        self.caller.intake.wait_policy =
            if self.uploads.is_empty() { WaitPolicy::Wait } else { WaitPolicy::NoWait };
    }

    /// A stream that may not or cannot wait goes on to refuse ids past the bound. But refusals take
    /// room until they are sent, so behind a few of those it waits or ends.
    async fn wait_for_a_free_id(&mut self) -> Result<()> {
        let (may_wait, messages) = (self.uploads.is_empty(), &mut self.caller.intake.messages);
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

    async fn take_message(&mut self, prefix: Prefix) -> Result<()> {
        self.choose_wait_policy();
        let record = Record::start(self.caller.deadline);
        let (message, held) = match self.caller.intake.admit(prefix).await {
            Ok(admitted) => admitted,
            Err(Failure::Request(refusal)) => {
                let envelope = envelope::discard(&mut self.caller.intake.messages, prefix).await?;
                return self.refuse(envelope, record, refusal);
            }
            Err(Failure::Call(error)) => return Err(record.fail(error)),
        };
        match envelope::open(&{ message }) {
            Ok((id, Body::Run(run))) => self.take_run(id, run, record, held).await,
            Ok((id, Body::Chunk(chunk))) => {
                record.discard();
                let proto::Chunk { tensor, data } = Message::decode(chunk).map_err(malformed)?;
                self.take_chunk(id, tensor, data.len(), Some((data, held))).await
            }
            Ok((id, Body::None)) => {
                let refusal = error!(BadRequest, "the message has no body that this server knows");
                self.refuse(Envelope { id, is_chunk: false }, record, refusal)
            }
            Err(error) => Err(record.fail(error)),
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
        if let Some((upload, ticket)) = self.uploads.remove(&id) {
            self.owed_bytes -= upload.missing_bytes();
            drop(upload);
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
        run: Bytes,
        mut record: Record,
        mut held: Held,
    ) -> Result<()> {
        let decoded = match decode_run(&mut self.caller, run, &mut held, &mut record).await {
            Ok(decoded) => decoded,
            Err(Failure::Request(refusal)) => {
                return self.refuse(Envelope { id, is_chunk: false }, record, refusal);
            }
            Err(Failure::Call(error)) => return Err(record.fail(error)),
        };
        let Some(ticket) = self.issue(id, record)? else { return Ok(()) };
        match self.caller.prepare(decoded, held).await {
            Ok(Prepared::Job(job)) => self.caller.pipeline.submit(job, ticket),
            Ok(Prepared::Upload(upload)) => self.start_upload(id, upload, ticket),
            Err(error) => self.tickets.refuse(ticket, error),
        }
        Ok(())
    }

    /// Of several uploads, none can wait for memory when it ends. So each keeps the room for its result.
    fn start_upload(&mut self, id: u64, mut upload: Upload, ticket: Ticket) {
        // If there are more than one already, they have theirs.
        if let Some((other, _)) = self.uploads.values_mut().next()
            && let Err(error) = other.keep_room().and_then(|()| upload.keep_room())
        {
            return self.tickets.refuse(ticket, error);
        }
        self.owed_bytes += upload.missing_bytes();
        self.uploads.insert(id, (upload, ticket));
    }

    /// Takes a chunk's data from `decoded`, or else straight from the wire.
    async fn take_chunk(
        &mut self,
        id: u64,
        tensor: u32,
        length: usize,
        decoded: Option<(Bytes, Held)>,
    ) -> Result<()> {
        let placed = self.uploads.get_mut(&id).map(|(upload, _)| upload.place(tensor, length));
        match (placed, decoded) {
            (Some(Ok(place)), Some((data, _))) => place.copy_from_slice(&data),
            (Some(Ok(place)), None) => {
                self.caller.intake.messages.read_into(place).await?;
                envelope::end_chunk(&mut self.caller.intake.messages).await?;
            }
            (unplaced, decoded) => {
                if let Some(Err(error)) = unplaced {
                    self.fail_upload(id, error);
                }
                let messages = &mut self.caller.intake.messages;
                messages.skip(if decoded.is_some() { 0 } else { length }).await?;
                return envelope::end_chunk(messages).await;
            }
        }
        self.owed_bytes -= length as u64;
        if self.uploads[&id].0.missing_bytes() == 0
            && let Some((upload, ticket)) = self.uploads.remove(&id)
        {
            self.choose_wait_policy();
            match self.caller.finish_upload(upload).await {
                Ok(job) => self.caller.pipeline.submit(job, ticket),
                Err(error) => self.tickets.refuse(ticket, error),
            }
        }
        Ok(())
    }
}
