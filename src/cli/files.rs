//! The input and output files of `concat`, `split` and `run`.

use std::{
    ffi::OsStr,
    fs::Permissions,
    io::Write,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use tempfile::NamedTempFile;

use super::progress::bar;
use crate::{
    error::quoted,
    formats::{self, Entry, Format, TensorFile},
    memory,
    tensor::{Input, Payload, Tensor, companions},
};

const WRITE_BYTES: usize = 16 << 20;

/// Reads `[NAME=]FILE[:TENSOR]` and `[NAME=]table:TABLE` arguments, and gives each tensor its LoD.
pub fn read_inputs(arguments: &[PathBuf]) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for argument in arguments {
        let (name, source) = split(argument, b'=')
            .filter(|_| !in_a_folder(argument))
            .map_or((None, argument.as_path()), |(name, source)| {
                (Some(name.to_string_lossy().into_owned()), Path::new(source))
            });
        let mut found = read(source)?;
        if let Some(name) = name {
            rename(&mut found, &name).with_context(|| source.display().to_string())?;
        }
        // A file's LoDs belong to its own tensors, whatever other files call theirs.
        let owns = |input: &Input| {
            companions::owner(&input.name)
                .is_some_and(|owner| found.iter().any(|each| each.name == owner))
        };
        if found.iter().any(owns) {
            let lods = companions::take_lods(&mut found)?;
            companions::attach(&mut found, lods).with_context(|| source.display().to_string())?;
        }
        inputs.append(&mut found);
    }
    let lods = companions::take_lods(&mut inputs)?;
    companions::attach(&mut inputs, lods)?;
    Ok(inputs)
}

/// Whether a `=` is in the name of a folder that exists, as in `date=1/x.npy`.
fn in_a_folder(path: &Path) -> bool {
    path.parent()
        .is_some_and(|folder| folder.is_dir() && folder.as_os_str().as_bytes().contains(&b'='))
}

/// Sorts each run of digits as a number, so that x10 comes after x9.
fn natural_order(name: &str) -> Vec<(usize, &[u8])> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run)).collect()
}

/// The parts around the first `mark`, unless the whole is a file.
fn split(path: &Path, mark: u8) -> Option<(&OsStr, &OsStr)> {
    let bytes = path.as_os_str().as_bytes();
    let at = bytes.iter().position(|&byte| byte == mark).filter(|_| !path.exists())?;
    Some((OsStr::from_bytes(&bytes[..at]), OsStr::from_bytes(&bytes[at + 1..])))
}

fn rename(inputs: &mut [Input], name: &str) -> Result<()> {
    let mut owners =
        inputs.iter().filter(|input| inputs.len() == 1 || !companions::is_companion(&input.name));
    let (Some(owner), None) = (owners.next(), owners.next()) else {
        bail!("it must give one tensor to be named {}; write FILE:TENSOR", quoted(name))
    };
    let old = owner.name.clone();
    inputs.iter_mut().for_each(|input| input.name = input.name.replacen(&old, name, 1));
    Ok(())
}

fn read(source: &Path) -> Result<Vec<Input>> {
    let (path, only) = match split(source, b':') {
        Some((word, table)) if word == "table" => {
            let name = table.to_string_lossy().into_owned();
            return Ok(vec![Input { name: name.clone(), ..Input::bare(Payload::Table(name)) }]);
        }
        Some((path, tensor)) if Path::new(path).exists() => {
            (Path::new(path), Some(tensor.to_string_lossy()))
        }
        _ => (source, None),
    };
    let read_all = || {
        let file = TensorFile::open(path)?;
        let wanted = |entry: &&Entry| match (&only, entry.name.rsplit_once("__")) {
            (None, _) => true,
            (Some(only), Some((owner, _))) if owner == only => {
                companions::is_companion(&entry.name)
            }
            (Some(only), _) => entry.name == *only,
        };
        let mut entries: Vec<&Entry> = file.entries.iter().filter(wanted).collect();
        ensure!(
            !entries.is_empty(),
            "it has no tensor{}",
            only.as_ref().map_or(String::new(), |name| format!(" {}", quoted(name)))
        );
        entries.sort_by_key(|entry| natural_order(&entry.name));
        let reading = bar("reading", entries.iter().map(|entry| entry.spec.bytes()).sum());
        let input = |entry: &Entry| {
            let mut data = memory::map(entry.spec.bytes() as usize)?;
            file.read(
                entry,
                &mut data,
                &mut memory::map(entry.scratch_bytes() as usize)?,
                |bytes| reading.inc(bytes),
            )?;
            let (name, dtype, shape) =
                (entry.name.clone(), Some(entry.spec.dtype()), entry.spec.shape().clone());
            Ok(Input { name, dtype, shape, ..Input::bare(Payload::Data(Bytes::from_owner(data))) })
        };
        entries.into_iter().map(input).collect::<Result<_>>()
    };
    read_all().with_context(|| path.display().to_string())
}

