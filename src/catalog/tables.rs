//! Loads tables into memory of the server's own, so that no later change to a file can reach them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use memmap2::MmapMut;
use tracing::{info, warn};

use super::folder::Loader;
use crate::{
    backend::cuda::{Gpu, Placement},
    error::{error, quoted},
    formats::{Entry, Format, TensorFile},
    memory::{Budget, Reservation},
    metrics,
    tensor::{Dtype, Keys, Table, Tensor},
};

/// A tensor named `item.keys` has the ids of the rows of `item`.
const KEYS: &str = ".keys";
const WHERE_KEYS_GO: &str =
    "keys go in their table's own .safetensors file, or in NAME.keys.npy beside NAME.npy";
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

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
    /// Every version that is served or in use. Freeing one is slow, so it is done on this thread.
    versions: Vec<Arc<Storage>>,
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

type Opened = (std::cell::RefCell<TensorFile>, Vec<Entry>);
type Located<'a> = (&'a Opened, &'a Entry);

impl TableLoader {
    pub fn new(limit_bytes: u64, placed: GpuTables) -> Self {
        Self { budget: Budget::new(limit_bytes), placed, versions: Vec::new() }
    }

    /// Room for all of a file's tables at once, so that a file that cannot fit is never read.
    fn reserve(&self, sizes: &[u64]) -> Result<Vec<Reservation>> {
        let (bytes, limit) = (sizes.iter().sum::<u64>(), self.budget.limit());
        ensure!(bytes <= limit, "it needs {bytes} bytes, but --table-memory is {limit}");
        let free = limit - self.budget.reserved();
        let reserve = |&size: &u64| {
            let mut reservation = self.budget.reservation();
            reservation.try_hold(size).map(|()| reservation).map_err(|_| {
                error!(
                    Overloaded,
                    "it needs {bytes} bytes, but only {free} of --table-memory are free"
                )
            })
        };
        Ok(sizes.iter().map(reserve).collect::<Result<_, _>>()?)
    }

    fn table(
        &mut self,
        rows: Located<'_>,
        keys: Option<Located<'_>>,
        mut reservation: Reservation,
    ) -> Result<Tensor> {
        let Entry { name, spec, .. } = rows.1;
        let index = |keys: Located<'_>| {
            let words = read(keys)?;
            anyhow::Ok(Keys::new(words.as_chunks().0.iter().map(|word| i64::from_le_bytes(*word)))?)
        };
        let key_bytes = keys.map_or(0, |_| Keys::bytes_for(spec.shape()[0]));
        let (keys, block) = (keys.map(index).transpose()?, read(rows)?);
        reservation.shrink_to(spec.bytes() + key_bytes);
        let on_gpu = self.placed.names.iter().any(|each| each == name || each == "*");
        let gpus = self.placed.gpus.iter().filter(|_| on_gpu && !block.is_empty());
        // Unlike the other lack of memory, this one takes a whole load to try again.
        let placements =
            gpus.map(|gpu| gpu.place(&block).map_err(|cause| anyhow::anyhow!("{cause}")));
        let placements = placements.collect::<Result<_>>()?;
        let missing_ids = metrics::missing_ids(name);
        let table = Arc::new(Table { name: name.clone(), keys, on_gpu, missing_ids });
        let storage = Storage {
            _placements: placements,
            block,
            _table: Arc::clone(&table),
            _reservation: reservation,
        };
        let storage = Arc::new(storage);
        self.versions.push(Arc::clone(&storage));
        Ok(Tensor {
            spec: spec.clone(),
            data: Bytes::from_owner(Stored(storage)),
            table: Some(table),
        })
    }
}

impl Loader for TableLoader {
    type Item = Tensor;

    fn main_file(&self, path: &Path) -> Option<PathBuf> {
        let table = path.file_stem()?.to_str().and_then(|stem| stem.strip_suffix(KEYS));
        Some(match (Format::of(path)?, table) {
            (Format::Npy, Some(table)) => {
                path.with_file_name(table).with_added_extension(path.extension()?)
            }
            _ => path.to_owned(),
        })
    }

