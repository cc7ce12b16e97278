//! The Open Inference Protocol, as an adapter over the same engine, limits and layers.

mod control;
mod datatypes;
mod infer;
mod models;
mod reply;
mod request;

pub use control::{Control, control};
pub use infer::{infer, stream_infer};

pub const SERVICE_NAME: &str = "inference.GRPCInferenceService";

/// Every model has this one version.
const VERSION: &str = "1";
