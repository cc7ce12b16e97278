//! Readiness and liveness, as every kind of probe gives them.

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};

use crate::server::wire::{inference::grpc_inference_service_server, proto::tensor_service_server};

/// The name under which health says only whether a restart is needed.
const LIVENESS: &str = "liveness";
/// The empty name stands for the whole server.
const READINESS: [&str; 3] =
    ["", tensor_service_server::SERVICE_NAME, grpc_inference_service_server::SERVICE_NAME];

#[derive(Clone, Default)]
pub struct Health {
    serving: watch::Sender<bool>,
    live: watch::Sender<bool>,
}

impl Health {
    pub fn is_serving(&self) -> bool {
        *self.serving.borrow()
    }

    /// Neither files nor a drain have any bearing on it.
    pub fn is_live(&self) -> bool {
        *self.live.borrow()
    }

    pub fn set_serving(&self, serving: bool) {
        self.serving.send_if_modified(|was| std::mem::replace(was, serving) != serving);
    }

    pub fn set_live(&self, live: bool) {
        self.live.send_if_modified(|was| std::mem::replace(was, live) != live);
    }

    fn named(&self, service: &str) -> Option<&watch::Sender<bool>> {
        match service {
            LIVENESS => Some(&self.live),
            _ => READINESS.contains(&service).then_some(&self.serving),
        }
    }
}

fn response(holds: bool) -> HealthCheckResponse {
    let status = if holds { ServingStatus::Serving } else { ServingStatus::NotServing };
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let state = self.named(&request.get_ref().service).ok_or_else(|| Status::not_found(""))?;
        Ok(response(*state.borrow()).into())
    }

    /// The protocol keeps a watch of an unknown name open, in case the name comes to be known.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let Some(mut changes) =
            self.named(&request.get_ref().service).map(watch::Sender::subscribe)
        else {
            let unknown = HealthCheckResponse { status: ServingStatus::ServiceUnknown.into() };
            return Ok(stream::iter([Ok(unknown)]).chain(stream::pending()).boxed().into());
        };
        changes.mark_changed();
        let responses = stream::unfold(changes, async |mut changes| {
            changes.changed().await.ok()?;
            let holds = *changes.borrow_and_update();
            Some((Ok(response(holds)), changes))
        });
        Ok(responses.boxed().into())
    }
}
