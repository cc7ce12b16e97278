//! `RegisterRegion` and `UnregisterRegion`.

use std::{iter, rc::Rc};

use prost::Message;

use crate::{
    error::Result,
    server::{
        layers::Intake,
        local::Local,
        transport::Reply,
        wire::{fields::malformed, frames, proto},
    },
};

pub async fn register_region(local: Rc<Local>, intake: Intake) -> Result<Reply> {
    let proto::RegisterRegionRequest { name, key, offset, size } =
        Message::decode(intake.only_control().await?).map_err(malformed)?;
    local.engine.regions()?.register(&name, &key, offset, size)?;
    Ok(Reply::of(iter::once(frames::framed(&[]))))
}

pub async fn unregister_region(local: Rc<Local>, intake: Intake) -> Result<Reply> {
    let proto::UnregisterRegionRequest { name } =
        Message::decode(intake.only_control().await?).map_err(malformed)?;
    local.engine.regions()?.unregister(&name)?;
    Ok(Reply::of(iter::once(frames::framed(&[]))))
}
