//! The rules of `Stream`.

use tonic::Code;

use crate::{
    calls::*,
    proto::{Dtype, LodLevel, RepeatRows, RunRequest, Split, Tensor, op::Kind},
    server::Server,
};

async fn open(flags: &[&str]) -> (Server, Call) {
    let server = Server::start(flags);
    let call = Call::open(&server.client().await).await;
    (server, call)
}

/// Starts a chunked request and returns what it still needs, and what it must give.
fn begin(call: &Call, id: u64, rows: usize, widths: &[usize]) -> (Vec<bytes::Bytes>, Vec<Tensor>) {
    let (mut request, expected) = columns(rows, widths);
    let inputs = take_data(&mut request);
    call.run(id, request);
    (inputs, expected)
}

#[tokio::test]
async fn large_tensors_cross_in_chunks_past_the_message_limit() {
    let (server, mut call) = open(&["--max-message-size", "2MiB"]).await;
    let (inputs, expected) = begin(&call, 7, 3001, &[5000, 3, 2500]);
    call.upload(7, &inputs, MIB + 17);
    assert!(call.outcome(7).await.unwrap().outputs == expected);
    server.all_memory_returns().await;
}

#[tokio::test]
async fn outputs_that_do_not_fit_the_result_follow_in_chunks() {
    let (_server, mut call) = open(&[]).await;
    let sections = [700_000, 0, 700_000, 100, 2 * MIB, 5000];
    let whole = random(&[sections.iter().sum()]);
    let split = Split {
        sections: sections.iter().map(|&section| section as i64).collect(),
        ..Default::default()
    };
    call.run(0, request(Kind::Split(split), vec![whole.clone()]));
    let pieces: Vec<_> = call.outcome(0).await.unwrap().outputs.iter().map(data).collect();
    assert!(pieces.iter().map(|piece| piece.len()).eq(sections) && pieces.concat() == data(&whole));
}

#[tokio::test]
async fn results_come_as_they_finish_and_an_id_can_be_used_again() {
    let (_server, mut call) = open(&[]).await;
    let (inputs, slow) = begin(&call, 1, 4, &[2, 3]);
    for rows in 1..4 {
        let (request, expected) = columns(rows, &[1, 2]);
        call.run(2, request);
        assert_eq!(call.outcome(2).await.unwrap().outputs, expected);
    }
    call.upload(1, &inputs, 5);
    assert_eq!(call.outcome(1).await.unwrap().outputs, slow);
}

#[tokio::test]
async fn bad_chunks_fail_their_own_id_alone() {
    let (server, call) = open(&[]).await;
    let (inputs, expected) = begin(&call, 0, 4, &[2, 3]);
    (1..4).for_each(|id| drop(begin(&call, id, 4, &[2, 3])));
    call.chunk(1, 0, &[0; 9]);
    call.chunk(1, 1, &[0; 12]);
    call.chunk(2, 5, &[0]);
    call.chunk(3, 0, &[0; 8]);
    call.chunk(99, 0, &[0; 8]);
    call.send(4, None);
    call.upload(0, &inputs, 7);
    let outcomes = call.finish().await;
    let message = |id| outcomes[&id].clone().unwrap_err().message;
    assert_eq!((outcomes.len(), &outcomes[&0].clone().unwrap().outputs), (5, &expected));
    assert_eq!(message(1), "concat: input 0 needs 8 bytes, but its chunks have brought 9");
    assert_eq!(message(2), "concat: a chunk came for input 5, which is not marked chunked");
    assert_eq!(message(3), "concat: input 1 needs 12 bytes, but the stream ended after 0");
    assert_eq!(message(4), "the message has no body that this server knows");
    server.all_memory_returns().await;
}

#[tokio::test]
async fn a_bad_or_hopeless_upload_is_refused_before_its_bytes_are_sent() {
    let (_server, mut call) = open(&["--memory-budget", "8MiB"]).await;
    let mut mismatched = concat(0, vec![random(&[2, 3]), random(&[2, 4])]);
    take_data(&mut mismatched);
    call.run(1, mismatched);
    assert_eq!(call.outcome(1).await.unwrap_err().reason, "SHAPE_MISMATCH");
    begin(&call, 2, 5, &[MIB]);
    let error = call.outcome(2).await.unwrap_err();
    assert!(
        error.code == Code::ResourceExhausted as i32 && error.message.contains("--memory-budget"),
        "{error:?}"
    );
}

#[tokio::test]
async fn a_second_run_under_an_id_in_flight_ends_the_stream() {
    let (server, mut call) = open(&[]).await;
    (0..2).for_each(|_| drop(begin(&call, 5, 1, &[1])));
    assert!(call.outcome(5).await.is_err());
    let status = call.next().await.unwrap_err();
    assert!(
        status.code() == Code::InvalidArgument && status.message().contains("id 5"),
        "{status}"
    );
    server.all_memory_returns().await;
}

