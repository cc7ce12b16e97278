//! Gives each call a tracing span, counts the calls that other layers refuse, and turns a refusal
//! or a panic into a status.

use std::{convert::Infallible, panic::AssertUnwindSafe};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tracing::{Instrument, debug, debug_span};

use super::Next;
use crate::{
    error::{error, quoted},
    server::{method::Call, record::Record, transport::Reply},
};

pub fn observe(
    call: Call,
    next: &mut impl Next,
) -> LocalBoxFuture<'static, Result<Reply, Infallible>> {
    let method = call.method;
    // The W3C header, by which a caller's own trace can be found.
    let trace = || call.head.headers.get("traceparent")?.to_str().ok().map(quoted);
    let span = debug_span!("call", ?method, peer = call.connection.peer, traceparent = trace());
    let answer = span.in_scope(|| next.call(call));
    let observed = AssertUnwindSafe(answer).catch_unwind().map(move |answer| {
        let answer =
            answer.unwrap_or_else(|_| Err(error!(Internal, "the server panicked in this call")));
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
