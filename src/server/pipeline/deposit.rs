//! The room for a request's result, while its inputs are still arriving.
//!
//! It is reserved with the inputs, so that a quick upload is sure of it. A slow upload gives it
//! back, and asks again when it has ended.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use crate::memory::Reservation;

const QUICK: Duration = Duration::from_secs(1);
/// Smaller inputs are not worth a timer.
const MIN_INPUT_BYTES: u64 = 1 << 20;

pub struct Deposit {
    room: Rc<Cell<Option<Reservation>>>,
    _timer: AbortOnDropHandle<()>,
}

impl Deposit {
    /// Takes what is reserved beside the inputs.
    pub fn take(reservation: &mut Reservation, input_bytes: u64) -> Option<Self> {
        if input_bytes < MIN_INPUT_BYTES {
            return None;
        }
        let room = Rc::new(Cell::new(Some(reservation.split_off(input_bytes))));
        let lapsing = Rc::downgrade(&room);
        let timer = tokio::task::spawn_local(async move {
            tokio::time::sleep(QUICK).await;
            drop(lapsing.upgrade().and_then(|room| room.take()));
        });
        Some(Self { room, _timer: AbortOnDropHandle::new(timer) })
    }

    /// False if it has been given back.
    pub fn redeem(self, reservation: &mut Reservation) -> bool {
        self.room.take().map(|room| reservation.rejoin(room)).is_some()
    }
}