#[tokio::test]
async fn an_oversize_message_ends_the_stream_after_the_results_owed() {
    let (_server, mut call) = open(&["--max-message-size", "1KiB"]).await;
    let (request, expected) = columns(2, &[3]);
    call.run(1, request);
    call.run(2, columns(2, &[1000]).0);
    assert_eq!(call.outcome(1).await.unwrap().outputs, expected);
    assert_eq!(call.next().await.unwrap_err().code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn a_full_budget_holds_streams_back_and_fails_nothing() {
    let server = Server::start(&["--memory-budget", "4MiB"]);
    let (request, expected) = columns(300, &[1000, 2000]);
    let mut streams = tokio::task::JoinSet::new();
    for _ in 0..6 {
        let (client, requests) = (server.client().await, vec![request.clone(); 20]);
        streams.spawn(async move { pipeline(&client, requests).await });
    }
    assert!(streams.join_all().await.concat().iter().all(|response| response.outputs == expected));
    server.all_memory_returns().await;
}

#[tokio::test]
async fn requests_that_swell_wait_their_turn_too() {
    let server = Server::start(&["--memory-budget", "4MiB"]);
    let repeat = request(
        Kind::RepeatRows(RepeatRows {}),
        vec![tensor(Dtype::Uint8, &[1], vec![9]), int64s(&[3 << 20])],
    );
    let (first, second) = (server.client().await, server.client().await);
    let results =
        tokio::join!(pipeline(&first, vec![repeat.clone(); 8]), pipeline(&second, vec![repeat; 8]));
    assert!(
        results
            .0
            .iter()
            .chain(&results.1)
            .all(|response| data(&response.outputs[0]) == vec![9; 3 << 20])
    );
}

#[tokio::test]
async fn while_an_id_awaits_chunks_what_does_not_fit_is_unavailable() {
    let (server, mut call) = open(&["--memory-budget", "8MiB"]).await;
    let (inputs, expected) = begin(&call, 1, 39, &[100_000]);
    call.run(2, columns(1, &[MIB]).0);
    let error = call.outcome(2).await.unwrap_err();
    assert_eq!((error.code, &error.reason[..]), (Code::Unavailable as i32, "OVERLOADED"));
    assert_eq!(
        server.client().await.run(columns(1, &[MIB]).0).await.unwrap_err().code(),
        Code::Unavailable
    );
    // One chunk larger than all the budget that is left.
    call.upload(1, &inputs, 4 * MIB);
    assert!(call.outcome(1).await.unwrap().outputs == expected);
}

#[tokio::test]
async fn ids_past_the_bound_are_unavailable_while_all_await_chunks() {
    let (server, mut call) = open(&[]).await;
    (0..=1024).for_each(|id| drop(begin(&call, id, 1, &[1])));
    assert_eq!(call.outcome(1024).await.unwrap_err().reason, "OVERLOADED");
    (0..1024).for_each(|id| call.chunk(id, 0, &[1]));
    assert_eq!(call.finish().await.values().filter(|outcome| outcome.is_ok()).count(), 1024);
    server.all_memory_returns().await;
}

#[tokio::test]
async fn a_request_past_a_fixed_limit_fails_its_own_id_alone() {
    let (_server, call) = open(&[]).await;
    call.run(1, RunRequest { inputs: vec![Default::default(); 1_000_000], ..concat(0, vec![]) });
    call.run(2, columns(1, &[1]).0);
    let outcomes = call.finish().await;
    assert_eq!(
        outcomes[&1].clone().unwrap_err().message,
        "there are more inputs than the limit of 4096"
    );
    assert!(outcomes[&2].is_ok());
}

#[tokio::test]
async fn a_dropped_stream_frees_its_uploads_and_its_unread_results() {
    let (server, call) = open(&[]).await;
    call.run(1, columns(20, &[MIB]).0);
    begin(&call, 2, 30, &[MIB]);
    server.reserved_reaches(|bytes| bytes > 70.0 * MIB as f64).await;
    drop(call);
    server.all_memory_returns().await;
}

#[tokio::test]
async fn long_lods_and_large_indices_arrive_whole() {
    let (_server, mut call) = open(&[]).await;
    let lod = vec![LodLevel { offsets: (0..=5000).collect(), lengths: vec![] }];
    let split = Split { axis: 1, parts: 3, ..Default::default() };
    call.run(
        1,
        request(Kind::Split(split), vec![Tensor { lod: lod.clone(), ..random(&[5000, 3]) }]),
    );
    let pieces = call.outcome(1).await.unwrap().outputs;
    assert!(pieces.len() == 3 && pieces.iter().all(|piece| piece.lod == lod));

    let (table, index): (_, Vec<i64>) = (random(&[251]), (0..400_000).map(|at| at % 251).collect());
    call.run(2, request(Kind::GatherRows(Default::default()), vec![table.clone(), int64s(&index)]));
    let gathered = data(&call.outcome(2).await.unwrap().outputs[0]);
    assert!(
        gathered.len() == index.len()
            && gathered.chunks(251).all(|round| data(&table).starts_with(round))
    );
}
