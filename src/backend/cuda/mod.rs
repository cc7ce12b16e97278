//! The CUDA backend: one kernel that runs any batch of plans, fed by two workers for each GPU.

mod channel;
mod copy;
mod driver;
mod image;
mod placement;
mod records;
mod weave;
mod worker;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use cudarc::driver::DriverError;
use parking_lot::RwLock;
pub use placement::Placement;
pub use worker::GpuWorker;

use self::{channel::WINDOW_BYTES, driver::Context, image::SLOT_ALIGN};
use super::{Backend, Work};
use crate::{
    error::{Error, Result, ensure, error},
    plan::{Pattern, Rows, Unit},
};

/// Each has a stream and an arena, so one batch's transfers overlap the other's kernel.
pub const WORKERS: usize = 2;

/// Called once, when a GPU's context is lost.
pub type FaultHook = Arc<dyn Fn() + Send + Sync>;

pub struct Gpu {
    context: Arc<Context>,
    name: String,
    card: String,
    /// The device memory that one worker may hold.
    worker_bytes: u64,
    /// The device address of each table, by its host address.
    placed: RwLock<BTreeMap<usize, u64>>,
    fault: OnceLock<Error>,
    on_fault: FaultHook,
}

/// How each pass's moves are grouped. Words and tiles depend on real addresses, so they are chosen
/// when a batch is encoded.
pub struct Tuning {
    passes: Vec<Vec<Unit>>,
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

impl Gpu {
    /// Opens one of the GPUs that [`count`] found.
    pub fn open(ordinal: usize, memory_bytes: u64, on_fault: FaultHook) -> Result<Arc<Self>> {
        let name = format!("cuda:{ordinal}");
        let unusable =
            |cause| error!(Unsupported, "{name} could not be opened: {}", driver::describe(cause));
        let context = Context::open(ordinal).map_err(unusable)?;
        let card = context.card_name().map_err(unusable)?;
        // A job that the card could never hold is then too large, not something to retry.
        let worker_bytes =
            memory_bytes.min(context.free_bytes().map_err(unusable)?) / WORKERS as u64;
        Ok(Arc::new(Self {
            context,
            name,
            card,
            worker_bytes,
            placed: RwLock::default(),
            fault: OnceLock::new(),
            on_fault,
        }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn card(&self) -> &str {
        &self.card
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.guard(self.context.free_bytes())
    }

    pub fn check_healthy(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// Running out of memory fails one batch. After any other driver error the context may be
    /// poisoned, and nothing more is trusted to it.
    fn guard<T>(&self, outcome: Result<T, DriverError>) -> Result<T> {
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

impl Backend for Arc<Gpu> {
    type Tuning = Tuning;

    /// A generous estimate of the plan's part of an image.
    fn cost(&self, Work { plan, inputs, .. }: &Work<Tuning>) -> u64 {
        let padded = |bytes: u64| bytes.next_multiple_of(SLOT_ALIGN);
        let tables = plan.passes().map(|(pass, map)| {
            let rows = match map.rows() {
                Rows::Range { .. } => 0,
                Rows::Index { index, .. } => size_of_val(&index[..]),
                Rows::Spans(spans) => size_of_val(&spans[..]),
            };
            let records = pass.moves().iter().map(|each| {
                if each.loops.is_empty() { 256 + each.run_bytes.min(1024) } else { 16 << 10 }
            });
            padded(rows as u64) + records.sum::<u64>()
        });
        let uploads = inputs.iter().filter(|input| self.address_of(input).is_none());
        let slots =
            uploads.map(|input| input.len() as u64).chain([plan.buffer_bytes()]).map(padded);
        slots.chain(tables).sum::<u64>() + plan.moved_bytes() / 128
    }

    fn batch_bytes(&self) -> u64 {
        WINDOW_BYTES.min(self.worker_bytes)
    }

    fn part_bytes(&self) -> Option<u64> {
        None
    }

    fn tune(&self, pattern: &Pattern) -> Tuning {
        Tuning {
            passes: pattern
                .passes()
                .iter()
                .map(|pass| pass.units(|_, lane| lane <= weave::MAX_LANE_BYTES))
                .collect(),
        }
    }
}
