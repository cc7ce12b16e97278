//! A template gives what the request itself would, whatever bytes and ids it is filled with.

use tokio::sync::oneshot;

use super::*;
use crate::{
    engine::{Config, Response},
    error::Result,
    selftest::generate::Generator,
};

/// The same request with other bytes in its open inputs. Some ids are past any row.
fn varied(request: &Request, rng: &mut fastrand::Rng) -> Request {
    let (mut varied, ids) = (request.clone(), request.work.integer_inputs());
    for at in Template::open_inputs(request) {
        let input = &mut varied.inputs[at];
        let (width, end) = (input.spec.dtype().bytes() as usize, rng.u8(1..8));
        let byte = |offset: usize| match ids.contains(&at) {
            true if offset.is_multiple_of(width) => rng.u8(..end),
            true => 0,
            false => rng.u8(..),
        };
        input.data = (0..input.data.len()).map(byte).collect();
    }
    varied
}

fn run_filled(engine: &Engine, template: &Template, request: &Request) -> Result<Response> {
    let open = Template::open_inputs(request).into_iter().map(|at| request.inputs[at].data.clone());
    let filled = template.fill(engine, open.collect()).unwrap();
    let (mut lane, (sender, receiver)) = (Lane::default(), oneshot::channel());
    engine.submit_filled(filled, engine.budget.reservation(), None, &mut lane, sender);
    engine.run_lane(&mut lane);
    receiver.blocking_recv().unwrap()
}

#[test]
fn filled_templates_give_the_results_and_errors_of_their_requests() {
    let engine = Engine::start(&Config::unbounded(Some(DeviceKind::Cpu), 1)).unwrap();
    let mut generator = Generator::new(8);
    let run = |request: &Request| engine.run_all(vec![request.clone()]).remove(0);
    let (mut templates, mut gathering_programs, mut refusals) = (0, 0, 0);
    let mut requests = generator.every_op(100);
    requests.extend((0..8000).map(|_| generator.program()));
    for first in requests {
        run(&first).unwrap();
        let Some(template) = engine.template(&first) else { continue };
        templates += 1;
        let gathers = first.work.ops().any(|op| matches!(op, Op::GatherRows { .. }));
        gathering_programs += usize::from(gathers && first.work.ops().count() > 1);
        for _ in 0..2 {
            let next = varied(&first, &mut generator.rng);
            let [filled, expected] =
                [run_filled(&engine, &template, &next), run(&next)].map(|outcome| {
                    outcome.map(|response| {
                        (response.outputs, response.names, response.stats.missing_ids)
                    })
                });
            assert!(filled == expected, "{:?}", first.work);
            refusals += usize::from(filled.is_err());
        }
    }
    assert!(templates > 3000 && gathering_programs > 50 && refusals > 50);
}

#[test]
fn a_template_runs_at_once_only_in_the_lane_and_within_its_room() {
    let mut config = Config::unbounded(Some(DeviceKind::Cpu), 1);
    config.cpu.part_bytes = 1000;
    let (engine, mut seen) = (Engine::start(&config).unwrap(), [0; 2]);
    for request in Generator::new(9).every_op(50) {
        engine.run_all(vec![request.clone()]).remove(0).unwrap();
        let Some(template) = engine.template(&request) else { continue };
        let Form::Bound(_) = template.form else { continue };
        let open = request.inputs.iter().map(|input| input.data.clone()).collect();
        let (mut lane, (sender, _receiver)) = (Lane::default(), oneshot::channel());
        let filled = template.fill(&engine, open).unwrap();
        engine.submit_filled(filled, engine.budget.reservation(), None, &mut lane, sender);
        assert_eq!(template.runs_at_once(template.working_bytes), !lane.is_empty());
        assert!(!template.runs_at_once(template.working_bytes - 1));
        seen[usize::from(lane.is_empty())] += 1;
    }
    assert!(seen.iter().all(|&count| count > 10), "{seen:?}");
}
