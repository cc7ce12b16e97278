//! Requests that repeat. A plain op's is remembered, and no other ever is.

use tonic::Code;

use crate::{
    calls::*,
    catalog::{VERSION_1, first_output, gather, npy, recipe, with_recipe},
    proto::{op::Kind, *},
    raw::assert_refusal,
    server::{Server, eventually},
};

const TURNS: u8 = 100;
const REMEMBERED: &str = "remembered_requests_total";

fn ranking(turn: u8, ids: [i64; 2]) -> RunRequest {
    let user = tensor(Dtype::Uint8, &[1, 2], vec![turn, 1]);
    recipe("r", vec![user, int64s(&ids), tensor(Dtype::Uint8, &[2, 1], vec![2, turn])])
}

#[tokio::test]
async fn a_repeated_recipe_takes_new_ids_and_follows_its_files() {
    let folder = with_recipe(VERSION_1);
    let (server, client) = folder.serve(&[]).await;
    let (mut call, mut id) = (Call::open(&client).await, 0);
    let mut gives = async |rows: [u8; 3]| {
        let mut right = true;
        for turn in 0..TURNS {
            let ids = [turn % 3, turn % 2].map(usize::from);
            let request = ranking(turn, ids.map(|id| id as i64));
            let expected = [turn, 1, rows[ids[0]], 2, turn, 1, rows[ids[1]], turn];
            id += 1;
            call.run(id, request.clone());
            let streamed = data(&call.outcome(id).await.unwrap().outputs[0]);
            right &= streamed == expected[..];
            right &= first_output(&client, request).await.unwrap() == expected;
        }
        right
    };
    assert!(gives([10, 11, 0]).await);
    assert_eq!(server.metric(r#"missing_ids_total{table="t"}"#), 66.0);

    folder.put("t.npy", npy("|u1", &[2, 1], &[20, 21]));
    eventually("new rows were served", async || gives([20, 21, 0]).await).await;
    folder.put("t.npy", npy("|u1", &[3, 1], &[30, 31, 32]));
    eventually("more rows were served", async || gives([30, 31, 32]).await).await;
    server.reaches("table_bytes", |bytes| bytes == 3.0).await;

    folder.put("r.toml", VERSION_1.replace("missing = \"zero\"", ""));
    let refusal = async || first_output(&client, ranking(0, [0, 3])).await.err();
    eventually("the new recipe was served", async || refusal().await.is_some()).await;
    let words = refusal().await.unwrap().message().to_owned();
    assert!(gives([30, 31, 32]).await);
    assert_refusal(&refusal().await.unwrap(), Code::InvalidArgument, "INDEX_OUT_OF_RANGE", &words);
    assert_eq!(server.metric(REMEMBERED), 0.0);
    server.all_memory_returns().await;
}

#[tokio::test]
async fn a_request_with_two_faults_is_always_refused_for_the_same_one() {
    let folder = with_recipe(&VERSION_1.replace("missing = \"zero\"", ""));
    folder.put("t.npy", npy("|u1", &[2, 1 << 20], &vec![0; 2 << 20]));
    let limits = ["--max-message-size", "2MiB", "--memory-budget", "16MiB"];
    let (_server, client) = folder.serve(&limits).await;
    let of = |ids: &[i64]| {
        let (user, cross) = (vec![0; 2], vec![0; ids.len()]);
        let cross = tensor(Dtype::Uint8, &[ids.len(), 1], cross);
        recipe("r", vec![tensor(Dtype::Uint8, &[1, 2], user), int64s(ids), cross])
    };
    first_output(&client, of(&[0])).await.unwrap();
    let mut call = Call::open(&client).await;
    for id in 0..u64::from(TURNS) {
        call.run(id, of(&[9; 20]));
        assert_eq!(call.outcome(id).await.unwrap_err().code, Code::InvalidArgument as i32);
        let unary = first_output(&client, of(&[9; 20])).await;
        assert_eq!(unary.unwrap_err().code(), Code::InvalidArgument);
    }
}

#[tokio::test]
async fn a_repeated_gather_looks_up_keys_and_counts_each_missing_id_once() {
    let folder = with_recipe(VERSION_1);
    folder.put("item.npy", npy("|u1", &[2, 1], &[5, 6]));
    folder.put("item.keys.npy", npy("<i8", &[2], &data(&int64s(&[70, -1]))));
    let (server, client) = folder.serve(&[]).await;
    for turn in 0..usize::from(TURNS) {
        let (key, row) = [(70, 5), (-1, 6)][turn % 2];
        let found = first_output(&client, gather("item", &[0, key], Missing::Zero)).await;
        assert_eq!(found.unwrap(), [0, row]);
    }
    assert_eq!(server.metric(r#"missing_ids_total{table="item"}"#), f64::from(TURNS));
    assert_eq!(server.metric(REMEMBERED), 0.0);
}

#[tokio::test]
async fn repeated_counts_are_never_taken_for_others() {
    let server = Server::start(&[]);
    let client = server.client().await;
    for turn in 0..TURNS {
        let first = usize::from(turn % 3);
        let rows = tensor(Dtype::Uint8, &[2], vec![turn, 255]);
        let counts = int64s(&[first as i64, 2 - first as i64]);
        let repeat = request(Kind::RepeatRows(RepeatRows {}), vec![rows, counts]);
        let expected = [vec![turn; first], vec![255; 2 - first]].concat();
        assert_eq!(first_output(&client, repeat).await.unwrap(), expected);
    }
    assert_eq!(server.metric(REMEMBERED), 0.0);
}

#[tokio::test]
async fn a_repeated_request_is_never_mistaken_for_one_of_the_same_length() {
    let server = Server::start(&["--workers", "1"]);
    let (mut client, mut rng) = (server.client().await, fastrand::Rng::with_seed(4));
    let mut fresh = |axis: i64, shapes: [[usize; 2]; 2]| {
        let [a, b] =
            shapes.map(|shape| tensor(Dtype::Uint8, &shape, (0..4).map(|_| rng.u8(..)).collect()));
        let (x, y) = (data(&a), data(&b));
        let joined = match (axis, shapes[0]) {
            (1, [2, 2]) => [&x[..2], &y[..2], &x[2..], &y[2..]].concat(),
            _ => [x, y].concat(),
        };
        (concat(axis, vec![a, b]), joined)
    };
    let cases: Vec<_> = (0..600)
        .map(|turn| match turn % 3 {
            0 => fresh(1, [[2, 2]; 2]),
            1 => fresh(1, [[1, 4]; 2]),
            _ => fresh(2, [[2, 2]; 2]),
        })
        .collect();
    let mut call = Call::open(&client).await;
    for (id, (request, joined)) in (0..).zip(cases) {
        call.run(id, request.clone());
        let unary = client.run(request).await.ok().map(tonic::Response::into_inner);
        for reply in [unary, call.outcome(id).await.ok()] {
            assert_eq!(
                reply.map(|reply| data(&reply.outputs[0]).to_vec()),
                (id % 3 < 2).then(|| joined.clone())
            );
        }
    }
    assert_eq!(server.metric(r#"primitive_cache_hits_total{device="cpu"}"#), 798.0);
    // Of the 800 that are valid, all but two of each shape: a request is remembered once it has come again.
    assert_eq!(server.metric(REMEMBERED), 796.0);
    server.all_memory_returns().await;
}
