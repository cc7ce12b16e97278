//! Large replies are lent to the socket, and must stay as they were however late they are read.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tonic::Code;

use crate::{
    proto::{self, op::Kind, run_request::Work, tensor::Payload},
    raw::{Connection, RUN, RawCall, framed},
    server::{Server, binary},
};

const BYTES: usize = 300_000;
const LENT: &str = "lent_bytes_total";

/// A request so small that no window holds it back, for its seed again and again.
async fn call(connection: &Connection, seed: u64) -> RawCall {
    let inputs = [seed, BYTES as u64 / 8].map(|value| proto::Tensor {
        dtype: proto::Dtype::Int64.into(),
        shape: vec![1],
        payload: Some(Payload::Data(Bytes::copy_from_slice(&value.to_le_bytes()))),
        ..Default::default()
    });
    let work = Some(Work::Op(proto::Op { kind: Some(Kind::RepeatRows(Default::default())) }));
    let request = proto::RunRequest { inputs: inputs.into(), work, ..Default::default() };
    connection.send(RUN, &framed(&request), true).await
}

async fn check(call: RawCall, seed: u64) {
    let (bytes, status) = call.finish().await;
    assert_eq!(status.code(), Code::Ok);
    let reply = proto::RunResponse::decode(&bytes[5..]).unwrap();
    let expected = seed.to_le_bytes().repeat(BYTES / 8).into();
    assert!(reply.outputs[0].payload == Some(Payload::Data(expected)), "reply {seed} is wrong");
}

/// Calls until twenty replies in a row have been lent, or gives up. That is more than a connection
/// has blocks, so receipts must be freeing them.
async fn is_lent(server: &Server, connection: &Connection) -> bool {
    for _ in 0..10 {
        let before = server.metric(LENT);
        for seed in 1000..1020 {
            check(call(connection, seed).await, seed).await;
        }
        if server.metric(LENT) - before > 19.0 * BYTES as f64 {
            return true;
        }
    }
    false
}

/// A relay's address, and a switch. While that is off, replies stay unread in the system's buffers.
async fn relay(server: &Server) -> (String, watch::Sender<bool>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (switch, mut is_on)) = (listener.local_addr().unwrap(), watch::channel(true));
    let mut far = TcpStream::connect(&server.address).await.unwrap();
    tokio::spawn(async move {
        let mut near = listener.accept().await?.0;
        [&near, &far].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let ((mut requests, mut to_caller), (mut replies, mut to_server)) =
            (near.split(), far.split());
        let back = async {
            let mut bytes = vec![0; 64 << 10];
            while replies.peek(&mut [0]).await? > 0 && is_on.wait_for(|&on| on).await.is_ok() {
                let count = replies.read(&mut bytes).await?;
                to_caller.write_all(&bytes[..count]).await?;
            }
            Ok(())
        };
        tokio::try_join!(io::copy(&mut requests, &mut to_server), back)
    });
    (address.to_string(), switch)
}

/// A connection through a relay that is being lent its replies, or `None` if this system lends none.
async fn lending() -> Option<(Server, Connection, watch::Sender<bool>)> {
    let mut command = binary();
    command.env("RUST_LOG", "tensorsplice=debug");
    let mut server = Server::start_with(command, &["--stall-timeout", "10m"]);
    let (address, switch) = relay(&server).await;
    let connection = Connection::wide(&address).await;
    if !is_lent(&server, &connection).await {
        assert!(server.stop().await.contains("replies are copied"), "replies were not lent");
        eprintln!("skipped: this system lends no pages");
        return None;
    }
    Some((server, connection, switch))
}

/// Makes calls one after another, each once the last has been served, and reads no reply.
async fn leave_unread(server: &Server, connection: &Connection, count: u64) -> Vec<RawCall> {
    let served = r#"requests_total{op="repeat_rows",code="OK"}"#;
    let (before, mut unread) = (server.metric(served), Vec::new());
    for seed in 1..=count {
        unread.push(call(connection, seed).await);
        server.reaches(served, |count| count == before + seed as f64).await;
    }
    unread
}

#[tokio::test]
async fn unread_replies_outlast_later_calls_on_their_connection_and_on_others() {
    let Some((mut server, slow, switch)) = lending().await else { return };
    let lent = server.metric(LENT);
    switch.send_replace(false);
    let unread = leave_unread(&server, &slow, 3).await;
    server.reaches(LENT, |bytes| bytes > lent).await;
    assert!(is_lent(&server, &Connection::wide(&server.address).await).await);
    // Long enough for unused blocks to be freed.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    switch.send_replace(true);
    for (call, seed) in unread.into_iter().zip(1..) {
        check(call, seed).await;
    }
    assert!(is_lent(&server, &slow).await);
    slow.assert_serving().await;
    server.stop().await;
}

#[tokio::test]
async fn the_flag_has_every_reply_copied() {
    let server = Server::start(&["--copy-replies"]);
    is_lent(&server, &Connection::wide(&server.address).await).await;
    assert_eq!(server.metric(LENT), 0.0);
}

#[tokio::test]
async fn requests_are_still_served_while_unread_replies_fill_the_socket() {
    let Some((server, slow, switch)) = lending().await else { return };
    // Far more than the system buffers. The server must read on, with its PING unanswered.
    switch.send_replace(false);
    let unread = leave_unread(&server, &slow, 60).await;
    switch.send_replace(true);
    for (call, seed) in unread.into_iter().zip(1..) {
        check(call, seed).await;
    }
    server.all_memory_returns().await;
}
