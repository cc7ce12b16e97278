//! Programs give the same bytes fused as step by step, and are fused where they can be.

use std::sync::Arc;

use super::{Computation, Config, DeviceKind, Engine, Request, canaries::only_stage};
use crate::{
    error::Reason,
    op::{
        self, Compiled, Key, Meter, Missing, NamedStep, Op, PadValue, Pieces, Program, Steps,
        Truncate,
    },
    selftest::{
        generate::{Generator, integers, one_level, request},
        reference,
    },
    tensor::{Dtype, Layout, Lod, Tensor},
};

pub fn engine(memory_budget: u64) -> Engine {
    Engine::start(&Config { memory_budget, ..Config::unbounded(Some(DeviceKind::Cpu), 1) }).unwrap()
}

/// The inputs are named `0`, `1` and so on. A step is its op, its inputs and its outputs.
pub fn program(inputs: &[Tensor], steps: &[(Op, &str, &str)], outputs: &str) -> Request {
    let names = |list: &str| list.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let step = |(op, inputs, outputs): &(Op, &str, &str)| NamedStep {
        op: op.clone(),
        inputs: names(inputs),
        outputs: names(outputs),
    };
    let numbers: Vec<String> = (0..inputs.len()).map(|at| at.to_string()).collect();
    let program = Program::new(
        None,
        numbers.iter().map(String::as_str),
        steps.iter().map(step).collect(),
        names(outputs),
    );
    let work = Computation::in_order(program.unwrap(), inputs.len());
    Request { work, inputs: inputs.to_vec(), device: None, sharing: None }
}

pub fn concat(axis: i64) -> Op {
    Op::Concat(op::Concat { axis, output_layout: None })
}

const GATHER: Op = Op::GatherRows(op::GatherRows { missing: Missing::Zero });

#[test]
fn random_programs_give_the_same_bytes_fused_as_step_by_step() {
    let (engine, mut generator) = (engine(1 << 30), Generator::new(31));
    let run = |request: Request| {
        engine.run_all(vec![request]).remove(0).map(|response| response.outputs.into_vec())
    };
    let mut fused = 0;
    for round in 0..8000 {
        let whole = if round % 4 == 0 { generator.lookups() } else { generator.program() };
        let shapes = Vec::from_iter(whole.inputs.iter().map(|input| input.spec.shape()));
        let outputs = run(whole.clone())
            .unwrap_or_else(|cause| panic!("{cause}: {:?} of {shapes:?}", whole.work));
        let stepwise =
            reference::of_with(&whole, |op, inputs| run(request(op.clone(), inputs.to_vec())));
        assert!(
            outputs == stepwise.unwrap() && outputs == reference::of(&whole).unwrap(),
            "{:?}",
            whole.work
        );
        fused += usize::from(only_stage(&whole).is_some());
    }
    assert!((3000..7000).contains(&fused), "{fused} of the programs needed no temporary");
    assert_eq!(engine.budget().reserved(), 0);
}

/// The same program, compiled on the inputs that it has.
pub fn compiled(mut request: Request) -> Option<Request> {
    let Computation::Program { program, compiled, .. } = &mut request.work else { unreachable!() };
    let mut steps = Steps::new(Arc::clone(program), request.inputs.iter().cloned());
    let mut meter = Meter::default();
    meter.allow(1 << 30, true);
    steps.check(&mut meter).ok().filter(|&is_whole| is_whole)?;
    *compiled = Some(Arc::new(Compiled::new(&steps)?));
    Some(request)
}

