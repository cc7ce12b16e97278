//! The tower layers that every call passes through, one concern each. Any may refuse the call.

mod auth;
mod deadline;
mod gate;
mod observe;
mod protocol;
mod slots;

use std::{
    convert::Infallible,
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

pub use auth::{Auth, Tokens};
use futures_util::future::LocalBoxFuture;
pub use gate::Gate;
use http::Request;
pub use slots::Slots;
use tower::{Layer, Service, ServiceBuilder};

use self::{deadline::Deadline, observe::Observe, protocol::Protocol};
use super::{
    method::Call,
    transport::{Incoming, Reply},
};
use crate::error::{Error, Result};

/// An `Err` is a refusal of the whole call. Once a handler has a call, it counts its own failures
/// and returns them as replies.
pub type Answer = LocalBoxFuture<'static, Result<Reply>>;

/// The layers that have settings.
#[derive(Clone)]
pub struct Layers {
    pub gate: Gate,
    pub auth: Arc<Auth>,
    pub slots: Slots,
}

impl Layers {
    /// Outermost first.
    pub fn around(
        self,
        router: impl Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone,
    ) -> impl Service<Request<Incoming>, Response = Reply, Error = Infallible, Future: 'static> + Clone
    {
        ServiceBuilder::new()
            .map_request(Call::from)
            .layer_fn(Observe)
            .layer(Wrap(Protocol))
            .layer(Wrap(self.auth))
            .layer(Wrap(self.gate))
            .layer(Wrap(self.slots))
            .layer(Wrap(Deadline))
            .service(router)
    }
}

/// What one layer does with a call. No layer queues, so all are always ready.
trait Concern {
    fn handle(&self, call: Call, next: impl FnOnce(Call) -> Answer) -> Answer;
}

fn refuse(error: Error) -> Answer {
    Box::pin(ready(Err(error)))
}

struct Wrap<C>(C);

impl<C: Clone, S> Layer<S> for Wrap<C> {
    type Service = Wrapped<C, S>;

    fn layer(&self, inner: S) -> Wrapped<C, S> {
        Wrapped { concern: self.0.clone(), inner }
    }
}

#[derive(Clone)]
struct Wrapped<C, S> {
    concern: C,
    inner: S,
}

impl<C: Concern, S: Service<Call, Response = Reply, Error = Error, Future = Answer>> Service<Call>
    for Wrapped<C, S>
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> Answer {
        self.concern.handle(call, |call| self.inner.call(call))
    }
}
