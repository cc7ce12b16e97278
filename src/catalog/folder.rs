//! Keeps what a folder's files hold in step with them. A file that fails leaves its last good version.
//!
//! It polls, since change events miss network file systems and Kubernetes' swapped links.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::MetadataExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use tracing::{error, info, warn};

use crate::{
    error::{Error, Reason},
    metrics::CatalogMetrics,
};

pub trait Loader: Send + 'static {
    type Item: Clone + Send;

    /// The file that is loaded when this one changes, or `None` if it is not of this kind.
    fn main_file(&self, path: &Path) -> Option<PathBuf>;

    fn load(&mut self, main_file: &Path) -> Result<Vec<(String, Self::Item)>>;

    /// Called on every poll.
    fn upkeep(&mut self) {}
}

/// Differs whenever one of a main file's files has been written or replaced.
type Stamp = Vec<[i64; 6]>;

struct Watched<T> {
    items: Vec<(String, T)>,
    seen: Stamp,
    tried: Option<Stamp>,
    failure: Option<Failure>,
}

#[derive(PartialEq)]
enum Failure {
    Lasting,
    /// For lack of memory, which calls in flight or other files may yet free.
    Passing,
}

pub struct Folder<L: Loader> {
    kind: &'static str,
    path: PathBuf,
    loader: L,
    files: BTreeMap<PathBuf, Watched<L::Item>>,
    started: bool,
    unreadable: bool,
    metrics: CatalogMetrics,
}

/// The main files in a folder, in order, each with its stamp.
pub fn list(folder: &Path, loader: &impl Loader) -> io::Result<BTreeMap<PathBuf, Stamp>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // Editors, rsync and macOS keep their working files under such names.
    paths.retain(|path| !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."));
    paths.sort();
    let mut files = BTreeMap::<PathBuf, Stamp>::new();
    for path in paths {
        if let Some(main_file) = loader.main_file(&path) {
            let stamp = fs::metadata(&path).map_or([0; 6], |file| {
                [
                    file.ino() as i64,
                    file.len() as i64,
                    file.mtime(),
                    file.mtime_nsec(),
                    file.ctime(),
                    file.ctime_nsec(),
                ]
            });
            files.entry(main_file).or_default().push(stamp);
        }
    }
    Ok(files)
}

/// A damaged file can make a parser panic, which must not end the watching.
pub fn load<L: Loader>(loader: &mut L, path: &Path) -> Result<Vec<(String, L::Item)>> {
    catch_unwind(AssertUnwindSafe(|| loader.load(path)))
        .unwrap_or_else(|_| Err(anyhow!("it is not valid")))
}

impl<L: Loader> Folder<L> {
    pub fn new(kind: &'static str, path: &Path, loader: L) -> Self {
        let (path, files, metrics) = (path.to_owned(), BTreeMap::new(), CatalogMetrics::new(kind));
        Self { kind, path, loader, files, started: false, unreadable: false, metrics }
    }

    /// Loads what has changed, and calls `publish` with all the items after each change.
    pub fn poll(&mut self, mut publish: impl FnMut(BTreeMap<String, L::Item>)) {
        self.loader.upkeep();
        let Some(listed) = self.list() else { return };
        let gone: Vec<_> =
            self.files.extract_if(.., |path, _| !listed.contains_key(path)).collect();
        for (path, _) in &gone {
            info!(file = ?path, "{} file removed", self.kind);
        }
        if !gone.is_empty() {
            publish(self.items());
        }
        drop(gone);
        for (path, stamp) in listed {
            let fresh =
                || Watched { items: Vec::new(), seen: Stamp::new(), tried: None, failure: None };
            let file = self.files.entry(path.clone()).or_insert_with(fresh);
            let settled = std::mem::replace(&mut file.seen, stamp) == file.seen || !self.started;
            let due =
                file.tried.as_ref() != Some(&file.seen) || file.failure == Some(Failure::Passing);
            if settled && due && self.reload(&path) {
                publish(self.items());
            }
        }
        self.started = true;
        self.loader.upkeep();
        self.metrics
            .broken_files
            .set(self.files.values().filter(|file| file.failure.is_some()).count() as f64);
    }

