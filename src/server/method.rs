//! The methods that the server has, and a call to one as the layers see it.

use std::rc::Rc;

use http::{Request, request::Parts};
use tokio::time::Instant;

use super::{
    transport::{ConnectionState, Incoming},
    wire::{
        inference::grpc_inference_service_server::SERVICE_NAME as INFERENCE, inflate::Encoding,
        proto::tensor_service_server::SERVICE_NAME as NATIVE,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Run,
    Stream,
    Infer,
    StreamInfer,
    /// The rest of the two services, which carry no tensors.
    NativeControl,
    InferenceControl,
    InferenceProbe,
    HealthCheck,
    HealthWatch,
    Reflection,
    ReflectionAlpha,
    Unknown,
}

impl Method {
    fn at(path: &str) -> Self {
        match path.strip_prefix('/').and_then(|path| path.split_once('/')).unwrap_or_default() {
            (NATIVE, "Run") => Self::Run,
            (NATIVE, "Stream") => Self::Stream,
            (NATIVE, _) => Self::NativeControl,
            (INFERENCE, "ModelInfer") => Self::Infer,
            (INFERENCE, "ModelStreamInfer") => Self::StreamInfer,
            (INFERENCE, "ServerLive" | "ServerReady") => Self::InferenceProbe,
            (INFERENCE, _) => Self::InferenceControl,
            ("grpc.health.v1.Health", "Check") => Self::HealthCheck,
            ("grpc.health.v1.Health", "Watch") => Self::HealthWatch,
            ("grpc.reflection.v1.ServerReflection", "ServerReflectionInfo") => Self::Reflection,
            ("grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo") => {
                Self::ReflectionAlpha
            }
            _ => Self::Unknown,
        }
    }

    /// Probes carry no credentials, and must be answered when nothing else is.
    pub fn is_probe(self) -> bool {
        matches!(self, Self::HealthCheck | Self::HealthWatch | Self::InferenceProbe)
    }

    /// Whether a call may stay open for as long as its caller likes.
    pub fn is_open_ended(self) -> bool {
        matches!(
            self,
            Self::Stream
                | Self::StreamInfer
                | Self::HealthWatch
                | Self::Reflection
                | Self::ReflectionAlpha
        )
    }

    /// Whether its calls carry the requests that the metrics count.
    pub fn moves_tensors(self) -> bool {
        matches!(self, Self::Run | Self::Stream | Self::Infer | Self::StreamInfer)
    }
}

pub struct Call {
    pub method: Method,
    pub head: Parts,
    pub connection: Rc<ConnectionState>,
    pub deadline: Option<Instant>,
    pub encoding: Option<Encoding>,
    pub body: Incoming,
}

impl From<Request<Incoming>> for Call {
    fn from(request: Request<Incoming>) -> Self {
        let (head, body) = request.into_parts();
        let (method, connection) = (Method::at(head.uri.path()), Rc::clone(body.connection()));
        Self { method, head, connection, deadline: None, encoding: None, body }
    }
}
