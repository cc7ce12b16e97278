//! `Describe`, which carries no tensors and so goes through tonic's own framing.

use std::rc::Rc;

use http::{Request, Response};
use tonic::{Status, server::Grpc};
use tonic_prost::ProstCodec;

use super::Local;
use crate::{
    limits::{
        MAX_CHUNK_BYTES, MAX_IDS_IN_FLIGHT, MAX_INPUTS, MAX_LOD_LEVELS, MAX_OUTPUTS, MAX_RANK,
        MAX_STEPS,
    },
    server::{
        transport::Incoming,
        wire::{encode, proto},
    },
};

/// For messages that the budget is not charged for.
pub const MAX_CONTROL_BYTES: usize = 16 << 10;

pub async fn describe(local: Rc<Local>, request: Request<Incoming>) -> Response<tonic::body::Body> {
    let answer = |_: tonic::Request<proto::DescribeRequest>| {
        std::future::ready(Ok::<_, Status>(description(&local).into()))
    };
    let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_CONTROL_BYTES);
    grpc.unary(tower::service_fn(answer), request).await
}

fn description(local: &Local) -> proto::DescribeResponse {
    let devices = local.engine.devices().into_iter().map(|device| proto::DeviceInfo {
        device: encode::device(device.kind).into(),
        name: device.name,
        description: device.description,
        workers: device.workers as u32,
    });
    let limits = proto::Limits {
        max_message_bytes: local.max_message_bytes as u64,
        memory_budget_bytes: local.engine.budget().limit(),
        max_chunk_bytes: MAX_CHUNK_BYTES as u64,
        max_ids_in_flight: MAX_IDS_IN_FLIGHT as u32,
        max_rank: MAX_RANK as u32,
        max_lod_levels: MAX_LOD_LEVELS as u32,
        max_inputs: MAX_INPUTS as u32,
        max_outputs: MAX_OUTPUTS as u32,
        max_steps: MAX_STEPS as u32,
    };
    proto::DescribeResponse {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        devices: devices.collect(),
        limits: Some(limits),
        tables: Vec::new(),
        recipes: Vec::new(),
    }
}
