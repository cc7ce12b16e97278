//! Admission by bytes. Handlers get a body that yields a message only against the budget, which is
//! charged at the message's length prefix, before anything is allocated for it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    error::{Error, Result, ensure, error},
    memory::{Budget, Pool, Reservation},
    server::{
        method::Call,
        transport::{Incoming, Source},
        wire::{
            frames::Messages,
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
        Call { method, head, link, deadline, body: self.intake(body) }
    }

    pub fn intake<S: Source>(&self, source: S) -> Intake<S> {
        Intake {
            messages: Messages::new(source, self.max_message_bytes, self.stall_timeout),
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

pub enum Admitted {
    /// The reservation covers the message and what decoding it allocates.
    Message(Bytes, Held),
    /// Refused at its prefix; its bytes are still to come.
    Unread(Error),
    /// Refused for what it would decode to.
    Undecoded(Bytes, Error),
}

pub struct Intake<S = Incoming> {
    /// For prefixes, and for bytes that are skipped or already have a place.
    pub messages: Messages<S>,
    budget: Arc<Budget>,
    pool: Arc<Pool>,
}

impl<S: Source> Intake<S> {
    /// The message whose prefix has just been read. An `Err` ends the call.
    pub async fn admit(&mut self, length: usize, schema: &Schema, wait: bool) -> Result<Admitted> {
        let mut reservation = self.budget.reservation();
        // The message, and a result as large, is all that a concat or split needs. So most requests
        // never have to ask for more while they hold some.
        let bytes = length as u64;
        let likely = (2 * bytes + bytes / 16 + REQUEST_BYTES).min(self.budget.limit()).max(bytes);
        if let Err(refusal) = self.hold(&mut reservation, likely, wait).await {
            return Ok(Admitted::Unread(refusal));
        }
        let message = self.messages.read(length, &self.pool).await?;
        let input_bytes = match prescan::measure(schema, &message)? {
            Ok(decoded_bytes) => bytes + decoded_bytes,
            Err(refusal) => return Ok(Admitted::Undecoded(message, refusal)),
        };
        Ok(match self.hold(&mut reservation, input_bytes, wait).await {
            Ok(()) => Admitted::Message(message, Held { reservation, input_bytes }),
            Err(refusal) => Admitted::Undecoded(message, refusal),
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
    pub async fn only_message(mut self, schema: &Schema) -> Result<(Bytes, Held)> {
        let length = self.first_length().await?;
        match self.admit(length, schema, false).await? {
            Admitted::Message(message, held) => self.end().await.map(|()| (message, held)),
            Admitted::Unread(refusal) | Admitted::Undecoded(_, refusal) => Err(refusal),
        }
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
