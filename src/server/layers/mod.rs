//! The tower layers that every call passes through, one concern each. Any may refuse the call.

mod auth;
mod deadline;
mod gate;
mod next;
mod observe;
mod protocol;
mod slots;

use std::{convert::Infallible, sync::Arc};

pub use auth::{Auth, Tokens};
pub use gate::Gate;
use http::Request;
pub use next::Answer;
use next::{Next, refuse};
pub use slots::Slots;
use tower::{Service, ServiceBuilder, service_fn};

use super::{
    method::Call,
    transport::{Incoming, Reply},
};
use crate::error::Result;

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
        router: impl Next,
    ) -> impl Service<Request<Incoming>, Response = Reply, Error = Infallible, Future: 'static> + Clone
    {
        let Self { gate, auth, slots } = self;
        ServiceBuilder::new()
            .map_request(Call::from)
            .layer_fn(|mut next| service_fn(move |call| observe::observe(call, &mut next)))
            .layer_fn(|mut next| service_fn(move |call| protocol::screen(call, &mut next)))
            .layer_fn(move |next| guard(next, Arc::clone(&auth), |auth, call| auth.check(call)))
            .layer_fn(move |next| guard(next, gate.clone(), Gate::check))
            .layer_fn(move |next| slots.clone().around(next))
            .layer_fn(|mut next| service_fn(move |call| deadline::enforce(call, &mut next)))
            .service(router)
    }
}

/// Lets through the calls that pass `check`, and all probes.
fn guard<T: Clone>(mut next: impl Next, state: T, check: fn(&T, &Call) -> Result<()>) -> impl Next {
    service_fn(move |call: Call| {
        let verdict = if call.method.is_probe() { Ok(()) } else { check(&state, &call) };
        verdict.map_or_else(refuse, |()| next.call(call))
    })
}
