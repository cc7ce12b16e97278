//! The threads that serve connections. Each has a runtime of its own, so a call is read, decoded
//! and answered without waking another thread.

use std::{io, rc::Rc, sync::Arc, thread};

use tokio::{runtime, sync::mpsc};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{
    native::Local,
    router::{Router, Standard},
    transport::{Socket, serve_connection},
};
use crate::engine::Engine;

pub struct IoThreads {
    threads: Vec<Thread>,
}

struct Thread {
    /// Bounded by the descriptors that the process may open.
    sockets: mpsc::UnboundedSender<(Socket, TaskTrackerToken)>,
    connections: TaskTracker,
}

impl IoThreads {
    pub fn start(
        count: usize,
        engine: &Arc<Engine>,
        standard: &Standard,
        max_message_bytes: usize,
        draining: &CancellationToken,
    ) -> io::Result<Self> {
        let start = |number: usize| {
            let (sockets, mut accepted) = mpsc::unbounded_channel();
            let (engine, standard, draining) =
                (Arc::clone(engine), standard.clone(), draining.child_token());
            // The one blocking thread binds the requests that have large row tables.
            let runtime = runtime::Builder::new_current_thread()
                .max_blocking_threads(1)
                .enable_all()
                .build()?;
            thread::Builder::new().name(format!("io-{number}")).spawn(move || {
                tokio::task::LocalSet::new().block_on(&runtime, async {
                    let router = Router {
                        local: Local::start(engine, max_message_bytes, draining),
                        standard: Rc::new(standard),
                    };
                    while let Some((socket, token)) = accepted.recv().await {
                        tokio::task::spawn_local(serve(socket, router.clone(), token));
                    }
                });
            })?;
            Ok(Thread { sockets, connections: TaskTracker::new() })
        };
        Ok(Self { threads: (0..count).map(start).collect::<io::Result<_>>()? })
    }

    /// Gives a new connection to the thread that has the fewest.
    pub fn adopt(&self, socket: Socket) {
        if let Some(thread) = self.threads.iter().min_by_key(|thread| thread.connections.len()) {
            // The threads outlive this handle, so the send cannot fail.
            let _ = thread.sockets.send((socket, thread.connections.token()));
        }
    }

    pub async fn all_closed(&self) {
        for thread in &self.threads {
            thread.connections.close();
            thread.connections.wait().await;
        }
    }
}

async fn serve(socket: Socket, router: Router, _counted: TaskTrackerToken) {
    let draining = router.local.draining.clone();
    if let Err(error) = serve_connection(socket, router, draining).await {
        tracing::debug!(%error, "a connection failed");
    }
}
