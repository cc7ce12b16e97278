//! The protocol's calls that carry no tensors.

use std::rc::Rc;

use bytes::Bytes;
use prost::Message;

use super::{VERSION, datatypes, models::Model};
use crate::{
    catalog::{Port, Snapshot},
    engine::Engine,
    error::{Result, ensure, quoted},
    server::{
        layers::Intake,
        local::Local,
        transport::Reply,
        wire::{fields::malformed, frames, inference::*},
    },
};

const NAME: &str = env!("CARGO_PKG_NAME");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    ServerLive,
    ServerReady,
    ModelReady,
    ServerMetadata,
    ModelMetadata,
    ModelConfig,
    RepositoryIndex,
    RegionStatus,
    RegisterRegion,
    UnregisterRegion,
    UnregisterCudaRegion,
}

impl Control {
    pub fn named(method: &str) -> Option<Self> {
        Some(match method {
            "ServerLive" => Self::ServerLive,
            "ServerReady" => Self::ServerReady,
            "ModelReady" => Self::ModelReady,
            "ServerMetadata" => Self::ServerMetadata,
            "ModelMetadata" => Self::ModelMetadata,
            "ModelConfig" => Self::ModelConfig,
            "RepositoryIndex" => Self::RepositoryIndex,
            "SystemSharedMemoryStatus" => Self::RegionStatus,
            "SystemSharedMemoryRegister" => Self::RegisterRegion,
            "SystemSharedMemoryUnregister" => Self::UnregisterRegion,
            "CudaSharedMemoryUnregister" => Self::UnregisterCudaRegion,
            _ => return None,
        })
    }
}

pub async fn control(
    local: Rc<Local>,
    method: Control,
    serving: bool,
    intake: Intake,
) -> Result<Reply> {
    let (message, engine) = (intake.only_control().await?, &*local.engine);
    let reply = match method {
        Control::ServerLive => ServerLiveResponse { live: true }.encode_to_vec(),
        Control::ServerReady => ServerReadyResponse { ready: serving }.encode_to_vec(),
        Control::ModelReady => {
            let ModelReadyRequest { name, version } = decode(message)?;
            let ready = Model::is_ready(&engine.catalog.snapshot(), &name, &version);
            ModelReadyResponse { ready }.encode_to_vec()
        }
        Control::ServerMetadata => server_metadata(engine).encode_to_vec(),
        Control::ModelMetadata => {
            model_metadata(&engine.catalog.snapshot(), decode(message)?)?.encode_to_vec()
        }
        Control::ModelConfig => {
            model_config(&engine.catalog.snapshot(), decode(message)?)?.encode_to_vec()
        }
        Control::RepositoryIndex => {
            index(&engine.catalog.snapshot(), decode(message)?).encode_to_vec()
        }
        Control::RegionStatus => region_status(engine, decode(message)?)?.encode_to_vec(),
        Control::RegisterRegion => {
            let SystemSharedMemoryRegisterRequest { name, key, offset, byte_size } =
                decode(message)?;
            engine.regions()?.register(&name, &key, offset, byte_size).map(|()| Vec::new())?
        }
        // Clients clear their regions before they start, so having none to forget is no error.
        Control::UnregisterRegion => {
            let SystemSharedMemoryUnregisterRequest { name } = decode(message)?;
            engine
                .regions()
                .iter()
                .for_each(|regions| regions.forget(|each| name.is_empty() || each == name));
            Vec::new()
        }
        Control::UnregisterCudaRegion => Vec::new(),
    };
    Ok(Reply::of([frames::framed(&reply)]))
}

fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(malformed)
}

fn server_metadata(engine: &Engine) -> ServerMetadataResponse {
    let shared = engine.regions().ok().map(|_| "system_shared_memory");
    ServerMetadataResponse {
        name: NAME.into(),
        version: env!("CARGO_PKG_VERSION").into(),
        extensions: ["model_configuration", "parameters"]
            .into_iter()
            .chain(shared)
            .map(Into::into)
            .collect(),
    }
}

fn model_metadata(
    catalog: &Snapshot,
    ModelMetadataRequest { name, version }: ModelMetadataRequest,
) -> Result<ModelMetadataResponse> {
    let tensor = |Port { name, dtype, dims, .. }| model_metadata_response::TensorMetadata {
        name,
        datatype: dtype.map_or("", datatypes::name).into(),
        shape: dims,
    };
    let [inputs, outputs] = Model::find(catalog, &name, &version)?
        .ports(catalog)
        .map(|ports| ports.into_iter().map(tensor).collect());
    Ok(ModelMetadataResponse {
        name,
        versions: vec![VERSION.into()],
        platform: NAME.into(),
        inputs,
        outputs,
    })
}

fn model_config(
    catalog: &Snapshot,
    ModelConfigRequest { name, version }: ModelConfigRequest,
) -> Result<ModelConfigResponse> {
    let [inputs, outputs] = Model::find(catalog, &name, &version)?.ports(catalog).map(|ports| {
        ports.into_iter().map(|port| {
            (
                port.name,
                port.dtype.map(datatypes::config_type).unwrap_or_default().into(),
                port.dims,
            )
        })
    });
    let config = ModelConfig {
        name,
        platform: NAME.into(),
        backend: NAME.into(),
        max_batch_size: 0,
        input: inputs.map(|(name, data_type, dims)| ModelInput { name, data_type, dims }).collect(),
        output: outputs
            .map(|(name, data_type, dims)| ModelOutput { name, data_type, dims })
            .collect(),
    };
    Ok(ModelConfigResponse { config: Some(config) })
}

fn index(catalog: &Snapshot, request: RepositoryIndexRequest) -> RepositoryIndexResponse {
    let entry = |name: String| {
        let ready = Model::is_ready(catalog, &name, "");
        let state = if ready { "READY" } else { "UNAVAILABLE" }.into();
        (ready || !request.ready).then(|| repository_index_response::ModelIndex {
            name,
            version: VERSION.into(),
            state,
        })
    };
    RepositoryIndexResponse {
        models: Model::names(catalog).into_iter().filter_map(entry).collect(),
    }
}

fn region_status(
    engine: &Engine,
    SystemSharedMemoryStatusRequest { name }: SystemSharedMemoryStatusRequest,
) -> Result<SystemSharedMemoryStatusResponse> {
    let mut reply = SystemSharedMemoryStatusResponse::default();
    for region in
        engine.regions()?.all().iter().filter(|region| name.is_empty() || region.name == name)
    {
        let (name, key, offset, byte_size) =
            (region.name.clone(), region.key.clone(), region.offset, region.size);
        reply.regions.insert(
            name.clone(),
            system_shared_memory_status_response::RegionStatus { name, key, offset, byte_size },
        );
    }
    ensure!(
        name.is_empty() || !reply.regions.is_empty(),
        NotFound,
        "there is no region {}",
        quoted(&name)
    );
    Ok(reply)
}
