//! Reads tables into memory of the server's own, so that no later change to a file can reach them.

use std::{
    collections::VecDeque,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use memmap2::MmapMut;
use metrics::Counter;
use parking_lot::Mutex;
use tracing::info;

use super::{
    folder::{Name, Opened, Stamp, Version, without_panic},
    state::{Edit, HeldTable, Part, Source},
};
use crate::{
    backend::cuda::{Gpu, Placement},
    formats::TensorFile,
    memory::{Budget, Reservation},
    tensor::{Integers, Keys, Table, Tensor},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// A job opens this many of its files at once, and so can finish them whatever replaces them meanwhile.
const MAX_OPEN_FILES: usize = 64;

/// Which tables are copied to the GPUs.
#[derive(Default)]
pub struct GpuTables {
    /// `*` stands for all.
    pub names: Vec<String>,
    pub gpus: Vec<Arc<Gpu>>,
}

pub struct TableLoader {
    budget: Arc<Budget>,
    placed: GpuTables,
    /// Every version that is served or in use. Freeing one is slow, so no call's thread may do it.
    versions: Mutex<Vec<Arc<Storage>>>,
}

/// Fields drop in order: a GPU forgets the address before it can be used again.
struct Storage {
    _placements: Vec<Placement>,
    block: MmapMut,
    _table: Arc<Table>,
    _reservation: Reservation,
}

struct Stored(Arc<Storage>);

impl AsRef<[u8]> for Stored {
    fn as_ref(&self) -> &[u8] {
        &self.0.block
    }
}

/// Edits whose memory is reserved. Iterating reads each one's tables.
pub struct Job {
    loader: Arc<TableLoader>,
    edits: VecDeque<(Edit, Vec<Reservation>)>,
    open: OpenFiles,
}

#[derive(Default)]
struct OpenFiles(Vec<(Name, Stamp, (Opened, TensorFile))>);

/// A table that could not be read, which has cost its whole edit.
pub struct Failure {
    pub source: Source,
    pub cause: anyhow::Error,
}

impl Source {
    /// What the table takes once it is read.
    pub fn held_bytes(&self) -> u64 {
        let index = |keys: &Part| Keys::bytes_for(keys.entry.spec.shape()[0]);
        self.rows.entry.spec.bytes().saturating_add(self.keys.as_ref().map_or(0, index))
    }

    /// The most that it takes while it is read.
    pub fn peak_bytes(&self) -> u64 {
        let keys =
            self.keys.as_ref().map(|keys| keys.entry.spec.bytes() + keys.entry.scratch_bytes());
        let passing = keys.unwrap_or(0).max(self.rows.entry.scratch_bytes());
        self.held_bytes().saturating_add(passing)
    }
}

impl HeldTable {
    /// Enough of a table to try recipes on.
    pub fn unread(source: Source) -> Self {
        let Part { entry, .. } = &source.rows;
        let keys = source.keys.as_ref().map(|_| Keys::default());
        let table =
            Table { name: entry.name.clone(), keys, on_gpu: false, missing_ids: Counter::noop() };
        let tensor =
            Tensor { spec: entry.spec.clone(), data: Bytes::new(), table: Some(table.into()) };
        Self { source, tensor, is_read: false }
    }
}

impl TableLoader {
    pub fn new(limit_bytes: u64, placed: GpuTables) -> Arc<Self> {
        Arc::new(Self { budget: Budget::new(limit_bytes), placed, versions: Mutex::default() })
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn free_unused(&self) {
        let is_unused = |version: &mut Arc<Storage>| Arc::strong_count(version) == 1;
        let unused: Vec<_> = self.versions.lock().extract_if(.., is_unused).collect();
        drop(unused);
    }

    /// Takes the edits up to the first that there is no room for yet. `None` if that is the first.
    pub fn start(self: &Arc<Self>, edits: impl Iterator<Item = Edit>) -> Option<Job> {
        let reserve = |table: &HeldTable| {
            let mut reservation = self.budget.reservation();
            reservation.try_hold(table.source.peak_bytes()).ok().map(|()| reservation)
        };
        let with_room = |edit: Edit| {
            let reservations = edit.unread().map(reserve).collect::<Option<_>>()?;
            Some((edit, reservations))
        };
        let edits: VecDeque<(Edit, _)> = edits.map_while(with_room).collect();
        let mut open = OpenFiles::default();
        let tables = edits.iter().flat_map(|(edit, _)| edit.unread());
        for file in tables.flat_map(|table| table.source.files()) {
            // A file that fails here does so again in its turn, and is reported then.
            if open.0.len() < MAX_OPEN_FILES {
                open.get(file).ok();
            }
        }
        (!edits.is_empty()).then(|| Job { loader: Arc::clone(self), edits, open })
    }

    fn store(
        &self,
        source: &Source,
        block: MmapMut,
        keys: Option<Keys>,
        mut reservation: Reservation,
    ) -> Result<Tensor> {
        let (name, spec) = (source.rows.entry.name.clone(), source.rows.entry.spec.clone());
        reservation.shrink_to(source.held_bytes());
        let on_gpu = self.placed.names.iter().any(|each| *each == name || each == "*");
        let gpus = self.placed.gpus.iter().filter(|_| on_gpu && !block.is_empty());
        let placements = gpus.map(|gpu| gpu.place(&block)).collect::<Result<_, _>>()?;
        let missing_ids = crate::metrics::missing_ids(&name);
        let table = Arc::new(Table { name, keys, on_gpu, missing_ids });
        let storage = Arc::new(Storage {
            _placements: placements,
            block,
            _table: Arc::clone(&table),
            _reservation: reservation,
        });
        self.versions.lock().push(Arc::clone(&storage));
        Ok(Tensor { spec, data: Bytes::from_owner(Stored(storage)), table: Some(table) })
    }
}

impl OpenFiles {
    fn get(&mut self, version: &Version) -> Result<&mut (Opened, TensorFile)> {
        let is_it =
            |(name, stamp, _): &(Name, Stamp, _)| (name, *stamp) == (&version.name, version.stamp);
        if let Some(at) = self.0.iter().position(is_it) {
            return Ok(&mut self.0[at].2);
        }
        let opened = version.open()?;
        let reopen = || TensorFile::reopen(opened.handle()?, Path::new(&version.name));
        let file = opened.vouch_for(without_panic(reopen))?;
        // Past the bound, the last two stay: a table's rows and its keys.
        if self.0.len() == MAX_OPEN_FILES + 2 {
            self.0.remove(MAX_OPEN_FILES);
        }
        Ok(&mut self.0.push_mut((version.name.clone(), version.stamp, (opened, file))).2)
    }
}

impl Iterator for Job {
    type Item = Result<Edit, Box<Failure>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (mut edit, reservations) = self.edits.pop_front()?;
        let tables = edit.tables.iter_mut().flat_map(|(_, table)| table);
        for (table, reservation) in tables.filter(|table| !table.is_read).zip(reservations) {
            match self.read_table(&table.source, reservation) {
                Ok(tensor) => (table.tensor, table.is_read) = (tensor, true),
                Err(cause) => {
                    return Some(Err(Box::new(Failure { source: table.source.clone(), cause })));
                }
            }
        }
        Some(Ok(edit))
    }
}

impl Job {
    pub fn edits(&self) -> impl Iterator<Item = &Edit> {
        self.edits.iter().map(|(edit, _)| edit)
    }

    fn read_table(&mut self, source: &Source, reservation: Reservation) -> Result<Tensor> {
        // Both halves are opened before either is read.
        source.files().try_for_each(|file| self.open.get(file).map(drop))?;
        let index = |keys: &Part| {
            let words = self.read(keys)?;
            let keys =
                Integers::new(keys.entry.spec.dtype(), &words).context("they are not integers")?;
            anyhow::Ok(Keys::new(keys.iter())?)
        };
        let keys = source.keys.as_ref().map(index).transpose()?;
        let block = self.read(&source.rows)?;
        self.loader.store(source, block, keys, reservation)
    }

    fn read(&mut self, Part { file, entry }: &Part) -> Result<MmapMut> {
        let (opened, file) = self.open.get(file)?;
        let (bytes, mut done, mut told) = (entry.spec.bytes(), 0, Instant::now());
        let progress = |step| {
            done += step;
            if told.elapsed() >= PROGRESS_EVERY {
                told = Instant::now();
                info!(tensor = ?entry.name, bytes, percent = done * 100 / bytes, "loading");
            }
        };
        opened.vouch_for(without_panic(|| file.read(entry, progress)))
    }
}
