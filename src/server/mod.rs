//! The server's life: bind, announce, accept until a signal, drain.
//!
//! The main thread accepts connections, serves metrics and does upkeep. Calls are on the I/O threads.

mod acceptor;
mod control;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inference;
mod io_threads;
mod layers;
mod method;
mod native;
mod pipeline;
mod record;
mod router;
mod scrape;
mod transport;
mod wire;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    time,
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
pub use transport::{Address, tls::TlsFiles};
pub use wire::{decode, encode, proto};

use self::{
    acceptor::Acceptor,
    control::Control,
    io_threads::{IoThreads, Shared},
    layers::{Auth, Gate, Layers, Slots, Tokens},
    pipeline::Limits,
    scrape::Pages,
    transport::{Allowance, Listener, Settings},
};
use crate::{
    catalog::{Folders, GpuTables, TableLoader},
    engine::{self, Engine},
    memory::MAX_REGIONS,
    metrics,
};

/// A pooled buffer is freed after going unused for between one and two of these.
const POOL_UPKEEP: Duration = Duration::from_secs(5);
/// The part of the drain timeout that is kept for the process to exit in.
const EXIT_TIME: Duration = Duration::from_millis(100);

pub struct Config {
    pub listen: Vec<Address>,
    pub metrics_listen: String,
    pub max_message_bytes: usize,
    pub max_connections: u32,
    pub max_calls: u32,
    pub stall_timeout: Duration,
    pub drain_timeout: Duration,
    pub tls: Option<TlsFiles>,
    pub token_file: Option<PathBuf>,
    pub folders: Folders,
    pub table_memory: u64,
    pub gpu_tables: Vec<String>,
}

pub fn serve(config: &Config, engine: engine::Config) -> Result<()> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(run(config, engine))
}

async fn run(config: &Config, mut engine: engine::Config) -> Result<()> {
    // Whatever can fail comes before the first log line, so that a failure is the only line.
    let mut signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let settings = Arc::new(Settings {
        tls: config.tls.as_ref().map(TlsFiles::load).transpose()?,
        stall_timeout: config.stall_timeout,
        allowance: Allowance::beside(engine.memory_budget),
    });
    let auth = Arc::new(auth(config)?);
    config.folders.check_readable()?;
    let (listeners, scrapes) = bind(config).await?;
    let recorder = metrics::install()?;
    let device_lost = CancellationToken::new();
    let lost = device_lost.clone();
    engine.on_fault = Arc::new(move || lost.cancel());
    let (threads, engine) = (engine.workers, Arc::new(Engine::start(&engine)?));
    let tables = table_loader(config, &engine)?;
    let limits =
        Limits { max_message_bytes: config.max_message_bytes, stall_timeout: config.stall_timeout };
    let layers =
        Layers { gate: Gate::default(), auth, slots: Slots::new(config.max_calls as usize) };
    let control = Control::new(&engine, config.max_message_bytes).await?;
    let shared = Shared { engine, control, limits, layers, settings };
    let threads = Arc::new(IoThreads::start(threads, &shared)?);

    announce(&shared.engine);
    let acceptor =
        Acceptor::new(config.max_connections, shared.engine.regions().map_or(0, |_| MAX_REGIONS));
    let catalog = &shared.engine.catalog;
    catalog.watch(&config.folders, tables)?;
    shared.control.health.set_serving(catalog.is_ready()).await;
    info!(address = %scrapes.local_addr()?, "serving metrics");
    let pages = Pages { recorder, acceptor: Arc::clone(&acceptor), shared: shared.clone() };
    tokio::spawn(scrape::serve(scrapes, pages));
    tokio::spawn(trim_pool(Arc::clone(&shared.engine)));
    for listener in listeners {
        let address = listener.address()?;
        if listener.is_beyond_loopback() && config.tls.is_none() && config.token_file.is_none() {
            warn!(%address, "anyone who can reach this address can call: set --tls-cert or --token-file");
        }
        info!(%address, tls = config.tls.is_some(), "listening");
        tokio::spawn(Arc::clone(&acceptor).accept(listener, Arc::clone(&threads)));
    }
    let report_health = async {
        if device_lost.run_until_cancelled(catalog.ready()).await.is_some() {
            shared.control.health.set_serving(true).await;
            info!("ready");
            device_lost.cancelled().await;
        }
        shared.control.health.set_live(false).await;
        shared.control.health.set_serving(false).await;
        std::future::pending().await
    };
    tokio::select! {
        () = any_of(&mut signals) => {}
        () = report_health => {}
    }

    info!("draining");
    shared.control.health.set_serving(false).await;
    shared.layers.gate.close();
    tokio::select! {
        () = acceptor.drain() => info!("drained"),
        () = time::sleep(config.drain_timeout.saturating_sub(EXIT_TIME)) => {
            warn!("calls were still open at --drain-timeout");
        }
        () = any_of(&mut signals) => warn!("a second signal cut the drain short"),
    }
    Ok(())
}

async fn any_of([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}

fn table_loader(config: &Config, engine: &Engine) -> Result<Arc<TableLoader>> {
    let mut placed = GpuTables { names: config.gpu_tables.clone(), gpus: Vec::new() };
    if !placed.names.is_empty() {
        placed.gpus =
            engine.gpus().map_err(|why| why.clone().within("--gpu-tables"))?.cloned().collect();
    }
    Ok(TableLoader::new(config.table_memory, placed))
}

fn auth(config: &Config) -> Result<Auth> {
    let load = |path: &PathBuf| {
        Tokens::load(path).with_context(|| format!("--token-file {}", path.display()))
    };
    Ok(Auth {
        tokens: config.token_file.as_ref().map(load).transpose()?,
        needs_certificate: config.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some()),
    })
}

async fn bind(config: &Config) -> Result<(Vec<Listener>, TcpListener)> {
    let mut listeners = Vec::new();
    for address in &config.listen {
        let listener = Listener::bind(address).await;
        listeners.push(listener.with_context(|| format!("cannot listen on {address}"))?);
    }
    let scrapes = TcpListener::bind(&config.metrics_listen)
        .await
        .with_context(|| format!("cannot serve metrics on {}", config.metrics_listen))?;
    Ok((listeners, scrapes))
}

fn announce(engine: &Engine) {
    info!(
        version = env!("CARGO_PKG_VERSION"),
        memory_budget_bytes = engine.budget().limit(),
        "tensorsplice started"
    );
    for device in engine.devices() {
        info!(device = %device.name, description = device.description, workers = device.workers, "found device");
    }
    if let Err(why) = engine.gpus() {
        info!("serving on the CPU only: {why}");
    }
}

async fn trim_pool(engine: Arc<Engine>) {
    loop {
        time::sleep(POOL_UPKEEP).await;
        engine.pool().trim();
    }
}
