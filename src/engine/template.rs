//! A request that is checked and bound once, and then run on any bytes of the same sizes.

use super::{
    DeviceKind, Engine, Lane, Next, Outputs, Recipient, Request, Work, device,
    reply::{Pending, Running},
};
use crate::{
    backend::{self, Backend, Inputs, Targets, cpu::Tuning},
    memory::Reservation,
    metrics::OpLabel,
    op::Stage,
    plan::Plan,
    scheduler::Job,
};

const MAX_TENSORS: usize = 128;
/// Bounds the row tables and LoDs that a template keeps.
const MAX_TABLE_BYTES: u64 = 8 << 10;

pub struct Template {
    pub label: OpLabel,
    /// What it needs beside its inputs.
    pub working_bytes: u64,
    pub inline_bytes: u64,
    reply_bytes: u64,
    plan: Plan<Tuning>,
    targets: Targets,
    outputs: Outputs,
}

impl Engine {
    /// `None` unless the request is one CPU op on its own bytes, whose plan reads none of their values.
    pub fn template(&self, request: &Request) -> Option<Template> {
        let Request { work: Work::Op(op), inputs, sharing: None, .. } = request else {
            return None;
        };
        let plain = op.integer_input().is_none()
            && inputs.iter().all(|input| input.table.is_none() && input.has_data())
            && self.route(request) == Ok(DeviceKind::Cpu);
        let outline = plain.then(|| op.check(inputs).ok())??;
        let small = inputs.len() + outline.outputs.len() <= MAX_TENSORS
            && outline.binding_bytes() <= MAX_TABLE_BYTES;
        let primitive = small.then(|| self.cpu.cached(&outline.key))??;
        let mut course = self.course(request.clone()).ok()?;
        let Ok(Next::Room(working_bytes)) = course.advance(0, false, &self.pool) else {
            return None;
        };
        let Ok(Next::Last(ready)) = course.advance(working_bytes, false, &self.pool) else {
            return None;
        };
        let Stage { maps, sources, outputs, computed, .. } = ready.stage;
        let bound = computed
            .is_empty()
            .then(|| device::bind(maps, &sources, outputs, computed, &[], primitive).ok())??;
        Some(Template {
            label: ready.label,
            working_bytes,
            inline_bytes: course.inline_bytes(),
            reply_bytes: ready.reply_bytes,
            plan: bound.plan,
            targets: bound.targets,
            outputs: bound.outputs,
        })
    }

    /// As [`Engine::submit`]. The inputs' sizes are checked against the plan's.
    pub fn submit_like(
        &self,
        template: &Template,
        inputs: Inputs,
        reservation: Reservation,
        lane: &mut Lane,
        recipient: impl Recipient,
    ) {
        let Template { label, reply_bytes, plan, targets, outputs, .. } = template;
        let (device, reply_bytes) = (DeviceKind::Cpu, *reply_bytes);
        let pending = Pending {
            recipient,
            reservation,
            reply_bytes,
            device,
            sharing: None,
            names: None,
            earlier: None,
        };
        let buffer = self.pool.take(plan.buffer_bytes() as usize);
        match buffer
            .and_then(|buffer| backend::Work::new(plan.clone(), inputs, buffer, targets.clone()))
        {
            Ok(work) => {
                self.cpu.count_hit();
                let (cost, running) = (
                    self.cpu.backend.cost(&work),
                    Running { pending, outputs: outputs.clone(), cache_hit: true },
                );
                lane.add(&self.cpu, Job::new(work, *label, Box::new(running)), cost);
            }
            Err(error) => pending.fail(error),
        }
    }
}
