//! `Stream`, the reading half: admits requests, places their chunks and submits them.
//!
//! It runs beside the writing half, so a caller that sends before it reads is held back only by
//! the budget and the bound on ids.

use std::{collections::HashMap, pin::pin, rc::Rc};

use bytes::Bytes;
use http_body::Body;
use http_body_util::Full;
use prost::Message;

use super::{
    Local,
    record::Record,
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
        transport::{Incoming, ReplyBody, grpc_response},
        wire::{
            decode::{self, Decoded},
            fields::malformed,
            frames::Messages,
            prescan,
            proto::{self, stream_request},
        },
    },
};

pub fn stream(local: Rc<Local>, body: Incoming) -> http::Response<ReplyBody> {
    let messages = Messages::new(body, local.max_message_bytes);
    grpc_response(Replies::start(|tickets| {
        Reader { local, messages, tickets, uploads: HashMap::new() }.run()
    }))
}

struct Reader<B> {
    local: Rc<Local>,
    messages: Messages<B>,
    tickets: Tickets,
    uploads: HashMap<u64, Admitted>,
}

/// An id that awaits chunks. Its memory is dropped before its reservation.
struct Admitted {
    upload: Upload,
    held: Held,
    ticket: Ticket,
}

/// A reservation, and how much of it the request's inputs take.
struct Held {
    reservation: Reservation,
    input_bytes: u64,
}

/// An `Err` from these methods ends the stream, once the results owed have been sent. An error
/// that concerns one id goes to that id's ticket.
impl<B: Body<Data = Bytes> + Unpin> Reader<B> {
    async fn run(mut self) -> Result<()> {
        let outcome = self.read_all().await;
        for (_, Admitted { upload, ticket, .. }) in self.uploads.drain() {
            // No upload is left here complete, so at a half-close `finish` says what it lacks.
            let error = outcome.clone().and_then(|()| upload.finish()).err();
            ticket.deliver(Err(error.unwrap_or_else(engine::lost)));
        }
        outcome
    }

    async fn read_all(&mut self) -> Result<()> {
        let draining = self.local.draining.clone();
        let mut drain = pin!(draining.cancelled());
        loop {
            // Past the bound, ids get only a refusal; but those too take room until they are sent.
            let most = if self.may_wait() { MAX_IDS_IN_FLIGHT } else { 2 * MAX_IDS_IN_FLIGHT };
            self.tickets.wait_for_fewer_than(most).await;
            let length = tokio::select! {
                biased;
                length = self.messages.next_length() => length?,
                () = &mut drain, if self.uploads.is_empty() => return Err(error!(ShuttingDown, "the server is shutting down")),
            };
            let Some(length) = length else { return Ok(()) };
            let start = self.messages.peek(length.min(skim::HEAD_BYTES)).await?;
            match skim::chunk_head(start, length) {
                Some(head) => {
                    self.messages.skip(head.head_bytes).await?;
                    self.take_chunk(head.id, head.tensor, length - head.head_bytes, None).await?;
                }
                None => self.take_message(length).await?,
            }
        }
    }

    /// While an admitted id awaits chunks, not reading could keep its memory from ever being freed.
    fn may_wait(&self) -> bool {
        self.uploads.is_empty()
    }

    async fn hold(&self, reservation: &mut Reservation, bytes: u64) -> Result<()> {
        if self.may_wait() { reservation.hold(bytes).await } else { reservation.try_hold(bytes) }
    }

