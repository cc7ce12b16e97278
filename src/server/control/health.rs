//! Readiness and liveness, as every kind of probe gives them.

use tokio::sync::watch;
use tonic_health::{ServingStatus, server::HealthReporter};

use crate::server::wire::{inference::grpc_inference_service_server, proto::tensor_service_server};

/// The name under which health says only whether a restart is needed.
const LIVENESS: &str = "liveness";
/// The empty name stands for the whole server.
const READINESS: [&str; 3] =
    ["", tensor_service_server::SERVICE_NAME, grpc_inference_service_server::SERVICE_NAME];

#[derive(Clone, Default)]
pub struct Health {
    pub(super) reporter: HealthReporter,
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

    pub async fn set_serving(&self, serving: bool) {
        self.serving.send_replace(serving);
        for name in READINESS {
            self.reporter.set_service_status(name, status(serving)).await;
        }
    }

    pub async fn set_live(&self, live: bool) {
        self.live.send_replace(live);
        self.reporter.set_service_status(LIVENESS, status(live)).await;
    }
}

fn status(holds: bool) -> ServingStatus {
    if holds { ServingStatus::Serving } else { ServingStatus::NotServing }
}
