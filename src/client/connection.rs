//! One HTTP/2 connection to a server, and the calls on it. It needs a `LocalSet`.

use std::{future::poll_fn, path::PathBuf, pin::Pin, sync::Arc, task::Poll, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use h2::{RecvStream, SendStream, client};
use http::{HeaderMap, HeaderValue, Request, Uri, header};
use prost::Message;
use tokio::{
    net::{TcpStream, UnixStream},
    time::timeout,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore, pki_types::ServerName},
};
use tonic::{Code, Status};

use crate::{
    server::{Address, Coalesced, Io, frames, tls},
    text,
};

const MAX_FRAME_BYTES: u32 = 1 << 20;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

pub struct Target {
    pub address: Address,
    pub tls: bool,
    /// In place of the system's authorities.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub token_file: Option<PathBuf>,
    pub connect_timeout: Duration,
}

#[derive(Clone)]
pub struct Connection {
    sender: client::SendRequest<Bytes>,
    origin: Uri,
    token: Option<HeaderValue>,
}

impl Target {
    pub async fn connect(&self) -> Result<Connection> {
        let token = self.token_file.as_ref().map(|path| {
            token(&text::read(path)?).with_context(|| format!("--token-file {}", path.display()))
        });
        let (token, tls) = (token.transpose()?, self.tls.then(|| self.connector()).transpose()?);
        let connection = timeout(self.connect_timeout, self.open(tls, token)).await;
        let connection = connection
            .unwrap_or_else(|_| Err(anyhow!("it did not answer in {:?}", self.connect_timeout)));
        connection.with_context(|| format!("cannot connect to {}", self.address))
    }

    fn connector(&self) -> Result<TlsConnector> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => {
                tls::certificates(path).with_context(|| format!("--ca {}", path.display()))?
            }
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = ClientConfig::builder_with_provider(tls::provider());
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((cert, key)) => builder.with_client_auth_cert(
                tls::certificates(cert).with_context(|| format!("--cert {}", cert.display()))?,
                tls::private_key(key).with_context(|| format!("--key {}", key.display()))?,
            )?,
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Arc::new(config).into())
    }

    async fn open(
        &self,
        tls: Option<TlsConnector>,
        token: Option<HeaderValue>,
    ) -> Result<Connection> {
        let (mut io, authority): (Box<dyn Io>, &str) = match &self.address {
            Address::Tcp(address) => {
                let socket = TcpStream::connect(address).await?;
                socket.set_nodelay(true)?;
                (Box::new(socket), address)
            }
            Address::Unix(path) => (Box::new(UnixStream::connect(path).await?), "localhost"),
        };
        let origin: Uri =
            format!("{}://{authority}", if tls.is_some() { "https" } else { "http" }).parse()?;
        if let Some(tls) = tls {
            let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
            let secured = tls.connect(ServerName::try_from(host.to_owned())?, io).await;
            io = Box::new(secured.map_err(explain_tls)?);
        }
        let (for_h2, wire) = Coalesced::pair(io);
        let (sender, mut driver) = client::Builder::new()
            .max_frame_size(MAX_FRAME_BYTES)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .handshake(for_h2)
            .await?;
        let ping = driver.ping_pong();
        // However the connection ends, its calls hear of it.
        tokio::task::spawn_local(poll_fn(move |cx| {
            let ended = Pin::new(&mut driver).poll(cx).is_ready();
            let failed = matches!(wire.poll_send(cx), Poll::Ready(Err(_)));
            if ended || failed { Poll::Ready(()) } else { Poll::Pending }
        }));
        if let Some(mut ping) = ping {
            // Under TLS 1.3 a client learns that its certificate was refused only after the handshake.
            let hint = match self.identity {
                Some(_) => "it refused --cert, or does not speak gRPC",
                None => "it does not speak gRPC, or differs on whether to use TLS",
            };
            ping.ping(h2::Ping::opaque()).await.context(hint)?;
        }
        Ok(Connection { sender, origin, token })
    }
}

