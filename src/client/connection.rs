//! Connects tonic's clients to a server, with the credentials that the flags give.

use std::{
    error::Error,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures_util::TryFutureExt;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{
    server::{
        Address,
        proto::{self, tensor_service_client::TensorServiceClient},
    },
    text,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Target {
    pub address: Address,
    pub tls: bool,
    /// In place of the system's authorities.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub token_file: Option<PathBuf>,
}

pub type Client = TensorServiceClient<InterceptedService<Channel, Token>>;

pub struct Connection {
    pub client: Client,
    /// What health said on connecting, if the server has it.
    pub health: Health,
}

type Health = Result<ServingStatus, Status>;

impl Connection {
    pub async fn describe(&mut self) -> Result<proto::DescribeResponse> {
        Ok(self.client.describe(proto::DescribeRequest {}).await.map_err(refusal)?.into_inner())
    }
}

#[derive(Clone)]
pub struct Token(Option<AsciiMetadataValue>);

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}

impl Target {
    pub async fn connect(&self) -> Result<Connection> {
        let token = Token(self.token_file.as_deref().map(token).transpose()?);
        let mut endpoint = Endpoint::from_shared(match (&self.address, self.tls) {
            (Address::Tcp(address), true) => format!("https://{address}"),
            (Address::Tcp(address), false) => format!("http://{address}"),
            (Address::Unix(_), true) => "https://localhost".to_owned(),
            (Address::Unix(_), false) => "http://localhost".to_owned(),
        })?;
        if self.tls {
            endpoint = endpoint.tls_config(self.tls_config()?)?;
        }
        let opened = tokio::time::timeout(CONNECT_TIMEOUT, self.open(endpoint)).await;
        let (channel, health) = opened
            .unwrap_or_else(|_| Err(anyhow!("it did not answer in {CONNECT_TIMEOUT:?}")))
            .with_context(|| format!("cannot connect to {}", self.address))?;
        let client = TensorServiceClient::with_interceptor(channel, token);
        Ok(Connection { client: client.max_decoding_message_size(usize::MAX), health })
    }

    fn tls_config(&self) -> Result<ClientTlsConfig> {
        let read = |flag: &str, path: &Path| {
            text::read(path).with_context(|| format!("{flag} {}", path.display()))
        };
        let config = match &self.ca {
            Some(ca) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read("--ca", ca)?))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        let Some((cert, key)) = &self.identity else { return Ok(config) };
        Ok(config.identity(Identity::from_pem(read("--cert", cert)?, read("--key", key)?)))
    }

    /// Asks for health too, since a refused certificate or a wrong protocol shows only at the first call.
    async fn open(&self, endpoint: Endpoint) -> Result<(Channel, Health)> {
        let channel = match self.address.clone() {
            Address::Tcp(_) => endpoint.connect().await,
            Address::Unix(path) => {
                let connect = move |_| UnixStream::connect(path.clone()).map_ok(TokioIo::new);
                endpoint.connect_with_connector(tower::service_fn(connect)).await
            }
        };
        let channel = channel.map_err(|cause| match anyhow!(cause).root_cause().to_string() {
            cause if cause.contains("CaUsedAsEndEntity") => {
                anyhow!("its certificate is an authority's; make it with basicConstraints=CA:FALSE")
            }
            cause => anyhow!(cause),
        })?;
        match HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await {
            // Only a status that tonic made up has a source.
            Err(status) if status.source().is_some() => Err(anyhow!(match self.identity {
                Some(_) => "it refused --cert, or does not speak gRPC",
                None => "it does not speak gRPC, or differs on whether to use TLS",
            })),
            health => Ok((channel, health.map(|reply| reply.into_inner().status()))),
        }
    }
}

/// The first token of a file in the server's form.
fn token(path: &Path) -> Result<AsciiMetadataValue> {
    let first = || {
        let text = text::read(path)?;
        let line =
            text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
        let mut value: AsciiMetadataValue =
            format!("Bearer {}", line.context("it holds no token")?).parse()?;
        value.set_sensitive(true);
        anyhow::Ok(value)
    };
    first().with_context(|| format!("--token-file {}", path.display()))
}

/// A status other than OK, in a person's words.
pub fn refusal(status: Status) -> anyhow::Error {
    anyhow!("{} ({:?})", status.message(), status.code())
}
