//! Pooled lookups are fused, sized by what they read, and bounded.

use std::sync::Arc;

use super::{
    Config, DeviceKind, Engine, Next, Request,
    canaries::only_stage,
    prepare,
    program_tests::{compiled, concat, engine, program},
};
use crate::{
    backend::{
        Backend, Work,
        cpu::{Cpu, Tuning},
    },
    error::Reason,
    memory::Pool,
    op::{self, Missing, Op},
    plan::{Primitive, Share},
    selftest::{
        check,
        generate::{Generator, integers, one_level, request},
        reference,
    },
    tensor::{Dtype, Encoding, Lod, Tensor},
};

const GATHER: Op = Op::GatherRows(op::GatherRows { missing: Missing::Refuse });
const MEAN: Op =
    Op::SequencePool(op::SequencePool { pool: op::Pool::Mean, dtype: None, pad_value: 0.5 });
const SUM: Op = Op::EmbeddingBag(op::EmbeddingBag {
    pool: op::Pool::Sum,
    dtype: None,
    padding_id: None,
    missing: Missing::Refuse,
});

fn cast(dtype: Dtype) -> Op {
    Op::Cast(op::Cast { dtype })
}

fn reshape(shape: &[i64]) -> Op {
    Op::Reshape(op::Reshape { shape: shape.to_vec() })
}

/// Bags of these lengths, whose ids are all zero.
fn bags(lengths: &[i64]) -> Tensor {
    let mut ids = integers(Dtype::Int8, &vec![0; lengths.iter().sum::<i64>() as usize]);
    ids.spec.set_lod(one_level(lengths)).unwrap();
    ids
}

fn work(request: &Request) -> Work<Tuning> {
    let stage = only_stage(request).expect("it needs no temporary");
    let primitive = Primitive::new(stage.key.lower(), |pattern| Cpu::detect().tune(pattern));
    prepare(stage, Arc::new(primitive), |bytes| Pool::new(0).take(bytes)).unwrap().0
}

#[test]
fn an_input_layer_is_one_compiled_pass_for_every_batch_size() {
    let (engine, mut generator) = (engine(1 << 30), Generator::new(41));
    let tables = [
        generator.floats(Dtype::Float16, &[30, 20], Lod::NONE),
        generator.quantised(Encoding::Int4Rowwise, 30, 6),
        generator.quantised(Encoding::Int8Rowwise, 30, 9),
    ];
    let steps = [
        (SUM, "0 3", "halves"),
        (cast(Dtype::Float32), "halves", "a"),
        (SUM, "1 3", "b"),
        (GATHER, "2 3", "history"),
        (MEAN, "history", "c"),
        (reshape(&[-1, 1]), "4", "column"),
        (GATHER, "0 column", "nested"),
        (reshape(&[-1, 20]), "nested", "rows"),
        (cast(Dtype::Float32), "rows", "d"),
        (cast(Dtype::Float32), "5", "e"),
        (concat(1), "a b c d e", "joined"),
        (cast(Dtype::Bfloat16), "joined", "features"),
    ];
    let mut inputs = |batch: u64| {
        let own = [
            generator.bags(30, batch, 12),
            integers(Dtype::Int32, &vec![7; batch as usize]),
            generator.floats(Dtype::Float16, &[batch, 3], Lod::NONE),
        ];
        [&tables[..], &own].concat()
    };
    let sample = compiled(program(&inputs(50), &steps, "features")).expect("it is fused");
    for batch in 1..40 {
        let call = Request { inputs: inputs(batch), ..sample.clone() };
        assert_eq!(work(&call).plan().moved_bytes(), batch * (20 + 6 + 9 + 20 + 3) * 2);
        let response = engine.run_all(vec![call.clone()]).remove(0).unwrap();
        assert!(response.outputs[..] == reference::of(&call).unwrap());
        assert_eq!(response.stats.cache_hit, batch > 1);
    }
}

#[test]
fn a_pooled_row_that_is_repeated_is_pooled_once() {
    let table = Generator::new(42).floats(Dtype::Float32, &[1, 1000], Lod::NONE);
    let inputs = [table, bags(&[50_000]), integers(Dtype::Int32, &[1000])];
    let steps = [(SUM, "0 1", "user"), (Op::RepeatRows(op::RepeatRows), "user 2", "users")];
    // Pooled for each candidate, it would be past the bound on what bags read.
    let response = engine(1 << 30).run_all(vec![program(&inputs, &steps, "users")]).remove(0);
    assert_eq!(response.unwrap().outputs[0].spec.shape()[..], [1000, 1000]);
}

#[test]
fn a_heavy_job_with_a_small_output_is_cut_by_bags_and_a_huge_bag_by_columns() {
    let table = Generator::new(43).plain(Dtype::Float32, &[1, 256]);
    let lengths = [vec![100; 40], vec![5000], vec![10; 100]].concat();
    let work = work(&request(SUM, vec![table, bags(&lengths)]));
    assert!(work.plan().moved_bytes() < 200_000 && Cpu::detect().cost(&work) > 10_000_000);
    let parts = work.plan().parts(1 << 20);
    let (whole, shared): (Vec<_>, Vec<_>) = parts.iter().partition(|it| it.share == Share::WHOLE);
    let steps = Vec::from_iter(whole.iter().map(|part| part.steps.clone()));
    assert_eq!(steps, [0..10, 10..20, 20..30, 30..40, 41..134, 134..141]);
    assert!(shared.len() == 4 && shared.iter().all(|part| part.steps == (40..41)));
}

