//! The tables and recipes that the server holds. Their folders are the only truth.
//!
//! ```text
//! folder     which files are whole, and what their headers say
//! sources    the tensors that each table is read from; `pairs` matches keys with rows
//! plan       edits that can be served, each as a whole, and faults for the rest
//! loader     reads an edit's tables
//! state      applies it, unless that would break a working recipe
//! snapshot   what requests see
//! ```
//!
//! `keeper` takes these steps in turn, for `watcher` in a server and for `check` in a command.

mod backoff;
mod check;
mod fault;
mod folder;
mod groups;
mod keeper;
mod loader;
mod pairs;
mod plan;
mod readiness;
mod recipe;
mod recipe_file;
mod report;
mod sample;
mod snapshot;
mod sources;
mod state;
#[cfg(test)]
mod tests;
mod watcher;

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
pub use check::{Report, load};
pub use loader::{GpuTables, TableLoader};
use parking_lot::RwLock;
pub use recipe::{Declared, Recipe};
pub use sample::Port;
pub use snapshot::{Runnable, Snapshot};
use tokio_util::sync::CancellationToken;

use self::keeper::Keeper;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Table,
    Recipe,
}

#[derive(Clone, Default)]
pub struct Folders {
    pub tables: Option<PathBuf>,
    pub recipes: Option<PathBuf>,
}

#[derive(Default)]
pub struct Catalog(Arc<Published>);

#[derive(Default)]
struct Published {
    snapshot: RwLock<Arc<Snapshot>>,
    ready: CancellationToken,
}

impl Kind {
    const ALL: [Self; 2] = [Self::Table, Self::Recipe];

    fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Recipe => "recipe",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Folders {
    pub fn check_readable(&self) -> anyhow::Result<()> {
        for kind in Kind::ALL {
            if let Some(path) = self.of(kind) {
                fs::read_dir(path).with_context(|| format!("--{kind}s {}", path.display()))?;
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_none() && self.recipes.is_none()
    }

    fn of(&self, kind: Kind) -> Option<&Path> {
        match kind {
            Kind::Table => self.tables.as_deref(),
            Kind::Recipe => self.recipes.as_deref(),
        }
    }
}

impl Catalog {
    pub fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.0.snapshot.read())
    }

    /// Holds what was loaded once, with no watching.
    pub fn fill(&self, snapshot: Snapshot) {
        self.0.publish(snapshot, true);
    }

    pub fn watch(&self, folders: &Folders, loader: Arc<TableLoader>) -> std::io::Result<()> {
        if folders.is_empty() {
            self.fill(Snapshot::default());
            return Ok(());
        }
        self.0.publish(Snapshot::loading(), false);
        watcher::start(Keeper::new(folders, loader, true), Arc::downgrade(&self.0))
    }

    pub fn is_ready(&self) -> bool {
        self.0.ready.is_cancelled()
    }

    /// Waits until the server has what its callers need. It then always will.
    pub async fn ready(&self) {
        self.0.ready.cancelled().await;
    }
}

impl Published {
    fn publish(&self, snapshot: Snapshot, is_ready: bool) {
        // The old one is dropped after the lock, which every request takes.
        let old = std::mem::replace(&mut *self.snapshot.write(), Arc::new(snapshot));
        drop(old);
        if is_ready {
            self.ready.cancel();
        }
    }
}
