//! A caller that speaks HTTP/2 itself, so that it can send half a message or leave a reply unread.

use bytes::Bytes;
use h2::{SendStream, client};
use prost::Message;
use tokio::net::TcpStream;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::{
    proto::{RunRequest, StreamRequest, stream_request::Body},
    server::Server,
};

pub const RUN: &str = "/tensorsplice.v1.TensorService/Run";
pub const STREAM: &str = "/tensorsplice.v1.TensorService/Stream";
pub const HEALTH: &str = "/grpc.health.v1.Health/Check";

pub fn prefix(length: usize) -> Bytes {
    [&[0], &(length as u32).to_be_bytes()[..]].concat().into()
}

pub fn framed(message: &impl Message) -> Bytes {
    [prefix(message.encoded_len()), message.encode_to_vec().into()].concat().into()
}

pub fn on_stream(id: u64, request: RunRequest) -> Bytes {
    framed(&StreamRequest { id, body: Some(Body::Run(request)) })
}

/// The messages in a reply's bytes.
pub fn unframed<M: Message + Default>(mut wire: &[u8]) -> Vec<M> {
    let next = || {
        let length = u32::from_be_bytes(wire.split_off(..5)?[1..].try_into().unwrap());
        Some(M::decode(wire.split_off(..length as usize).unwrap()).unwrap())
    };
    std::iter::from_fn(next).collect()
}

#[track_caller]
pub fn assert_refusal(status: &Status, code: Code, reason: &str, words: &str) {
    let info = status.get_details_error_info().unwrap_or_else(|| panic!("{status}"));
    assert_eq!(
        (status.code(), &info.domain[..], &info.reason[..]),
        (code, "tensorsplice", reason),
        "{status}"
    );
    assert!(status.message().contains(words) && status.message().len() <= 768, "{status}");
}

pub struct Connection(client::SendRequest<Bytes>);

pub struct RawCall {
    body: SendStream<Bytes>,
    reply: client::ResponseFuture,
}

impl Connection {
    /// Each call's window is HTTP/2's default of 64 KiB, and an unread one blocks no other.
    pub async fn to(server: &Server) -> Self {
        let (connection, driver) = Self::undriven(server, 65_535).await;
        tokio::spawn(driver);
        connection
    }

    pub async fn undriven(server: &Server, window: u32) -> (Self, client::Connection<TcpStream>) {
        Self::open_with(&server.address, client::Builder::new().initial_window_size(window)).await
    }

    pub async fn open_with(
        address: &str,
        builder: &mut client::Builder,
    ) -> (Self, client::Connection<TcpStream>) {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        builder.initial_connection_window_size(1 << 30);
        let (sender, driver) = builder.handshake(socket).await.unwrap();
        (Self(sender), driver)
    }

    pub async fn open(&self, path: &str, headers: &[(&str, &str)]) -> RawCall {
        let head = http::Request::post(format!("http://localhost{path}"));
        let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        let head = head.header("content-type", "application/grpc").body(()).unwrap();
        let (reply, body) =
            self.0.clone().ready().await.unwrap().send_request(head, false).unwrap();
        RawCall { body, reply }
    }

    pub async fn send(&self, path: &str, bytes: &Bytes, end: bool) -> RawCall {
        let mut call = self.open(path, &[]).await;
        call.send(bytes, end);
        call
    }

    pub async fn assert_serving(&self) {
        let (reply, status) = self.send(HEALTH, &prefix(0), true).await.finish().await;
        assert_eq!((&reply[..], status.code()), (&[0, 0, 0, 0, 2, 8, 1][..], Code::Ok));
    }
}

impl RawCall {
    /// Queues bytes, which go as the server's window allows. A call that has ended takes none.
    pub fn send(&mut self, bytes: &Bytes, end: bool) {
        let _ = self.body.send_data(bytes.clone(), end);
    }

    /// Reads the reply's bytes and status, which for a reset is the one that gRPC gives it.
    pub async fn finish(self) -> (Vec<u8>, Status) {
        let (head, mut body) = self.reply.await.unwrap().into_parts();
        let mut bytes = Vec::new();
        if let Some(status) = Status::from_header_map(&head.headers) {
            return (bytes, status);
        }
        while let Some(data) = body.data().await {
            let data = match data {
                Err(reset) if reset.reason() == Some(h2::Reason::CANCEL) => {
                    return (bytes, Status::cancelled("the stream was reset"));
                }
                data => data.unwrap(),
            };
            body.flow_control().release_capacity(data.len()).unwrap();
            bytes.extend_from_slice(&data);
        }
        (bytes, Status::from_header_map(&body.trailers().await.unwrap().unwrap()).unwrap())
    }

    /// Takes `bytes` of the reply every 20 ms, for a minute at most.
    pub async fn trickle(self, bytes: usize) {
        let mut body = self.reply.await.unwrap().into_body();
        for _ in 0..3000 {
            while let Some(Some(Ok(_))) = futures_util::FutureExt::now_or_never(body.data()) {}
            let flow = body.flow_control();
            let _ = flow.release_capacity(bytes.min(flow.used_capacity()));
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }

    pub async fn status(self) -> Status {
        self.finish().await.1
    }
}
