//! What checking an op gives, and what binding it gives.

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};

use super::{key::Key, splice::Splice};
use crate::{
    error::Result,
    plan::{Fill, RowMap, RowMaps},
    tensor::{Shape, Spec},
};

pub type Specs = SmallVec<[Spec; 1]>;

/// What a valid request will give, and what binding it will allocate.
pub struct Outline {
    pub key: Key,
    /// Without the LoDs that binding has yet to build.
    pub outputs: Specs,
    /// An upper bound on the bytes of row maps and scratch.
    pub map_bytes: u64,
    /// The offsets in the LoDs that binding will build.
    pub new_offsets: u64,
    /// How many leading dims of a source make its rows.
    pub(super) row_dims: usize,
    /// Row maps that cost too little to be left to binding.
    pub(super) maps: RowMaps,
}

#[derive(Default)]
pub struct Binding {
    pub maps: RowMaps,
    /// The values of the last outputs, which are computed rather than moved.
    pub computed: Vec<Bytes>,
    /// The ids that were not found, and got the fill.
    pub missing_ids: u64,
}

impl Outline {
    /// For an op that takes rows of these dims from its first `sources` inputs to its first output.
    /// It has a fill if it may leave rows blank.
    pub(super) fn of_rows(
        row: &[u64],
        sources: usize,
        fill: Option<Fill>,
        outputs: Specs,
    ) -> Result<Self> {
        let element_bytes = outputs[0].dtype().bytes();
        let key = Key::Rows { element_bytes, row: Shape::joined(&[row])?, sources, fill };
        Ok(Self { key, outputs, map_bytes: 0, new_offsets: 0, row_dims: 1, maps: RowMaps::new() })
    }

    pub(super) fn of_splice(mut splice: Splice, outputs: Specs) -> Result<Self> {
        let maps = splice.take_row_counts()?;
        Ok(Self {
            key: Key::Splice(splice),
            outputs,
            map_bytes: 0,
            new_offsets: 0,
            row_dims: 1,
            maps,
        })
    }

    /// A splice's whole binding.
    pub(super) fn take_maps(&mut self) -> Binding {
        Binding { maps: std::mem::take(&mut self.maps), ..Binding::default() }
    }

    /// What binding allocates at most.
    pub fn binding_bytes(&self) -> u64 {
        self.map_bytes.saturating_add(8 * self.new_offsets)
    }
}

impl From<RowMap> for Binding {
    fn from(map: RowMap) -> Self {
        Self { maps: smallvec![map], ..Self::default() }
    }
}
