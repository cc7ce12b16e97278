//! The methods that the server has, and a call to one as the layers see it.

use std::rc::Rc;

use http::{Request, request::Parts};
use tokio::time::Instant;

use super::{
    inference::{self, Control},
    transport::{Incoming, Link},
};

pub const SERVICE_NAME: &str = "tensorsplice.v1.TensorService";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Run,
    Stream,
    Describe,
    RegisterRegion,
    UnregisterRegion,
    Infer,
    StreamInfer,
    InferenceControl(Control),
    HealthCheck,
    HealthWatch,
    Reflection,
    ReflectionAlpha,
    Unknown,
}

impl Method {
    fn at(path: &str) -> Self {
        match path.strip_prefix('/').and_then(|path| path.split_once('/')).unwrap_or_default() {
            (SERVICE_NAME, "Run") => Self::Run,
            (SERVICE_NAME, "Stream") => Self::Stream,
            (SERVICE_NAME, "Describe") => Self::Describe,
            (SERVICE_NAME, "RegisterRegion") => Self::RegisterRegion,
            (SERVICE_NAME, "UnregisterRegion") => Self::UnregisterRegion,
            (inference::SERVICE_NAME, "ModelInfer") => Self::Infer,
            (inference::SERVICE_NAME, "ModelStreamInfer") => Self::StreamInfer,
            (inference::SERVICE_NAME, name) => {
                Control::named(name).map_or(Self::Unknown, Self::InferenceControl)
            }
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
        matches!(
            self,
            Self::HealthCheck
                | Self::HealthWatch
                | Self::InferenceControl(Control::ServerLive | Control::ServerReady)
        )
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

pub struct Call<B = Incoming> {
    pub method: Method,
    pub head: Parts,
    pub link: Rc<Link>,
    pub deadline: Option<Instant>,
    pub body: B,
}

impl From<Request<Incoming>> for Call {
    fn from(request: Request<Incoming>) -> Self {
        let (head, body) = request.into_parts();
        let (method, link) = (Method::at(head.uri.path()), Rc::clone(body.link()));
        Self { method, head, link, deadline: None, body }
    }
}
