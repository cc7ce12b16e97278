//! Admission by bytes. A call's body yields a message only against the budget, which is charged at
//! the message's length prefix, before anything is allocated for it.

use std::sync::Arc;

use bytes::Bytes;

use super::deposit::Deposit;
use crate::{
    error::{Result, ensure, error},
    memory::{Account, Budget, Pool, Reservation},
    server::{
        transport::{Incoming, Source},
        wire::{
            Failure,
            frames::{Messages, Prefix},
            inflate::{INFLATER_BYTES, Inflater},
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
    /// The same, unless its upload was slow and so gave back the room for its result.
    WaitIfSlow,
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
    /// The connection's, or a stream's own.
    pub(super) account: Arc<Account>,
    pub(super) budget: Arc<Budget>,
    pub(super) pool: Arc<Pool>,
}

impl<S: Source> Intake<S> {
    /// Makes this a stream's: its requests wait for memory, and what they hold is counted.
    pub fn become_stream(&mut self) {
        (self.wait_policy, self.account) = (WaitPolicy::Wait, self.account.for_stream());
    }

    /// Holds back a stream that has its share of requests and unread results.
    pub async fn wait_to_read_ahead(&mut self) {
        if !self.budget.may_read_ahead(self.account.held_bytes()) {
            // A stream that cannot wait goes on, and meets its connection's share.
            let _ = self.messages.pause_for(self.budget.wait_to_read_ahead(&self.account)).await;
        }
    }

    /// The message whose prefix has just been read. If it is refused, none of it has been consumed.
    pub async fn admit(&mut self, prefix: Prefix) -> Result<(Bytes, Held), Failure> {
        let mut reservation = self.budget.reservation_for(&self.account);
        let (length, deposit) = match prefix {
            Prefix { length, encoding: None } => {
                self.hold(&mut reservation, self.likely_bytes(length)).await?;
                (length, Deposit::take(&mut reservation, length as u64))
            }
            _ => (Box::pin(self.inflate(prefix, &mut reservation)).await?, None),
        };
        let message = self.messages.read(length, &self.pool).await.map_err(Failure::Call)?;
        self.messages.end_inflating().map_err(Failure::Call)?;
        self.redeem(deposit, &mut reservation);
        Ok((message, Held { reservation, input_bytes: length as u64 }))
    }

    /// The message, and a result as large, is all that a concat or split needs. So most requests
    /// never have to ask for more while they hold some.
    fn likely_bytes(&self, length: usize) -> u64 {
        let bytes = length as u64;
        (2 * bytes + bytes / 16 + REQUEST_BYTES).min(self.budget.limit()).max(bytes)
    }

    /// Inflates a whole message, charging for each piece, and returns its length.
    ///
    /// Requests that each waited with part of their message could fill the budget between them. So one that
    /// may wait starts with next to nothing, and asks in one step for what its first piece foretells.
    async fn inflate(
        &mut self,
        prefix: Prefix,
        reservation: &mut Reservation,
    ) -> Result<usize, Failure> {
        let may_wait = self.wait_policy == WaitPolicy::Wait;
        let mut deposit =
            self.expect(if may_wait { 0 } else { prefix.length }, reservation).await?;
        self.messages.start_inflating(prefix);
        while self.messages.inflate_more().await.map_err(Failure::Call)? {
            let bytes = (self.messages.inflated_bytes() + INFLATER_BYTES) as u64;
            if bytes > reservation.bytes() {
                self.redeem(deposit.take(), reservation);
            }
            if bytes > reservation.bytes() && may_wait {
                deposit = self.expect(self.messages.expected_bytes(), reservation).await?;
            }
            self.hold(reservation, bytes).await?;
        }
        self.redeem(deposit, reservation);
        // The room for the result also covers one more copy, if reading the message takes that.
        let length = self.messages.inflated_bytes();
        reservation.shrink_to(self.likely_bytes(length));
        self.hold(reservation, self.likely_bytes(length)).await?;
        Ok(length)
    }

    /// Reserves for a message that may inflate to this length, as far as the budget could ever allow.
    async fn expect(
        &mut self,
        length: usize,
        reservation: &mut Reservation,
    ) -> Result<Option<Deposit>> {
        let bytes = self.likely_bytes(length) + INFLATER_BYTES as u64;
        self.hold(reservation, bytes.min(self.budget.limit())).await?;
        Ok(Deposit::take(reservation, (length + INFLATER_BYTES) as u64))
    }

    fn redeem(&mut self, deposit: Option<Deposit>, reservation: &mut Reservation) {
        let has_lapsed = deposit.is_some_and(|deposit| !deposit.redeem(reservation));
        if has_lapsed && self.wait_policy == WaitPolicy::WaitIfSlow {
            self.wait_policy = WaitPolicy::Wait;
        }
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
        match self.wait_policy {
            WaitPolicy::NoWait | WaitPolicy::WaitIfSlow => held.try_hold(bytes),
            WaitPolicy::Wait if held.holds_without_waiting(bytes) => Ok(()),
            // Boxed, so that it does not swell the state of every call.
            WaitPolicy::Wait => Box::pin(self.messages.pause_for(held.hold(bytes))).await?,
        }
    }

    /// A unary call's message.
    pub async fn only_message(&mut self) -> Result<(Bytes, Held)> {
        let prefix = self.first_prefix().await?;
        let admitted = self.admit(prefix).await.map_err(Failure::into_error)?;
        self.end().await.map(|()| admitted)
    }

    /// A unary call's message that carries no tensors.
    pub async fn only_control(mut self) -> Result<Bytes> {
        let prefix = self.first_prefix().await?;
        let message = self.control(prefix).await?;
        self.end().await.map(|()| message)
    }

    /// A message that carries no tensors, whose prefix has just been read.
    pub async fn control(&mut self, Prefix { length, encoding }: Prefix) -> Result<Bytes> {
        ensure!(
            length <= MAX_CONTROL_BYTES,
            TooLarge,
            "a message of {length} bytes is over this method's fixed limit of {MAX_CONTROL_BYTES}"
        );
        let message = self.messages.read(length, &self.pool).await?;
        let Some(encoding) = encoding else { return Ok(message) };
        Inflater::small(encoding, &message, MAX_CONTROL_BYTES)?.ok_or_else(|| {
            error!(
                TooLarge,
                "a message inflates past this method's fixed limit of {MAX_CONTROL_BYTES}"
            )
        })
    }

    async fn first_prefix(&mut self) -> Result<Prefix> {
        let prefix = self.messages.next_prefix(1).await?;
        prefix.ok_or_else(|| error!(BadRequest, "this method takes one message, but none came"))
    }

    async fn end(&mut self) -> Result<()> {
        let more = self.messages.next_prefix(1).await?.is_some();
        ensure!(!more, BadRequest, "this method takes one message, but more came");
        Ok(())
    }
}
