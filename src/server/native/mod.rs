//! `tensorsplice.v1.TensorService`.
//!
//! `Run` and `Stream` frame their own messages. A generated server would allocate for a message
//! before the budget saw its length, and would copy every result once more.

mod describe;
mod record;
mod skim;
mod stream;
mod stream_reply;
mod unary;
mod upload;

use std::{cell::RefCell, rc::Rc, sync::Arc};

pub use describe::{MAX_CONTROL_BYTES, describe};
pub use stream::stream;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
pub use unary::run;

use crate::{
    engine::{Checked, Engine, Lane, Recipient, Request},
    error::Result,
    memory::Reservation,
};

/// What a small request needs beyond its bytes, so that most are charged only once.
const REQUEST_BYTES: u64 = 8 << 10;

/// What the calls on one I/O thread share.
pub struct Local {
    pub engine: Arc<Engine>,
    pub max_message_bytes: usize,
    pub draining: CancellationToken,
    lane: RefCell<Lane>,
    lane_filled: Notify,
}

impl Local {
    /// Starts the task that runs this thread's small jobs. Once woken it takes its turn behind the
    /// calls that are already runnable, so their jobs join the batch, and a lone job waits for nothing.
    pub fn start(
        engine: Arc<Engine>,
        max_message_bytes: usize,
        draining: CancellationToken,
    ) -> Rc<Self> {
        let local = Rc::new(Self {
            engine,
            max_message_bytes,
            draining,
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

    /// What to reserve on seeing a length prefix: the message, and a result as large, which is all
    /// that a concat or split needs. So most requests never have to ask for more while holding some.
    fn first_charge(&self, length: usize) -> Result<u64> {
        let (length, budget) = (length as u64, self.engine.budget());
        budget.check_possible(length)?;
        Ok((2 * length + length / 16 + REQUEST_BYTES).min(budget.limit()))
    }

    fn submit(
        &self,
        request: Request,
        checked: Checked,
        reservation: Reservation,
        recipient: impl Recipient,
    ) {
        if checked.is_slow_to_bind() {
            let engine = Arc::clone(&self.engine);
            tokio::task::spawn_blocking(move || {
                if recipient.is_waiting() {
                    let mut lane = Lane::default();
                    engine.submit(request, checked, reservation, &mut lane, recipient);
                    engine.run_lane(&mut lane);
                }
            });
            return;
        }
        let lane = &mut *self.lane.borrow_mut();
        let was_empty = lane.is_empty();
        self.engine.submit(request, checked, reservation, lane, recipient);
        if was_empty && !lane.is_empty() {
            self.lane_filled.notify_one();
        }
    }
}
