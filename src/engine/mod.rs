//! One request's way from checked inputs to outputs: route, reserve, bind, queue, answer.

mod cache;
mod device;
mod lane;
mod reply;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

pub use device::prepare;
pub use lane::Lane;
pub use reply::{Outputs, Recipient, Response, Stats, lost};

use self::{device::Device, reply::Pending};
use crate::{
    backend::{
        Backend,
        cpu::Cpu,
        cuda::{self, FaultHook, Gpu, GpuWorker},
    },
    error::{Error, Result, ensure, error},
    limits::{MAX_COPIED_OUTPUT_BYTES, MAX_REPLY_OFFSETS},
    memory::{Budget, Pool, Reservation},
    op::{Op, Outline},
    plan::OUTPUT_ALIGN,
    scheduler::Job,
    tensor::Tensor,
};

/// The structures that describe one input or output, in the job, the plan and the reply.
const BYTES_PER_TENSOR: u64 = 512;
/// An offset takes ten bytes at most on the wire.
const WIRE_BYTES_PER_OFFSET: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

pub struct Config {
    /// Where every request goes; `None` lets each choose, and defaults to the CPU.
    pub device: Option<DeviceKind>,
    pub cpu: Cpu,
    pub workers: usize,
    pub memory_budget: u64,
    pub device_memory: u64,
    pub cache_entries: usize,
    pub on_fault: FaultHook,
}

impl Config {
    /// With no bound on memory but the machine's, as suits a tool that runs its own requests.
    pub fn unbounded(device: Option<DeviceKind>, workers: usize) -> Self {
        let (memory_budget, device_memory) = (u64::MAX / 4, u64::MAX);
        Self {
            device,
            cpu: Cpu::detect(),
            workers,
            memory_budget,
            device_memory,
            cache_entries: 1024,
            on_fault: Arc::new(|| {}),
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub op: Op,
    pub inputs: Vec<Tensor>,
    pub device: Option<DeviceKind>,
}

/// A valid request, and the memory that it needs beside its inputs.
pub struct Checked {
    outline: Outline,
    device: DeviceKind,
    /// Held until the last byte of the reply is gone.
    reply_bytes: u64,
    /// Held until the job has run.
    job_bytes: u64,
}

impl Checked {
    pub fn working_bytes(&self) -> u64 {
        self.reply_bytes.saturating_add(self.job_bytes)
    }

    /// Whether building its row tables and LoDs takes about a millisecond or more, so that
    /// [`Engine::submit`] should not be called on a thread that others are waiting for.
    pub fn is_slow_to_bind(&self) -> bool {
        self.outline.table_bytes.saturating_add(8 * self.outline.new_offsets) > 2 << 20
    }

    pub fn output_bytes(&self) -> u64 {
        self.outline.outputs.iter().fold(0, |sum, output| sum.saturating_add(output.bytes()))
    }
}

pub struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    pub description: String,
    pub workers: usize,
}

pub struct Engine {
    budget: Arc<Budget>,
    pool: Arc<Pool>,
    only: Option<DeviceKind>,
    cpu: Device<Cpu>,
    /// Never an empty list: without a GPU, this says why there is none.
    gpus: Result<Vec<Device<Arc<Gpu>>>>,
    next_gpu: AtomicUsize,
}

impl Engine {
    pub fn start(config: &Config) -> Result<Self> {
        let gpus = match config.device {
            Some(DeviceKind::Cpu) => {
                Err(error!(Unsupported, "the server was started with --device cpu"))
            }
            Some(DeviceKind::Cuda) => {
                Ok(start_gpus(config).map_err(|cause| cause.within("--device cuda"))?)
            }
            None => start_gpus(config),
        };
        Ok(Self {
            budget: Budget::new(config.memory_budget),
            pool: Pool::new(config.memory_budget),
            only: config.device,
            cpu: Device::start(
                "cpu",
                config.cpu,
                vec![config.cpu; config.workers],
                config.cache_entries,
            )?,
            gpus,
            next_gpu: AtomicUsize::new(0),
        })
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn devices(&self) -> Vec<DeviceInfo> {
        let cpu = self.cpu.info(DeviceKind::Cpu, self.cpu.backend.isa.to_string());
        let gpus = self
            .gpus
            .iter()
            .flatten()
            .map(|gpu| gpu.info(DeviceKind::Cuda, gpu.backend.card().to_owned()));
        [cpu].into_iter().chain(gpus).collect()
    }

    /// The GPUs in use, or why there are none.
    pub fn gpus(&self) -> Result<impl Iterator<Item = &Gpu>, &Error> {
        Ok(self.gpus.as_ref()?.iter().map(|device| &*device.backend))
    }

    /// Validates and sizes a request. It reads no bytes but those of the op's sizing input.
    pub fn check(&self, request: &Request) -> Result<Checked> {
        let device = self
            .only
            .filter(|&only| only == DeviceKind::Cuda)
            .or(request.device)
            .unwrap_or(DeviceKind::Cpu);
        if let (DeviceKind::Cuda, Err(why)) = (device, &self.gpus) {
            return Err(why.clone().within("the request asks for CUDA"));
        }
        let outline = request.op.check(&request.inputs)?;
        let offsets = outline.new_offsets
            + outline.outputs.iter().map(|output| output.lod().offset_count()).sum::<u64>();
        ensure!(
            offsets <= MAX_REPLY_OFFSETS,
            TooLarge,
            "the result has {offsets} LoD offsets, but under any flags a reply holds {MAX_REPLY_OFFSETS} at most"
        );
        // LoDs that the outputs share with the inputs outlive the request's message, so count too.
        let mut reply_bytes =
            offsets * WIRE_BYTES_PER_OFFSET + 8 * (outline.new_offsets + shared_offsets(&outline));
        for output in &outline.outputs {
            let framing = BYTES_PER_TENSOR
                + OUTPUT_ALIGN
                + output.bytes().min(MAX_COPIED_OUTPUT_BYTES as u64);
            reply_bytes = reply_bytes.saturating_add(output.bytes() + framing);
        }
        let job_bytes =
            outline.table_bytes.saturating_add(BYTES_PER_TENSOR * request.inputs.len() as u64);
        Ok(Checked { outline, device, reply_bytes, job_bytes })
    }

    /// Runs a request that has all its bytes. `reservation` covers them and the working bytes.
    /// A small CPU job is left in `lane`, which the caller runs when it has nothing more to add.
    pub fn submit(
        &self,
        request: Request,
        checked: Checked,
        reservation: Reservation,
        lane: &mut Lane,
        recipient: impl Recipient,
    ) {
        let Checked { outline, device, reply_bytes, .. } = checked;
        let pending = Pending::new(recipient, reservation, reply_bytes, device);
        match (device, &self.gpus) {
            (DeviceKind::Cpu, _) => {
                if let Some((job, cost)) = self.job(&self.cpu, request, outline, pending) {
                    lane.add(&self.cpu, job, cost);
                }
            }
            (DeviceKind::Cuda, Ok(gpus)) => {
                let gpu = self.pick(gpus);
                if let Some((job, cost)) = self.job(gpu, request, outline, pending) {
                    gpu.workers.push(job, cost);
                }
            }
            (DeviceKind::Cuda, Err(why)) => pending.fail(why.clone()),
        }
    }

    pub fn run_lane(&self, lane: &mut Lane) {
        lane.run(&self.cpu);
    }

    /// Submits requests together and waits for them all. For tools; the server never blocks.
    pub fn run_all(&self, requests: Vec<Request>) -> Vec<Result<Response>> {
        let mut lane = Lane::default();
        let submit = |request: Request| {
            let checked = self.check(&request)?;
            let mut reservation = self.budget.reservation();
            reservation.try_hold(checked.working_bytes())?;
            let (sender, receiver) = tokio::sync::oneshot::channel();
            self.submit(request, checked, reservation, &mut lane, sender);
            Ok(receiver)
        };
        let receivers: Vec<Result<_>> = requests.into_iter().map(submit).collect();
        self.run_lane(&mut lane);
        receivers
            .into_iter()
            .map(|receiver| receiver?.blocking_recv().map_err(|_| lost())?)
            .collect()
    }

    /// Takes the GPUs in turn, passing over broken ones while any works.
    fn pick<'a>(&self, gpus: &'a [Device<Arc<Gpu>>]) -> &'a Device<Arc<Gpu>> {
        let first = self.next_gpu.fetch_add(1, Ordering::Relaxed) % gpus.len();
        let mut in_turn = gpus[first..].iter().chain(&gpus[..first]);
        in_turn.find(|gpu| gpu.backend.check_healthy().is_ok()).unwrap_or(&gpus[first])
    }

