//! Admission by bytes. Handlers get a body that yields a message only against the budget, which is
//! charged at the message's length prefix, before anything is allocated for it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    error::{Result, ensure, error},
    memory::{Budget, Pool, Reservation, Shelf},
    server::{
        method::Call,
        transport::{Incoming, Source},
        wire::{
            frames::{Messages, Received},
            prescan::{self, Schema},
        },
    },
};

/// What a small request needs beyond its bytes, so that most are charged only once.
const REQUEST_BYTES: u64 = 8 << 10;
/// Messages that carry no tensors are not charged, so that they are served under overload too.
const MAX_CONTROL_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Admission {
    pub budget: Arc<Budget>,
    pub pool: Arc<Pool>,
    pub max_message_bytes: usize,
    pub stall_timeout: Duration,
}

impl Admission {
    pub(super) fn meter(&self, call: Call) -> Call<Intake> {
        let Call { method, head, link, deadline, body } = call;
        let body = Intake { shelf: Some(Arc::clone(&link.shelf)), ..self.intake(body) };
        Call { method, head, link, deadline, body }
    }

    pub fn intake<S: Source>(&self, source: S) -> Intake<S> {
        Intake {
            messages: Messages::new(source, self.max_message_bytes, self.stall_timeout),
            shelf: None,
            budget: Arc::clone(&self.budget),
            pool: Arc::clone(&self.pool),
        }
    }
}

/// A reservation, and how much of it the request's inputs take.
pub struct Held {
    pub reservation: Reservation,
    pub input_bytes: u64,
}

impl Held {
    /// What is reserved beside the inputs.
    pub fn room_bytes(&self) -> u64 {
        self.reservation.bytes().saturating_sub(self.input_bytes)
    }
}

pub struct Intake<S = Incoming> {
    /// For prefixes, and for bytes that are skipped or already have a place.
    pub messages: Messages<S>,
    /// Its connection's, for the outputs.
    pub shelf: Option<Arc<Shelf>>,
    budget: Arc<Budget>,
    pool: Arc<Pool>,
}

impl<S: Source> Intake<S> {
    /// The message whose prefix has just been read. The outer error ends the call. After the inner
    /// one, which refuses this message alone, its bytes are still to come.
    pub async fn admit(&mut self, length: usize, wait: bool) -> Result<Result<(Received, Held)>> {
        let mut reservation = self.budget.reservation();
        // The message, and a result as large, is all that a concat or split needs. So most requests
        // never have to ask for more while they hold some.
        let input_bytes = length as u64;
        let likely = (2 * input_bytes + input_bytes / 16 + REQUEST_BYTES).min(self.budget.limit());
        if let Err(refusal) = self.hold(&mut reservation, likely.max(input_bytes), wait).await {
            return Ok(Err(refusal));
        }
        Ok(Ok((self.messages.read(length, &self.pool).await?, Held { reservation, input_bytes })))
    }

    /// Charges for what decoding a message allocates, which must come before decoding it. The outer
    /// error ends the call, and the inner one refuses this message.
    pub async fn scan(
        &mut self,
        message: &[u8],
        schema: &Schema,
        held: &mut Held,
        wait: bool,
    ) -> Result<Result<()>> {
        Ok(match prescan::measure(schema, message)? {
            Ok(decoded_bytes) => {
                held.input_bytes += decoded_bytes;
                self.hold(&mut held.reservation, held.input_bytes, wait).await
            }
            Err(refusal) => Err(refusal),
        })
    }

    /// Grows a reservation. With `wait`, a full budget holds the caller back rather than refusing.
    pub async fn hold(&mut self, held: &mut Reservation, bytes: u64, wait: bool) -> Result<()> {
        match held.try_hold(bytes) {
            Err(_) if wait => self.messages.pause_for(held.hold(bytes)).await?,
            outcome => outcome,
        }
    }

    /// A unary call's message. It never waits for memory.
    pub async fn only_message(&mut self) -> Result<(Bytes, Held)> {
        let length = self.first_length().await?;
        let (message, held) = self.admit(length, false).await??;
        let message = message.keep();
        self.end().await.map(|()| (message, held))
    }

    /// A unary call's message that carries no tensors.
    pub async fn only_control(mut self) -> Result<Bytes> {
        let length = self.first_length().await?;
        let message = self.control(length).await?;
        self.end().await.map(|()| message)
    }

    /// A message that carries no tensors, whose prefix has just been read.
    pub async fn control(&mut self, length: usize) -> Result<Bytes> {
        ensure!(
            length <= MAX_CONTROL_BYTES,
            TooLarge,
            "a message of {length} bytes is over this method's fixed limit of {MAX_CONTROL_BYTES}"
        );
        self.messages.read(length, &self.pool).await.map(Received::keep)
    }

    async fn first_length(&mut self) -> Result<usize> {
        let length = self.messages.next_length(1).await?;
        length.ok_or_else(|| error!(BadRequest, "this method takes one message, but none came"))
    }

    async fn end(&mut self) -> Result<()> {
        let more = self.messages.next_length(1).await?.is_some();
        ensure!(!more, BadRequest, "this method takes one message, but more came");
        Ok(())
    }
}