/// Inputs of the same ranks, where one size has become another wherever it was a row count, or on any axis.
fn resized(inputs: &[Tensor], generator: &mut Generator) -> Vec<Tensor> {
    let dims: Vec<u64> = inputs.iter().flat_map(|input| input.spec.shape().to_vec()).collect();
    let rng = &mut generator.rng;
    let (old, new, axes) =
        (*rng.choice(&dims).unwrap(), rng.u64(..7).saturating_sub(2), rng.usize(1..4));
    let resize = |input @ Tensor { spec, data, .. }: &Tensor| {
        // A recipe is compiled anew for a table of another encoding.
        if spec.encoding().is_some() {
            return input.clone();
        }
        let mut dims = spec.shape().to_vec();
        dims.iter_mut().take(axes).filter(|dim| **dim == old).for_each(|dim| *dim = new);
        let lod = spec
            .lod()
            .levels()
            .first()
            .map_or(Lod::NONE, |_| one_level(&generator.partition(dims[0], 3)));
        let mut tensor = generator.tensor(spec.dtype(), &dims, spec.layout(), lod);
        if spec.dtype().is_integer() {
            let values = data.iter().copied().chain(std::iter::repeat(0));
            tensor.data = values.take(tensor.data.len()).collect();
        }
        tensor
    };
    inputs.iter().map(resize).collect()
}

#[test]
fn a_program_compiled_on_some_sizes_is_right_for_any_others() {
    let (engine, mut generator) = (engine(1 << 24), Generator::new(32));
    let run = |request: Request| {
        let outcome = engine.run_all(vec![request]).remove(0);
        outcome
            .map(|response| (response.outputs, response.stats.missing_ids))
            .map_err(|error| error.reason())
    };
    let fused = |request: &Request| match only_stage(request)?.key {
        Key::Fused(fused) => Some(fused),
        _ => None,
    };
    let (mut only_bound, mut with_no_bytes, mut fused_again) = (0, 0, 0);
    for round in 0..6000 {
        let plain = if round % 4 == 0 { generator.lookups() } else { generator.program() };
        let Some(sample) = compiled(plain.clone()) else { continue };
        let kept = fused(&sample).unwrap();
        for _ in 0..5 {
            let inputs = resized(&plain.inputs, &mut generator);
            let call = Request { inputs: inputs.clone(), ..sample.clone() };
            let outcome = run(call.clone());
            assert!(outcome == run(Request { inputs, ..plain.clone() }), "{:?}", plain.work);
            let Ok((outputs, _)) = outcome else { continue };
            assert!(outputs[..] == reference::of(&call).unwrap(), "{:?}", plain.work);
            if fused(&call).is_some_and(|used| Arc::ptr_eq(&used, &kept)) {
                only_bound += 1;
                with_no_bytes += usize::from(call.inputs[0].data.is_empty());
            } else {
                fused_again += 1;
            }
        }
    }
    assert!(
        only_bound > 2000 && with_no_bytes > 100 && fused_again > 100,
        "{only_bound} {with_no_bytes} {fused_again}"
    );
}

#[test]
fn a_fused_primitive_serves_every_row_count() {
    let (engine, mut generator) = (engine(1 << 30), Generator::new(0));
    let tables = [generator.plain(Dtype::Int16, &[50, 8]), generator.plain(Dtype::Int16, &[60, 3])];
    let pad = Op::SequencePad(op::SequencePad {
        length: Some(4),
        pad_value: PadValue::Integer(-1),
        truncate: Truncate::KeepLast,
    });
    for rows in 1..40 {
        let mut ids =
            integers(Dtype::Int64, &(0..rows).map(|row| row * 7 % 70).collect::<Vec<_>>());
        ids.spec
            .set_lod(one_level(&generator.partition(rows as u64, 1 + rows as usize % 5)))
            .unwrap();
        let steps = [
            (GATHER, "0 2", "a"),
            (GATHER, "1 2", "b"),
            (pad.clone(), "a", "c lengths"),
            (pad.clone(), "b", "d "),
            (concat(2), "c d", "e"),
            (Op::SequenceUnpad(op::SequenceUnpad), "e lengths", "f"),
        ];
        let request = program(&[tables[0].clone(), tables[1].clone(), ids], &steps, "e f lengths");
        let response = engine.run_all(vec![request.clone()]).remove(0).unwrap();
        assert!(
            only_stage(&request).is_some()
                && response.outputs[..] == reference::of(&request).unwrap()
        );
        assert!(response.stats.cache_hit || rows == 1, "{rows} rows missed the cache");
    }
}

