//! The engine as one I/O thread uses it.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use tokio::sync::Notify;

use crate::{
    engine::{Checked, Engine, Lane, Recipient, Request},
    memory::Reservation,
};

/// What the calls on one I/O thread share.
pub struct Local {
    pub engine: Arc<Engine>,
    pub max_message_bytes: usize,
    lane: RefCell<Lane>,
    lane_filled: Notify,
}

impl Local {
    /// Starts the task that runs this thread's small jobs. Once woken it takes its turn behind the
    /// calls that are already runnable, so their jobs join the batch, and a lone job waits for nothing.
    pub fn start(engine: Arc<Engine>, max_message_bytes: usize) -> Rc<Self> {
        let local = Rc::new(Self {
            engine,
            max_message_bytes,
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

    pub fn submit(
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
