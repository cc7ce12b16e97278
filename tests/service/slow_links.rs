//! Callers behind a slow link, whose frames each take longer than `--stall-timeout`.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpSocket,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tonic::Code;

use crate::{calls::*, proto::RunResponse, raw::*, server::Server};

/// About 200 KB a second.
async fn forward(mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> std::io::Result<()> {
    let mut piece = [0; 4000];
    while let count @ 1.. = from.read(&mut piece).await? {
        to.write_all(&piece[..count]).await?;
        tokio::time::sleep(Duration::from_micros(5 * count as u64)).await;
    }
    Ok(())
}

/// With windows and frames as large as grpcio's.
async fn slow_connection(server: &Server) -> Connection {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, far) = (listener.local_addr().unwrap().to_string(), TcpSocket::new_v4().unwrap());
    // A real link has little room of its own, so what is not yet across stays with the sender.
    far.set_recv_buffer_size(16 << 10).unwrap();
    let (from_server, to_server) =
        far.connect(server.address.parse().unwrap()).await.unwrap().into_split();
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(4 << 20).max_frame_size(4 << 20);
    let (connection, driver) = Connection::open_with(&address, &mut builder).await;
    let (from_client, to_client) = listener.accept().await.unwrap().0.into_split();
    tokio::spawn(forward(from_client, to_server));
    tokio::spawn(forward(from_server, to_client));
    tokio::spawn(driver);
    // The server's settings have come once this is answered.
    connection.assert_serving().await;
    connection
}

#[tokio::test(flavor = "multi_thread")]
async fn steady_uploads_that_share_a_slow_link_are_not_stalls() {
    let server = Server::start(&["--stall-timeout", "1s"]);
    let connection = slow_connection(&server).await;
    let gather = crate::proto::op::Kind::GatherRows(Default::default());
    let message = framed(&request(gather, vec![random(&[500_000]), int64s(&[7])]));
    let calls = join_all([0; 2].map(|_| connection.send(RUN, &message, true))).await;
    for (reply, status) in join_all(calls.into_iter().map(RawCall::finish)).await {
        assert_eq!(status.code(), Code::Ok, "{status}");
        assert_eq!(
            data(&unframed::<RunResponse>(&reply)[0].outputs[0]),
            data(&random(&[500_000]))[7..8]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_steady_download_is_not_a_stall() {
    let server = Server::start(&["--stall-timeout", "1s"]);
    let connection = slow_connection(&server).await;
    let _call = connection.send(RUN, &framed(&amplified(12 * MIB)), true).await;
    server.reserved_reaches(|bytes| bytes > 12e6).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(server.metric(r#"stalls_total{side="reader"}"#), 0.0);
    assert!(server.metric("memory_reserved_bytes") > 12e6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_call_is_ended_though_its_connection_is_in_use() {
    let server = Server::start(&["--stall-timeout", "300ms"]);
    let connection = Connection::to(&server).await;
    let _upload = connection.send(RUN, &prefix(1000), false).await;
    let _download = connection.send(RUN, &framed(&amplified(MIB)), true).await;
    let small = framed(&columns(10, &[100]).0);
    crate::server::eventually("both were ended", async || {
        assert_eq!(connection.send(RUN, &small, true).await.status().await.code(), Code::Ok);
        ["sender", "reader"].map(|side| server.metric(&format!("stalls_total{{side=\"{side}\"}}")))
            == [1.0; 2]
    })
    .await;
}
