//! The primitive cache, as `Stats` and the metrics show it.

use fastrand::Rng;

use crate::{
    calls::*,
    proto::{op::Kind, *},
    server::Server,
};

async fn assert_hits(requests: impl Iterator<Item = RunRequest>) {
    let server = Server::start(&[]);
    let responses = pipeline(&server.client().await, requests).await;
    let hits = responses.iter().filter(|response| response.stats.unwrap().cache_hit).count();
    eprintln!("{hits} hits in {} requests", responses.len());
    assert!(hits * 100 >= responses.len() * 99);
    assert_eq!(server.metric("primitive_cache_hits_total{device=\"cpu\"}"), hits as f64);
}

#[tokio::test]
async fn twenty_schemas_hit_at_any_batch_size() {
    let mut rng = Rng::with_seed(1);
    assert_hits((0..4000).map(|turn| {
        let (schema, rows) = (turn % 20, rng.usize(1..=512));
        match schema % 4 {
            0 => concat(0, vec![random(&[rows, schema]), random(&[rng.usize(1..=512), schema])]),
            1 => request(
                Kind::Split(Split { sections: vec![rows as i64 / 3, -1], ..Default::default() }),
                vec![random(&[rows, schema])],
            ),
            _ => columns(rows, &[schema, 3, 1]).0,
        }
    }))
    .await;
}

#[tokio::test]
async fn ragged_requests_hit_whatever_their_lengths_and_indices() {
    let mut rng = Rng::with_seed(2);
    assert_hits((0..2700).map(|turn| {
        let lengths: Vec<i64> = (0..rng.usize(1..40)).map(|_| rng.i64(0..20)).collect();
        let (count, rows) = (lengths.len(), lengths.iter().sum::<i64>() as usize);
        let lod = vec![LodLevel { lengths: lengths.clone(), offsets: vec![] }];
        let ragged = Tensor { lod: lod.clone(), ..random(&[rows, 8]) };
        let places: Vec<i64> = (0..count as i64).map(|at| 2 * at + rng.i64(0..2)).collect();
        let (kind, inputs) = match turn % 9 {
            0 => (
                Kind::GatherRows(GatherRows::default()),
                vec![random(&[20 + count, 8]), int64s(&lengths)],
            ),
            1 => (
                Kind::ScatterRows(ScatterRows { rows: rng.i64(80..900) }),
                vec![random(&[count, 8]), int64s(&places)],
            ),
            2 => (Kind::RepeatRows(RepeatRows {}), vec![random(&[count, 8]), int64s(&lengths)]),
            3 => (Kind::SequenceToBatch(SequenceToBatch::default()), vec![ragged]),
            4 => (
                Kind::BatchToSequence(BatchToSequence { lod, reverse: false }),
                vec![random(&[rows, 8])],
            ),
            5 => (Kind::SequenceConcat(SequenceConcat {}), vec![ragged; 2]),
            6 => (Kind::SequencePad(SequencePad::default()), vec![ragged]),
            7 => (Kind::Stack(Stack { axis: 0 }), vec![ragged; 2]),
            _ => (
                Kind::SequenceUnpad(SequenceUnpad {}),
                vec![random(&[count, rng.usize(20..60), 8]), int64s(&lengths)],
            ),
        };
        request(kind, inputs)
    }))
    .await;
}

#[tokio::test]
async fn a_hundred_thousand_shapes_leave_the_cache_at_its_bound_and_memory_level() {
    let server = Server::start(&[]);
    let (client, mut resident) = (server.client().await, Vec::new());
    for round in 0..10 {
        let shapes = (round * 10_000..(round + 1) * 10_000)
            .map(|at| columns(1, &[1 + at % 50, 1 + at / 50 % 50, 1 + at / 2500]).0);
        pipeline(&client, shapes).await;
        resident.push(server.resident_bytes());
    }
    let metric = |name: &str| server.metric(&format!("primitive_cache_{name}{{device=\"cpu\"}}"));
    assert_eq!(
        ["entries", "misses_total", "evictions_total"].map(metric),
        [1024.0, 100_000.0, 98_976.0]
    );
    // Keeping the last 80,000 primitives would take over 60 MiB.
    assert!(resident[9] < resident[1] + 16 * MIB as u64, "{resident:?}");
}

#[tokio::test]
async fn a_cache_of_no_entries_never_hits() {
    let server = Server::start(&["--cache-entries", "0"]);
    let responses = pipeline(&server.client().await, vec![columns(2, &[1, 2]).0; 3]).await;
    assert!(responses.iter().all(|response| !response.stats.unwrap().cache_hit));
}

#[tokio::test]
async fn large_keys_count_against_the_caches_bytes() {
    let server = Server::start(&["--cache-entries", "100000"]);
    let split = Split { axis: 1, parts: 4096, skip: (1..4096).collect(), ..Default::default() };
    let requests =
        (1..1300).map(|width| request(Kind::Split(split.clone()), vec![random(&[1, 0, width])]));
    pipeline(&server.client().await, requests).await;
    // Each key holds 4,096 pieces of 16 bytes, and the cache 64 MiB.
    let entries = server.metric("primitive_cache_entries{device=\"cpu\"}");
    assert!((512.0..=1024.0).contains(&entries), "{entries}");
}
