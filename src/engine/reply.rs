//! Turns a finished job into a response, and hands it to whoever asked.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::DeviceKind;
use crate::{
    error::{Error, Result, error},
    memory::Reservation,
    op::Specs,
    plan::Sizes,
    scheduler::{Done, Owner},
    tensor::Tensor,
};

/// A surplus smaller than this is not worth a turn at the budget's lock before the reply is gone.
const MIN_RETURNED_BYTES: u64 = 64 << 10;

pub struct Response {
    pub outputs: SmallVec<[Tensor; 1]>,
    pub stats: Stats,
    /// The outputs' buffer. The request's reservation lasts as long as any slice of it.
    pub memory: Bytes,
}

#[derive(Clone, Copy, Debug)]
pub struct Stats {
    pub device: DeviceKind,
    pub cache_hit: bool,
    pub batch_jobs: usize,
    pub queue_time: Duration,
    pub kernel_time: Duration,
}

/// Where a request's outcome goes. It may be delivered on any thread.
pub trait Recipient: Send + Sync + 'static {
    /// False once nobody wants the outcome; the job is then dropped unrun.
    fn is_waiting(&self) -> bool;

    fn deliver(self, outcome: Result<Response>);
}

impl Recipient for oneshot::Sender<Result<Response>> {
    fn is_waiting(&self) -> bool {
        !self.is_closed()
    }

    fn deliver(self, outcome: Result<Response>) {
        // A receiver that has gone wants nothing.
        let _ = self.send(outcome);
    }
}

/// What a recipient learns if its job is dropped while it still waits.
pub fn lost() -> Error {
    error!(Internal, "the job was dropped before it was answered")
}

/// The outputs, and where each will lie in the job's buffer.
pub struct Outputs {
    pub(super) specs: Specs,
    pub(super) offsets: Sizes,
}

impl Outputs {
    pub fn within(self, memory: &Bytes) -> SmallVec<[Tensor; 1]> {
        let placed = self.specs.into_iter().zip(self.offsets);
        placed
            .map(|(spec, at)| Tensor {
                data: memory.slice(at as usize..(at + spec.bytes()) as usize),
                spec,
            })
            .collect()
    }
}

/// A request that has its memory but no job yet.
pub(super) struct Pending<R> {
    recipient: R,
    reservation: Reservation,
    reply_bytes: u64,
    device: DeviceKind,
}

pub(super) struct Running<R> {
    pending: Pending<R>,
    outputs: Outputs,
    cache_hit: bool,
}

impl<R: Recipient> Pending<R> {
    pub fn new(
        recipient: R,
        reservation: Reservation,
        reply_bytes: u64,
        device: DeviceKind,
    ) -> Self {
        Self { recipient, reservation, reply_bytes, device }
    }

    pub fn fail(self, error: Error) {
        drop(self.reservation);
        self.recipient.deliver(Err(error));
    }

    pub fn expecting(self, outputs: Outputs, cache_hit: bool) -> Running<R> {
        Running { pending: self, outputs, cache_hit }
    }
}

impl<R: Recipient> Owner for Running<R> {
    fn is_waiting(&self) -> bool {
        self.pending.recipient.is_waiting()
    }

    fn finish(self: Box<Self>, outcome: Result<Done>) {
        let Done { output, batch_jobs, queue_time, kernel_time } = match outcome {
            Ok(done) => done,
            Err(error) => return self.pending.fail(error),
        };
        let Pending { recipient, mut reservation, reply_bytes, device } = self.pending;
        if reservation.bytes() > reply_bytes + MIN_RETURNED_BYTES {
            reservation.shrink_to(reply_bytes);
        }
        let memory = reservation.cover(output);
        let stats =
            Stats { device, cache_hit: self.cache_hit, batch_jobs, queue_time, kernel_time };
        recipient.deliver(Ok(Response { outputs: self.outputs.within(&memory), stats, memory }));
    }
}