    fn load(&mut self, path: &Path) -> Result<Vec<(String, Tensor)>> {
        let files = open(path)?;
        let all: Vec<Located<'_>> =
            files.iter().flat_map(|file| file.1.iter().map(move |entry| (file, entry))).collect();
        let mut pairs = pair_with_keys(&all)?;
        pairs.retain(|((_, rows), keys)| keys.is_some() || !has_stray_keys(path, &rows.name));
        let peak_bytes = |(rows, keys): &(Located<'_>, Option<Located<'_>>)| {
            let keys = keys
                .map_or(0, |(_, keys)| keys.spec.bytes() + Keys::bytes_for(keys.spec.shape()[0]));
            rows.1.spec.bytes() + rows.1.scratch_bytes() + keys
        };
        let reservations = self.reserve(&pairs.iter().map(peak_bytes).collect::<Vec<_>>())?;
        let load = |((rows, keys), reservation): ((Located<'_>, _), _)| {
            let table = self.table(rows, keys, reservation);
            Ok((
                rows.1.name.clone(),
                table.with_context(|| format!("table {}", quoted(&rows.1.name)))?,
            ))
        };
        pairs.into_iter().zip(reservations).map(load).collect()
    }

    fn upkeep(&mut self) {
        self.versions.retain(|version| Arc::strong_count(version) > 1);
        metrics::set_table_memory(self.budget.reserved(), self.budget.limit());
    }
}

/// A file, and the file of its keys if it has one.
fn open(path: &Path) -> Result<Vec<Opened>> {
    let one = |path: &Path| TensorFile::open(path).map(|(file, all)| (file.into(), all.entries));
    let keys =
        path.with_extension(&KEYS[1..]).with_added_extension(path.extension().unwrap_or_default());
    if Format::of(path) != Some(Format::Npy) || keys.symlink_metadata().is_err() {
        return Ok(vec![one(path)?]);
    }
    let name = keys.file_name().unwrap_or_default().display();
    ensure!(path.exists(), "it is missing, though {name} has its keys; {WHERE_KEYS_GO}");
    Ok(vec![one(path)?, one(&keys).with_context(|| name.to_string())?])
}

/// Whether a file of keys is meant for this table but cannot be paired with it. Served without
/// them, the table would take ids for row numbers.
fn has_stray_keys(path: &Path, table: &str) -> bool {
    let exists = |suffix: &str| path.with_file_name(format!("{table}{suffix}.npy")).exists();
    let stray = !table.contains('/') && exists(KEYS) && !exists("");
    if stray {
        warn!(file = ?path, table, "a table is left out for its stray keys; {WHERE_KEYS_GO}");
    }
    stray
}

fn pair_with_keys<'a>(all: &[Located<'a>]) -> Result<Vec<(Located<'a>, Option<Located<'a>>)>> {
    let by_name: foldhash::HashMap<&str, Located<'a>> =
        all.iter().map(|each| (&each.1.name[..], *each)).collect();
    let mut pairs = Vec::new();
    for &(file, entry) in all {
        let name = quoted(&entry.name);
        if let Some(table) = entry.name.strip_suffix(KEYS) {
            ensure!(
                by_name.contains_key(table),
                "{name} has keys, but there is no tensor {}; {WHERE_KEYS_GO}",
                quoted(table)
            );
            continue;
        }
        let keys = by_name.get(&*format!("{}{KEYS}", entry.name)).copied();
        if let Some((_, Entry { spec: keys, .. })) = keys
            && (keys.dtype() != Dtype::Int64
                || Some(&keys.shape()[..]) != entry.spec.shape().get(..1))
        {
            let (dtype, shape, own) = (keys.dtype(), keys.shape(), entry.spec.shape());
            bail!(
                "the keys of {name} are {dtype} {shape}, but must be one int64 for each row of {own}"
            );
        }
        pairs.push(((file, entry), keys));
    }
    Ok(pairs)
}

fn read((file, entry): Located<'_>) -> Result<MmapMut> {
    let (bytes, mut done, mut told) = (entry.spec.bytes(), 0, Instant::now());
    info!(tensor = ?entry.name, dtype = %entry.spec.dtype(), shape = %entry.spec.shape(), bytes, "loading");
    file.0.borrow_mut().read(entry, |step| {
        done += step;
        if told.elapsed() >= PROGRESS_EVERY {
            told = Instant::now();
            info!(tensor = ?entry.name, percent = done * 100 / bytes, "loading");
        }
    })
}
