//! `tensorsplice serve`: its flags, their defaults, and logging.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{
    EnvFilter,
    filter::{LevelFilter, filter_fn},
    prelude::*,
};

use super::flags::{self, Device};
use crate::{
    engine,
    memory::system,
    server::{self, Address, TlsFiles},
    text,
};

const DEFAULT_BUDGET_BYTES: u64 = 1 << 30;

#[derive(Args)]
pub struct Serve {
    /// Where to serve gRPC: HOST:PORT or unix:PATH. Repeat it, or separate with commas.
    #[arg(
        long,
        env = "TENSORSPLICE_LISTEN",
        value_name = "ADDRESS",
        value_delimiter = ',',
        default_value = "127.0.0.1:50051"
    )]
    listen: Vec<Address>,

    /// Where to serve /metrics, /healthz and /livez.
    #[arg(
        long,
        env = "TENSORSPLICE_METRICS_LISTEN",
        value_name = "HOST:PORT",
        default_value = "127.0.0.1:9464"
    )]
    metrics_listen: String,

    /// auto: a GPU for requests that ask for one or whose tables are on one, else the CPU. cpu: no GPU is opened. cuda: every
    /// request runs on a GPU.
    #[arg(long, env = "TENSORSPLICE_DEVICE", value_enum, default_value = "auto")]
    device: Device,

    /// CPU workers, and as many I/O threads [default: the cores that the process may use]
    #[arg(long, env = "TENSORSPLICE_WORKERS", value_name = "N", value_parser = flags::thread_count())]
    workers: Option<usize>,

    /// The memory for requests and results in flight [default: 1GiB, or half of the container's limit if that is less]
    #[arg(long, env = "TENSORSPLICE_MEMORY_BUDGET", value_name = "SIZE", value_parser = flags::size)]
    memory_budget: Option<u64>,

    /// The largest request message, and the largest unary reply.
    #[arg(long, env = "TENSORSPLICE_MAX_MESSAGE_SIZE", value_name = "SIZE", value_parser = message_size, default_value = "64MiB")]
    max_message_size: usize,

    /// The most memory that batches may take on each GPU; one job may take half.
    #[arg(long, env = "TENSORSPLICE_DEVICE_MEMORY", value_name = "SIZE", value_parser = flags::size, default_value = "4GiB")]
    device_memory: u64,

    /// The primitives cached for each device; 0 disables the cache.
    #[arg(long, env = "TENSORSPLICE_CACHE_ENTRIES", value_name = "N", default_value_t = 1024)]
    cache_entries: u32,

    /// gRPC connections. A few more are let in briefly, and answered on health alone.
    #[arg(long, env = "TENSORSPLICE_MAX_CONNECTIONS", value_name = "N", value_parser = count(), default_value_t = 1024)]
    max_connections: u32,

    /// Calls open at once, on all connections together.
    #[arg(long, env = "TENSORSPLICE_MAX_CALLS", value_name = "N", value_parser = count(), default_value_t = 8192)]
    max_calls: u32,

    /// How long a caller may stall in a handshake, in sending a request or in reading a reply.
    #[arg(long, env = "TENSORSPLICE_STALL_TIMEOUT", value_name = "TIME", value_parser = text::positive_time, default_value = "15s")]
    stall_timeout: Duration,

    /// How long calls in flight get to finish after SIGTERM or SIGINT.
    #[arg(long, env = "TENSORSPLICE_DRAIN_TIMEOUT", value_name = "TIME", value_parser = text::time, default_value = "20s")]
    drain_timeout: Duration,

    #[command(flatten)]
    catalog: flags::Catalog,

    /// The tables to keep on every GPU too, or * for all. Requests that use them then run there.
    /// [default: all under --device cuda, else none]
    #[arg(long, env = "TENSORSPLICE_GPU_TABLES", value_name = "NAME", value_delimiter = ',')]
    gpu_tables: Vec<String>,

    /// Let callers register POSIX shared memory, and so read and write any object that this user may.
    #[arg(long, env = "TENSORSPLICE_ALLOW_SHARED_MEMORY", value_parser = clap::builder::BoolishValueParser::new())]
    allow_shared_memory: bool,

    /// Serve TLS with this PEM certificate chain.
    #[arg(long, env = "TENSORSPLICE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's PEM private key.
    #[arg(long, env = "TENSORSPLICE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Need a client certificate that one of these PEM authorities signed, for all but health.
    #[arg(long, env = "TENSORSPLICE_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,

    /// Need one of this file's bearer tokens, one a line, for all but health.
    #[arg(long, env = "TENSORSPLICE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Logs go to standard error, filtered by RUST_LOG.
    #[arg(long, env = "TENSORSPLICE_LOG_FORMAT", value_enum, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn count() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=1_000_000)
}

fn message_size(text: &str) -> Result<usize, String> {
    match flags::size(text)? {
        bytes @ ..=0x8000_0000 => Ok(bytes as usize),
        _ => Err("protobuf allows 2GiB at most".to_owned()),
    }
}

impl Serve {
    pub fn run(self) -> Result<()> {
        start_logging(self.log_format);
        let default_budget =
            || DEFAULT_BUDGET_BYTES.min(system::container_limit_bytes().unwrap_or(u64::MAX) / 2);
        let engine = engine::Config {
            memory_budget: self.memory_budget.unwrap_or_else(default_budget),
            device_memory: self.device_memory,
            cache_entries: self.cache_entries as usize,
            shared_memory: self.allow_shared_memory,
            ..engine::Config::unbounded(
                self.device.kind(),
                self.workers.unwrap_or_else(flags::cores),
            )
        };
        let config = server::Config {
            listen: self.listen,
            metrics_listen: self.metrics_listen,
            max_message_bytes: self.max_message_size,
            max_connections: self.max_connections,
            max_calls: self.max_calls,
            stall_timeout: self.stall_timeout,
            drain_timeout: self.drain_timeout,
            tls: (self.tls_cert.zip(self.tls_key)).map(|(cert, key)| TlsFiles {
                cert,
                key,
                client_ca: self.tls_client_ca,
            }),
            token_file: self.token_file,
            folders: self.catalog.folders(),
            table_memory: self.catalog.table_memory(),
            gpu_tables: match self.device {
                Device::Cuda if self.gpu_tables.is_empty() => vec!["*".to_owned()],
                _ => self.gpu_tables,
            },
        };
        server::serve(&config, engine)
    }
}

fn start_logging(format: LogFormat) {
    // `EnvFilter`'s own parser prints its complaints, as of `trace`, outside the log's format.
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    let (mut directives, mut unread) = (Vec::new(), Vec::new());
    for each in wanted.split(',').filter(|each| !each.is_empty()) {
        match each.parse() {
            Ok(directive) => directives.push(directive),
            Err(_) => unread.push(each),
        }
    }
    if directives.is_empty() {
        directives.push(LevelFilter::INFO.into());
    }
    let filter = directives.into_iter().fold(EnvFilter::default(), EnvFilter::add_directive);
    // Below INFO, libraries log what callers send, which may be tokens or tensors.
    let discreet = filter_fn(|event| {
        *event.level() <= Level::INFO || event.target().starts_with(env!("CARGO_CRATE_NAME"))
    });
    // A log that cannot be written is no reason to stop serving.
    let logs = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let logs = match format {
        LogFormat::Text => logs.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(discreet).with(logs).init();
    for directive in unread {
        tracing::warn!(directive, "ignoring a part of RUST_LOG that is not a filter");
    }
}
