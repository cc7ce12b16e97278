//! The server's life: bind, announce, accept until a signal, drain.
//!
//! The main thread accepts connections, serves metrics and does upkeep. Calls are on the I/O threads.

mod io_threads;
mod native;
mod router;
mod scrape;
mod transport;
mod wire;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time,
};
use tokio_util::sync::CancellationToken;
use tonic_health::{ServingStatus, server::HealthReporter};
use tracing::{info, warn};
pub use transport::Address;

use self::{
    io_threads::IoThreads,
    router::{SERVICE_NAME, Standard},
    transport::Listener,
};
use crate::{
    engine::{self, Engine},
    metrics,
};

/// Accepting fails when descriptors run out; trying again at once would only spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Histogram samples pile up until they are sorted into buckets.
const METRICS_UPKEEP: Duration = Duration::from_millis(250);
/// A pooled buffer is freed after going unused for between one and two of these.
const POOL_UPKEEP: Duration = Duration::from_secs(5);

pub struct Config {
    pub listen: Vec<Address>,
    pub metrics_listen: String,
    pub max_message_bytes: usize,
    pub drain_timeout: Duration,
}

pub fn serve(config: &Config, engine: engine::Config) -> Result<()> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(run(config, engine))
}

async fn run(config: &Config, mut engine: engine::Config) -> Result<()> {
    let mut listeners = Vec::new();
    for address in &config.listen {
        listeners.push(
            Listener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?,
        );
    }
    let scrapes = TcpListener::bind(&config.metrics_listen)
        .await
        .with_context(|| format!("cannot serve metrics on {}", config.metrics_listen))?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let recorder = metrics::install()?;

    let (draining, device_lost) = (CancellationToken::new(), CancellationToken::new());
    let lost = device_lost.clone();
    engine.on_fault = Arc::new(move || lost.cancel());
    let threads = engine.workers;
    let engine = Arc::new(Engine::start(&engine)?);
    let health = HealthReporter::new();
    set_health(&health, ServingStatus::Serving).await;
    let standard = Standard::new(health.clone())?;
    let threads = Arc::new(IoThreads::start(
        threads,
        &engine,
        &standard,
        config.max_message_bytes,
        &draining,
    )?);

    announce(&engine);
    info!(address = %scrapes.local_addr()?, "serving metrics");
    tokio::spawn(scrape::serve(scrapes, recorder.clone(), Arc::clone(engine.budget())));
    tokio::spawn(upkeep(recorder, engine));
    let mut accepting = JoinSet::new();
    for listener in listeners {
        info!(address = %listener.address()?, "listening");
        accepting.spawn(accept(listener, Arc::clone(&threads)));
    }
    let unhealthy = health.clone();
    tokio::spawn(async move {
        device_lost.cancelled().await;
        set_health(&unhealthy, ServingStatus::NotServing).await;
    });

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("draining");
    set_health(&health, ServingStatus::NotServing).await;
    accepting.shutdown().await;
    draining.cancel();
    if time::timeout(config.drain_timeout, threads.all_closed()).await.is_err() {
        warn!("connections were still open at the drain timeout");
    }
    Ok(())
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

async fn set_health(health: &HealthReporter, status: ServingStatus) {
    // The empty name stands for the whole server.
    for name in ["", SERVICE_NAME] {
        health.set_service_status(name, status).await;
    }
}

async fn accept(listener: Listener, threads: Arc<IoThreads>) {
    loop {
        match listener.accept().await {
            Ok(socket) => threads.adopt(socket),
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn upkeep(recorder: PrometheusHandle, engine: Arc<Engine>) {
    let (mut samples, mut buffers) = (time::interval(METRICS_UPKEEP), time::interval(POOL_UPKEEP));
    buffers.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = samples.tick() => recorder.run_upkeep(),
            _ = buffers.tick() => engine.pool().trim(),
        }
    }
}