/// Fails for a path that could not be written, before any work is done.
pub fn check_output(path: &Path) -> Result<()> {
    let check = || {
        Format::of(path).context("its name must end in .npy or .safetensors")?;
        ensure!(!path.is_dir(), "it is a folder");
        temporary_beside(path).map(drop)
    };
    check().with_context(|| path.display().to_string())
}

fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let permissions =
        path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
    Ok(tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?)
}

/// Writes every file under another name first, so that each appears whole or not at all. Returns
/// where each tensor went.
pub fn write_outputs(
    paths: &[PathBuf],
    outputs: Vec<(String, Tensor)>,
) -> Result<Vec<(PathBuf, String, Tensor)>> {
    let files = lay_out(paths, outputs)?;
    let bytes =
        files.iter().flat_map(|(_, tensors)| tensors).map(|(_, tensor)| tensor.spec.bytes());
    let writing = bar("writing", bytes.sum());
    let mut temporaries = Vec::new();
    for (path, tensors) in &files {
        let write = || {
            let mut file = temporary_beside(path)?;
            for piece in formats::encode(path, tensors)? {
                for step in piece.chunks(WRITE_BYTES) {
                    file.write_all(step)?;
                    writing.inc(step.len() as u64);
                }
            }
            file.as_file().sync_all()?;
            anyhow::Ok(file.into_temp_path())
        };
        temporaries.push(write().with_context(|| path.display().to_string())?);
    }
    let mut written = Vec::new();
    for (temporary, (path, tensors)) in temporaries.into_iter().zip(files) {
        temporary.persist(&path).with_context(|| path.display().to_string())?;
        written.extend(tensors.into_iter().map(|(name, tensor)| (path.clone(), name, tensor)));
    }
    Ok(written)
}

type OutputFile = (PathBuf, Vec<(String, Tensor)>);

fn lay_out(paths: &[PathBuf], outputs: Vec<(String, Tensor)>) -> Result<Vec<OutputFile>> {
    let count = outputs.len();
    ensure!(
        paths.len() == 1 || paths.len() == count,
        "there are {count} outputs, but -o names {} files",
        paths.len()
    );
    let suffixed = |path: &Path, suffix: &str| {
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        name.push(suffix.replace('/', "_") + ".npy");
        path.with_file_name(name)
    };
    let mut files: Vec<OutputFile> = Vec::new();
    for (at, (given, tensor)) in outputs.into_iter().enumerate() {
        let (path, name) = (
            &paths[at % paths.len()],
            if given.is_empty() { format!("y{at}") } else { given.clone() },
        );
        let levels = companions::of(&name, tensor.spec.lod())?;
        if Format::of(path) == Some(Format::Safetensors) {
            if files.last().is_none_or(|file| file.0 != *path) {
                files.push((path.clone(), Vec::new()));
            }
            files.last_mut().into_iter().for_each(|file| {
                file.1.extend([(name.clone(), tensor.clone())].into_iter().chain(levels.clone()))
            });
            continue;
        }
        let path = match paths.len() == count {
            true => path.clone(),
            false => suffixed(
                path,
                &format!("_{}", if given.is_empty() { at.to_string() } else { given }),
            ),
        };
        let beside =
            |level: (String, Tensor)| (suffixed(&path, &level.0[name.len()..]), vec![level]);
        let levels: Vec<OutputFile> = levels.into_iter().map(beside).collect();
        let stale = suffixed(&path, "__offsets");
        if levels.len() != 1 && stale.exists() {
            eprintln!("warning: {} is left from an earlier output", stale.display());
        }
        files.extend([(path, vec![(name, tensor)])].into_iter().chain(levels));
    }
    let mut sorted: Vec<&PathBuf> = files.iter().map(|file| &file.0).collect();
    sorted.sort();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        bail!("{} would be written twice", pair[0].display());
    }
    Ok(files)
}
