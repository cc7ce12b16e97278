//! One device's workers and primitive cache, and the binding of a request to a primitive.

use std::sync::Arc;

use bytes::Bytes;

use super::{
    DeviceKind,
    cache::Cache,
    planner::regions,
    reply::{Outputs, Pending, Recipient, Running},
};
use crate::{
    backend::{Backend, Inputs, Target, Targets, Work, Worker},
    error::{Error, Result, ensure, error},
    limits::MAX_POOLED_BYTES,
    memory::{Buffer, Pool, SharedRange},
    metrics::OpLabel,
    op::{Key, Specs, Stage},
    plan::{OUTPUT_ALIGN, Plan, Primitive, RowMaps, Sizes},
    scheduler::{Job, Workers},
};

pub struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    pub description: String,
    pub workers: usize,
    pub uuid: Vec<u8>,
    /// Why it is not used.
    pub fault: Option<Error>,
}

pub(super) struct Device<B: Backend> {
    name: String,
    pub backend: B,
    pub workers: Workers<B::Tuning>,
    pub cache: Cache<B::Tuning>,
}

type BoundJob<T> = (Job<T>, Bound<T>);

impl<B: Backend> Device<B> {
    pub fn start(
        name: &str,
        backend: B,
        workers: Vec<impl Worker<B::Tuning>>,
        cache_entries: usize,
    ) -> Result<Self> {
        let workers = Workers::start(name, &backend, workers)
            .map_err(|cause| error!(Internal, "cannot start the workers of {name}: {cause}"))?;
        Ok(Self { name: name.to_owned(), backend, workers, cache: Cache::new(name, cache_entries) })
    }

    pub fn info(&self, kind: DeviceKind, description: String) -> DeviceInfo {
        DeviceInfo {
            kind,
            name: self.name.clone(),
            description,
            workers: self.workers.count(),
            uuid: Vec::new(),
            fault: None,
        }
    }

    /// Binds a stage to its cached primitive. `None` once the recipient has been told why there is no job.
    pub fn bind(
        &self,
        Stage { key, maps, sources, outputs, computed, .. }: Stage,
        label: OpLabel,
        pending: Pending<impl Recipient>,
        pool: &Arc<Pool>,
    ) -> Option<BoundJob<B::Tuning>> {
        let build = |key: &Key| Primitive::new(key.lower(), |pattern| self.backend.tune(pattern));
        let (primitive, cache_hit) = self.cache.get_or_build(key, build);
        let regions = regions(&pending.particulars.sharing);
        let bound = match bind(maps, &sources, outputs, computed, regions, primitive) {
            Ok(bound) => Bound { cache_hit, ..bound },
            Err(error) => {
                drop(sources);
                pending.fail(error);
                return None;
            }
        };
        Some((bound.job(sources, label, pending, pool)?, bound))
    }

    pub fn push(&self, job: Job<B::Tuning>) {
        let cost = self.backend.cost(&job.work);
        self.workers.push(job, cost);
    }
}

/// A stage's plan, and the places of its outputs.
pub(super) struct Bound<T> {
    plan: Arc<Plan<T>>,
    targets: Targets,
    outputs: Outputs,
    buffer_bytes: u64,
    /// The outputs that the host writes.
    computed: Vec<(Target, Bytes)>,
    pub cache_hit: bool,
}

impl<T> Bound<T> {
    /// `None` once the recipient has been told why there is none.
    pub fn job(
        &self,
        sources: Inputs,
        label: OpLabel,
        pending: Pending<impl Recipient>,
        pool: &Arc<Pool>,
    ) -> Option<Job<T>> {
        match self.work(sources, |bytes| pool.take(bytes)) {
            Ok((work, outputs)) => {
                let owner = Running { pending, outputs, cache_hit: self.cache_hit };
                return Some(Job::new(work, label, Box::new(owner)));
            }
            Err(error) => pending.fail(error),
        }
        None
    }

    fn work(
        &self,
        sources: Inputs,
        allocate: impl FnOnce(usize) -> Result<Buffer>,
    ) -> Result<(Work<T>, Outputs)> {
        let mut buffer = allocate(self.buffer_bytes as usize)?;
        for (target, bytes) in &self.computed {
            if let Target::Buffer(offset) = target {
                buffer[*offset as usize..][..bytes.len()].copy_from_slice(bytes)
            }
        }
        let mut work = Work::new(Arc::clone(&self.plan), sources, buffer, self.targets.clone())?;
        for (target, bytes) in &self.computed {
            if let Target::Shared(range) = target {
                work.write_computed(range, bytes)?;
            }
        }
        Ok((work, self.outputs.clone()))
    }
}

/// `regions` has the places of the outputs that do not go in the job's buffer.
fn bind<T>(
    maps: RowMaps,
    sources: &[Bytes],
    specs: Specs,
    given: Vec<(usize, Bytes)>,
    regions: &[Option<SharedRange>],
    primitive: Arc<Primitive<T>>,
) -> Result<Bound<T>> {
    let (mut computed, mut buffer_bytes) = (Vec::new(), 0);
    let (mut offsets, mut slots, mut targets) = (Sizes::new(), Sizes::new(), Targets::new());
    let mut given = given.into_iter().peekable();
    for (at, output) in specs.iter().enumerate() {
        offsets.push(buffer_bytes);
        let target = if let Some(Some(range)) = regions.get(at) {
            Target::Shared(range.clone())
        } else {
            buffer_bytes += output.bytes().next_multiple_of(OUTPUT_ALIGN);
            Target::Buffer(offsets[at])
        };
        match given.next_if(|(position, _)| *position == at) {
            Some((_, bytes)) => computed.push((target, bytes)),
            None => {
                slots.push(output.bytes());
                targets.push(target);
            }
        }
    }
    let plan = Plan::bind(
        primitive,
        maps,
        sources.iter().map(|input| input.len() as u64).collect(),
        slots,
    )?;
    let pooled = plan.pooled_bytes();
    ensure!(
        pooled <= MAX_POOLED_BYTES,
        TooLarge,
        "its bags read {pooled} bytes of rows, but under any flags one job reads {MAX_POOLED_BYTES} at most"
    );
    let outputs = Outputs(specs.into_iter().zip(offsets).collect());
    Ok(Bound { plan: Arc::new(plan), targets, outputs, buffer_bytes, computed, cache_hit: false })
}

/// Binds a stage to a primitive that the caller keeps, and gives it memory.
pub fn prepare<T>(
    Stage { maps, sources, outputs, computed, .. }: Stage,
    primitive: Arc<Primitive<T>>,
    allocate: impl FnOnce(usize) -> Result<Buffer>,
) -> Result<(Work<T>, Outputs)> {
    bind(maps, &sources, outputs, computed, &[], primitive)?.work(sources, allocate)
}
