//! Registering and unregistering regions on GPUs, for both services.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::{
    engine::{self, Engine},
    error::Result,
    memory::Region,
};

/// The GPU may have to be opened first, which takes too long for an I/O thread.
pub async fn register_on_gpu(
    engine: &Arc<Engine>,
    name: String,
    (handle, ordinal): (Vec<u8>, usize),
    (offset, size): (u64, u64),
) -> Result<()> {
    let engine = Arc::clone(engine);
    let register = move || engine.register_on_gpu(&name, (&handle, ordinal), offset, size);
    tokio::task::spawn_blocking(register).await.map_err(|_| engine::lost())?
}

/// NVIDIA asks that a handle be closed before its memory is freed, which a caller does next.
/// So this waits for the calls that still use these regions.
pub async fn close(regions: impl IntoIterator<Item = Arc<Region>>) {
    let closed =
        regions.into_iter().filter_map(|region| Some(region.device()?.closed().cancelled_owned()));
    join_all(Vec::from_iter(closed)).await;
}
