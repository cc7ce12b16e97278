//! A request that is checked and fused once, and then run on any bytes of the same sizes.
//!
//! Counts, lengths and a scatter's index shape the plan, so a template is for one value of each. Every
//! other input that the caller sends is left open, a gather's ids too.

mod lookups;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use self::lookups::{Found, Lookups};
use super::{
    Course, DeviceKind, Engine, Lane, Next, Ready, Recipient, Request, Work,
    device::{self, Bound},
    reply::{Pending, Running},
};
use crate::{
    backend::{
        Backend, Inputs,
        cpu::{Cpu, Tuning},
    },
    memory::{Reservation, Shelf},
    metrics::OpLabel,
    op::{Op, Stage},
    plan::RowMap,
    scheduler::Job,
    tensor::{Spec, Tensor},
};

const MAX_TENSORS: usize = 128;
/// Bounds the moves, row tables and LoDs that a template keeps.
const MAX_KEPT_BYTES: u64 = 16 << 10;

/// Learning reserves nothing, and each turn of a course builds a bounded amount.
const MAX_TURNS: usize = 6;

pub struct Template {
    pub label: OpLabel,
    /// What it needs beside its inputs.
    pub working_bytes: u64,
    pub inline_bytes: u64,
    /// Whether its job is sure to be left in the caller's lane.
    fits_lane: bool,
    reply_bytes: u64,
    names: Option<Arc<[String]>>,
    form: Form,
}

enum Form {
    /// An op that moves the caller's own bytes, and reads no integers.
    Bound(Bound<Tuning>),
    Unbound(Box<Lookups>),
}

/// A template with one call's inputs.
pub struct Filled<'a>(&'a Template, Filling<'a>);

enum Filling<'a> {
    Bound(&'a Bound<Tuning>, Inputs),
    Unbound(&'a Lookups, Found),
}

/// The positions of the integers that a template is made for.
fn pinned_inputs(work: &Work) -> Vec<usize> {
    let pinned = |(step, op): (usize, &Op)| match op {
        Op::GatherRows { .. } => None,
        _ => work.position(step, op.integer_input()?),
    };
    work.ops().enumerate().filter_map(pinned).collect()
}

impl Template {
    /// The positions of the inputs whose bytes [`Template::fill`] takes.
    pub fn open_inputs(Request { work, inputs, sharing, .. }: &Request) -> Vec<usize> {
        let mut closed = pinned_inputs(work);
        closed.extend(sharing.iter().flat_map(|sharing| &sharing.inputs).map(|(at, _)| at));
        // This bounds the search, and a request with more is refused a template anyway.
        let positions = 0..inputs.len().min(MAX_TENSORS);
        positions.filter(|at| inputs[*at].table.is_none() && !closed.contains(at)).collect()
    }

    /// Whether, with this much reserved beside the inputs, it waits for no memory and no worker.
    pub fn runs_at_once(&self, room_bytes: u64) -> bool {
        self.fits_lane && self.working_bytes <= room_bytes
    }

    /// `None` if a table or recipe that it names has changed, or a range of a region no longer fits.
    pub fn fill(&self, engine: &Engine, open: Inputs) -> Option<Filled<'_>> {
        let filling = match &self.form {
            Form::Bound(bound) => Filling::Bound(bound, open),
            Form::Unbound(lookups) => Filling::Unbound(lookups, lookups.find(engine, open)?),
        };
        Some(Filled(self, filling))
    }
}

fn kept_bytes(Stage { key, maps, outputs, computed, .. }: &Stage, inputs: &[Tensor]) -> u64 {
    let lod_bytes = |spec: &Spec| 8 * spec.lod().offset_count();
    key.heap_bytes()
        + maps.iter().map(RowMap::heap_bytes).sum::<u64>()
        + inputs.iter().map(|input| &input.spec).chain(outputs).map(lod_bytes).sum::<u64>()
        + computed.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>()
}

impl Engine {
    /// `None` unless the request is valid, and one job on the CPU whose primitive is cached.
    pub fn template(&self, request: &Request) -> Option<Template> {
        let Request { work, inputs, sharing, .. } = request;
        let suits = inputs.len() <= MAX_TENSORS
            && inputs.iter().all(|input| input.has_data())
            && self.route(request) == Ok(DeviceKind::Cpu);
        let trial = suits.then(|| lookups::trial(request))??;
        let mut course = Course::new(trial.clone(), DeviceKind::Cpu);
        let mut room_bytes = 0;
        let ready =
            (0..MAX_TURNS).find_map(|_| match course.advance(room_bytes, false, &self.pool) {
                Ok(Next::Room(bytes)) => (room_bytes = bytes, None).1,
                outcome => Some(outcome),
            });
        let Some(Ok(Next::Last(Ready { mut stage, label, reply_bytes, names, .. }))) = ready else {
            return None;
        };
        lookups::forget_gathers(&mut stage)?;
        let small = inputs.len() + stage.outputs.len() <= MAX_TENSORS
            && kept_bytes(&stage, inputs) <= MAX_KEPT_BYTES;
        let primitive = small.then(|| self.cpu.cached(&stage.key))??;
        let plain = matches!(work, Work::Op(op) if op.integer_input().is_none())
            && sharing.is_none()
            && inputs.iter().all(|input| input.table.is_none());
        let form = if plain {
            let Stage { maps, sources, outputs, computed, .. } = stage;
            Form::Bound(device::bind(maps, &sources, outputs, computed, &[], primitive).ok()?)
        } else {
            Form::Unbound(Box::new(Lookups::new(request, &trial, stage, primitive)?))
        };
        let copied_bytes = if sharing.is_some() { lookups::id_bytes(request)? } else { 0 };
        let working_bytes = room_bytes.saturating_add(copied_bytes);
        let inline_bytes = course.inline_bytes();
        let fits_lane = match &form {
            Form::Bound(bound) => Lane::takes(&self.cpu.backend, Cpu::cost_of(&bound.plan)),
            Form::Unbound(_) => false,
        };
        Some(Template { label, working_bytes, inline_bytes, fits_lane, reply_bytes, names, form })
    }

    /// As [`Engine::submit`]. The inputs' sizes are checked against the plan's.
    pub fn submit_filled(
        &self,
        Filled(template, filling): Filled<'_>,
        reservation: Reservation,
        shelf: Option<&Arc<Shelf>>,
        lane: &mut Lane,
        recipient: impl Recipient,
    ) {
        let mut pending = Pending {
            recipient,
            reservation,
            reply_bytes: template.reply_bytes,
            device: DeviceKind::Cpu,
            sharing: None,
            names: template.names.clone(),
            earlier: None,
            missing_ids: 0,
        };
        let allocate = |bytes| self.output_buffer(shelf, bytes);
        let work = match filling {
            Filling::Bound(bound, inputs) => bound.work(inputs, allocate),
            Filling::Unbound(lookups, Found { inputs, sharing }) => {
                pending.sharing = sharing;
                let bound = lookups.bind(inputs, pending.sharing.as_deref());
                bound.and_then(|(bound, sources, missing_ids)| {
                    pending.missing_ids = missing_ids;
                    bound.work(sources, allocate)
                })
            }
        };
        match work {
            Ok((work, outputs)) => {
                self.cpu.count_hit();
                let cost = self.cpu.backend.cost(&work);
                let running = Box::new(Running { pending, outputs, cache_hit: true });
                lane.add(&self.cpu, Job::new(work, template.label, running), cost);
            }
            Err(error) => pending.fail(error),
        }
    }
}