fn explain_tls(cause: std::io::Error) -> anyhow::Error {
    // rustls passes this one on with no type of its own.
    if cause.to_string().contains("CaUsedAsEndEntity") {
        return anyhow!(
            "its certificate is an authority's; make it with basicConstraints=CA:FALSE"
        );
    }
    cause.into()
}

/// The first token of a file in the server's form.
fn token(text: &str) -> Result<HeaderValue> {
    let line = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let mut value =
        HeaderValue::try_from(format!("Bearer {}", line.context("it holds no token")?))?;
    value.set_sensitive(true);
    Ok(value)
}

impl Connection {
    pub async fn call(&self, path: &'static str) -> Result<(SendStream<Bytes>, Replies)> {
        let mut uri = self.origin.clone().into_parts();
        uri.path_and_query = Some(http::uri::PathAndQuery::from_static(path));
        let mut head = Request::post(uri).body(())?;
        let headers = head.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        headers.extend(self.token.clone().map(|token| (header::AUTHORIZATION, token)));
        let (head, body) = self.sender.clone().ready().await?.send_request(head, false)?;
        Ok((body, Replies { head: Some(head), body: None, current: Bytes::new() }))
    }

    /// Takes a message that already has its prefix.
    pub async fn unary_framed<M: Message + Default>(
        &self,
        path: &'static str,
        request: Bytes,
    ) -> Result<M> {
        let (mut body, mut replies) = self.call(path).await?;
        // If the server has already ended the call, its status says more than this would.
        let _ = body.send_data(request, true);
        let reply = replies.next().await?.context("the server sent no reply")?;
        ensure!(replies.next::<M>().await?.is_none(), "the server sent two replies");
        Ok(reply)
    }

    pub async fn unary<M: Message + Default>(
        &self,
        path: &'static str,
        request: &impl Message,
    ) -> Result<M> {
        self.unary_framed(path, frames::framed(&request.encode_to_vec())).await
    }
}

/// A status other than OK, from the server.
#[derive(Debug, thiserror::Error)]
#[error("{message} ({code:?})")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

pub struct Replies {
    head: Option<client::ResponseFuture>,
    body: Option<RecvStream>,
    current: Bytes,
}

impl Replies {
    /// The next message, or `None` once the call has ended well.
    pub async fn next<M: Message + Default>(&mut self) -> Result<Option<M>> {
        if !self.refill().await? {
            return Ok(None);
        }
        let length = self.take(frames::PREFIX_BYTES).await?.slice(1..).get_u32();
        Ok(Some(M::decode(self.take(length as usize).await?)?))
    }

    async fn take(&mut self, length: usize) -> Result<Bytes> {
        if length <= self.current.len() {
            return Ok(self.current.split_to(length));
        }
        let mut bytes = BytesMut::with_capacity(length);
        while bytes.len() < length {
            ensure!(self.refill().await?, "the reply ended in the middle of a message");
            bytes.extend_from_slice(
                &self.current.split_to(self.current.len().min(length - bytes.len())),
            );
        }
        Ok(bytes.freeze())
    }

    async fn refill(&mut self) -> Result<bool> {
        if let Some(head) = self.head.take() {
            let (head, body) = head.await?.into_parts();
            ensure!(
                head.status.is_success(),
                "the server answered with HTTP status {}",
                head.status
            );
            match head.headers.contains_key(Status::GRPC_STATUS) {
                true => check(&head.headers)?,
                false => self.body = Some(body),
            }
        }
        while self.current.is_empty() {
            let Some(body) = &mut self.body else { return Ok(false) };
            if let Some(data) = body.data().await {
                self.current = data?;
                body.flow_control().release_capacity(self.current.len())?;
            } else {
                check(&body.trailers().await?.unwrap_or_default())?;
                self.body = None;
            }
        }
        Ok(true)
    }
}

fn check(headers: &HeaderMap) -> Result<()> {
    match Status::from_header_map(headers) {
        None => bail!("the call ended with no status"),
        Some(status) if status.code() == Code::Ok => Ok(()),
        Some(status) => {
            Err(Refusal { code: status.code(), message: status.message().to_owned() }.into())
        }
    }
}
