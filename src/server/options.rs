//! How the server listens and whom it lets in, as its flags say it.

use std::{path::PathBuf, time::Duration};

use clap::Args;

use super::transport::Address;
use crate::text;

#[derive(Args)]
pub struct Options {
    /// Where to serve gRPC: HOST:PORT or unix:PATH. Repeat it, or separate with commas.
    #[arg(
        long,
        env = "TENSORSPLICE_LISTEN",
        value_name = "ADDRESS",
        value_delimiter = ',',
        default_value = "127.0.0.1:50051"
    )]
    pub listen: Vec<Address>,

    /// Where to serve /metrics, /healthz and /livez.
    #[arg(
        long,
        env = "TENSORSPLICE_METRICS_LISTEN",
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:9464"
    )]
    pub metrics_listen: String,

    /// The largest request message, and the largest unary reply.
    #[arg(long, env = "TENSORSPLICE_MAX_MESSAGE_SIZE", value_name = "SIZE", value_parser = message_size, default_value = "64MiB")]
    pub max_message_size: usize,

    /// gRPC connections. A few more are let in briefly, and answered on health alone.
    #[arg(long, env = "TENSORSPLICE_MAX_CONNECTIONS", value_name = "N", value_parser = count(), default_value_t = 1024)]
    pub max_connections: u32,

    /// Calls open at once, on all connections together.
    #[arg(long, env = "TENSORSPLICE_MAX_CALLS", value_name = "N", value_parser = count(), default_value_t = 8192)]
    pub max_calls: u32,

    /// How long a caller may stall in a handshake, in sending a request or in reading a reply.
    #[arg(long, env = "TENSORSPLICE_STALL_TIMEOUT", value_name = "TIME", value_parser = text::positive_time, default_value = "15s")]
    pub stall_timeout: Duration,

    /// How long calls in flight get to finish after SIGTERM or SIGINT.
    #[arg(long, env = "TENSORSPLICE_DRAIN_TIMEOUT", value_name = "TIME", value_parser = text::time, default_value = "20s")]
    pub drain_timeout: Duration,

    /// The tables to keep on every GPU too, or * for all. Requests that use them then run there.
    /// [default: all under --device cuda, else none]
    #[arg(long, env = "TENSORSPLICE_GPU_TABLES", value_name = "NAME", value_delimiter = ',')]
    pub gpu_tables: Vec<String>,

    /// Need one of this file's bearer tokens, one a line, for all but health.
    #[arg(long, env = "TENSORSPLICE_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Serve TLS with this PEM certificate chain.
    #[arg(long, env = "TENSORSPLICE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's PEM private key.
    #[arg(long, env = "TENSORSPLICE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Need a client certificate that one of these PEM authorities signed, for all but health.
    #[arg(long, env = "TENSORSPLICE_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
}

fn count() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=1_000_000)
}

fn message_size(text: &str) -> Result<usize, String> {
    match text::size(text)? {
        bytes @ ..=0x8000_0000 => Ok(bytes as usize),
        _ => Err("protobuf allows 2GiB at most".to_owned()),
    }
}
