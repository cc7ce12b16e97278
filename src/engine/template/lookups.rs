//! What a template leaves to each call: finding its tables and regions, and its gathers' rows.
//!
//! It keeps no table or region alive, so their memory goes when they are replaced.

use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::{MAX_KEPT_BYTES, Template, pinned_inputs};
use crate::{
    backend::{Inputs, cpu::Tuning},
    engine::{
        Engine, Request, Sharing, Work,
        device::{self, Bound},
    },
    error::Result,
    memory::SharedRange,
    op::{Basis, Missing, Op, Stage, bind_gather},
    plan::{Primitive, RowMap},
    tensor::{NamedRange, Spec, Table, Tensor},
};

/// More ids than this cost far more than checking their request does.
const MAX_ID_BYTES: u64 = 64 << 10;

pub struct Lookups {
    work: Work,
    inputs: Vec<(Spec, Feed)>,
    output_regions: Vec<Option<NamedRange>>,
    gathers: Vec<Gather>,
    /// Without its sources, and without its gathers' maps.
    stage: Stage,
    /// The input in each of the plan's slots.
    sources: Vec<usize>,
    primitive: Arc<Primitive<Tuning>>,
}

/// Where an input's bytes come from.
enum Feed {
    Open,
    Pinned(Bytes),
    Table(String, Weak<Table>),
    Shared(NamedRange),
}

/// A step that gathers from one of the request's inputs by another.
struct Gather {
    step: usize,
    source: usize,
    ids: usize,
    missing: Missing,
}

/// One call's inputs.
pub struct Found {
    pub inputs: Vec<Tensor>,
    pub sharing: Option<Box<Sharing>>,
}

/// `None` if a gather takes anything that another step gives.
fn gathers(work: &Work) -> Option<Vec<Gather>> {
    let mut gathers = Vec::new();
    for (step, op) in work.ops().enumerate() {
        if let Op::GatherRows { missing } = *op {
            let (source, ids) = (work.position(step, 0)?, work.position(step, 1)?);
            gathers.push(Gather { step, source, ids, missing });
        }
    }
    Some(gathers)
}

/// `None` if there are too many, or if a gather lacks them.
pub fn id_bytes(Request { work, inputs, .. }: &Request) -> Option<u64> {
    gathers(work)?.iter().try_fold(0, |bytes, gather| {
        Some(bytes + inputs.get(gather.ids)?.data.len() as u64).filter(|&all| all <= MAX_ID_BYTES)
    })
}

/// The request to make a template from. The ids that are left open are all row 0, and no table
/// counts any as missing.
pub fn trial(request: &Request) -> Option<Request> {
    id_bytes(request)?;
    let (mut trial, pinned) = (request.clone(), pinned_inputs(&request.work));
    for Gather { ids, .. } in gathers(&request.work)? {
        if !pinned.contains(&ids) {
            trial.inputs[ids].data = vec![0; trial.inputs[ids].data.len()].into();
            trial
                .sharing
                .iter_mut()
                .for_each(|sharing| sharing.inputs.retain(|each| each.0 != ids));
        }
    }
    trial.inputs.iter_mut().for_each(|input| input.table = None);
    Some(trial)
}

/// Drops the maps that each call will make anew. `None` if any other depends on them.
pub fn forget_gathers(stage: &mut Stage) -> Option<()> {
    for (map, basis) in stage.maps.iter_mut().zip(&stage.bases) {
        match basis {
            Basis::Independent => {}
            Basis::Gather(_) => *map = RowMap::EMPTY,
            Basis::Derived => return None,
        }
    }
    Some(())
}

fn name_of(range: &SharedRange) -> NamedRange {
    NamedRange { region: range.region().to_owned(), offset: range.offset, size: range.size() }
}

