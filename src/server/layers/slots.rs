//! Bounds the calls that are open, from their headers to the end of their replies, and
//! marks their connections as in use meanwhile.

use std::sync::Arc;

use futures_util::TryFutureExt;
use smallvec::{SmallVec, smallvec};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::service_fn;

use super::{Next, refuse};
use crate::{
    error::{Result, error},
    server::{
        method::{Call, Method},
        transport::MAX_STREAM_CALLS,
    },
};

/// For each of health's two methods. They have slots of their own, so that neither work nor callers
/// without credentials can crowd the other out.
const MAX_PROBES: usize = 2048;

#[derive(Clone)]
pub struct Slots {
    work: Arc<Semaphore>,
    checks: Arc<Semaphore>,
    watches: Arc<Semaphore>,
}

impl Slots {
    pub fn new(max_calls: usize) -> Self {
        let [work, checks, watches] =
            [max_calls, MAX_PROBES, MAX_PROBES].map(|slots| Arc::new(Semaphore::new(slots)));
        Self { work, checks, watches }
    }

    fn take(&self, call: &Call) -> Result<SmallVec<[OwnedSemaphorePermit; 2]>> {
        let take = |slots: &Arc<Semaphore>| Arc::clone(slots).try_acquire_owned();
        let (slots, bound) = match call.method {
            Method::HealthWatch => (&self.watches, "its bound on health watches"),
            method if method.is_probe() => (&self.checks, "its bound on health checks"),
            _ => (&self.work, "--max-calls"),
        };
        let mut taken: SmallVec<_> = smallvec![
            take(slots).map_err(|_| error!(Overloaded, "the server is at {bound}; retry"))?
        ];
        if call.method.is_open_ended() {
            taken.push(take(&call.connection.stream_slots).map_err(|_| {
                error!(Overloaded, "this connection has {MAX_STREAM_CALLS} streams open; retry")
            })?);
        }
        Ok(taken)
    }

    pub fn around(self, mut next: impl Next) -> impl Next {
        service_fn(move |call: Call| match self.take(&call) {
            Ok(slots) => {
                let in_use = (!call.method.is_probe()).then(|| call.connection.place.start_call());
                Box::pin(next.call(call).map_ok(|mut reply| {
                    (reply.slots, reply.in_use) = (slots, in_use);
                    reply
                }))
            }
            Err(error) => refuse(error),
        })
    }
}
