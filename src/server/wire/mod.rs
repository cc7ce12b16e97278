//! Between bytes on a gRPC call and the engine's types.

mod body;
pub mod decode;
pub mod encode;
pub mod fields;
pub mod frames;
pub mod inflate;
pub mod prescan;
pub mod status;

pub use status::Failure;

/// The Open Inference Protocol's generated types.
#[allow(dead_code, clippy::all)]
pub mod inference {
    tonic::include_proto!("inference");
}

/// The schema's generated types.
#[allow(dead_code, clippy::all)]
pub mod proto {
    tonic::include_proto!("tensorsplice.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