    /// Whether every file has been loaded or has failed, at least once.
    pub fn all_tried(&self) -> bool {
        self.files.values().all(|file| file.tried.is_some())
    }

    fn list(&mut self) -> Option<BTreeMap<PathBuf, Stamp>> {
        let listed = list(&self.path, &self.loader);
        if let (Err(error), false) = (&listed, self.unreadable) {
            error!(folder = ?self.path, %error, "cannot list the {}s; those loaded go on serving", self.kind);
            self.metrics.failed.increment(1);
        }
        self.unreadable = listed.is_err();
        listed.ok()
    }

    /// Whether the file has new items.
    fn reload(&mut self, path: &Path) -> bool {
        let outcome = load(&mut self.loader, path);
        let now = self.list().and_then(|mut listed| listed.remove(path));
        let Some(file) = self.files.get_mut(path) else { return false };
        if now.as_ref() != Some(&file.seen) {
            warn!(file = ?path, "{} file changed while it was read; it will be read again", self.kind);
            return false;
        }
        let is_retry = file.tried.replace(file.seen.clone()).as_ref() == Some(&file.seen);
        match outcome {
            Ok(items) => {
                let names: Vec<&str> = items.iter().map(|item| item.0.as_str()).take(16).collect();
                info!(file = ?path, ?names, "{} file loaded", self.kind);
                self.metrics.loaded.increment(1);
                (file.items, file.failure) = (items, None);
            }
            Err(cause) => {
                let passing =
                    cause.downcast_ref::<Error>().is_some_and(|e| e.reason() == Reason::Overloaded);
                file.failure = Some(if passing { Failure::Passing } else { Failure::Lasting });
                if !is_retry {
                    let (error, kept) = (format!("{cause:#}"), !file.items.is_empty());
                    error!(file = ?path, error, old_version_serves = kept, "cannot load a {} file", self.kind);
                    self.metrics.failed.increment(1);
                }
            }
        }
        file.failure.is_none()
    }

    /// Where two files give one name, the first in order has it, so that every replica agrees.
    fn items(&self) -> BTreeMap<String, L::Item> {
        let mut items = BTreeMap::new();
        for (path, file) in &self.files {
            for (name, item) in &file.items {
                if items.contains_key(name) {
                    error!(file = ?path, name, "an earlier file has this {}'s name, and is served", self.kind);
                } else {
                    items.insert(name.clone(), item.clone());
                }
            }
        }
        self.metrics.entries.set(items.len() as f64);
        items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a file's text, and the first time rewrites the file behind its own back.
    struct Overtaken(bool);

    impl Loader for Overtaken {
        type Item = String;

        fn main_file(&self, path: &Path) -> Option<PathBuf> {
            Some(path.to_owned())
        }

        fn load(&mut self, path: &Path) -> Result<Vec<(String, String)>> {
            let text = fs::read_to_string(path)?;
            if !std::mem::replace(&mut self.0, true) {
                fs::write(path, "newer")?;
            }
            Ok(vec![("only".to_owned(), text)])
        }
    }

    #[test]
    fn a_file_that_changes_during_its_first_reading_is_neither_served_nor_counted_as_tried() {
        let path = tempfile::tempdir().unwrap();
        fs::write(path.path().join("file"), "old").unwrap();
        let (mut folder, mut served) =
            (Folder::new("table", path.path(), Overtaken(false)), vec![]);
        let mut poll = || {
            folder.poll(|items| served.extend(items.into_values()));
            folder.all_tried()
        };
        assert_eq!([poll(), poll(), poll()], [false, false, true]);
        assert_eq!(served, ["newer"]);
    }
}
