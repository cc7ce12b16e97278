//! What callers see from a signal to the exit.

use std::io::Read;

use bytes::Bytes;
use tokio::task::JoinSet;
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{calls::*, raw::*, server::Server};

/// So long that an exit shows that nothing was waited out.
const PATIENT: [&str; 4] = ["--drain-timeout", "10m", "--stall-timeout", "10m"];

#[tokio::test]
async fn a_drain_finishes_what_was_accepted_refuses_the_rest_and_ends_what_is_idle() {
    let mut server = Server::start(&PATIENT);
    let client = server.client().await;
    let (mut busy, mut idle) = (Call::open(&client).await, Call::open(&client).await);
    let mut health = HealthClient::new(server.channel().await);
    let mut watch = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    let unknown = HealthCheckRequest { service: "no.such".into() };
    assert_eq!(health.check(unknown.clone()).await.unwrap_err().code(), Code::NotFound);
    let mut unknown = health.watch(unknown).await.unwrap().into_inner();
    assert_eq!(unknown.message().await.unwrap().unwrap().status(), ServingStatus::ServiceUnknown);
    let connection = Connection::to(&server).await;
    let reflection = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    let reflection = connection.open(reflection, &[]).await;
    connection.assert_serving().await;
    let silent = [&b""[..], b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"].map(|said| {
        let mut socket = std::net::TcpStream::connect(&server.address).unwrap();
        std::io::Write::write_all(&mut socket, said).unwrap();
        socket
    });
    let (mut request, expected) = columns(3, &[4]);
    let inputs = take_data(&mut request);
    busy.run(1, request);
    server.reserved_reaches(|bytes| bytes > 0.0).await;

    server.signal("TERM");
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert_eq!(watch.message().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(unknown.message().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(idle.next().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(reflection.status().await.code(), Code::Unavailable);
    for mut socket in silent {
        // A reset ends it as well as a close does.
        let _ = socket.read_to_end(&mut Vec::new());
    }
    server.reaches("connections", |open| open == 1.0).await;
    assert_eq!(server.health().await, ServingStatus::NotServing);
    assert!(server.page("/healthz").starts_with("HTTP/1.1 503"));
    assert_eq!(server.health_of("liveness").await, ServingStatus::Serving);
    let status = server.client().await.run(columns(3, &[4]).0).await.unwrap_err();
    assert_refusal(&status, Code::Unavailable, "SHUTTING_DOWN", "shutting down");
    busy.run(2, columns(3, &[4]).0);
    assert_eq!(busy.outcome(2).await.unwrap_err().reason, "SHUTTING_DOWN");
    busy.upload(1, &inputs, 5);
    assert_eq!(busy.outcome(1).await.unwrap().outputs, expected);
    assert!(server.exit_status().await.success());
}

/// The server counts a request as OK when it has run it. Every one of those must reach its caller.
#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_under_load_loses_no_accepted_request() {
    let mut server = Server::start(&PATIENT);
    // An open upload keeps the server there to be asked for its count.
    let mut last = Call::open(&server.client().await).await;
    let mut upload = request(crate::proto::op::Kind::Stack(Default::default()), vec![random(&[1])]);
    let inputs = take_data(&mut upload);
    last.run(1, upload);
    server.reserved_reaches(|bytes| bytes > 0.0).await;
    let mut callers = JoinSet::new();
    for rows in [1, 1, 100, 100, 3000, 3000] {
        let (mut client, (request, expected)) = (server.client().await, columns(rows, &[300, 700]));
        let (mut call, streamed) = (Call::open(&client).await, (request.clone(), expected.clone()));
        callers.spawn(async move {
            for served in 0..1_000_000 {
                match client.run(request.clone()).await {
                    Ok(reply) => assert!(reply.into_inner().outputs == expected),
                    Err(_) => return served,
                }
            }
            panic!("the server went on serving")
        });
        callers.spawn(async move {
            (0..4).for_each(|id| call.run(id, streamed.0.clone()));
            for served in 0..1_000_000 {
                match call.next().await.map(Option::unwrap) {
                    Ok((id, outcome)) => {
                        assert!(outcome.unwrap().outputs == streamed.1);
                        call.try_run(id, streamed.0.clone());
                    }
                    Err(status) => {
                        assert_eq!(status.code(), Code::Unavailable, "{status}");
                        return served;
                    }
                }
            }
            panic!("the server went on serving")
        });
    }
    server.reaches(r#"moved_bytes_total{op="concat",device="cpu"}"#, |bytes| bytes > 1e8).await;
    server.signal("INT");
    let received: u32 = callers.join_all().await.into_iter().sum();
    assert_eq!(server.metric(r#"requests_total{op="concat",code="OK"}"#), f64::from(received));
    assert!(!server.metrics().contains("CANCELLED"));
    last.upload(1, &inputs, 1);
    assert!(last.outcome(1).await.is_ok() && server.exit_status().await.success());
}

#[tokio::test]
async fn a_reply_that_is_read_only_after_the_signal_arrives_whole() {
    let mut server = Server::start(&PATIENT);
    let connection = Connection::to(&server).await;
    let call = connection.send(RUN, &framed(&amplified(20 * MIB)), true).await;
    server.reserved_reaches(|bytes| bytes > 20e6).await;
    server.signal("TERM");
    let (reply, status) = call.finish().await;
    assert!(reply.len() > 20 * MIB && status.code() == Code::Ok);
    assert!(server.exit_status().await.success());
}

/// The reply fits the kernel's buffers, so the server has written it all while the caller has read none.
#[tokio::test]
async fn a_reply_that_lies_in_the_kernel_at_the_signal_arrives_whole() {
    let mut server = Server::start(&PATIENT);
    let (connection, mut driver) = Connection::undriven(&server, 2 << 20).await;
    let call = connection.send(RUN, &framed(&amplified(1_536_000)), true).await;
    server.signal("STOP");
    for _ in 0..10 {
        let _ = futures_util::FutureExt::now_or_never(&mut driver);
        tokio::task::yield_now().await;
    }
    server.signal("CONT");
    server.reaches(r#"requests_total{op="repeat_rows",code="OK"}"#, |count| count == 1.0).await;
    server.signal("TERM");
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    tokio::spawn(driver);
    let (reply, status) = call.finish().await;
    assert!(reply.len() > 1_536_000 && status.code() == Code::Ok);
    assert!(server.exit_status().await.success());
}

#[tokio::test]
async fn the_drain_timeout_or_a_second_signal_ends_a_drain_that_cannot_finish() {
    for (timeout, signals) in [("300ms", &["TERM"][..]), ("10m", &["TERM", "INT"])] {
        let mut server = Server::start(&["--drain-timeout", timeout, "--stall-timeout", "10m"]);
        let connection = Connection::to(&server).await;
        let _stuck = connection.send(RUN, &Bytes::from_static(&[0, 0, 0, 0, 9]), false).await;
        server.reserved_reaches(|bytes| bytes > 0.0).await;
        signals.iter().for_each(|signal| server.signal(signal));
        assert!(server.exit_status().await.success());
    }
}
