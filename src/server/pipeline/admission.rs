//! Admission by bytes. A call's body yields a message only against the budget, which is charged at
//! the message's length prefix, before anything is allocated for it.

use std::sync::Arc;

use bytes::Bytes;

use crate::{
    error::{Result, ensure, error},
    memory::{Budget, Pool, Reservation},
    server::{
        transport::{Incoming, Source},
        wire::{
            Failure,
            frames::Messages,
            prescan::{self, Schema},
        },
    },
};

/// What a small request needs beyond its bytes, so that most are charged only once.
const REQUEST_BYTES: u64 = 8 << 10;
/// Messages that carry no tensors are not charged, so that they are served under overload too.
const MAX_CONTROL_BYTES: usize = 16 << 10;

/// What a request does when the budget is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitPolicy {
    /// It gets `UNAVAILABLE`.
    NoWait,
    /// Its call is not read meanwhile, which holds the caller back.
    Wait,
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
    pub wait_policy: WaitPolicy,
    pub(super) budget: Arc<Budget>,
    pub(super) pool: Arc<Pool>,
}

impl<S: Source> Intake<S> {
    /// The message whose prefix has just been read. If it is refused, its bytes are still to come.
    pub async fn admit(&mut self, length: usize) -> Result<(Bytes, Held), Failure> {
        let mut reservation = self.budget.reservation();
        // The message, and a result as large, is all that a concat or split needs. So most requests
        // never have to ask for more while they hold some.
        let input_bytes = length as u64;
        let likely = (2 * input_bytes + input_bytes / 16 + REQUEST_BYTES).min(self.budget.limit());
        self.hold(&mut reservation, likely.max(input_bytes)).await?;
        let message = self.messages.read(length, &self.pool).await.map_err(Failure::Call)?;
        Ok((message, Held { reservation, input_bytes }))
    }

    /// Charges for what decoding a message allocates, which must come before decoding it.
    pub async fn scan(
        &mut self,
        message: &[u8],
        schema: &Schema,
        held: &mut Held,
    ) -> Result<(), Failure> {
        held.input_bytes += prescan::measure(schema, message)?;
        Ok(self.hold(&mut held.reservation, held.input_bytes).await?)
    }

    pub(super) async fn hold(&mut self, held: &mut Reservation, bytes: u64) -> Result<()> {
        match held.try_hold(bytes) {
            Err(_) if self.wait_policy == WaitPolicy::Wait => {
                self.messages.pause_for(held.hold(bytes)).await?
            }
            outcome => outcome,
        }
    }

    /// A unary call's message.
    pub async fn only_message(&mut self) -> Result<(Bytes, Held)> {
        let length = self.first_length().await?;
        let admitted = self.admit(length).await.map_err(Failure::into_error)?;
        self.end().await.map(|()| admitted)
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
        self.messages.read(length, &self.pool).await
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