    async fn take_message(&mut self, length: usize) -> Result<()> {
        let record = Record::start();
        let mut reservation = self.local.engine.budget().reservation();
        let charged = async { self.hold(&mut reservation, self.local.first_charge(length)?).await };
        if let Err(refusal) = charged.await {
            let envelope = skim::discard(&mut self.messages, length).await?;
            return self.refuse(envelope, record, refusal);
        }
        let message = self.messages.read(length, self.local.engine.pool()).await?;
        let measured = prescan::measure(&prescan::STREAM_REQUEST, &message)?;
        let charged = async {
            let input_bytes = length as u64 + measured?;
            self.hold(&mut reservation, input_bytes).await.map(|()| input_bytes)
        };
        let input_bytes = match charged.await {
            Ok(input_bytes) => input_bytes,
            Err(refusal) => {
                let envelope =
                    skim::discard(&mut Messages::new(Full::new(message), length), length).await?;
                return self.refuse(envelope, record, refusal);
            }
        };
        let proto::StreamRequest { id, body } = Message::decode(message).map_err(malformed)?;
        match body {
            Some(stream_request::Body::Run(run)) => {
                self.take_run(id, run, record, Held { reservation, input_bytes }).await
            }
            Some(stream_request::Body::Chunk(chunk)) => {
                record.discard();
                self.take_chunk(id, chunk.tensor, chunk.data.len(), Some((chunk.data, reservation)))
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
            self.tickets.issue(envelope.id, record)?.deliver(Err(refusal));
        }
        Ok(())
    }

    fn fail_upload(&mut self, id: u64, error: Error) {
        if let Some(ticket) = self.uploads.remove(&id).map(|admitted| admitted.ticket) {
            ticket.deliver(Err(error));
        }
    }

    async fn take_run(
        &mut self,
        id: u64,
        run: proto::RunRequest,
        mut record: Record,
        mut held: Held,
    ) -> Result<()> {
        record.op = decode::label(&run);
        let crowded = self.tickets.in_flight() >= MAX_IDS_IN_FLIGHT;
        let ticket = self.tickets.issue(id, record)?;
        let decoded = match crowded {
            true => {
                Err(error!(Overloaded, "this stream has {MAX_IDS_IN_FLIGHT} ids in flight; retry"))
            }
            false => decode::request(run),
        };
        match decoded {
            Err(error) => ticket.deliver(Err(error)),
            Ok(Decoded { request, chunked }) if Upload::bytes(&request, &chunked) == 0 => {
                self.submit(request, held, ticket).await
            }
            Ok(Decoded { request, chunked }) => {
                match self.admit_upload(request, &chunked, &mut held).await {
                    Ok(upload) => drop(self.uploads.insert(id, Admitted { upload, held, ticket })),
                    Err(error) => ticket.deliver(Err(error)),
                }
            }
        }
        Ok(())
    }

    /// Reserves for the inputs and the result in one step, and refuses a bad request before its
    /// bytes are sent. Only a result whose size is in those bytes has to be left for later.
    async fn admit_upload(
        &self,
        request: Request,
        chunked: &[usize],
        held: &mut Held,
    ) -> Result<Upload> {
        let engine = &self.local.engine;
        held.input_bytes = held.input_bytes.saturating_add(Upload::bytes(&request, chunked));
        let sized = request.op.sizing_input().is_none_or(|at| !chunked.contains(&at));
        let working_bytes = if sized { engine.check(&request)?.working_bytes() } else { 0 };
        self.hold(&mut held.reservation, held.input_bytes.saturating_add(working_bytes)).await?;
        Upload::new(request, chunked, engine.pool())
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
            self.uploads.get_mut(&id).map(|admitted| admitted.upload.place(tensor, length));
        match (placed, decoded) {
            (Some(Ok(place)), Some((data, _))) => place.copy_from_slice(&data),
            (Some(Ok(place)), None) => self.messages.read_into(place).await?,
            (unplaced, decoded) => {
                if let Some(Err(error)) = unplaced {
                    self.fail_upload(id, error);
                }
                return self.messages.skip(if decoded.is_some() { 0 } else { length }).await;
            }
        }
        if self.uploads[&id].upload.is_complete()
            && let Some(Admitted { upload, held, ticket }) = self.uploads.remove(&id)
        {
            self.submit(upload.finish()?, held, ticket).await;
        }
        Ok(())
    }

    async fn submit(&self, request: Request, mut held: Held, ticket: Ticket) {
        let admitted = async {
            let checked = self.local.engine.check(&request)?;
            self.hold(
                &mut held.reservation,
                held.input_bytes.saturating_add(checked.working_bytes()),
            )
            .await?;
            Ok::<_, Error>(checked)
        };
        match admitted.await {
            Ok(checked) => self.local.submit(request, checked, held.reservation, ticket),
            Err(error) => ticket.deliver(Err(error)),
        }
    }
}