#[test]
fn the_row_tables_of_a_bag_are_reserved_before_they_are_built() {
    let (engine, mut generator) = (engine(1 << 30), Generator::new(44));
    let inputs = [
        generator.plain(Dtype::Float32, &[1, 1]),
        bags(&[1_000_000]),
        generator.plain(Dtype::Float32, &[1_000_000]),
    ];
    for (request, least) in [
        (request(SUM, inputs.to_vec()), 12_000_000),
        (program(&inputs, &[(SUM, "0 1 2", "a")], "a"), 12_000_000),
        (program(&inputs, &[(GATHER, "0 1", "a"), (MEAN, "a", "b")], "b"), 8_000_000),
    ] {
        let next = engine.planner(request.clone()).unwrap().advance(0, true, engine.pool());
        assert!(matches!(next, Ok(Next::Room(bytes)) if bytes >= least));
        let refusal = self::engine(4 << 20).run_all(vec![request]).remove(0).err().unwrap();
        assert_eq!(refusal.reason(), Reason::TooLarge);
    }
}

#[test]
fn bags_that_would_read_for_minutes_are_refused() {
    let table = Generator::new(45).plain(Dtype::Float32, &[1, 1 << 20]);
    let outcome =
        engine(1 << 30).run_all(vec![request(SUM, vec![table, bags(&[1 << 20])])]).remove(0);
    let refusal = outcome.err().unwrap();
    assert!(refusal.reason() == Reason::TooLarge && refusal.message().contains("its bags read"));
}

#[test]
fn a_long_check_of_integers_leaves_the_thread_that_others_wait_for() {
    let (engine, wide) = (engine(1 << 30), integers(Dtype::Int64, &vec![1; 1 << 20]));
    let mut planner = engine.planner(request(cast(Dtype::Int8), vec![wide])).unwrap();
    assert!(matches!(planner.advance(1 << 29, false, engine.pool()), Ok(Next::Slow)));
    assert!(matches!(planner.advance(1 << 29, true, engine.pool()), Ok(Next::Last(_))));
}

#[test]
fn a_quantised_table_is_refused_wherever_it_would_be_read_as_floats() {
    let mut generator = Generator::new(46);
    // Its rows are longer than the floats that they stand for, so no bounds check would notice.
    let inputs = [generator.quantised(Encoding::Int8Rowwise, 2, 2), bags(&[2])];
    let (table, ids) = (&inputs[0], &inputs[1]);
    for request in [
        request(concat(0), vec![table.clone()]),
        request(cast(Dtype::Float16), vec![table.clone()]),
        request(reshape(&[-1]), vec![table.clone()]),
        request(Op::RepeatRows(op::RepeatRows), inputs.to_vec()),
        request(SUM, vec![table.clone(), ids.clone(), table.clone()]),
        program(&inputs, &[(SUM, "0 1", "a")], "a 0"),
    ] {
        let refusal = engine(1 << 20).run_all(vec![request]).remove(0).err().unwrap();
        assert!(refusal.message().contains("is a quantised table"), "{refusal}");
    }
}

#[test]
fn a_bag_that_many_moves_pool_is_cut_by_moves() {
    let inputs = [Generator::new(47).floats(Dtype::Float32, &[1, 70], Lod::NONE), bags(&[2000])];
    for copies in [2, 3, 40] {
        let names = vec!["a"; copies].join(" ");
        let request = program(&inputs, &[(SUM, "0 1", "a"), (concat(1), &names, "b")], "b");
        assert_eq!(work(&request).plan().parts(100_000).len(), 2 * copies);
        for part_bytes in [100_000, 1_000_000] {
            let mut config = Config::unbounded(Some(DeviceKind::Cpu), 2);
            config.cpu.part_bytes = part_bytes;
            check(
                &Engine::start(&config).unwrap(),
                DeviceKind::Cpu,
                std::slice::from_ref(&request),
            )
            .unwrap();
        }
    }
}

#[test]
fn one_bag_that_no_threads_could_share_is_bounded() {
    let inputs = [Generator::new(48).plain(Dtype::Float16, &[1, 1]), bags(&[3, (1 << 22) + 1])];
    for request in [
        request(SUM, inputs.to_vec()),
        program(&inputs, &[(GATHER, "0 1", "a"), (MEAN, "a", "b")], "b"),
    ] {
        let refusal = engine(1 << 30).run_all(vec![request]).remove(0).err().unwrap();
        assert!(refusal.message().contains("a bag has 4194305 rows"), "{refusal}");
    }
}

#[test]
fn ids_that_are_reshaped_into_bags_may_be_none() {
    let table = Generator::new(49).plain(Dtype::Float32, &[1, 3]);
    for (lengths, rows) in [([2, 2], 2), ([0, 0], 0)] {
        let steps = [(reshape(&[-1, 2]), "1", "pairs"), (SUM, "0 pairs", "a")];
        let request = program(&[table.clone(), bags(&lengths)], &steps, "a");
        let response = engine(1 << 20).run_all(vec![request]).remove(0).unwrap();
        assert_eq!(response.outputs[0].spec.shape()[..], [rows, 3]);
    }
}
