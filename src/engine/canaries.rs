//! Runs the unsafe CPU routines with canaries on both sides of every output.
//!
//! Each input is an allocation of exactly its size, so under valgrind a read past either end, which
//! no canary can show, is an error too. `.ci/run` does that.

use std::sync::Arc;

use bytes::Bytes;

use super::{Course, DeviceKind, Next, Request};
use crate::{
    backend::{
        Backend, Target, Task, Work, Worker,
        cpu::{Cpu, Isa},
    },
    memory::Pool,
    op::Stage,
    plan::{Plan, Primitive},
    selftest::{generate::Generator, reference},
};

const CANARY: u8 = 0xc5;

/// The stage that gives a request's outputs, unless it needs a temporary first.
pub fn only_stage(request: &Request) -> Option<Stage> {
    let mut course = Course::new(request.clone(), DeviceKind::Cpu);
    match course.advance(u64::MAX / 2, true, &Pool::new(0)).unwrap() {
        Next::Last(ready) => Some(ready.stage),
        _ => None,
    }
}

fn run_between_canaries(mut cpu: Cpu, request: &Request, rng: &mut fastrand::Rng) {
    let Some(Stage { key, maps, sources, computed, .. }) = only_stage(request) else { return };
    let results = reference::of(request).unwrap();
    let (mut expected, mut targets, mut slots) = (Vec::new(), Vec::new(), Vec::new());
    for (_, result) in
        results.iter().enumerate().filter(|(at, _)| computed.iter().all(|each| each.0 != *at))
    {
        // Outputs in shared memory can start anywhere.
        expected.resize(expected.len() + rng.usize(64..128), CANARY);
        targets.push(Target::Buffer(expected.len() as u64));
        slots.push(result.data.len() as u64);
        expected.extend_from_slice(&result.data);
    }
    expected.resize(expected.len() + 128, CANARY);
    let primitive = Arc::new(Primitive::new(key.lower(), |pattern| cpu.tune(pattern)));
    let sizes = sources.iter().map(|source| source.len() as u64).collect();
    let plan = Plan::bind(primitive, maps, sizes, slots.into()).unwrap();
    let parts =
        if rng.bool() { vec![plan.whole()] } else { plan.parts(plan.moved_bytes() / 3 + 1) };
    let mut buffer = Pool::new(0).take(expected.len()).unwrap();
    buffer.fill(CANARY);
    let inputs = sources.iter().map(|source| Bytes::from(Box::<[u8]>::from(&source[..]))).collect();
    let work = Work::new(plan, inputs, buffer, targets.into()).unwrap();
    for part in parts {
        cpu.run(&mut [Task { part, ..Task::whole(&work) }]).unwrap();
    }
    assert!(work.into_output()[..] == expected, "{:?}", request.work);
}

#[test]
fn every_routine_keeps_within_its_buffers() {
    let detected = Cpu::detect();
    let mut generator = Generator::new(21);
    for cpu in
        [detected, Cpu { streaming_bytes: 0, ..detected }, Cpu { isa: Isa::PORTABLE, ..detected }]
    {
        for request in generator.every_op(40) {
            run_between_canaries(cpu, &request, &mut generator.rng);
        }
    }
}
