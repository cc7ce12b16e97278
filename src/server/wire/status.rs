//! What an error means for a call: the one place where it becomes a gRPC status.

use std::collections::HashMap;

use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use crate::error::Error;

const DOMAIN: &str = "tensorsplice";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let reason = error.reason();
        let details = ErrorDetails::with_error_info(reason.name(), DOMAIN, HashMap::new());
        Self::with_error_details(reason.code(), error.message(), details)
    }
}

/// How much an error costs.
#[derive(Debug)]
pub enum Failure {
    /// One request is refused, and its stream goes on.
    Request(Error),
    /// The whole call ends.
    Call(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

impl Failure {
    /// For a call of one request, where the two are alike.
    pub fn into_error(self) -> Error {
        let (Self::Request(error) | Self::Call(error)) = self;
        error
    }
}
