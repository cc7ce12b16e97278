//! The tables and recipes that the server holds. Their folders are the only truth: each is read at
//! start-up and then watched.

mod check;
mod folder;
mod recipe;
mod recipe_file;
mod sample;
mod tables;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::Context;
pub use check::{check, load};
use parking_lot::RwLock;
pub use recipe::{Declared, Recipe};
pub use sample::Port;
pub use tables::{GpuTables, TableLoader};
use tokio::sync::watch;

use self::{
    folder::{Folder, Loader},
    recipe_file::RecipeLoader,
};
use crate::{
    error::{Result, ensure, error, quoted},
    tensor::Tensor,
};

/// A changed file is loaded once it has stayed the same for this long.
const POLL: Duration = Duration::from_millis(500);

pub type Names<T> = Arc<BTreeMap<String, T>>;

/// What one folder holds now. A request takes one snapshot, and so sees one version throughout.
pub struct Shelf<T> {
    kind: &'static str,
    current: RwLock<Names<T>>,
    loaded: watch::Sender<bool>,
}

pub struct Snapshot<T> {
    kind: &'static str,
    loaded: bool,
    pub items: Names<T>,
}

pub struct Catalog {
    pub tables: Arc<Shelf<Tensor>>,
    pub recipes: Arc<Shelf<Arc<Recipe>>>,
}

#[derive(Default)]
pub struct Folders {
    pub tables: Option<PathBuf>,
    pub recipes: Option<PathBuf>,
}

impl Folders {
    pub fn check_readable(&self) -> anyhow::Result<()> {
        for (flag, path) in [("--tables", &self.tables), ("--recipes", &self.recipes)] {
            if let Some(path) = path {
                fs::read_dir(path).with_context(|| format!("{flag} {}", path.display()))?;
            }
        }
        Ok(())
    }
}

impl Catalog {
    pub fn empty() -> Self {
        Self { tables: Shelf::new("table"), recipes: Shelf::new("recipe") }
    }

    /// Holds what was loaded once, with no watching.
    pub fn fill(&self, report: check::Report) {
        *self.tables.current.write() =
            Arc::new(report.tables.into_iter().map(|(name, found)| (name, found.1)).collect());
        *self.recipes.current.write() =
            Arc::new(report.recipes.into_iter().map(|(name, found)| (name, found.1)).collect());
    }

    /// Starts a thread for each folder, so that a large table never holds up a recipe.
    pub fn watch(&self, folders: &Folders, tables: TableLoader) -> std::io::Result<()> {
        if let Some(path) = &folders.tables {
            self.tables.watch(path, tables)?;
        }
        folders.recipes.as_ref().map_or(Ok(()), |path| self.recipes.watch(path, RecipeLoader))
    }

    pub fn is_loaded(&self) -> bool {
        *self.tables.loaded.borrow() && *self.recipes.loaded.borrow()
    }

    /// Waits for the files that were there at start-up.
    pub async fn loaded(&self) {
        for shelf in [&self.tables.loaded, &self.recipes.loaded] {
            // The sender is borrowed here, so the channel cannot close.
            let _ = shelf.subscribe().wait_for(|&loaded| loaded).await;
        }
    }
}

impl<T: Clone + Send + Sync + 'static> Shelf<T> {
    fn new(kind: &'static str) -> Arc<Self> {
        Arc::new(Self { kind, current: RwLock::default(), loaded: watch::Sender::new(true) })
    }

    pub fn snapshot(&self) -> Snapshot<T> {
        let loaded = *self.loaded.borrow();
        Snapshot { kind: self.kind, loaded, items: Arc::clone(&self.current.read()) }
    }

    fn watch(self: &Arc<Self>, path: &Path, loader: impl Loader<Item = T>) -> std::io::Result<()> {
        self.loaded.send_replace(false);
        let (shelf, mut folder) = (Arc::downgrade(self), Folder::new(self.kind, path, loader));
        thread::Builder::new().name(format!("{}s", self.kind)).spawn(move || {
            while let Some(shelf) = shelf.upgrade() {
                folder.poll(|items| {
                    drop(std::mem::replace(&mut *shelf.current.write(), Arc::new(items)))
                });
                shelf.loaded.send_if_modified(|loaded| {
                    folder.all_tried() && !std::mem::replace(loaded, true)
                });
                drop(shelf);
                thread::sleep(POLL);
            }
        })?;
        Ok(())
    }
}

impl<T> Snapshot<T> {
    pub fn get(&self, name: &str) -> Result<&T> {
        let kind = self.kind;
        let found = self.items.get(name);
        ensure!(found.is_some() || self.loaded, Overloaded, "the {kind}s are still loading; retry");
        found.ok_or_else(|| error!(NotFound, "there is no {kind} {}", quoted(name)))
    }
}
