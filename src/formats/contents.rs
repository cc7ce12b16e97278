//! What a tensor file's header says.

use crate::tensor::Spec;

/// One tensor in a file.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub spec: Spec,
    /// Its position in an archive.
    pub(super) member: usize,
    pub(super) offset: u64,
    pub(super) big_endian: bool,
    pub(super) column_major: bool,
}

/// What a file's header says that it holds.
#[derive(Default)]
pub struct Contents {
    pub entries: Vec<Entry>,
    /// The tensors that cannot be read, as for their dtypes, each with the reason.
    pub left_out: Vec<(String, String)>,
    /// What may be a slip, in tensors that are read all the same.
    pub doubts: Vec<String>,
    /// Why none of them can be read, as when the file is not as long as its header says.
    pub damage: Option<String>,
}
