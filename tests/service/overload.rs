//! The memory bound and the other bounds, under callers that ask for too much.

use std::{
    io::{Read, Write},
    sync::LazyLock,
};

use bytes::Bytes;
use prost::Message;
use tokio::task::JoinSet;
use tonic::Code;

use crate::{
    calls::*,
    proto::{RunRequest, Split, Tensor, op::Kind},
    raw::*,
    server::{Server, eventually},
};

const CONNECTIONS: usize = 48;

/// A request of 16 MiB, and its result.
static LARGE: LazyLock<(RunRequest, Vec<Tensor>)> =
    LazyLock::new(|| columns(4096, &[1000, 1048, 1023, 1025]));

pub fn bounded(flags: &[&str]) -> Server {
    Server::start(&[&["--memory-budget", "256MiB", "--workers", "2"], flags].concat())
}

pub async fn assert_bound_held(server: &Server) {
    server.all_memory_returns().await;
    server.reaches("window_bytes", |bytes| bytes == 0.0).await;
    let peak = server.peak_resident_bytes();
    eprintln!("peak resident memory: {} MiB", peak >> 20);
    assert!(peak < (256 + 128) << 20, "{} MiB were resident", peak >> 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn large_calls_on_many_connections_get_exact_results_or_unavailable() {
    let server = bounded(&["--stall-timeout", "10m"]);
    let mut callers = JoinSet::new();
    for _ in 0..CONNECTIONS {
        let mut client = server.client().await.max_decoding_message_size(usize::MAX);
        callers.spawn(async move {
            let mut served = 0;
            for _ in 0..2 {
                match client.run(LARGE.0.clone()).await {
                    Ok(reply) => {
                        assert!(reply.into_inner().outputs == LARGE.1);
                        served += 1;
                    }
                    Err(status) => {
                        assert_refusal(&status, Code::Unavailable, "OVERLOADED", "retry")
                    }
                }
            }
            served
        });
    }
    assert!(callers.join_all().await.into_iter().sum::<usize>() > 0);
    assert_bound_held(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn large_requests_on_many_streams_all_wait_their_turn() {
    let server = bounded(&["--stall-timeout", "10m"]);
    let (message, mut callers) = (on_stream(1, LARGE.0.clone()), JoinSet::new());
    for _ in 0..CONNECTIONS {
        let call = Connection::to(&server).await.send(STREAM, &message, true).await;
        callers.spawn(async move {
            let (reply, status) = call.finish().await;
            assert!(status.code() == Code::Ok && reply.len() > 16 * MIB, "{status}");
        });
    }
    callers.join_all().await;
    assert_bound_held(&server).await;
}

#[tokio::test]
async fn bare_prefixes_stay_within_the_bound_and_are_timed_out() {
    let server = bounded(&["--stall-timeout", "300ms"]);
    let (mut connections, mut calls) = (Vec::new(), Vec::new());
    for _ in 0..CONNECTIONS {
        let connection = Connection::to(&server).await;
        for length in [16 * MIB, MIB, MIB, MIB, MIB, MIB, MIB] {
            calls.push(connection.send(RUN, &prefix(length), false).await);
        }
        calls.push(connection.send(STREAM, &prefix(16 * MIB), false).await);
        connection.assert_serving().await;
        connections.push(connection);
    }
    let mut codes = Vec::new();
    for call in calls {
        codes.push(call.status().await.code());
    }
    let count = |code| codes.iter().filter(|&&each| each == code).count();
    let (stalled, refused) = (count(Code::DeadlineExceeded), count(Code::Unavailable));
    assert!(stalled >= CONNECTIONS && stalled + refused == codes.len(), "{codes:?}");
    assert_eq!(server.metric(r#"stalls_total{side="sender"}"#), stalled as f64);
    assert_bound_held(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_that_never_read_stay_within_the_bound_and_are_timed_out() {
    let server = bounded(&["--stall-timeout", "500ms"]);
    let (unary, streamed) = (framed(&LARGE.0), on_stream(1, LARGE.0.clone()));
    let mut kept = Vec::new();
    for _ in 0..CONNECTIONS {
        let connection = Connection::to(&server).await;
        let calls = [
            connection.send(RUN, &unary, true).await,
            connection.send(STREAM, &streamed, true).await,
        ];
        connection.assert_serving().await;
        kept.push((connection, calls));
    }
    server.reaches(r#"stalls_total{side="reader"}"#, |stalls| stalls >= 24.0).await;
    // The callers are all still there, so the memory came back by the server's doing.
    assert_bound_held(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn refusals_that_go_unread_stay_within_the_bound() {
    let server = bounded(&["--stall-timeout", "2s"]);
    let requests: Vec<Bytes> = (0..2000).map(|id| on_stream(id, RunRequest::default())).collect();
    let (requests, mut kept) = (Bytes::from(requests.concat()), Vec::new());
    for _ in 0..3 {
        let (connection, driver) = Connection::undriven(&server, 0).await;
        tokio::spawn(driver);
        for _ in 0..500 {
            kept.push(connection.send(STREAM, &requests, false).await);
        }
    }
    server.reaches(r#"stalls_total{side="reader"}"#, |stalls| stalls >= 1500.0).await;
    assert_bound_held(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_trickles_is_timed_out_however_small_the_pieces_of_its_reply() {
    let server = bounded(&["--stall-timeout", "1s"]);
    let split = Kind::Split(Split { parts: 4096, ..Default::default() });
    let pieces = request(split, vec![random(&[4096, 8192])]);
    let results: Vec<Bytes> = (0..64).map(|id| on_stream(id, amplified(MIB / 2))).collect();
    // Each reply is 32 MiB, so 128 KiB are due in a second, and the reader takes 50.
    let calls =
        [(RUN, framed(&pieces)), (STREAM, on_stream(1, pieces)), (STREAM, results.concat().into())];
    for (stalls, (path, bytes)) in (1..).zip(calls) {
        let (connection, driver) = Connection::undriven(&server, 1024).await;
        tokio::spawn(driver);
        let reader = tokio::spawn(connection.send(path, &bytes, true).await.trickle(1024));
        server.reaches(r#"stalls_total{side="reader"}"#, |count| count >= f64::from(stalls)).await;
        server.all_memory_returns().await;
        assert!(!reader.is_finished(), "it was the reader that gave up");
        reader.abort();
    }
}

#[tokio::test]
async fn a_peer_that_leaves_its_socket_unread_is_cut_off() {
    let server = bounded(&["--stall-timeout", "1s"]);
    let (connection, mut driver) = Connection::undriven(&server, 1 << 30).await;
    let _call = connection.send(RUN, &framed(&amplified(60 * MIB)), true).await;
    // The driver gets only as many turns as it takes to send the request.
    eventually("the request was admitted", async || {
        let _ = futures_util::FutureExt::now_or_never(&mut driver);
        server.metric("memory_reserved_bytes") > 0.0
    })
    .await;
    server.reaches("connections", |open| open == 0.0).await;
    assert!(server.metric(r#"stalls_total{side="reader"}"#) >= 1.0);
    server.all_memory_returns().await;
}

/// Takes nearly the whole budget, for an input that never comes, until it is dropped.
async fn hog(server: &Server, connection: &Connection) -> RawCall {
    let bytes = server.metric("memory_budget_bytes") as usize - 100_000;
    let mut gather = request(Kind::GatherRows(Default::default()), vec![random(&[1])]);
    take_data(&mut gather);
    gather.inputs[0].shape = vec![bytes as i64];
    gather.inputs.push(int64s(&[0]));
    let call = connection.send(STREAM, &on_stream(1, gather), false).await;
    server.reserved_reaches(|reserved| reserved >= bytes as f64).await;
    call
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_streams_block_neither_health_nor_each_other_on_their_connection() {
    let server = Server::start(&["--memory-budget", "8MiB", "--stall-timeout", "10m"]);
    let connection = Connection::to(&server).await;
    let hog = hog(&server, &connection).await;
    let (message, mut calls) = (on_stream(1, columns(1024, &[1024]).0), JoinSet::new());
    for _ in 0..200 {
        calls.spawn(connection.send(STREAM, &message, true).await.finish());
    }
    server.reaches("window_bytes", |bytes| bytes >= 200.0 * 65_535.0).await;
    connection.assert_serving().await;
    drop(hog);
    assert!(calls.join_all().await.iter().all(|(reply, _)| reply.len() > MIB));
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_that_there_is_no_room_to_hold_back_are_refused() {
    let server = bounded(&["--stall-timeout", "10m"]);
    let hog = hog(&server, &Connection::to(&server).await).await;
    let (message, mut calls) = (on_stream(1, columns(100, &[1000]).0), JoinSet::new());
    for _ in 0..4 {
        let connection = Connection::to(&server).await;
        for _ in 0..500 {
            calls.spawn(connection.send(STREAM, &message, true).await.finish());
        }
    }
    let (first, _) = calls.join_next().await.unwrap().unwrap();
    assert!(String::from_utf8_lossy(&first).contains("too many streams are waiting"));
    drop(hog);
    assert!(calls.join_all().await.iter().all(|(_, status)| status.code() == Code::Ok));
    assert_bound_held(&server).await;
}

#[tokio::test]
async fn messages_that_would_swell_are_refused_before_they_are_decoded() {
    let server = bounded(&[]);
    let connection = Connection::to(&server).await;
    let field = |key: u8, body: &[u8]| {
        let mut bytes = vec![key];
        prost::encode_length_delimiter(body.len(), &mut bytes).unwrap();
        [&bytes, body].concat()
    };
    let millions = |key: u8| [key, 0].repeat(4_000_000);
    for (message, words) in [
        (millions(0x0a), "more inputs"),
        (field(0x0a, &millions(0x18)), "more dims"),
        (field(0x0a, &millions(0x22)), "more LoD levels"),
        (field(0x1a, &millions(0x0a)), "more steps"),
    ] {
        let wire = [prefix(message.len()), message.into()].concat().into();
        let status = connection.send(RUN, &wire, true).await.status().await;
        assert_refusal(&status, Code::InvalidArgument, "BAD_REQUEST", words);
    }
    assert!(server.peak_resident_bytes() < 100 << 20);
}

#[tokio::test]
async fn connections_past_the_bound_are_told_so_and_still_get_health() {
    let server = Server::start(&["--max-connections", "2"]);
    let members = [Connection::to(&server).await, Connection::to(&server).await];
    let streams = [members[0].open(STREAM, &[]).await, members[1].open(STREAM, &[]).await];
    for member in &members {
        member.assert_serving().await;
    }
    let request = framed(&columns(2, &[3]).0);
    eventually("an overflow connection was answered in time", async || {
        let mut overflow = server.client().await;
        let status = overflow.run(columns(2, &[3]).0).await.unwrap_err();
        status.code() == Code::Unavailable && status.message().contains("--max-connections")
    })
    .await;
    Connection::to(&server).await.assert_serving().await;
    drop((streams, members));
    server.reaches("connections", |open| open == 0.0).await;
    let status = Connection::to(&server).await.send(RUN, &request, true).await.status().await;
    assert_eq!(status.code(), Code::Ok);
}

#[tokio::test]
async fn calls_count_against_their_bounds_until_their_replies_end() {
    for (flags, most, words) in
        [(["--max-calls", "3"], 3, "--max-calls"), (["--max-calls", "999"], 512, "512 streams")]
    {
        let server = Server::start(&flags);
        let connection = Connection::to(&server).await;
        let mut open = Vec::new();
        for _ in 0..most {
            open.push(connection.open(STREAM, &[]).await);
        }
        let another = async || connection.send(STREAM, &Bytes::new(), true).await.status().await;
        assert_refusal(&another().await, Code::Unavailable, "OVERLOADED", words);
        connection.assert_serving().await;
        open.pop();
        eventually("a slot was free", async || another().await.code() == Code::Ok).await;
    }
}

#[tokio::test]
async fn silent_connections_and_calls_are_timed_out_but_idle_streams_are_not() {
    let server = Server::start(&["--stall-timeout", "200ms"]);
    let client = server.client().await;
    let (mut idle, mut uploading) = (Call::open(&client).await, Call::open(&client).await);
    let connection = Connection::to(&server).await;
    for path in [RUN, HEALTH] {
        let status = connection.open(path, &[]).await.status().await;
        assert_refusal(&status, Code::DeadlineExceeded, "STALLED", "--stall-timeout");
    }
    let (request, expected) = columns(3, &[4]);
    let mut chunked = request.clone();
    take_data(&mut chunked);
    uploading.run(1, chunked);
    assert_eq!(uploading.outcome(1).await.unwrap_err().reason, "STALLED");
    let mut silent = std::net::TcpStream::connect(&server.address).unwrap();
    silent.write_all(b"PRI * HT").unwrap();
    silent.read_to_end(&mut Vec::new()).unwrap();
    idle.run(1, request);
    assert_eq!(idle.outcome(1).await.unwrap().outputs, expected);
    server.all_memory_returns().await;
}

#[tokio::test]
async fn a_deadline_ends_a_call_at_every_stage() {
    let server = Server::start(&["--stall-timeout", "10m"]);
    let connection = Connection::to(&server).await;
    let large = amplified(8 * MIB);
    for (path, timeout, bytes, end, is_in_a_message) in [
        (RUN, "1n", framed(&large), true, false),
        (RUN, "200m", prefix(large.encoded_len()), false, false),
        (RUN, "200m", framed(&large), true, true),
        (STREAM, "200m", on_stream(1, large), false, true),
        (STREAM, "200m", on_stream(1, amplified(1024)), false, false),
        (STREAM, "200m", Bytes::new(), false, false),
    ] {
        let mut call = connection.open(path, &[("grpc-timeout", timeout)]).await;
        call.send(&bytes, end);
        // The reply is left unread, so it cannot end before its deadline.
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        server.all_memory_returns().await;
        let (reply, status) = call.finish().await;
        // On a busy machine the deadline can pass before the reply has begun.
        if is_in_a_message && !reply.is_empty() {
            assert_eq!(status.code(), Code::Cancelled, "trailers came within a message");
        } else {
            assert_refusal(&status, Code::DeadlineExceeded, "DEADLINE_EXCEEDED", "deadline");
        }
    }
    assert!(server.metric(r#"requests_total{op="unknown",code="DEADLINE_EXCEEDED"}"#) >= 2.0);
    let status = connection.open(RUN, &[("grpc-timeout", "soon")]).await.status().await;
    assert_refusal(&status, Code::InvalidArgument, "BAD_REQUEST", "grpc-timeout");
}