impl Lookups {
    /// `stage` is what the request's [`trial`] came to.
    pub fn new(
        request: &Request,
        trial: &Request,
        mut stage: Stage,
        primitive: Arc<Primitive<Tuning>>,
    ) -> Option<Self> {
        let (open, pinned) = (Template::open_inputs(request), pinned_inputs(&request.work));
        let sharing = request.sharing.as_deref().cloned().unwrap_or_default();
        let feed = |(at, Tensor { spec, data, table }): (usize, &Tensor)| {
            let feed = match (table, sharing.inputs.iter().find(|shared| shared.0 == at)) {
                _ if open.contains(&at) => Feed::Open,
                (Some(table), _) => Feed::Table(table.name.clone(), Arc::downgrade(table)),
                // Nothing in a message shows that they have stayed the same.
                (_, Some(_)) if pinned.contains(&at) => return None,
                (_, Some((_, range))) => Feed::Shared(name_of(range)),
                _ if spec.bytes() > MAX_KEPT_BYTES => return None,
                _ => Feed::Pinned(Bytes::copy_from_slice(data)),
            };
            Some((spec.clone(), feed))
        };
        let input_of = |source: Bytes| {
            trial.inputs.iter().position(|Tensor { data, .. }| {
                data.len() == source.len() && (data.is_empty() || data.as_ptr() == source.as_ptr())
            })
        };
        Some(Self {
            work: request.work.clone(),
            inputs: request.inputs.iter().enumerate().map(feed).collect::<Option<_>>()?,
            output_regions: sharing
                .outputs
                .iter()
                .map(|range| range.as_ref().map(name_of))
                .collect(),
            gathers: gathers(&request.work)?,
            sources: stage.sources.drain(..).map(input_of).collect::<Option<_>>()?,
            stage,
            primitive,
        })
    }

    pub fn find(&self, engine: &Engine, open: Inputs) -> Option<Found> {
        let catalog = engine.catalog.snapshot();
        if let Work::Program(program, _) = &self.work
            && let Some(name) = &program.recipe
        {
            catalog.recipes().get(name).filter(|it| Arc::ptr_eq(&it.recipe.program, program))?;
        }
        let (mut open, mut sharing) = (open.into_iter(), Sharing::default());
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for (spec, feed) in &self.inputs {
            let (data, table) = match feed {
                Feed::Open => (open.next()?, None),
                Feed::Pinned(data) => (data.clone(), None),
                Feed::Table(name, known) => {
                    let Tensor { data, table, .. } = catalog.tables().get(name)?;
                    let table =
                        table.clone().filter(|table| Arc::as_ptr(table) == known.as_ptr())?;
                    (data.clone(), Some(table))
                }
                Feed::Shared(name) => {
                    let range = engine.range(name).ok()?;
                    let data = range.bytes();
                    sharing.inputs.push((inputs.len(), range));
                    (data, None)
                }
            };
            inputs.push(Tensor { spec: spec.clone(), data, table });
        }
        if sharing.inputs.is_empty() && self.output_regions.is_empty() {
            return Some(Found { inputs, sharing: None });
        }
        for name in &self.output_regions {
            sharing.outputs.push(name.as_ref().map(|name| engine.range(name)).transpose().ok()?);
        }
        sharing.fit(&self.stage.outputs).ok()?;
        Some(Found { inputs, sharing: Some(Box::new(sharing)) })
    }

    /// Gives the call's plan, its sources, and how many ids were missing. Even a gather whose rows go
    /// unused has its ids checked.
    pub fn bind(
        &self,
        mut inputs: Vec<Tensor>,
        sharing: Option<&Sharing>,
    ) -> Result<(Bound<Tuning>, Inputs, u64)> {
        // Ids in shared memory could change between two gathers, or have gone with their object.
        for (at, range) in sharing.iter().flat_map(|sharing| &sharing.inputs) {
            if self.gathers.iter().any(|gather| gather.ids == *at) {
                inputs[*at].data = Bytes::copy_from_slice(range.as_ref());
                range.verify()?;
            }
        }
        let Stage { maps, bases, outputs, computed, .. } = &self.stage;
        let (mut maps, mut missing_ids) = (maps.clone(), 0);
        for &Gather { step, source, ids, missing } in &self.gathers {
            let binding = bind_gather(&inputs[source], &inputs[ids], missing)
                .map_err(|cause| self.work.blame(step, cause))?;
            let own = maps.iter_mut().zip(bases).filter(|each| *each.1 == Basis::Gather(step));
            own.for_each(|(map, _)| *map = binding.maps[0].clone());
            missing_ids += binding.missing_ids;
        }
        let sources: Inputs = self.sources.iter().map(|&at| inputs[at].data.clone()).collect();
        let regions = sharing.map_or(&[][..], |sharing| &sharing.outputs);
        let primitive = Arc::clone(&self.primitive);
        let bound =
            device::bind(maps, &sources, outputs.clone(), computed.clone(), regions, primitive)?;
        Ok((bound, sources, missing_ids))
    }
}
