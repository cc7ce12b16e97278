//! The command line's gRPC client.

mod connection;
mod messages;
mod transfer;

pub use connection::{Connection, Replies, Target};
pub use messages::request_message;
pub use transfer::run;

pub const RUN: &str = "/tensorsplice.v1.TensorService/Run";
pub const STREAM: &str = "/tensorsplice.v1.TensorService/Stream";
pub const DESCRIBE: &str = "/tensorsplice.v1.TensorService/Describe";
pub const REGISTER_REGION: &str = "/tensorsplice.v1.TensorService/RegisterRegion";
pub const UNREGISTER_REGION: &str = "/tensorsplice.v1.TensorService/UnregisterRegion";
pub const HEALTH: &str = "/grpc.health.v1.Health/Check";