    /// The job and its cost, or `None` once the recipient has been told why there is no job.
    fn job<B: Backend>(
        &self,
        device: &Device<B>,
        request: Request,
        outline: Outline,
        pending: Pending<impl Recipient>,
    ) -> Option<(Job<B::Tuning>, u64)> {
        let op = request.op.label();
        let prepared =
            prepare(request, outline, |key| device.primitive(key), |bytes| self.pool.take(bytes));
        match prepared {
            Ok((work, outputs, cache_hit)) => {
                let cost = device.backend.cost(work.plan());
                Some((Job::new(work, op, Box::new(pending.expecting(outputs, cache_hit))), cost))
            }
            Err(error) => {
                pending.fail(error);
                None
            }
        }
    }
}

/// The offsets that the outputs' LoDs hold, counting once a LoD that neighbouring outputs share.
fn shared_offsets(outline: &Outline) -> u64 {
    let sharing = outline.outputs.chunk_by(|a, b| a.lod().is_shared_with(b.lod()));
    sharing.map(|outputs| outputs[0].lod().offset_count()).sum()
}

fn start_gpus(config: &Config) -> Result<Vec<Device<Arc<Gpu>>>> {
    let start = |ordinal: usize| {
        let gpu = Gpu::open(ordinal, config.device_memory, Arc::clone(&config.on_fault))?;
        let workers = (0..cuda::WORKERS).map(|_| GpuWorker::new(&gpu)).collect::<Result<_>>()?;
        Device::start(gpu.name(), Arc::clone(&gpu), workers, config.cache_entries)
    };
    (0..cuda::count()?)
        .map(start)
        .collect::<Result<_>>()
        .map_err(|cause| error!(Unsupported, "{cause}"))
}
