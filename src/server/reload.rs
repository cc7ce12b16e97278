//! Keeps what is made of a few small files, such as certificates and tokens, in step with them.
//!
//! The files are read again every second, which also follows renames and swapped links. A change counts
//! once two readings agree, so that a file that is being written, or a key without its certificate, is passed over.

use std::{path::PathBuf, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use parking_lot::RwLock;
use tracing::{error, info};

use crate::{metrics::ReloadMetrics, text};

const INTERVAL: Duration = Duration::from_secs(1);

pub type Current<T> = Arc<RwLock<T>>;

/// A file as it was read.
#[derive(PartialEq)]
pub struct TextFile {
    /// The flag and the path.
    pub name: String,
    text: Result<String, String>,
}

impl TextFile {
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let text = self.text.as_deref().map_err(|cause| anyhow::anyhow!("{cause}"));
        text.and_then(parse).with_context(|| self.name.clone())
    }
}

pub struct Reloader<T> {
    /// Its label in the metrics and the log.
    kind: &'static str,
    paths: Vec<(&'static str, PathBuf)>,
    make: fn(&[TextFile]) -> Result<T>,
    /// The reading that was last acted on.
    tried: Vec<TextFile>,
    pub current: Current<T>,
}

fn read(paths: &[(&'static str, PathBuf)]) -> Vec<TextFile> {
    let read_one = |(flag, path): &(&str, PathBuf)| TextFile {
        name: format!("{flag} {}", path.display()),
        text: text::read(path).map_err(|cause| cause.to_string()),
    };
    paths.iter().map(read_one).collect()
}

impl<T: Send + Sync + 'static> Reloader<T> {
    /// `make` gets the files in the order of their flags here.
    pub fn load(
        kind: &'static str,
        paths: Vec<(&'static str, PathBuf)>,
        make: fn(&[TextFile]) -> Result<T>,
    ) -> Result<Self> {
        let tried = read(&paths);
        let current = Arc::new(RwLock::new(make(&tried)?));
        Ok(Self { kind, paths, make, tried, current })
    }

    pub fn watch(mut self) -> std::io::Result<()> {
        // A pipe, as from the shell's `<(command)`, can be read only once.
        if !self.paths.iter().all(|(_, path)| path.is_file()) {
            return Ok(());
        }
        let (metrics, mut earlier) = (ReloadMetrics::new(self.kind), Vec::new());
        let watch = move || {
            loop {
                thread::sleep(INTERVAL);
                let files = read(&self.paths);
                if files != self.tried && files == earlier {
                    self.apply(std::mem::take(&mut earlier), &metrics);
                }
                earlier = files;
            }
        };
        thread::Builder::new().name("reload".into()).spawn(watch).map(drop)
    }

    fn apply(&mut self, files: Vec<TextFile>, metrics: &ReloadMetrics) {
        let (kind, made) = (self.kind, (self.make)(&files));
        self.tried = files;
        metrics.broken_files.set(f64::from(made.is_err()));
        match made {
            Ok(made) => {
                *self.current.write() = made;
                metrics.loaded.increment(1);
                info!(kind, "reloaded");
            }
            Err(cause) => {
                metrics.failed.increment(1);
                error!(kind, cause = format!("{cause:#}"), "cannot reload, so the old ones stay");
            }
        }
    }
}
