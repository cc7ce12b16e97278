//! What a layer passes a call on to, and what comes back.

use std::future::ready;

use futures_util::future::LocalBoxFuture;
use tower::Service;

use crate::{
    error::{Error, Result},
    server::{method::Call, transport::Reply},
};

/// An `Err` is a refusal of the whole call. Once a handler has a call, it counts its own failures
/// and returns them as replies.
pub type Answer = LocalBoxFuture<'static, Result<Reply>>;

/// A service that is always ready, as all are here: no layer queues.
pub trait Next: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone {}

impl<S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Clone> Next for S {}

pub fn refuse(error: Error) -> Answer {
    Box::pin(ready(Err(error)))
}
