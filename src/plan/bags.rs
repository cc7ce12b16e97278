//! Bags: the groups of source rows that a reducing move pools, each into one row.

use std::{ops::Range, sync::Arc};

use super::{Composition, RowMap, rows::reach};
use crate::tensor::Level;

/// The level cuts the members into bags, and covers them exactly. Weights are one for each member.
#[derive(Debug)]
pub struct Bags {
    level: Level,
    /// A source row each. A blank one is a row of zeros.
    members: Arc<Vec<u64>>,
    weights: Option<Arc<Vec<f32>>>,
    src_rows: u64,
}

impl Bags {
    pub fn new(level: Level, members: Vec<u64>, weights: Option<Vec<f32>>) -> Self {
        Self::shared(level, members, weights.map(Arc::new))
    }

    fn shared(level: Level, members: Vec<u64>, weights: Option<Arc<Vec<f32>>>) -> Self {
        assert_eq!(level.end(), members.len() as u64);
        assert!(weights.as_ref().is_none_or(|weights| weights.len() == members.len()));
        Self { level, src_rows: reach(&members), members: Arc::new(members), weights }
    }

    /// The same bags of the rows that `inner` reads. It must write every row that is a member.
    pub fn through(&self, inner: &RowMap) -> Self {
        let outer = &RowMap::shared_index(Arc::clone(&self.members), self.src_rows);
        let members = Composition { outer, inner, covered: true, keep_blanks: true }.entries();
        Self::shared(self.level.clone(), members, self.weights.clone())
    }

    pub fn count(&self) -> u64 {
        self.level.count() as u64
    }

    /// Where each of these bags starts among the members, and where the last ends.
    pub fn offsets(&self, bags: Range<u64>) -> &[u64] {
        &self.level.offsets()[bags.start as usize..=bags.end as usize]
    }

    pub fn members(&self) -> &[u64] {
        &self.members
    }

    pub fn weights(&self) -> Option<&[f32]> {
        self.weights.as_deref().map(Vec::as_slice)
    }

    /// One past the last row read.
    pub(super) fn src_rows(&self) -> u64 {
        self.src_rows
    }
}
