//! The engine as one I/O thread uses it.

use std::{cell::RefCell, mem, rc::Rc, sync::Arc};

use tokio::sync::{Notify, oneshot};

use super::{layers::Held, native::Repeats};
use crate::{
    engine::{self, Engine, Filled, Lane, Next, Ready, Recipient, Request, Response},
    error::{Result, ensure},
    memory::{Reservation, Shelf},
};

/// What the calls on one I/O thread share.
pub struct Local {
    pub engine: Arc<Engine>,
    pub max_message_bytes: usize,
    pub repeats: RefCell<Repeats>,
    lane: RefCell<Lane>,
    lane_filled: Notify,
}

/// How a call waits while its request is prepared.
pub trait Patience {
    /// Reserves this much beside the inputs, for a reply that carries `inline_bytes` of data.
    async fn hold(&mut self, held: &mut Held, working_bytes: u64, inline_bytes: u64) -> Result<()>;

    async fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T>;
}

/// A unary call never waits for memory: a full budget gives `UNAVAILABLE`.
pub struct Prompt<'a>(pub &'a Local);

impl Patience for Prompt<'_> {
    async fn hold(&mut self, held: &mut Held, working_bytes: u64, inline_bytes: u64) -> Result<()> {
        let bytes = self.0.check_possible(held, working_bytes, inline_bytes)?;
        held.reservation.try_hold(bytes)
    }

    async fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        Ok(event.await)
    }
}

impl Local {
    /// Starts the task that runs this thread's small jobs. Once woken it takes its turn behind the
    /// calls that are already runnable, so their jobs join the batch, and a lone job waits for nothing.
    pub fn start(engine: Arc<Engine>, max_message_bytes: usize) -> Rc<Self> {
        let local = Rc::new(Self {
            engine,
            max_message_bytes,
            repeats: RefCell::default(),
            lane: RefCell::default(),
            lane_filled: Notify::new(),
        });
        let runner = Rc::clone(&local);
        tokio::task::spawn_local(async move {
            loop {
                runner.lane_filled.notified().await;
                runner.engine.run_lane(&mut runner.lane.borrow_mut());
            }
        });
        local
    }

    /// Takes a request that has all its bytes to its last job, running any temporaries on the way.
    pub async fn prepare(
        &self,
        request: Request,
        held: &mut Held,
        patience: &mut impl Patience,
    ) -> Result<Ready> {
        let (mut course, pool) = (self.engine.course(request)?, self.engine.pool());
        let mut next = course.advance(held.room_bytes(), false, pool)?;
        loop {
            match next {
                Next::Last(ready) => return Ok(ready),
                Next::Room(bytes) => patience.hold(held, bytes, course.inline_bytes()).await?,
                // The reservation goes wherever the memory does, in case this call is dropped.
                Next::Slow => {
                    let (room_bytes, pool, reservation) =
                        (held.room_bytes(), Arc::clone(pool), self.lend(held));
                    let turn =
                        move || (course.advance(room_bytes, true, &pool), course, reservation);
                    let outcome;
                    (outcome, course, held.reservation) = patience
                        .wait_for(tokio::task::spawn_blocking(turn))
                        .await?
                        .map_err(|_| engine::lost())?;
                    next = outcome?;
                    continue;
                }
                Next::Temporary(ready) => {
                    let (sender, receiver) = oneshot::channel();
                    self.submit(
                        ready,
                        self.engine.budget().reservation(),
                        None,
                        Interim(sender, self.lend(held)),
                    );
                    let outcome;
                    (outcome, held.reservation) =
                        patience.wait_for(receiver).await?.map_err(|_| engine::lost())?;
                    course.resume(outcome?);
                }
            }
            next = course.advance(held.room_bytes(), false, pool)?;
        }
    }

    /// For a reply that is one message. Refuses what could never be served, or else gives the bytes to hold.
    pub fn check_possible(
        &self,
        held: &Held,
        working_bytes: u64,
        inline_bytes: u64,
    ) -> Result<u64> {
        let bytes = held.input_bytes.saturating_add(working_bytes);
        self.engine.budget().check_possible(bytes)?;
        self.check_reply_size(inline_bytes).map(|()| bytes)
    }

    /// A remembered request that fails this is decoded as usual, since its ids may be refused first.
    pub fn allows(&self, held: &Held, working_bytes: u64, inline_bytes: u64) -> bool {
        self.check_possible(held, working_bytes, inline_bytes).is_ok()
    }

    pub fn check_reply_size(&self, bytes: u64) -> Result<()> {
        let limit = self.max_message_bytes;
        ensure!(
            bytes <= limit as u64,
            TooLarge,
            "a result of {bytes} bytes is over --max-message-size ({limit}); Stream returns it in chunks"
        );
        Ok(())
    }

    fn lend(&self, held: &mut Held) -> Reservation {
        mem::replace(&mut held.reservation, self.engine.budget().reservation())
    }

    pub fn submit(
        &self,
        ready: Ready,
        reservation: Reservation,
        shelf: Option<&Arc<Shelf>>,
        recipient: impl Recipient,
    ) {
        self.with_lane(|lane| self.engine.submit(ready, reservation, shelf, lane, recipient));
    }

    pub fn submit_filled(
        &self,
        filled: Filled<'_>,
        reservation: Reservation,
        shelf: Option<&Arc<Shelf>>,
        recipient: impl Recipient,
    ) {
        self.with_lane(|lane| {
            self.engine.submit_filled(filled, reservation, shelf, lane, recipient)
        });
    }

    fn with_lane(&self, submit: impl FnOnce(&mut Lane)) {
        let lane = &mut *self.lane.borrow_mut();
        let was_empty = lane.is_empty();
        submit(lane);
        if was_empty && !lane.is_empty() {
            self.lane_filled.notify_one();
        }
    }
}

/// Brings a request's reservation back with its temporary.
struct Interim(oneshot::Sender<(Result<Response>, Reservation)>, Reservation);

impl Recipient for Interim {
    fn is_waiting(&self) -> bool {
        !self.0.is_closed()
    }

    fn deliver(self, outcome: Result<Response>) {
        // A receiver that has gone wants nothing.
        let _ = self.0.send((outcome, self.1));
    }
}
