//! `Describe`.

use std::rc::Rc;

use prost::Message;

use crate::{
    error::Result,
    limits::{
        MAX_CHUNK_BYTES, MAX_IDS_IN_FLIGHT, MAX_INPUTS, MAX_LOD_LEVELS, MAX_OUTPUTS, MAX_RANK,
        MAX_STEPS,
    },
    server::{
        layers::Intake,
        local::Local,
        transport::Reply,
        wire::{encode, fields::malformed, frames, proto},
    },
};

pub async fn describe(local: Rc<Local>, intake: Intake) -> Result<Reply> {
    proto::DescribeRequest::decode(intake.only_control().await?).map_err(malformed)?;
    Ok(Reply::of([frames::framed(&description(&local).encode_to_vec())].into_iter()))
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
