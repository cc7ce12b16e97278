//! One device's workers and primitive cache, and the binding of a request to a primitive.

use std::sync::Arc;

use super::{DeviceInfo, DeviceKind, cache::Cache, reply::Outputs};
use crate::{
    backend::{Backend, Target, Targets, Work, Worker},
    error::{Result, error},
    memory::{Buffer, SharedRange},
    op::{Key, Stage},
    plan::{OUTPUT_ALIGN, Plan, Primitive, Sizes},
    scheduler::Workers,
};

pub(super) struct Device<B: Backend> {
    name: String,
    pub backend: B,
    pub workers: Workers<B::Tuning>,
    cache: Cache<B::Tuning>,
}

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
        DeviceInfo { kind, name: self.name.clone(), description, workers: self.workers.count() }
    }

    /// The key's primitive, and whether it was cached.
    pub fn primitive(&self, key: Key) -> (Arc<Primitive<B::Tuning>>, bool) {
        self.cache.get_or_build(key, |key| {
            Primitive::new(key.lower(), |pattern| self.backend.tune(pattern))
        })
    }
}

/// Binds a stage. Returns its work, its outputs, and whatever came with the primitive.
/// `regions` has the places of the outputs that do not go in the job's buffer.
pub fn prepare<T, X>(
    Stage { key, maps, sources, outputs, computed }: Stage,
    regions: &[Option<SharedRange>],
    primitive: impl FnOnce(Key) -> (Arc<Primitive<T>>, X),
    allocate: impl FnOnce(usize) -> Result<Buffer>,
) -> Result<(Work<T>, Outputs, X)> {
    let (mut written, mut end) = (Vec::new(), 0);
    let (mut offsets, mut slots, mut targets) = (Sizes::new(), Sizes::new(), Targets::new());
    let mut given = computed.iter().peekable();
    for (at, output) in outputs.iter().enumerate() {
        offsets.push(end);
        let target = match regions.get(at) {
            Some(Some(range)) => Target::Shared(range.clone()),
            _ => Target::Buffer(std::mem::replace(
                &mut end,
                offsets[at] + output.bytes().next_multiple_of(OUTPUT_ALIGN),
            )),
        };
        match given.next_if(|(position, _)| *position == at) {
            Some((_, bytes)) => written.push((target, bytes)),
            None => {
                slots.push(output.bytes());
                targets.push(target);
            }
        }
    }
    let (primitive, extra) = primitive(key);
    let plan = Plan::bind(
        primitive,
        maps,
        sources.iter().map(|input| input.len() as u64).collect(),
        slots,
    )?;
    let mut buffer = allocate(end as usize)?;
    for (target, bytes) in written {
        match target {
            Target::Buffer(offset) => {
                buffer[offset as usize..][..bytes.len()].copy_from_slice(bytes)
            }
            Target::Shared(range) => range.write(bytes),
        }
    }
    Ok((Work::new(plan, sources, buffer, targets)?, Outputs { specs: outputs, offsets }, extra))
}
