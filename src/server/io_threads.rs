//! The threads that serve connections. Each has a runtime of its own, so a call is read, decoded
//! and answered without waking another thread.

use std::{io, rc::Rc, sync::Arc, thread};

use tokio::{runtime, sync::mpsc, task};
use tokio_util::task::TaskTracker;
use tower::service_fn;

use super::{
    control::Control,
    layers::Layers,
    pipeline::{Limits, Pipeline},
    router,
    transport::{Accepted, Settings, serve_connection},
};
use crate::engine::Engine;
use crate::error::quoted;

/// What each thread gets a copy of.
#[derive(Clone)]
pub struct Shared {
    pub engine: Arc<Engine>,
    pub control: Control,
    pub limits: Limits,
    pub layers: Layers,
    pub settings: Arc<Settings>,
}

pub struct IoThreads(Vec<Thread>);

struct Thread {
    /// Bounded by the permits that the acceptor gives out.
    arrivals: mpsc::UnboundedSender<Arrival>,
    connections: TaskTracker,
}

type Arrival = (Accepted, Box<dyn Send>, tokio_util::task::task_tracker::TaskTrackerToken);

impl IoThreads {
    pub fn start(count: usize, shared: &Shared) -> io::Result<Self> {
        let start = |number: usize| {
            let ((arrivals, receiver), shared) = (mpsc::unbounded_channel(), shared.clone());
            // The one blocking thread binds the requests that have large row maps.
            let runtime = runtime::Builder::new_current_thread()
                .max_blocking_threads(1)
                .enable_all()
                .build()?;
            thread::Builder::new()
                .name(format!("io-{number}"))
                .spawn(move || task::LocalSet::new().block_on(&runtime, serve(shared, receiver)))?;
            Ok(Thread { arrivals, connections: TaskTracker::new() })
        };
        Ok(Self((0..count).map(start).collect::<io::Result<_>>()?))
    }

    /// Gives a new connection to the thread that has the fewest. The permit is dropped when it closes.
    pub fn adopt(&self, accepted: Accepted, permit: impl Send + 'static) {
        if let Some(thread) = self.0.iter().min_by_key(|thread| thread.connections.len()) {
            // The threads outlive this handle, so the send cannot fail.
            let _ = thread.arrivals.send((accepted, Box::new(permit), thread.connections.token()));
        }
    }
}

async fn serve(shared: Shared, mut arrivals: mpsc::UnboundedReceiver<Arrival>) {
    let Shared { engine, control, limits, layers, settings } = shared;
    let (pipeline, control) = (Pipeline::start(engine, limits), Rc::new(control));
    let service = layers.around(service_fn(move |call| router::route(&pipeline, &control, call)));
    while let Some((accepted, permit, counted)) = arrivals.recv().await {
        let (peer, settings) = (accepted.peer.clone(), Arc::clone(&settings));
        let served = serve_connection(accepted, settings, service.clone());
        task::spawn_local(async move {
            if let Err(error) = served.await {
                // The text can quote what the peer sent.
                let cause = quoted(&error.to_string());
                tracing::debug!(peer, %cause, "a connection failed");
            }
            drop((permit, counted));
        });
    }
}
