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

fn data(seed: u64) -> Bytes {
    let mut bytes = vec![0; BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

async fn echo(connection: &Connection, seed: u64) -> RawCall {
    let input = proto::Tensor {
        dtype: proto::Dtype::Uint8.into(),
        shape: vec![BYTES as i64],
        payload: Some(Payload::Data(data(seed))),
        ..Default::default()
    };
    let work = Some(Work::Op(proto::Op { kind: Some(Kind::Concat(Default::default())) }));
    let request = proto::RunRequest { inputs: vec![input], work, ..Default::default() };
    connection.send(RUN, &framed(&request), true).await
}

async fn check(call: RawCall, seed: u64) {
    let (bytes, status) = call.finish().await;
    assert_eq!(status.code(), Code::Ok);
    let reply = proto::RunResponse::decode(&bytes[5..]).unwrap();
    assert!(reply.outputs[0].payload == Some(Payload::Data(data(seed))), "reply {seed} is wrong");
}

/// Calls until this many replies in a row have been lent, or gives up.
async fn is_lent(server: &Server, connection: &Connection, in_a_row: u64) -> bool {
    let mut count = 0;
    for seed in 1000..1200 {
        let before = server.metric(LENT);
        check(echo(connection, seed).await, seed).await;
        count = if server.metric(LENT) > before { count + 1 } else { 0 };
        if count == in_a_row {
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

#[tokio::test]
async fn unread_replies_outlast_later_calls_on_their_connection_and_on_others() {
    let mut command = binary();
    command.env("RUST_LOG", "tensorsplice=debug");
    let mut server = Server::start_with(command, &[]);
    let (address, switch) = relay(&server).await;
    let (slow, other) = (Connection::wide(&address).await, Connection::wide(&server.address).await);
    // More in a row than a connection has blocks, so receipts must be freeing them.
    if !is_lent(&server, &slow, 20).await {
        assert!(server.stop().await.contains("replies are copied"), "replies were not lent");
        return eprintln!("skipped: this system lends no pages");
    }
    let served = r#"requests_total{op="concat",code="OK"}"#;
    let (lent, before, mut unread) = (server.metric(LENT), server.metric(served), Vec::new());
    switch.send_replace(false);
    for seed in 1..=3 {
        unread.push((echo(&slow, seed).await, seed));
        server.reaches(served, |count| count == before + seed as f64).await;
    }
    server.reaches(LENT, |bytes| bytes > lent).await;
    assert!(is_lent(&server, &other, 3).await);
    // Long enough for unused blocks to be freed.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    switch.send_replace(true);
    for (call, seed) in unread {
        check(call, seed).await;
    }
    assert!(is_lent(&server, &slow, 3).await);
    // An unanswered PING holds up neither the least call nor a drain.
    slow.assert_serving().await;
    server.stop().await;
}

#[tokio::test]
async fn the_flag_has_every_reply_copied() {
    let server = Server::start(&["--copy-replies"]);
    assert!(!is_lent(&server, &Connection::wide(&server.address).await, 1).await);
}
