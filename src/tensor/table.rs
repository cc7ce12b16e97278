//! What sets a tensor that the server holds apart from one that a caller sends.

use foldhash::{HashMap, HashMapExt};
use metrics::Counter;

use crate::error::{Result, error};

#[derive(Debug)]
pub struct Table {
    pub name: String,
    pub keys: Option<Keys>,
    pub on_gpu: bool,
    pub missing_ids: Counter,
}

/// The row of each id.
#[derive(Debug, Default)]
pub struct Keys(HashMap<i64, u64>);

impl Keys {
    /// What indexing this many keys allocates at most.
    pub fn bytes_for(count: u64) -> u64 {
        let slots = count.saturating_add(count / 7 + 8).checked_next_power_of_two();
        slots.unwrap_or(u64::MAX).saturating_mul(size_of::<(i64, u64)>() as u64 + 1)
    }

    pub fn new(keys: impl ExactSizeIterator<Item = i64>) -> Result<Self> {
        let mut rows = HashMap::with_capacity(keys.len());
        for (row, key) in (0..).zip(keys) {
            if let Some(earlier) = rows.insert(key, row) {
                return Err(error!(BadTensor, "rows {earlier} and {row} have the same key"));
            }
        }
        Ok(Self(rows))
    }

    pub fn row(&self, key: i64) -> Option<u64> {
        self.0.get(&key).copied()
    }
}
