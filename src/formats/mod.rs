//! Tensor files. A header is read first, so that the caller decides where the bytes go.

mod npy;
mod safetensors;

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};

use bytes::Bytes;

use crate::tensor::{Dtype, Layout, Spec, Tensor};

/// How much is read between two reports of progress.
const STEP_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Npy,
    Safetensors,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "npy" => Some(Self::Npy),
            "safetensors" => Some(Self::Safetensors),
            _ => None,
        }
    }
}

/// One tensor in a file.
pub struct Entry {
    pub name: String,
    pub spec: Spec,
    offset: u64,
    big_endian: bool,
    column_major: bool,
}

pub struct TensorFile {
    file: File,
    pub entries: Vec<Entry>,
}

impl TensorFile {
    /// Fails unless the file is exactly as long as its header says.
    pub fn open(path: &Path) -> Result<Self> {
        let format = Format::of(path).context("its name must end in .npy or .safetensors")?;
        if !path.metadata()?.is_file() {
            bail!("it is not a regular file");
        }
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let (entries, end) = match format {
            Format::Npy => npy::read_header(&file, path)?,
            Format::Safetensors => safetensors::read_header(&file, length)?,
        };
        match end.cmp(&length) {
            std::cmp::Ordering::Equal => Ok(Self { file, entries }),
            std::cmp::Ordering::Greater => bail!("it is truncated: it has {length} bytes of {end}"),
            std::cmp::Ordering::Less => {
                bail!("it has {length} bytes, but its header accounts for {end}")
            }
        }
    }

    /// Reads a tensor as row-major little-endian bytes, reporting each step's size. `scratch` is as
    /// large as [`Entry::scratch_bytes`] says.
    pub fn read(
        &self,
        entry: &Entry,
        place: &mut [u8],
        scratch: &mut [u8],
        mut progress: impl FnMut(u64),
    ) -> Result<()> {
        let raw = if entry.column_major { &mut *scratch } else { &mut *place };
        for (offset, step) in (entry.offset..).step_by(STEP_BYTES).zip(raw.chunks_mut(STEP_BYTES)) {
            self.file.read_exact_at(step, offset).context("it was cut short or unreadable")?;
            if entry.big_endian {
                step.chunks_exact_mut(word_bytes(entry.spec.dtype())).for_each(<[u8]>::reverse);
            }
            progress(step.len() as u64);
        }
        if entry.column_major {
            npy::to_row_major(&entry.spec, scratch, place);
        }
        Ok(())
    }
}

impl Entry {
    pub fn scratch_bytes(&self) -> u64 {
        if self.column_major { self.spec.bytes() } else { 0 }
    }
}

/// The pieces of a file that holds these tensors.
pub fn encode(path: &Path, tensors: &[(String, Tensor)]) -> Result<Vec<Bytes>> {
    let plain = tensors.iter().all(|(_, tensor)| tensor.spec.layout() == Layout::RowMajor);
    ensure!(plain, "a file holds row-major tensors only");
    match (Format::of(path), tensors) {
        (Some(Format::Npy), [(_, tensor)]) => {
            Ok(vec![npy::header(&tensor.spec)?.into(), tensor.data.clone()])
        }
        (Some(Format::Safetensors), _) => safetensors::encode(tensors),
        _ => bail!("it must be a .safetensors file, or a .npy file of one tensor"),
    }
}

/// A complex number is two words.
fn word_bytes(dtype: Dtype) -> usize {
    dtype.bytes() as usize
        / if matches!(dtype, Dtype::Complex64 | Dtype::Complex128) { 2 } else { 1 }
}
