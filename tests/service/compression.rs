//! Compressed requests, and the bounds on what they inflate to.

use std::io::Read;

use bytes::Bytes;
use flate2::{Compression, read::GzEncoder};
use prost::Message;
use tokio::task::JoinSet;
use tonic::Code;

use crate::{
    calls::*,
    overload::{assert_bound_held, bounded},
    proto::{stream_request::Body, *},
    raw::*,
    server::Server,
};

fn gzipped(message: &[u8]) -> Bytes {
    let mut bytes = Vec::new();
    GzEncoder::new(message, Compression::fast()).read_to_end(&mut bytes).unwrap();
    [&[1], &prefix(bytes.len())[1..], &bytes].concat().into()
}

fn under(id: u64, body: Body) -> Vec<u8> {
    StreamRequest { id, body: Some(body) }.encode_to_vec()
}

fn zeros(bytes: usize) -> RunRequest {
    concat(0, vec![tensor(Dtype::Uint8, &[bytes], vec![0; bytes])])
}

async fn send(connection: &Connection, path: &str, bytes: &Bytes) -> RawCall {
    let mut call = connection.open(path, &[("grpc-encoding", "gzip")]).await;
    call.send(bytes, true);
    call
}

#[tokio::test]
async fn what_inflates_past_a_limit_is_refused_and_a_stream_goes_on_if_it_can() {
    let server = Server::start(&["--max-message-size", "8MiB", "--memory-budget", "4MiB"]);
    let connection = Connection::to(&server).await;
    for (path, message, words) in [
        (RUN, zeros(5 * MIB).encode_to_vec(), "--memory-budget"),
        (HEALTH, vec![0; 17 << 10], "fixed limit"),
        (STREAM, under(1, Body::Run(zeros(9 * MIB))), "--max-message-size"),
    ] {
        let status = send(&connection, path, &gzipped(&message)).await.status().await;
        assert_refusal(&status, Code::ResourceExhausted, "TOO_LARGE", words);
    }
    let messages =
        [(7, 5 * MIB), (8, 10)].map(|(id, bytes)| gzipped(&under(id, Body::Run(zeros(bytes)))));
    let (reply, status) = send(&connection, STREAM, &messages.concat().into()).await.finish().await;
    let outcomes = unframed::<StreamResponse>(&reply).into_iter().map(|reply| match reply.body {
        Some(stream_response::Body::Error(error)) => (reply.id, error.reason),
        _ => (reply.id, "OK".into()),
    });
    assert_eq!(outcomes.collect::<Vec<_>>(), [(7, "TOO_LARGE".into()), (8, "OK".into())]);
    assert_eq!(status.code(), Code::Ok);
    let unknown = connection.open(RUN, &[("grpc-encoding", "zstd")]).await.status().await;
    assert_eq!(unknown.code(), Code::Unimplemented);
    assert_eq!(unknown.metadata().get("grpc-accept-encoding").unwrap(), "identity,deflate,gzip");
    server.all_memory_returns().await;
}

#[tokio::test]
async fn compressed_chunks_need_no_room_of_their_own() {
    let server = Server::start(&["--memory-budget", "4MiB"]);
    let connection = Connection::to(&server).await;
    let (mut request, _) = columns(2, &[MIB - 60_000]);
    let input = take_data(&mut request).remove(0);
    let chunk = under(3, Body::Chunk(Chunk { tensor: 0, data: input.clone() }));
    let run = gzipped(&under(3, Body::Run(request)));
    // An unknown field after the data, and then a second id.
    for (after, code) in [(&[0x78, 1], Code::Ok), (&[0x08, 4], Code::InvalidArgument)] {
        let wire = [run.clone(), gzipped(&[&chunk[..], after].concat())].concat();
        let (reply, status) = send(&connection, STREAM, &wire.into()).await.finish().await;
        let chunks =
            unframed::<StreamResponse>(&reply).into_iter().flat_map(|reply| match reply.body {
                Some(stream_response::Body::Chunk(chunk)) => chunk.data,
                _ => Bytes::new(),
            });
        assert_eq!((status.code(), chunks.eq(input.clone())), (code, code == Code::Ok));
    }
}

#[tokio::test]
async fn slow_compressed_calls_leave_room_for_other_connections() {
    let server = bounded(&["--stall-timeout", "10m"]);
    let (message, mut slow) = (gzipped(&zeros(MIB).encode_to_vec()), Vec::new());
    for _ in 0..2 {
        let connection = Connection::to(&server).await;
        for _ in 0..1000 {
            let mut call = connection.open(RUN, &[("grpc-encoding", "gzip")]).await;
            call.send(&message.slice(..20), false);
            slow.push(call);
        }
        connection.assert_serving().await;
    }
    server.reserved_reaches(|bytes| bytes > 200e6).await;
    let status = send(&Connection::to(&server).await, RUN, &message).await.status().await;
    assert_eq!(status.code(), Code::Ok, "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn small_messages_that_inflate_hugely_stay_within_the_bound_and_wait_on_streams() {
    let server = bounded(&["--stall-timeout", "10m"]);
    let request = zeros(30 * MIB);
    let messages = [(RUN, request.encode_to_vec()), (STREAM, under(1, Body::Run(request)))]
        .map(|(path, message)| (path, gzipped(&message)));
    let mut calls = JoinSet::new();
    for (path, bytes) in messages.iter().cycle().take(32) {
        let (path, call) = (*path, send(&Connection::to(&server).await, path, bytes).await);
        calls.spawn(async move { (path, call.finish().await) });
    }
    for (path, (reply, status)) in calls.join_all().await {
        let is_refused = path == RUN && status.code() == Code::Unavailable;
        assert!(is_refused || (status.code() == Code::Ok && reply.len() > 30 * MIB), "{status}");
    }
    assert_bound_held(&server).await;
}
