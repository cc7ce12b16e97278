//! Gives each call a tracing span, counts the calls that other layers refuse, and turns a refusal
//! or a panic into a status.

use std::{
    convert::Infallible,
    panic::AssertUnwindSafe,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tower::Service;
use tracing::{Instrument, debug, debug_span};

use super::Answer;
use crate::{
    error::{error, quoted},
    server::{method::Call, record::Record, transport::Reply},
};

#[derive(Clone)]
pub struct Observe<S>(pub S);

impl<S: Service<Call, Future = Answer>> Service<Call> for Observe<S> {
    type Response = Reply;
    type Error = Infallible;
    type Future = LocalBoxFuture<'static, Result<Reply, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> Self::Future {
        let method = call.method;
        // The W3C header, by which a caller's own trace can be found.
        let trace = || call.head.headers.get("traceparent")?.to_str().ok().map(quoted);
        let span = debug_span!("call", ?method, peer = call.connection.peer, traceparent = trace());
        let answer = span.in_scope(|| self.0.call(call));
        let observed = AssertUnwindSafe(answer).catch_unwind().map(move |answer| {
            let answer = answer
                .unwrap_or_else(|_| Err(error!(Internal, "the server panicked in this call")));
            Ok(answer.unwrap_or_else(|refusal| {
                match method.moves_tensors() {
                    true => Record::start(None).finish(Some(&refusal)),
                    false => debug!(reason = refusal.reason().name(), "call refused"),
                }
                Reply::failure(refusal)
            }))
        });
        Box::pin(observed.instrument(span))
    }
}
