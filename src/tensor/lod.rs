//! LoD (level of detail): nested offsets that cut a tensor's rows into sequences.

use std::{ops::Range, sync::Arc};

use super::Shape;
use crate::{
    error::{Result, ensure, error},
    limits::{MAX_EXTENT, MAX_LOD_LEVELS},
};

/// Offsets that start at 0, never decrease and fit an `i64`. Cloning shares them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Level(Arc<Vec<u64>>);

impl Level {
    pub fn from_offsets(offsets: Vec<i64>) -> Result<Self> {
        let first = offsets.first().copied().unwrap_or(0);
        ensure!(first == 0, BadLod, "offsets must start at 0, but start at {first}");
        if let Some(at) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
            let (before, after) = (offsets[at], offsets[at + 1]);
            return Err(error!(
                BadLod,
                "offsets fall from {before} to {after} at position {}",
                at + 1
            ));
        }
        if offsets.is_empty() {
            return Ok(Self(vec![0].into()));
        }
        Ok(Self(Arc::new(offsets.into_iter().map(|offset| offset as u64).collect())))
    }

    pub fn from_lengths(lengths: impl ExactSizeIterator<Item = i64>) -> Result<Self> {
        let mut offsets = Vec::with_capacity(lengths.len() + 1);
        let mut end = 0u64;
        offsets.push(end);
        for (at, length) in lengths.enumerate() {
            ensure!(length >= 0, BadLod, "length {at} is {length}, but none may be negative");
            end += length as u64;
            ensure!(end <= MAX_EXTENT, BadLod, "the lengths add up to 2^63 or more");
            offsets.push(end);
        }
        Ok(Self(offsets.into()))
    }

    pub fn offsets(&self) -> &[u64] {
        &self.0
    }

    /// The number of sequences.
    pub fn count(&self) -> usize {
        self.0.len() - 1
    }

    /// The last offset: how many rows, or inner sequences, this level covers.
    pub fn end(&self) -> u64 {
        self.0[self.count()]
    }

    pub fn length(&self, sequence: usize) -> u64 {
        self.0[sequence + 1] - self.0[sequence]
    }

    pub fn longest(&self) -> u64 {
        self.sequences().map(|rows| rows.end - rows.start).max().unwrap_or(0)
    }

    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Range<u64>> + '_ {
        self.0.windows(2).map(|pair| pair[0]..pair[1])
    }
}

/// Levels that nest, outermost first. Cloning shares them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lod(Option<Arc<[Level]>>);

impl Lod {
    pub const NONE: Self = Self(None);

    pub fn new(levels: Vec<Level>) -> Result<Self> {
        let depth = levels.len();
        ensure!(
            depth <= MAX_LOD_LEVELS,
            BadLod,
            "{depth} LoD levels are over the limit of {MAX_LOD_LEVELS}"
        );
        for (at, pair) in levels.windows(2).enumerate() {
            let (end, count) = (pair[0].end(), pair[1].count() as u64);
            ensure!(
                end == count,
                BadLod,
                "LoD level {at} ends at {end}, but level {} has {count} sequences",
                at + 1
            );
        }
        Ok(Self((depth > 0).then(|| levels.into())))
    }

    pub fn single(level: Level) -> Self {
        Self(Some(Arc::new([level])))
    }

    /// Joins LoDs of one depth level by level. Their row counts must add up to an `i64`.
    pub fn appended<'a>(lods: impl Iterator<Item = &'a Self> + Clone, depth: usize) -> Self {
        let append = |at: usize| {
            let levels = lods.clone().map(|lod| &lod.levels()[at]);
            let mut offsets =
                Vec::with_capacity(levels.clone().map(Level::count).sum::<usize>() + 1);
            let mut base = 0;
            offsets.push(base);
            for level in levels {
                offsets.extend(level.0[1..].iter().map(|offset| base + offset));
                base += level.end();
            }
            Level(offsets.into())
        };
        Self((depth > 0).then(|| (0..depth).map(append).collect()))
    }

    pub fn levels(&self) -> &[Level] {
        self.0.as_deref().unwrap_or(&[])
    }

    /// All but the last level, which is the LoD of a tensor with a row for each of that level's sequences.
    pub fn outer(&self) -> Self {
        Self(self.levels().split_last().filter(|it| !it.1.is_empty()).map(|it| it.1.into()))
    }

    /// Whether the two are clones of one LoD, which is quicker to ask than whether they are equal.
    pub fn is_shared_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.levels(), other.levels())
    }

    pub fn depth(&self) -> usize {
        self.levels().len()
    }

    /// The offsets in all levels together.
    pub fn offset_count(&self) -> u64 {
        self.levels().iter().map(|level| level.0.len() as u64).sum()
    }

    /// Refuses a shape whose rows this LoD does not cover exactly.
    pub fn check_rows(&self, shape: &Shape) -> Result<()> {
        let Some(end) = self.levels().last().map(Level::end) else { return Ok(()) };
        ensure!(
            shape.first() == Some(&end),
            BadLod,
            "the last LoD level ends at {end}, but must end at the first dim of shape {shape}"
        );
        Ok(())
    }
}
