//! Runs the unsafe CPU routines with canaries on both sides of every output.
//!
//! Each input is an allocation of exactly its size, so under valgrind a read past either end, which
//! no canary can show, is an error too. `.ci/run` does that.

use std::sync::Arc;

use bytes::Bytes;

use super::{Request, lone_stage};
use crate::{
    backend::{
        Backend, Target, Task, Work, Worker,
        cpu::{Cpu, Family, Isa},
    },
    memory::Pool,
    op::{self, Op, Pieces, Stage},
    plan::{Plan, Primitive},
    selftest::{
        generate::{Generator, request},
        reference,
    },
    tensor::{Dtype, Layout, Lod},
};

const CANARY: u8 = 0xc5;

/// The stage that gives a request's outputs, unless it needs a temporary first.
pub fn only_stage(request: &Request) -> Option<Stage> {
    lone_stage(request.clone(), &Pool::new(0)).unwrap()
}

fn run_between_canaries(mut cpu: Cpu, request: &Request, rng: &mut fastrand::Rng) {
    let Some(Stage { key, maps, sources, computed, .. }) = only_stage(request) else { return };
    let results = reference::of(request).unwrap();
    let (mut expected, mut targets, mut slots) = (Vec::new(), Vec::new(), Vec::new());
    for (_, result) in
        results.iter().enumerate().filter(|(at, _)| computed.iter().all(|each| each.0 != *at))
    {
        // Outputs in shared memory can start anywhere, and some routines take only aligned ones.
        let start = expected.len() + rng.usize(64..128);
        expected.resize(if rng.bool() { start } else { start.next_multiple_of(64) }, CANARY);
        targets.push(Target::Buffer(expected.len() as u64));
        slots.push(result.data.len() as u64);
        expected.extend_from_slice(&result.data);
    }
    // From this size a buffer starts on a page, so that an aligned offset is an aligned address.
    expected.resize((expected.len() + 128).max(64 << 10), CANARY);
    let primitive = Arc::new(Primitive::new(key.lower(), |pattern| cpu.tune(pattern)));
    let sizes = sources.iter().map(|source| source.len() as u64).collect();
    let plan = Plan::bind(primitive, maps, sizes, slots.into()).unwrap();
    let parts =
        if rng.bool() { vec![plan.whole()] } else { plan.parts(plan.moved_bytes() / 3 + 1) };
    let mut buffer = Pool::new(0).take(expected.len()).unwrap();
    buffer.fill(CANARY);
    let inputs = sources.iter().map(|source| Bytes::from(Box::<[u8]>::from(&source[..]))).collect();
    let work = Work::new(Arc::new(plan), inputs, buffer, targets.into()).unwrap();
    for part in parts {
        cpu.run(&mut [Task { part, ..Task::whole(&work) }]).unwrap();
    }
    assert!(work.into_output()[..] == expected, "{:?}", request.work);
}

fn tuned_for(family: Family, streaming_bytes: u64) -> Cpu {
    let mut cpu = Cpu { streaming_bytes, ..Cpu::detect() };
    cpu.isa.family = family;
    cpu
}

#[test]
fn every_routine_keeps_within_its_buffers() {
    let detected = Cpu::detect();
    let mut generator = Generator::new(21);
    let streaming = Family::ALL.map(|family| tuned_for(family, 0));
    for cpu in streaming.into_iter().chain([detected, Cpu { isa: Isa::PORTABLE, ..detected }]) {
        for request in generator.every_op(40) {
            run_between_canaries(cpu, &request, &mut generator.rng);
        }
    }
}

#[test]
fn every_cut_of_a_short_row_keeps_within_its_buffers() {
    let mut generator = Generator::new(22);
    // The highest bit of a cut is the row's last byte, and each set bit ends a column.
    for cut in 1..512u32 {
        let ends: Vec<u64> = (0..9).filter(|bit| cut >> bit & 1 == 1).map(|bit| bit + 1).collect();
        let starts = [0].iter().chain(&ends);
        let widths: Vec<u64> = ends.iter().zip(starts).map(|(end, start)| end - start).collect();
        let rows = [31, 32, 33, 63, 100, 513, 550][cut as usize % 7];
        let mut bytes =
            |width| generator.tensor(Dtype::Uint8, &[rows, width], Layout::RowMajor, Lod::NONE);
        let pieces = Pieces::Sections(widths.iter().map(|&width| width as i64).collect());
        let whole = vec![bytes(widths.iter().sum())];
        let split = request(Op::Split(op::Split { axis: 1, pieces, skip: Vec::new() }), whole);
        let columns = widths.into_iter().map(bytes).collect();
        for each in
            [split, request(Op::Concat(op::Concat { axis: 1, output_layout: None }), columns)]
        {
            run_between_canaries(Cpu::detect(), &each, &mut generator.rng);
        }
    }
}

#[test]
fn blocks_of_channels_keep_within_their_buffers() {
    let mut generator = Generator::new(23);
    let layouts = [Layout::RowMajor, Layout::Nhwc, Layout::Nchw8c, Layout::Nchw16c];
    for dtype in [Dtype::Int8, Dtype::Float16, Dtype::Float32, Dtype::Float64] {
        // Few blocks and many, with a part of one left over, and an odd number of pixels.
        for dims in [[2, 16, 3, 7], [1, 48, 5, 7], [1, 44, 4, 8], [1, 272, 3, 7], [2, 32, 33, 33]] {
            for (from, to) in layouts.iter().flat_map(|&from| layouts.map(|to| (from, to))) {
                let input = generator.tensor(dtype, &dims, from, Lod::NONE);
                let change = request(
                    Op::Concat(op::Concat { axis: 0, output_layout: Some(to) }),
                    vec![input],
                );
                // Outputs are aligned by chance, so streaming gets two.
                for streaming_bytes in [u64::MAX, 0, 0] {
                    let cpu = tuned_for(Family::SapphireRapids, streaming_bytes);
                    run_between_canaries(cpu, &change, &mut generator.rng);
                }
            }
        }
    }
}

