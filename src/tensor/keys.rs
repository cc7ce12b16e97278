//! The index from a table's keys to its rows: a hash table whose buckets are cache lines.
//!
//! A large index is far from any cache, and a general hash map cannot be told which keys come next.
//! This one is prefetched, so that a call's lookups wait for memory together rather than in turn.

use std::{fmt, hash::BuildHasher};

use bytemuck::{Pod, Zeroable};
use foldhash::quality::RandomState;
use memmap2::MmapMut;

use crate::{
    error::{Result, ensure, error},
    limits::MAX_KEYS,
    memory,
    prefetch::{self, L1},
};

const SLOTS: usize = 5;
/// How many keys ahead of its lookup a bucket is prefetched.
const KEYS_AHEAD: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bucket {
    keys: [u64; SLOTS],
    /// Each key's row plus one, or zero in a free slot.
    rows: [u32; SLOTS],
    /// Not zero if a key found it full, and went on to the next bucket.
    has_overflowed: u32,
}

impl Bucket {
    /// The key's row plus one, or zero. It has no branch, since which slot holds a key is chance.
    fn find(&self, key: u64) -> u32 {
        let slots = self.keys.iter().zip(self.rows);
        slots.fold(0, |found, (&held, row)| found | (row * u32::from(held == key)))
    }
}

#[derive(Default)]
pub struct Keys {
    /// `None` until the keys have been read.
    buckets: Option<MmapMut>,
    hasher: RandomState,
}

impl Keys {
    /// What [`Keys::replace_by_rows`] gives for a key that is not there.
    pub const ABSENT: u64 = u64::MAX;

    /// The size of the index of this many keys, in which a third of the slots stay free.
    pub fn bytes_for(count: u64) -> u64 {
        (count.saturating_mul(3) / (2 * SLOTS as u64) + 1)
            .saturating_mul(size_of::<Bucket>() as u64)
    }

    pub fn new(keys: impl ExactSizeIterator<Item = i64>) -> Result<Self> {
        let count = keys.len() as u64;
        ensure!(count <= MAX_KEYS, TooLarge, "{count} keys are over the limit of {MAX_KEYS}");
        let mut block = memory::map(Self::bytes_for(count) as usize)
            .map_err(|cause| error!(Overloaded, "the system has no room for its keys: {cause}"))?;
        let (buckets, hasher) = (bytemuck::cast_slice_mut(&mut block), RandomState::default());
        for (row, key) in (0..).zip(keys) {
            insert(buckets, home(&hasher, buckets, key as u64), key as u64, row)?;
        }
        Ok(Self { buckets: Some(block), hasher })
    }

    pub fn replace_by_rows(&self, keys: &mut [u64]) {
        let Some(block) = &self.buckets else { return keys.fill(Self::ABSENT) };
        let buckets: &[Bucket] = bytemuck::cast_slice(block);
        let prefetched = |key: u64| {
            let at = home(&self.hasher, buckets, key);
            // One key in twelve lies in the next bucket, and one in three that are absent looks there.
            prefetch::lines::<L1>(
                buckets.as_ptr().wrapping_add(at).cast(),
                2 * size_of::<Bucket>(),
            );
            at
        };
        let mut homes = [0; KEYS_AHEAD];
        homes.iter_mut().zip(&*keys).for_each(|(home, &key)| *home = prefetched(key));
        for at in 0..keys.len() {
            let home = homes[at % KEYS_AHEAD];
            if let Some(&later) = keys.get(at + KEYS_AHEAD) {
                homes[at % KEYS_AHEAD] = prefetched(later);
            }
            keys[at] = u64::from(find(buckets, home, keys[at])).wrapping_sub(1);
        }
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

fn home(hasher: &RandomState, buckets: &[Bucket], key: u64) -> usize {
    ((u128::from(hasher.hash_one(key)) * buckets.len() as u128) >> 64) as usize
}

fn next(buckets: &[Bucket], at: usize) -> usize {
    if at + 1 == buckets.len() { 0 } else { at + 1 }
}

/// It ends, since only a full bucket overflows, and some are not full.
fn find(buckets: &[Bucket], mut at: usize, key: u64) -> u32 {
    loop {
        let found = buckets[at].find(key);
        if found != 0 || buckets[at].has_overflowed == 0 {
            return found;
        }
        at = next(buckets, at);
    }
}

fn insert(buckets: &mut [Bucket], mut at: usize, key: u64, row: u32) -> Result<()> {
    loop {
        let bucket = &mut buckets[at];
        if let Some(earlier) = bucket.find(key).checked_sub(1) {
            return Err(error!(BadTensor, "rows {earlier} and {row} have the same key"));
        }
        if let Some(slot) = bucket.rows.iter().position(|&row| row == 0) {
            (bucket.keys[slot], bucket.rows[slot]) = (key, row + 1);
            return Ok(());
        }
        bucket.has_overflowed = 1;
        at = next(buckets, at);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_key_gives_its_row_and_no_other_gives_any() {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in (0..200).chain([50_000]) {
            // Zero is also what a free slot holds, and steps of 2^32 defeat a weak hash.
            let mut keys: Vec<i64> =
                (0..2 * count).map(|at| (at - 3) << (count % 3 * 16)).collect();
            rng.shuffle(&mut keys);
            let held = &keys[..count as usize];
            let rows: HashMap<i64, u64> = held.iter().copied().zip(0..).collect();
            let mut found: Vec<u64> = keys.iter().map(|&key| key as u64).collect();
            Keys::new(held.iter().copied()).unwrap().replace_by_rows(&mut found);
            let expected = keys.iter().map(|key| rows.get(key).copied().unwrap_or(Keys::ABSENT));
            assert!(found.into_iter().eq(expected), "{count} keys");
        }
    }

    #[test]
    fn a_repeated_key_is_refused_wherever_its_first_use_lies() {
        for first in 0..300 {
            let error = Keys::new(Vec::from_iter((0..300).chain([first])).into_iter()).unwrap_err();
            assert_eq!(error.message(), format!("rows {first} and 300 have the same key"));
        }
    }
}
