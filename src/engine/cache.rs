//! The primitive cache, bounded in entries and in bytes.

use std::sync::Arc;

use quick_cache::{DefaultHashBuilder, Lifecycle, OptionsBuilder, Weighter, sync};

use crate::{metrics::CacheMetrics, op::Key, plan::Primitive};

/// One weight serves both bounds: no primitive weighs less than an entry's share of this.
const MAX_BYTES: u64 = 64 << 20;

type Entry<T> = Arc<Primitive<T>>;

pub struct Cache<T> {
    entries: Option<sync::Cache<Key, Entry<T>, Scale, DefaultHashBuilder, CacheMetrics>>,
    metrics: CacheMetrics,
}

#[derive(Clone)]
struct Scale {
    least_bytes: u64,
}

impl<T> Weighter<Key, Entry<T>> for Scale {
    fn weight(&self, key: &Key, primitive: &Entry<T>) -> u64 {
        (key.heap_bytes() + primitive.weight_bytes()).max(self.least_bytes)
    }
}

impl<T> Lifecycle<Key, Entry<T>> for CacheMetrics {
    type RequestState = ();

    fn on_evict(&self, (): &mut (), _: Key, _: Entry<T>) {
        self.evictions.increment(1);
    }
}

impl<T> Cache<T> {
    pub fn new(device: &str, max_entries: usize) -> Self {
        let metrics = CacheMetrics::new(device);
        let entries = (max_entries > 0).then(|| {
            let least_bytes = (MAX_BYTES / max_entries as u64).max(1);
            // One shard, since each would get a share of the bound and refuse a large primitive.
            // A hit takes only a read lock.
            let options = OptionsBuilder::new()
                .shards(1)
                .estimated_items_capacity(max_entries.min(1 << 16))
                .weight_capacity(MAX_BYTES.min(least_bytes * max_entries as u64))
                .build()
                .expect("both capacities are set");
            sync::Cache::with_options(
                options,
                Scale { least_bytes },
                DefaultHashBuilder::default(),
                metrics.clone(),
            )
        });
        Self { entries, metrics }
    }

    /// For a primitive that was kept from an earlier look.
    pub fn count_hit(&self) {
        self.metrics.hits.increment(1);
    }

    /// The primitive, and whether it was cached. Threads that miss at once each build their own,
    /// which costs less than making an I/O thread wait.
    pub fn get_or_build(
        &self,
        key: Key,
        build: impl FnOnce(&Key) -> Primitive<T>,
    ) -> (Entry<T>, bool) {
        if let Some(primitive) = self.entries.as_ref().and_then(|entries| entries.get(&key)) {
            self.metrics.hits.increment(1);
            return (primitive, true);
        }
        self.metrics.misses.increment(1);
        let primitive = Arc::new(build(&key));
        if let Some(entries) = &self.entries {
            entries.insert(key, Arc::clone(&primitive));
            self.metrics.entries.set(entries.len() as f64);
        }
        (primitive, false)
    }
}
