//! One GPU: its context, the tables that it holds, and whether it has failed.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use cudarc::driver::DriverError;
use parking_lot::{Mutex, RwLock};

use super::{
    channel::Channel,
    driver::{self, Context, DeviceMemory},
    import::Extent,
};
use crate::error::{Error, Result, ensure, error};

/// Each has a stream and an arena, so one batch's transfers overlap the other's kernel.
pub const WORKERS: usize = 2;

/// Called once, when a GPU's context is lost.
pub type FaultHook = Arc<dyn Fn() + Send + Sync>;

pub struct Gpu {
    pub(super) context: Arc<Context>,
    pub(super) ordinal: usize,
    name: String,
    /// The device memory that one worker may hold.
    pub(super) worker_bytes: u64,
    /// The tables, by their host addresses.
    pub(super) placed: RwLock<BTreeMap<usize, Arc<DeviceCopy>>>,
    /// Callers' memory, by the addresses of its placeholders.
    pub(super) imports: RwLock<BTreeMap<usize, Extent>>,
    /// For updated rows. It is kept, since pinning memory stalls the whole device.
    pub(super) updates: Mutex<Option<Channel>>,
    fault: OnceLock<Error>,
    on_fault: FaultHook,
}

/// A table on the device.
pub struct DeviceCopy {
    pub start: u64,
    pub memory: Mutex<DeviceMemory>,
}

/// The number of GPUs, or why there are none.
pub fn count() -> Result<usize> {
    ensure!(driver::is_installed(), Unsupported, "no NVIDIA driver (libcuda) was found");
    match driver::device_count() {
        Ok(0) => Err(error!(Unsupported, "the NVIDIA driver reports no GPU")),
        Ok(count) => Ok(count),
        Err(cause) => {
            Err(error!(Unsupported, "the NVIDIA driver did not start: {}", driver::describe(cause)))
        }
    }
}

/// What is known of a GPU that has not been opened.
#[derive(Clone, Default)]
pub struct Card {
    pub name: String,
    pub uuid: [u8; 16],
}

impl Card {
    pub fn of(ordinal: usize) -> Result<Self> {
        let (name, uuid) = driver::identify(ordinal).map_err(|cause| unusable(ordinal, cause))?;
        Ok(Self { name, uuid })
    }
}

pub(super) fn unusable(ordinal: usize, cause: DriverError) -> Error {
    error!(Unsupported, "cuda:{ordinal} could not be opened: {}", driver::describe(cause))
}

impl Gpu {
    /// Opens one of the GPUs that [`count`] found.
    pub fn open(ordinal: usize, memory_bytes: u64, on_fault: FaultHook) -> Result<Arc<Self>> {
        let name = format!("cuda:{ordinal}");
        let unusable = |cause| unusable(ordinal, cause);
        let context = Context::open(ordinal).map_err(unusable)?;
        // A job that the card could never hold is then too large, not something to retry.
        let worker_bytes =
            memory_bytes.min(context.total_bytes().map_err(unusable)?) / WORKERS as u64;
        Ok(Arc::new(Self {
            context,
            ordinal,
            name,
            worker_bytes,
            placed: RwLock::default(),
            imports: RwLock::default(),
            updates: Mutex::default(),
            fault: OnceLock::new(),
            on_fault,
        }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.guard(self.context.free_bytes())
    }

    /// These host bytes on the device, if they are a table's.
    pub(super) fn copy_of(&self, bytes: &[u8]) -> Option<Arc<DeviceCopy>> {
        self.placed.read().get(&(bytes.as_ptr() as usize)).cloned()
    }

    pub fn check_healthy(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// Running out of memory fails one batch. After any other driver error the context may be
    /// poisoned, and nothing more is trusted to it.
    pub(super) fn guard<T>(&self, outcome: Result<T, DriverError>) -> Result<T> {
        outcome.map_err(|cause| {
            if driver::is_out_of_memory(cause) {
                return error!(Overloaded, "{} is out of memory; retry", self.name);
            }
            let fault = error!(
                DeviceFault,
                "{} failed with {}; the server must be restarted",
                self.name,
                driver::describe(cause)
            );
            if self.fault.set(fault.clone()).is_ok() {
                tracing::error!("{fault}");
                (self.on_fault)();
            }
            fault
        })
    }
}