#[test]
fn a_value_that_is_never_built_may_be_larger_than_the_budget() {
    let row = Generator::new(0).plain(Dtype::Int64, &[1, 100]);
    let inputs =
        [row.clone(), integers(Dtype::Int64, &[1 << 40]), integers(Dtype::Int64, &[(1 << 40) - 1])];
    let request = program(
        &inputs,
        &[(Op::RepeatRows(op::RepeatRows), "0 1", "vast"), (GATHER, "vast 2", "one")],
        "one",
    );
    assert_eq!(engine(1 << 20).run_all(vec![request]).remove(0).unwrap().outputs[0].data, row.data);
}

#[test]
fn programs_that_double_their_work_at_each_step_run_or_are_refused_but_never_swell() {
    let byte =
        Generator::new(0).tensor(Dtype::Uint8, &[1, 1], Layout::RowMajor, one_level(&[0, 1]));
    let names: Vec<(String, String)> =
        (0..60).map(|at| (format!("{at} {at}"), (at + 1).to_string())).collect();
    for (axis, count, fits) in [(1, 18, true), (0, 18, true), (1, 60, false), (0, 60, false)] {
        let steps: Vec<_> = names[..count]
            .iter()
            .map(|(inputs, output)| (concat(axis), &inputs[..], &output[..]))
            .collect();
        let request = program(std::slice::from_ref(&byte), &steps, &count.to_string());
        match engine(64 << 20).run_all(vec![request]).remove(0) {
            Ok(response) => {
                assert!(fits && response.outputs[0].data == vec![byte.data[0]; 1 << count])
            }
            Err(error) => assert!(!fits && error.reason() == Reason::TooLarge, "{error}"),
        }
    }
}

#[test]
fn an_output_of_many_pieces_that_is_named_again_and_again_is_refused_before_it_is_lowered() {
    let names: Vec<(String, String)> =
        (0..13).map(|at| (format!("{at} {at}"), (at + 1).to_string())).collect();
    let steps: Vec<_> =
        names.iter().map(|(inputs, output)| (concat(1), &inputs[..], &output[..])).collect();
    let request =
        program(&[Generator::new(0).plain(Dtype::Uint8, &[1, 1])], &steps, &["13"; 4096].join(" "));
    let engine = engine(64 << 20);
    let next = engine.planner(request).unwrap().advance(64 << 20, true, engine.pool());
    assert!(
        matches!(next, Ok(super::Next::Room(bytes)) if bytes == bytes.clamp(4096 * 8192 * 384, 14 << 30))
    );
}

#[test]
fn a_temporary_is_freed_once_nothing_needs_it() {
    let image = Generator::new(0).plain(Dtype::Uint8, &[1, 16, 256, 256]);
    let names: Vec<(String, String)> =
        (0..40).map(|at| (at.to_string(), (at + 1).to_string())).collect();
    let reorder = |at: usize| {
        Op::Concat(op::Concat { axis: 0, output_layout: Some(Layout::ALL[(at + 1) % 4]) })
    };
    let steps: Vec<_> = names
        .iter()
        .enumerate()
        .map(|(at, names)| (reorder(at), &names.0[..], &names.1[..]))
        .collect();
    let request = program(std::slice::from_ref(&image), &steps, "40");
    assert!(engine(4 << 20).run_all(vec![request]).remove(0).unwrap().outputs[0] == image);
}

#[test]
fn a_late_mistake_is_found_before_any_step_runs_and_names_its_step() {
    let inputs = [Generator::new(0).plain(Dtype::Uint8, &[1, 2, 3, 4])];
    let reorder = Op::Concat(op::Concat { axis: 0, output_layout: Some(Layout::Nhwc) });
    let halves = Op::Split(op::Split { axis: 2, pieces: Pieces::Parts(2), skip: vec![] });
    let request = program(&inputs, &[(reorder, "0", "a"), (halves, "a", "b c")], "b");
    let engine = engine(1 << 20);
    let error =
        engine.planner(request).unwrap().advance(1 << 20, true, engine.pool()).err().unwrap();
    assert!(
        error.message().starts_with("program: step 1 (\"b\"): split: input 0 has shape"),
        "{error}"
    );
}
