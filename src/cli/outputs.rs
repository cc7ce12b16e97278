//! The output files of `concat`, `split`, `run` and `quantize`.

use std::{
    fs::Permissions,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::{inputs::folder_of, progress::bar};
use crate::{
    formats::{self, Format},
    tensor::{Tensor, companions},
};

const WRITE_BYTES: usize = 16 << 20;

/// Fails for a path that could not be written, before any work is done.
pub fn check_output(path: &Path) -> Result<()> {
    let check = || {
        let writable = matches!(Format::of(path), Some(Format::Npy | Format::Safetensors));
        ensure!(writable, "its name must end in .npy or .safetensors");
        ensure!(!path.is_dir(), "it is a folder");
        temporary_beside(path).map(drop)
    };
    check().with_context(|| path.display().to_string())
}

/// The file that writing to a path changes, by the one name that it has without links.
pub fn destination(path: &Path) -> PathBuf {
    let in_folder = || Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.to_owned())
}

fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let path = destination(path);
    let folder = folder_of(&path);
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    if let Ok(old) = path.metadata() {
        file.as_file().set_permissions(old.permissions())?;
    }
    Ok(file)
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
        temporary.persist(destination(&path)).with_context(|| path.display().to_string())?;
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
    let mut sorted: Vec<PathBuf> = files.iter().map(|file| destination(&file.0)).collect();
    sorted.sort();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        bail!("{} would be written twice", pair[0].display());
    }
    Ok(files)
}
