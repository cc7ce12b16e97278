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

/// Each entry starts with its inode. It differs whenever one of a main file's files has been written or replaced.
type Stamp = Vec<[i64; 6]>;

struct Watched<T> {
    items: Vec<(String, T)>,
    /// Empty while the file is gone.
    seen: Stamp,
    /// Whether the last poll found another file under the name.
    replaced: bool,
    tried: Option<Stamp>,
    failure: Option<Failure>,
}

impl<T> Default for Watched<T> {
    fn default() -> Self {
        Self { items: Vec::new(), seen: Stamp::new(), replaced: false, tried: None, failure: None }
    }
}

impl<T> Watched<T> {
    /// Whether nobody seems to be writing the file: it is as it was at the last poll, or whole files
    /// are renamed over it so often that it never is.
    fn observe(&mut self, stamp: Stamp) -> bool {
        let replaced = matches!((&self.seen[..], &stamp[..]), ([old], [new]) if old[0] != new[0]);
        let replaced_again = std::mem::replace(&mut self.replaced, replaced) && replaced;
        std::mem::replace(&mut self.seen, stamp) == self.seen || replaced_again
    }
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
        // A file that has gone serves for one more poll, by whose end one that took its place has loaded.
        let mut gone = Vec::new();
        for (path, file) in self.files.iter_mut().filter(|file| !listed.contains_key(file.0)) {
            if std::mem::take(&mut file.seen).is_empty() {
                gone.push(path.clone());
            }
        }
        for (path, stamp) in listed {
            let file = self.files.entry(path.clone()).or_default();
            let settled = file.observe(stamp) || !self.started;
            let due =
                file.tried.as_ref() != Some(&file.seen) || file.failure == Some(Failure::Passing);
            if settled && due && self.reload(&path) {
                publish(self.items());
            }
        }
        for path in &gone {
            info!(file = ?path, "{} file removed", self.kind);
            self.files.remove(path);
        }
        if !gone.is_empty() {
            publish(self.items());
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
        let (gone, present): (Vec<_>, Vec<_>) =
            self.files.iter().partition(|(_, file)| file.seen.is_empty());
        for (path, file) in present.into_iter().chain(gone) {
            for (name, item) in &file.items {
                if !items.contains_key(name) {
                    items.insert(name.clone(), item.clone());
                } else if !file.seen.is_empty() {
                    error!(file = ?path, name, "an earlier file has this {}'s name, and is served", self.kind);
                }
            }
        }
        self.metrics.entries.set(items.len() as f64);
        items
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    /// Reads a file's text. Unless it has done so already, it then rewrites the file.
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

    struct Scene(TempDir, Folder<Overtaken>, Option<String>);

    impl Scene {
        fn new(overtaken: bool) -> Self {
            let path = TempDir::new().unwrap();
            fs::write(path.path().join("file"), "old").unwrap();
            let folder = Folder::new("table", path.path(), Overtaken(!overtaken));
            Self(path, folder, None)
        }

        /// What is served at each moment of one poll, or `-` for nothing.
        fn poll(&mut self) -> Vec<String> {
            let mut moments = vec![self.2.clone()];
            self.1.poll(|mut items| moments.push(items.remove("only")));
            self.2 = moments.last().cloned().flatten();
            moments.dedup();
            moments.into_iter().map(|moment| moment.unwrap_or("-".into())).collect()
        }

        fn put(&self, name: &str, text: &str) {
            fs::write(self.0.path().join(".new"), text).unwrap();
            fs::rename(self.0.path().join(".new"), self.0.path().join(name)).unwrap();
        }
    }

    #[test]
    fn a_file_that_changes_during_its_first_reading_is_neither_served_nor_counted_as_tried() {
        let mut scene = Scene::new(true);
        for _ in 0..2 {
            assert_eq!((scene.poll(), scene.1.all_tried()), (vec!["-".into()], false));
        }
        assert_eq!((scene.poll(), scene.1.all_tried()), (vec!["-".into(), "newer".into()], true));
    }

    #[test]
    fn an_item_that_moves_to_another_file_is_served_throughout() {
        for name in ["earlier", "later"] {
            let mut scene = Scene::new(false);
            scene.poll();
            scene.put(name, "new");
            fs::remove_file(scene.0.path().join("file")).unwrap();
            assert_eq!([scene.poll(), scene.poll()].concat(), ["old", "old", "new"]);
            fs::remove_file(scene.0.path().join(name)).unwrap();
            assert_eq!([scene.poll(), scene.poll()].concat(), ["new", "new", "-"]);
        }
    }

    #[test]
    fn a_file_that_changes_at_every_poll_is_loaded_if_it_is_renamed_but_not_if_it_is_written() {
        let mut scene = Scene::new(false);
        scene.poll();
        for text in ["1", "12", "1234"] {
            fs::write(scene.0.path().join("file"), text).unwrap();
            assert_eq!(scene.poll(), ["old"]);
        }
        let served = ["a", "b", "c"].map(|text| (scene.put("file", text), scene.poll().pop()).1);
        assert_eq!(served.map(Option::unwrap), ["old", "b", "c"]);
    }
}
