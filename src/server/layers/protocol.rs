//! Turns away what is not plain gRPC.

use std::future::ready;

use http::{HeaderValue, StatusCode, header::CONTENT_TYPE};
use tonic::Status;

use super::{Answer, Next};
use crate::server::{method::Call, transport::Reply};

pub fn screen(call: Call, next: &mut impl Next) -> Answer {
    let header = |name: &str| call.head.headers.get(name).map(HeaderValue::as_bytes);
    let mut reply;
    if !header(CONTENT_TYPE.as_str()).is_some_and(|kind| kind.starts_with(b"application/grpc")) {
        reply = Reply::failure(Status::invalid_argument("this port serves gRPC only"));
        *reply.head.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
    } else if header("grpc-encoding").is_some_and(|encoding| encoding != b"identity") {
        reply = Reply::failure(Status::unimplemented("compression is not supported"));
        let identity = HeaderValue::from_static("identity");
        reply.head.headers_mut().insert("grpc-accept-encoding", identity);
    } else {
        return next.call(call);
    }
    Box::pin(ready(Ok(reply)))
}
