//! Tells the operator of each fault once in the log, and for as long as it lasts in `broken_files`.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tracing::{error, info, warn};

use super::{
    Folders, Kind,
    fault::{Fault, Level},
    folder::Name,
    state::{Edit, State},
};
use crate::metrics::{self, ReloadMetrics};

/// A file that is still changing, or waits for one that is, is reported after this long.
pub const PATIENCE: Duration = Duration::from_secs(5);

type Place = (Kind, Option<Name>);

/// Something that is passed over or left out, and is no fault.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Warning {
    pub kind: Kind,
    pub file: Name,
    pub line: Option<usize>,
    pub text: String,
}

pub struct Reporter {
    folders: Folders,
    metrics: [ReloadMetrics; 2],
    /// The first fault of each file that is reported now.
    pub reported: BTreeMap<Place, Fault>,
    waiting_since: HashMap<Place, Instant>,
    warned: HashSet<Warning>,
}

impl Reporter {
    pub fn new(folders: &Folders) -> Self {
        let (reported, waiting_since, warned) = Default::default();
        let metrics = Kind::ALL.map(|kind| ReloadMetrics::new(kind.name()));
        Self { folders: folders.clone(), metrics, reported, waiting_since, warned }
    }

    pub fn is_reported(&self, kind: Kind, file: &Name) -> bool {
        self.reported.contains_key(&(kind, Some(file.clone())))
    }

    pub fn has(&self, fault: &Fault) -> bool {
        self.reported.contains_key(&(fault.kind, fault.file.clone()))
    }

    pub fn report(&mut self, faults: &[Fault], warnings: &[Warning], state: &State, now: Instant) {
        let mut current = BTreeMap::<Place, &Fault>::new();
        for fault in faults {
            let first = current.entry((fault.kind, fault.file.clone())).or_insert(fault);
            if first.level == Level::Waiting && fault.level != Level::Waiting {
                *first = fault;
            }
        }
        self.waiting_since
            .retain(|place, _| current.get(place).is_some_and(|it| it.level == Level::Waiting));
        let mut earlier = std::mem::take(&mut self.reported);
        for (place, fault) in current {
            let earlier = earlier.remove(&place);
            if fault.level == Level::Waiting {
                let since = *self.waiting_since.entry(place.clone()).or_insert(now);
                // What was reported stays so while the file is being mended, or the alert would start anew.
                match earlier {
                    Some(earlier) if earlier.level == Level::Waiting || now < since + PATIENCE => {
                        self.reported.insert(place, earlier);
                        continue;
                    }
                    _ if now < since + PATIENCE => continue,
                    _ => {}
                }
            }
            if earlier.as_ref() != Some(fault) {
                self.log(fault);
            }
            self.reported.insert(place, fault.clone());
        }
        for (kind, entries) in Kind::ALL.into_iter().zip([state.tables.len(), state.recipes.len()])
        {
            let broken = self.reported.keys().filter(|place| place.0 == kind).count();
            self.metrics[kind as usize].broken_files.set(broken as f64);
            metrics::catalog_entries(kind.name()).set(entries as f64);
        }
        for warning in warnings.iter().filter(|warning| !self.warned.contains(warning)) {
            let file = self.folders.path(warning.kind, Some(&warning.file));
            warn!(?file, line = warning.line, "{}", warning.text);
        }
        self.warned = warnings.iter().cloned().collect();
    }

    fn log(&self, Fault { kind, file, line, level, cause, .. }: &Fault) {
        let what = if file.is_some() { "file" } else { "folder" };
        let file = self.folders.path(*kind, file.as_ref());
        if *level == Level::Failed {
            error!(
                ?file,
                line,
                error = cause,
                "cannot load a {kind} {what}; any old version serves"
            );
            self.metrics[*kind as usize].failed.increment(1);
        } else {
            warn!(
                ?file,
                line,
                error = cause,
                "holding back a {kind} {what}; any old version serves"
            );
        }
    }

    /// `undo` has what the edit replaced.
    pub fn served(&self, edit: &Edit, undo: &Edit) {
        let mut files = BTreeMap::<(Kind, bool, &Name), Vec<&str>>::new();
        for ((name, new), (_, old)) in edit.tables.iter().zip(&undo.tables) {
            let file = new.as_ref().or(old.as_ref()).map(|held| &held.source.rows.file.name);
            file.into_iter().for_each(|file| {
                files.entry((Kind::Table, new.is_some(), file)).or_default().push(name)
            });
        }
        for ((name, new), (_, old)) in edit.recipes.iter().zip(&undo.recipes) {
            let file = new.as_ref().or(old.as_ref()).map(|held| &held.file.name);
            file.into_iter().for_each(|file| {
                files.entry((Kind::Recipe, new.is_some(), file)).or_default().push(name)
            });
        }
        for ((kind, is_loaded, file), mut names) in files {
            let file = self.folders.path(kind, Some(file));
            names.truncate(16);
            if is_loaded {
                info!(?file, ?names, "{kind} file loaded");
                self.metrics[kind as usize].loaded.increment(1);
            } else {
                info!(?file, ?names, "{kind}s removed");
            }
        }
    }
}

impl Folders {
    /// That of a file in one of them, or of the folder itself.
    pub(super) fn path(&self, kind: Kind, file: Option<&Name>) -> PathBuf {
        let folder = self.of(kind).unwrap_or(Path::new(""));
        file.map_or(folder.to_owned(), |file| folder.join(&**file))
    }
}
