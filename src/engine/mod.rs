//! One request's way from checked inputs to outputs: route, reserve, bind, queue, answer.

mod cache;
#[cfg(test)]
mod canaries;
mod course;
mod device;
mod lane;
#[cfg(test)]
mod program_tests;
mod reply;
mod request;
mod template;
#[cfg(test)]
mod tests;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

pub use course::{Course, Next, Ready};
pub use device::prepare;
pub use lane::Lane;
pub use reply::{Outputs, Recipient, Response, Stats, lost};
pub use request::{Draft, Request, Sharing, Wanted, Work};
pub use template::{Filled, Template};

use self::{
    device::Device,
    reply::{Pending, Running},
};
use crate::{
    backend::{
        Backend,
        cpu::Cpu,
        cuda::{self, FaultHook, Gpu, GpuWorker},
    },
    catalog::Catalog,
    error::{Error, Result, error},
    memory::{Budget, Buffer, Pool, Regions, Reservation, Shelf},
    metrics::OpLabel,
    op::Stage,
    scheduler::Job,
};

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
    pub shared_memory: bool,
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
            shared_memory: false,
            on_fault: Arc::new(|| {}),
        }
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
    pub catalog: Catalog,
    regions: Option<Regions>,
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
            catalog: Catalog::default(),
            regions: config.shared_memory.then(Regions::default),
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

    pub fn regions(&self) -> Result<&Regions> {
        let off =
            || error!(Unsupported, "shared memory is off; the server needs --allow-shared-memory");
        self.regions.as_ref().ok_or_else(off)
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
    pub fn gpus(&self) -> Result<impl Iterator<Item = &Arc<Gpu>>, &Error> {
        Ok(self.gpus.as_ref()?.iter().map(|device| &device.backend))
    }

    fn route(&self, request: &Request) -> Result<DeviceKind> {
        // A table that is not there would cross the bus whole.
        let lives_on_gpu = || {
            let mut tables =
                request.inputs.iter().filter_map(|input| input.table.as_ref()).peekable();
            tables.peek().is_some() && tables.all(|table| table.on_gpu)
        };
        let device = (self.only.filter(|&only| only == DeviceKind::Cuda).or(request.device))
            .unwrap_or_else(|| if lives_on_gpu() { DeviceKind::Cuda } else { DeviceKind::Cpu });
        match (device, &self.gpus) {
            (DeviceKind::Cuda, Err(why)) => Err(why.clone().within("the request asks for CUDA")),
            _ => Ok(device),
        }
    }

    /// Refuses what it can of a request whose bytes are still coming, and sizes the rest.
    pub fn forecast(&self, request: &Request) -> Result<u64> {
        self.route(request).and_then(|_| course::forecast(request))
    }

    /// Starts a request that has all its bytes.
    pub fn course(&self, request: Request) -> Result<Course> {
        self.route(&request).map(|device| Course::new(request, device))
    }

    /// A small CPU job is left in `lane`, which the caller runs when it has nothing more to add.
    /// The outputs go on `shelf` if it has a buffer for them.
    pub fn submit(
        &self,
        ready: Ready,
        reservation: Reservation,
        shelf: Option<&Arc<Shelf>>,
        lane: &mut Lane,
        recipient: impl Recipient,
    ) {
        let Ready { stage, label, device, reply_bytes, sharing, names, earlier } = ready;
        let missing_ids = stage.missing_ids;
        let pending = Pending {
            recipient,
            reservation,
            reply_bytes,
            device,
            sharing,
            names,
            earlier,
            missing_ids,
        };
        match (device, &self.gpus) {
            (DeviceKind::Cpu, _) => {
                if let Some((job, cost)) = self.job(&self.cpu, stage, label, shelf, pending) {
                    lane.add(&self.cpu, job, cost);
                }
            }
            (DeviceKind::Cuda, Ok(gpus)) => {
                let gpu = self.pick(gpus);
                if let Some((job, cost)) = self.job(gpu, stage, label, shelf, pending) {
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
            let (mut course, mut reservation) = (self.course(request)?, self.budget.reservation());
            loop {
                let (sender, receiver) = tokio::sync::oneshot::channel();
                match course.advance(reservation.bytes(), true, &self.pool)? {
                    Next::Room(bytes) => reservation.try_hold(bytes)?,
                    Next::Slow => {}
                    Next::Temporary(ready) => {
                        self.submit(ready, self.budget.reservation(), None, &mut lane, sender);
                        self.run_lane(&mut lane);
                        course.resume(receiver.blocking_recv().map_err(|_| lost())??);
                    }
                    Next::Last(ready) => {
                        self.submit(ready, reservation, None, &mut lane, sender);
                        return Ok(receiver);
                    }
                }
            }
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

    fn output_buffer(&self, shelf: Option<&Arc<Shelf>>, bytes: usize) -> Result<Buffer> {
        shelf.and_then(|shelf| shelf.take(bytes)).map_or_else(|| self.pool.take(bytes), Ok)
    }

    /// The job and its cost, or `None` once the recipient has been told why there is no job.
    fn job<B: Backend>(
        &self,
        device: &Device<B>,
        stage: Stage,
        label: OpLabel,
        shelf: Option<&Arc<Shelf>>,
        pending: Pending<impl Recipient>,
    ) -> Option<(Job<B::Tuning>, u64)> {
        let regions = pending.sharing.as_ref().map_or(&[][..], |sharing| &sharing.outputs);
        let allocate = |bytes| self.output_buffer(shelf, bytes);
        match prepare(stage, regions, |key| device.primitive(key), allocate) {
            Ok((work, outputs, cache_hit)) => {
                let cost = device.backend.cost(&work);
                Some((
                    Job::new(work, label, Box::new(Running { pending, outputs, cache_hit })),
                    cost,
                ))
            }
            Err(error) => {
                pending.fail(error);
                None
            }
        }
    }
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
