//! Sends each call to its service, by path.

use std::{
    convert::Infallible,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use tonic::{Status, body::Body};
use tonic_health::{
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tower::{Service, ServiceExt, util::BoxCloneSyncService};

use super::{
    native::{self, Local, MAX_CONTROL_BYTES},
    transport::{Incoming, ReplyBody},
    wire::{decode::no_shared_memory, proto},
};
use crate::error::quoted;

pub const SERVICE_NAME: &str = "tensorsplice.v1.TensorService";

type Generated = BoxCloneSyncService<Request<Incoming>, Response<Body>, Infallible>;

/// The standard services, which tonic provides, each with its name.
#[derive(Clone)]
pub struct Standard([(&'static str, Generated); 3]);

impl Standard {
    pub fn new(health: HealthReporter) -> Result<Self, tonic_reflection::server::Error> {
        let reflection = || {
            [
                proto::DESCRIPTORS,
                tonic_health::pb::FILE_DESCRIPTOR_SET,
                tonic_types::pb::FILE_DESCRIPTOR_SET,
            ]
            .into_iter()
            .fold(tonic_reflection::server::Builder::configure(), |builder, set| {
                builder.register_encoded_file_descriptor_set(set)
            })
        };
        let health = HealthServer::new(HealthService::from_health_reporter(health));
        Ok(Self([
            (
                "grpc.health.v1.Health",
                Generated::new(health.max_decoding_message_size(MAX_CONTROL_BYTES)),
            ),
            (
                "grpc.reflection.v1.ServerReflection",
                Generated::new(
                    reflection().build_v1()?.max_decoding_message_size(MAX_CONTROL_BYTES),
                ),
            ),
            (
                "grpc.reflection.v1alpha.ServerReflection",
                Generated::new(
                    reflection().build_v1alpha()?.max_decoding_message_size(MAX_CONTROL_BYTES),
                ),
            ),
        ]))
    }
}

#[derive(Clone)]
pub struct Router {
    pub local: Rc<Local>,
    pub standard: Rc<Standard>,
}

type Answer = Pin<Box<dyn Future<Output = Result<Response<ReplyBody>, Infallible>>>>;

impl Service<Request<Incoming>> for Router {
    type Response = Response<ReplyBody>;
    type Error = Infallible;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Answer {
        if let Some(refusal) = check_headers(&request) {
            return now(boxed(refusal));
        }
        let local = Rc::clone(&self.local);
        let path = request.uri().path();
        match path.strip_prefix('/').and_then(|path| path.split_once('/')).unwrap_or_default() {
            (SERVICE_NAME, "Run") => {
                let body = request.into_body();
                Box::pin(async {
                    Ok(native::run(local, body).await.unwrap_or_else(|error| failure(error.into())))
                })
            }
            (SERVICE_NAME, "Stream") => now(native::stream(local, request.into_body())),
            (SERVICE_NAME, "Describe") => {
                Box::pin(async { Ok(boxed(native::describe(local, request).await)) })
            }
            (SERVICE_NAME, "RegisterRegion" | "UnregisterRegion") => {
                now(failure(no_shared_memory().into()))
            }
            (name, _) => match self.standard.0.iter().find(|service| service.0 == name) {
                Some((_, service)) => {
                    Box::pin(service.clone().map_response(boxed).oneshot(request))
                }
                None => now(failure(Status::unimplemented(format!(
                    "there is no method {}",
                    quoted(path)
                )))),
            },
        }
    }
}

fn check_headers(request: &Request<Incoming>) -> Option<Response<Body>> {
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    if !header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with(b"application/grpc")) {
        let mut response = Status::invalid_argument("this port serves gRPC only").into_http();
        *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
        return Some(response);
    }
    if request.headers().get("grpc-encoding").is_some_and(|encoding| encoding != "identity") {
        let mut response = Status::unimplemented("compression is not supported").into_http();
        response.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static("identity"));
        return Some(response);
    }
    None
}

fn now(response: Response<ReplyBody>) -> Answer {
    Box::pin(std::future::ready(Ok(response)))
}

fn boxed(response: Response<Body>) -> Response<ReplyBody> {
    response.map(|body| Box::pin(body) as ReplyBody)
}

fn failure(status: Status) -> Response<ReplyBody> {
    boxed(status.into_http())
}
