//! One device's workers and primitive cache, and the binding of a request to a primitive.

use std::sync::Arc;

use super::{DeviceInfo, DeviceKind, Request, cache::Cache, reply::Outputs};
use crate::{
    backend::{Backend, Inputs, Work, Worker},
    error::{Result, error},
    memory::Buffer,
    op::{Key, Outline},
    plan::{Plan, Primitive, Sizes},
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

/// Binds a checked request. Returns its work, its outputs, and whatever came with the primitive.
pub fn prepare<T, X>(
    request: Request,
    mut outline: Outline,
    primitive: impl FnOnce(Key) -> (Arc<Primitive<T>>, X),
    allocate: impl FnOnce(usize) -> Result<Buffer>,
) -> Result<(Work<T>, Outputs, X)> {
    let binding = request.op.bind(&request.inputs, &mut outline)?;
    let inputs: Inputs =
        request.inputs.into_iter().take(outline.key.sources()).map(|input| input.data).collect();
    let (primitive, extra) = primitive(outline.key);
    let moved = &outline.outputs[..outline.outputs.len() - binding.computed.len()];
    let plan = Plan::bind(
        primitive,
        binding.maps,
        inputs.iter().map(|input| input.len() as u64).collect(),
        moved.iter().map(|output| output.bytes()).collect(),
    )?;

    // Computed outputs follow the moved ones in the same buffer, so that all share one lifetime.
    let mut offsets = Sizes::from_slice(plan.output_offsets());
    let mut end = plan.buffer_bytes() as usize;
    let mut buffer =
        allocate(end + binding.computed.iter().map(|values| 8 * values.len()).sum::<usize>())?;
    for values in &binding.computed {
        offsets.push(end as u64);
        let words = buffer[end..].as_chunks_mut().0;
        words.iter_mut().zip(values).for_each(|(word, value)| *word = value.to_le_bytes());
        end += 8 * values.len();
    }
    Ok((Work::new(plan, inputs, buffer)?, Outputs { specs: outline.outputs, offsets }, extra))
}
