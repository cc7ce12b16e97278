//! A pool of large buffers, so that a steady load causes no page faults.

use std::{
    collections::VecDeque,
    io,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use memmap2::MmapMut;
use parking_lot::Mutex;

use crate::error::{Result, error};

/// Below this the allocator's own free lists do as well.
const MIN_POOLED_BYTES: usize = 64 << 10;
const MAX_IDLE_BYTES: u64 = 256 << 20;
const MAX_IDLE_BLOCKS: usize = 256;

pub struct Pool {
    budget_bytes: usize,
    max_idle_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The longest idle first.
    idle: VecDeque<MmapMut>,
    idle_bytes: usize,
    taken_bytes: usize,
    /// How many of the idle blocks were already idle at the last trim.
    stale: usize,
}

impl Pool {
    /// Idle blocks stay within a quarter of the budget, and make way before the pool outgrows it.
    pub fn new(budget_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            budget_bytes: budget_bytes as usize,
            max_idle_bytes: (budget_bytes / 4).min(MAX_IDLE_BYTES) as usize,
            state: Mutex::default(),
        })
    }

    /// A buffer that may hold an earlier user's bytes. The caller has reserved `bytes`.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        if bytes < MIN_POOLED_BYTES {
            return Ok(Buffer(Storage::Small(vec![0; bytes])));
        }
        // Eight size classes to each doubling waste an eighth at most.
        let class = bytes.next_multiple_of(1 << (bytes.ilog2() - 3));
        let block = match self.reuse(class) {
            Some(block) => block,
            None => map(class).map_err(|cause| {
                self.state.lock().taken_bytes -= class;
                error!(Overloaded, "the system has no room for {class} bytes: {cause}")
            })?,
        };
        Ok(Buffer(Storage::Pooled { block, bytes, pool: Arc::clone(self) }))
    }

    /// Frees the blocks that nobody has used since the last call.
    pub fn trim(&self) {
        let mut state = self.state.lock();
        let freed = state.evict_while(|state| state.stale > 0);
        state.stale = state.idle.len();
        drop(state);
        drop(freed);
    }

    fn reuse(&self, class: usize) -> Option<MmapMut> {
        let mut state = self.state.lock();
        // Sizes that vary would seldom find their own class. So while little is taken, a block of up
        // to twice the size will do, which wastes a sixteenth of the budget at most.
        let is_roomy = state.taken_bytes + 2 * class <= self.budget_bytes / 8;
        let suitable = class..=if is_roomy { 2 * class } else { class };
        let sizes = state.idle.iter().map(|block| block.len()).enumerate().rev();
        let found = sizes.filter(|(_, size)| suitable.contains(size)).min_by_key(|&(_, size)| size);
        state.taken_bytes += found.map_or(class, |(_, size)| size);
        if let Some((at, _)) = found {
            return state.remove(at);
        }
        let freed =
            state.evict_while(|state| state.taken_bytes + state.idle_bytes > self.budget_bytes);
        drop(state);
        drop(freed);
        None
    }

    fn give_back(&self, block: MmapMut) {
        let mut state = self.state.lock();
        state.taken_bytes -= block.len();
        if block.len() > self.max_idle_bytes {
            return;
        }
        state.idle_bytes += block.len();
        state.idle.push_back(block);
        let freed = state.evict_while(|state| {
            state.idle_bytes > self.max_idle_bytes || state.idle.len() > MAX_IDLE_BLOCKS
        });
        drop(state);
        drop(freed);
    }
}

impl State {
    fn remove(&mut self, at: usize) -> Option<MmapMut> {
        let block = self.idle.remove(at)?;
        self.idle_bytes -= block.len();
        self.stale -= usize::from(at < self.stale);
        Some(block)
    }

    /// Returns the blocks, since unmapping them is too slow to do under the lock.
    fn evict_while(&mut self, too_many: impl Fn(&Self) -> bool) -> Vec<MmapMut> {
        std::iter::from_fn(|| too_many(self).then(|| self.remove(0))?).collect()
    }
}

/// Initialised bytes whose address never changes.
pub struct Buffer(Storage);

enum Storage {
    Small(Vec<u8>),
    Pooled { block: MmapMut, bytes: usize, pool: Arc<Pool> },
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Storage::Pooled { block, pool, .. } =
            std::mem::replace(&mut self.0, Storage::Small(Vec::new()))
        {
            pool.give_back(block);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Small(all) => all,
            Storage::Pooled { block, bytes, .. } => &block[..*bytes],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Storage::Small(all) => all,
            Storage::Pooled { block, bytes, .. } => &mut block[..*bytes],
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Fresh zeroed pages, which go back to the system when dropped.
pub fn map(bytes: usize) -> io::Result<MmapMut> {
    let block = MmapMut::map_anon(bytes)?;
    // Huge pages spare faults and TLB misses. They are advice: a kernel without them may refuse.
    #[cfg(target_os = "linux")]
    let _ = block.advise(memmap2::Advice::HugePage);
    Ok(block)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn idle_bytes(pool: &Pool) -> usize {
        pool.state.lock().idle_bytes
    }

    #[test]
    fn a_block_is_reused_for_half_its_size_only_while_the_pool_is_roomy() {
        let pool = Pool::new(64 << 20);
        pool.take(MIB).unwrap()[7] = 42;
        assert_eq!(pool.take(MIB / 2).unwrap()[7], 42);
        let _much = pool.take(8 * MIB).unwrap();
        let (half, similar) = (pool.take(MIB / 2).unwrap(), pool.take(MIB - 100).unwrap());
        assert_eq!((half[7], similar.len(), similar[7]), (0, MIB - 100, 42));
    }

    #[test]
    fn idle_blocks_are_bounded_and_make_way() {
        let pool = Pool::new(16 << 20);
        drop((0..10).map(|_| pool.take(MIB).unwrap()).collect::<Vec<_>>());
        assert_eq!(idle_bytes(&pool), 4 * MIB);
        let _large = pool.take(15 * MIB).unwrap();
        assert_eq!(idle_bytes(&pool), MIB);
    }

    #[test]
    fn trimming_frees_only_blocks_that_stayed_idle() {
        let pool = Pool::new(64 << 20);
        drop([pool.take(MIB).unwrap(), pool.take(2 * MIB).unwrap()]);
        pool.trim();
        drop(pool.take(MIB).unwrap());
        pool.trim();
        assert_eq!(idle_bytes(&pool), MIB);
    }
}