#[test]
fn a_part_of_a_block_is_padded_with_zeros_within_its_buffers() {
    let mut generator = Generator::new(24);
    let portable = Cpu { isa: Isa::PORTABLE, ..Cpu::detect() };
    for dtype in [Dtype::Int8, Dtype::Float16, Dtype::Float32, Dtype::Float64] {
        for (layout, channels) in (1..20).flat_map(|n| [(Layout::Nchw8c, n), (Layout::Nchw16c, n)])
        {
            // Too few pixels for a tile, one tile, and enough for shares of which the last is short.
            let [batch, height, width] =
                [[2, 3, 5], [2, 4, 8], [1, 7, 19], [2, 5, 41]][generator.rng.usize(..4)];
            let input = generator.plain(dtype, &[batch, channels, height, width]);
            let axis = generator.rng.i64(0..4);
            let inputs = vec![input; generator.rng.usize(1..3)];
            let change =
                request(Op::Concat(op::Concat { axis, output_layout: Some(layout) }), inputs);
            for cpu in [portable, tuned_for(Family::Other, u64::MAX), tuned_for(Family::Other, 0)] {
                run_between_canaries(cpu, &change, &mut generator.rng);
            }
        }
    }
}

#[test]
fn streamed_tiles_keep_within_their_buffers() {
    let (mut generator, cpu) = (Generator::new(25), tuned_for(Family::SapphireRapids, 0));
    // Lanes of an odd number of lines, and lane counts that leave a part of a group.
    for dims in [[4, 13, 16, 21], [1, 50, 16, 23], [6, 208, 3, 7], [1, 96, 27, 27], [40, 16, 7, 8]]
    {
        for dtype in [Dtype::Int8, Dtype::Float16, Dtype::Float32, Dtype::Float64] {
            for (from, to) in [(Layout::Nhwc, Layout::RowMajor), (Layout::RowMajor, Layout::Nhwc)] {
                let input = generator.tensor(dtype, &dims, from, Lod::NONE);
                let change = request(
                    Op::Concat(op::Concat { axis: 0, output_layout: Some(to) }),
                    vec![input],
                );
                (0..4).for_each(|_| run_between_canaries(cpu, &change, &mut generator.rng));
            }
        }
    }
}

#[test]
fn many_columns_keep_within_their_buffers() {
    let mut generator = Generator::new(26);
    for (widest, rows) in [20, 300, 1500]
        .into_iter()
        .flat_map(|n| [2, 4, 7, 15, 16, 17, 33, 70].map(|rows| (n, rows)))
    {
        let column = |at| {
            // The narrowest decides how many rows can be copied in whole blocks.
            let width = generator.rng.u64(1..if at == 29 { 4 } else { widest });
            generator.plain(Dtype::Uint8, &[rows, width])
        };
        let join = request(
            Op::Concat(op::Concat { axis: 1, output_layout: None }),
            (0..30).map(column).collect(),
        );
        for family in Family::ALL {
            run_between_canaries(tuned_for(family, u64::MAX), &join, &mut generator.rng);
        }
    }
}

#[test]
fn bags_and_casts_of_every_width_keep_within_their_buffers() {
    let (mut generator, detected) = (Generator::new(28), Cpu::detect());
    // Every count of vectors that is kept in registers, and rows of several blocks.
    for columns in (1..150).chain([513, 1030, 2100]) {
        for isa in [detected.isa, detected.isa.without_avx512(), Isa::PORTABLE] {
            let (table, (bag, ids)) = (generator.table(5, columns), generator.bag_of(5, 12));
            let mut requests = vec![request(bag, [vec![table.clone()], ids].concat())];
            requests.push(match table.spec.encoding() {
                None => request(Op::Cast(op::Cast { dtype: Dtype::Float64 }), vec![table]),
                Some(_) => {
                    let gather = Op::GatherRows(op::GatherRows { missing: op::Missing::Zero });
                    request(gather, vec![table, generator.ids(&[4, -1, 0])])
                }
            });
            for each in &requests {
                run_between_canaries(Cpu { isa, ..detected }, each, &mut generator.rng);
            }
        }
    }
}

#[test]
fn large_splits_into_narrow_columns_keep_within_their_buffers() {
    let (mut generator, cpu) = (Generator::new(27), tuned_for(Family::SapphireRapids, u64::MAX));
    // A third of each is still large enough for its lanes to be prefetched.
    for (dtype, rows, columns) in [
        (Dtype::Uint8, 40_001, 41),
        (Dtype::Float16, 6007, 133),
        (Dtype::Float32, 80_021, 5),
        (Dtype::Int64, 100_003, 2),
    ] {
        let split = Op::Split(op::Split {
            axis: 1,
            pieces: Pieces::Sections(vec![1; columns]),
            skip: vec![],
        });
        let whole = generator.plain(dtype, &[rows, columns as u64]);
        run_between_canaries(cpu, &request(split, vec![whole]), &mut generator.rng);
    }
}
