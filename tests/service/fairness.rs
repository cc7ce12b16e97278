//! What a slow or idle caller leaves for the others.

use std::time::Duration;

use bytes::Bytes;
use tonic::Code;

use crate::{
    calls::*,
    proto::{RunResponse, StreamResponse},
    raw::*,
    server::{Server, eventually},
};

const BUDGET: f64 = (128 * MIB) as f64;

fn server() -> Server {
    Server::start(&["--memory-budget", "128MiB", "--stall-timeout", "10m"])
}

/// The budget in use, once it has passed `least` and stopped changing.
async fn settled(server: &Server, least: f64) -> f64 {
    let mut last = 0.0;
    eventually("the budget settled", async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let now = server.metric("memory_reserved_bytes");
        std::mem::replace(&mut last, now) == now && now > least
    })
    .await;
    last
}

/// Unary calls and a stream, with results of this size.
async fn assert_others_are_served(server: &Server, bytes: usize) {
    let mut client = server.client().await.max_decoding_message_size(usize::MAX);
    for _ in 0..5 {
        client.run(amplified(bytes)).await.unwrap();
    }
    assert_eq!(pipeline(&client, vec![amplified(bytes); 5]).await.len(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_that_read_slowly_are_held_back_and_lose_nothing() {
    let requests: Vec<Bytes> = (0..1100).map(|id| on_stream(id, amplified(MIB / 8))).collect();
    for (connections, most) in [(1, 0.26), (20, 0.55)] {
        let (server, mut slow) = (server(), Vec::new());
        for _ in 0..connections {
            let connection = Connection::to(&server).await;
            slow.push((connection.send(STREAM, &requests.concat().into(), true).await, connection));
        }
        assert!(settled(&server, BUDGET / 5.0).await < BUDGET * most);
        assert_others_are_served(&server, 16 * MIB).await;
        let (call, connection) = slow.swap_remove(0);
        let beside = connection.send(STREAM, &requests[..20].concat().into(), true).await;
        for (call, count) in [(beside, 20), (call, 1100)] {
            let (reply, status) = call.finish().await;
            assert!(status.code() == Code::Ok && reply.len() > count * MIB / 8);
            assert_eq!(unframed::<StreamResponse>(&reply).len(), count);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_with_many_slow_calls_leaves_room_for_the_rest() {
    let result = amplified(MIB / 2);
    for (path, bytes, end) in [
        (RUN, framed(&result), true),
        (STREAM, on_stream(1, result), true),
        (RUN, prefix(MIB / 4), false),
    ] {
        let (server, mut slow) = (server(), Vec::new());
        let connection = Connection::to(&server).await;
        for _ in 0..400 {
            slow.push(connection.send(path, &bytes, end).await);
        }
        assert!(settled(&server, BUDGET / 2.0).await < BUDGET * 0.82);
        assert_others_are_served(&server, 8 * MIB).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_uploads_hold_only_their_inputs_and_still_get_their_results() {
    let (request, expected) = columns(8, &[MIB]);
    let (whole, mut chunked) = (framed(&request), request);
    let inputs = take_data(&mut chunked);
    let (server, mut unary, mut streams) = (server(), Vec::new(), Vec::new());
    for _ in 0..4 {
        unary.push(Connection::to(&server).await.send(RUN, &whole.slice(..1000), false).await);
    }
    for _ in 0..3 {
        streams.push(Call::open(&server.client().await).await);
        streams[streams.len() - 1].run(1, chunked.clone());
    }
    server.reserved_reaches(|bytes| (56..57).contains(&(bytes as usize / MIB))).await;
    assert_others_are_served(&server, 40 * MIB).await;
    unary.iter_mut().for_each(|call| call.send(&whole.slice(1000..), true));
    streams.iter().for_each(|call| call.upload(1, &inputs, MIB));
    for call in unary {
        assert!(unframed::<RunResponse>(&call.finish().await.0)[0].outputs == expected);
    }
    for mut call in streams {
        assert!(call.outcome(1).await.unwrap().outputs == expected);
    }
    server.all_memory_returns().await;
}

#[tokio::test]
async fn uploads_that_share_a_stream_keep_the_room_for_their_results() {
    let server = server();
    let (mut request, _) = columns(8, &[MIB]);
    take_data(&mut request);
    let call = Call::open(&server.client().await).await;
    call.run(1, request.clone());
    server.reserved_reaches(|bytes| bytes as usize / MIB == 8).await;
    call.run(2, request);
    server.reserved_reaches(|bytes| bytes as usize / MIB == 32).await;
    tokio::time::sleep(Duration::from_millis(1200)).await;
    assert_eq!(server.metric("memory_reserved_bytes") as usize / MIB, 32);
}

#[tokio::test(flavor = "multi_thread")]
async fn any_number_of_large_slow_callers_leave_room_for_smaller_ones() {
    let start = on_stream(1, columns(8, &[MIB]).0).slice(..1000);
    for (bytes, end) in [(start, false), (on_stream(1, amplified(40 * MIB)), true)] {
        let (server, mut slow) = (server(), Vec::new());
        for _ in 0..40 {
            slow.push(Connection::to(&server).await.send(STREAM, &bytes, end).await);
        }
        settled(&server, BUDGET / 2.0).await;
        let mut client = server.client().await;
        for _ in 0..20 {
            client.run(amplified(2 * MIB)).await.unwrap();
        }
    }
}

#[tokio::test]
async fn one_request_may_take_nearly_all_of_an_idle_budget() {
    let server = server();
    let results = pipeline(&server.client().await, [amplified(127 * MIB)]).await;
    assert_eq!(data(&results[0].outputs[0]).len(), 127 * MIB);
}

#[tokio::test]
async fn a_full_server_evicts_idle_connections_strangers_first() {
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, "sesame").unwrap();
    let server =
        Server::start(&["--max-connections", "3", "--token-file", tokens.path().to_str().unwrap()]);
    let token = [("authorization", "Bearer sesame")];
    let run = async |connection: &Connection| {
        let mut call = connection.open(RUN, &token).await;
        call.send(&framed(&amplified(64)), true);
        assert_eq!(call.status().await.code(), Code::Ok);
    };
    let connect = async || {
        let (connection, driver) = Connection::undriven(&server, 65_535).await;
        (connection, tokio::spawn(driver))
    };
    let (busy, idle, stranger) = (connect().await, connect().await, connect().await);
    let mut streams = vec![busy.0.open(STREAM, &token).await];
    run(&idle.0).await;
    let watch = stranger.0.send("/grpc.health.v1.Health/Watch", &prefix(0), true).await;
    tokio::time::sleep(Duration::from_millis(1100)).await;
    for (count, evicted) in [(1.0, stranger.1), (2.0, idle.1)] {
        let newcomer = Connection::to(&server).await;
        streams.push(newcomer.open(STREAM, &token).await);
        run(&newcomer).await;
        evicted.await.unwrap().expect("it is told to go away");
        assert_eq!(server.metric("evicted_connections_total"), count);
    }
    assert_eq!(watch.status().await.code(), Code::Unavailable);
    run(&busy.0).await;
    assert_eq!(
        ["connections", "refused_connections_total"].map(|name| server.metric(name)),
        [3.0, 0.0]
    );
}

#[tokio::test]
async fn connections_that_never_speak_do_not_shut_callers_out() {
    let server = Server::start(&["--max-connections", "50", "--stall-timeout", "10m"]);
    let _silent: Vec<_> =
        (0..50).map(|_| std::net::TcpStream::connect(&server.address).unwrap()).collect();
    server.reaches("connections", |open| open == 50.0).await;
    assert_others_are_served(&server, 64).await;
}
