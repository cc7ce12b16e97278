//! The one place where an error becomes a gRPC status.

use std::collections::HashMap;

use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

use crate::error::Error;

const DOMAIN: &str = "tensorsplice";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let reason = error.reason();
        let details = ErrorDetails::with_error_info(reason.name(), DOMAIN, HashMap::new());
        Self::with_error_details((reason.code() as i32).into(), error.message(), details)
    }
}
