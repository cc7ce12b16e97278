//! What a file's name says about it.

use std::{ffi::OsStr, path::Path, sync::Arc};

use crate::formats::Format;

pub type Name = Arc<OsStr>;

/// Editors, rsync and macOS keep their working files under such names.
pub fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

/// For `model-00001-of-00004.safetensors` and its siblings, `model` and 4.
pub fn shard_set(name: &OsStr) -> Option<(&str, usize)> {
    let (stem, _) = name.to_str()?.rsplit_once('.')?;
    let (start, count) = stem.rsplit_once("-of-")?;
    let (model, number) = start.rsplit_once('-')?;
    number.parse::<usize>().and(count.parse()).ok().map(|count| (model, count))
}

/// The files that are copied as a set: a model's shards, or else any one file.
pub fn family(name: &OsStr) -> String {
    shard_set(name).map_or_else(|| name.to_string_lossy().into(), |(model, _)| model.to_owned())
}

/// The table file that this one would become, going by the names that copying tools use meanwhile:
/// `.t.npy`, `.t.npy.Xq3Fz9`, `t.npy.partial` and `t.npy_.gstmp` are all copies of `t.npy`.
pub fn copy_of(name: &OsStr) -> Option<&OsStr> {
    let name = name.to_str()?;
    let name = name.strip_prefix('.').unwrap_or(name);
    let ends = name.match_indices(['.', '_', '-', '~']).map(|(at, _)| at).chain([name.len()]);
    ends.map(|end| OsStr::new(&name[..end])).find(|start| Format::of(Path::new(start)).is_some())
}

/// `endings` are those of the files that the folder is for.
pub fn why_passed_over(name: &OsStr, is_folder: bool, endings: &str) -> String {
    let ending = Path::new(name).extension().unwrap_or_default().to_ascii_lowercase();
    match ending.to_str() {
        _ if is_hidden(name) => "its name starts with a dot".to_owned(),
        _ if is_folder => "it is a folder, and the files in those are not read".to_owned(),
        Some("pth" | "pt" | "bin" | "ckpt") => "a PyTorch checkpoint is a pickle, which is never \
            loaded; convert it with safetensors.torch.save_file(torch.load(FILE, weights_only=True), \
            'NAME.safetensors')"
            .to_owned(),
        _ => format!("its name does not end in {endings}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_known_by_the_names_that_tools_give_it() {
        for copy in [".t.npy", ".t.npy.Xq3Fz9", "t.npy.partial", "t.npy_.gstmp", "t.npy~"] {
            assert_eq!(copy_of(copy.as_ref()), Some("t.npy".as_ref()), "{copy}");
        }
        assert_eq!(copy_of(".t.keys.npy.a".as_ref()), Some("t.keys.npy".as_ref()));
        assert_eq!(copy_of("notes.npyx".as_ref()), None);
    }

    #[test]
    fn shards_are_one_family() {
        assert_eq!(family("my-model-00002-of-00004.safetensors".as_ref()), "my-model");
        assert_eq!(family("bag-of-words.npy".as_ref()), "bag-of-words.npy");
    }
}
