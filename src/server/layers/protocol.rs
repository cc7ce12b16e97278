//! Turns away what is not gRPC, or is compressed in a way that the server does not know.

use std::future::ready;

use http::{HeaderValue, StatusCode, header::CONTENT_TYPE};
use tonic::Status;

use super::{Answer, Next};
use crate::server::{
    method::Call,
    transport::Reply,
    wire::inflate::{ACCEPTED, Encoding},
};

pub fn screen(call: Call, next: &mut impl Next) -> Answer {
    let header = |name: &str| call.head.headers.get(name).map(HeaderValue::as_bytes);
    let named = header("grpc-encoding").filter(|&name| name != b"identity");
    let encoding = named.and_then(Encoding::named);
    let mut reply;
    if !header(CONTENT_TYPE.as_str()).is_some_and(|kind| kind.starts_with(b"application/grpc")) {
        reply = Reply::failure(Status::invalid_argument("this port serves gRPC only"));
        *reply.head.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
    } else if named.is_some() && encoding.is_none() {
        reply =
            Reply::failure(Status::unimplemented("the only compression here is gzip or deflate"));
        reply.head.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static(ACCEPTED));
    } else {
        return next.call(Call { encoding, ..call });
    }
    Box::pin(ready(Ok(reply)))
}
