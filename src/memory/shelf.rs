//! One connection's own output buffers, whose pages can be lent to its socket rather than copied.
//!
//! The system reads a lent page when the peer does, however late, and a peer on this host can keep
//! a hold on it. So a block never serves another connection, and is written again only once the
//! peer has confirmed all that was lent from it. Unmapping it is always safe: the pages live on.

use std::{ops::Range, sync::Arc};

use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Buffer, map};

/// A smaller output is copied for less than the pipe and the PING cost.
const MIN_BYTES: usize = 256 << 10;
/// Blocks are whole huge pages, for which the system keeps one count of references rather than 512.
const PAGE_BYTES: usize = 2 << 20;
const MAX_BYTES: u64 = 128 << 20;
/// On all shelves together. This also bounds the connections that have a pipe.
const MAX_BLOCKS: usize = 32;
const MAX_BLOCKS_EACH: usize = 8;
/// A new block costs several copies in page faults, so it takes this many between two trims.
const COPIES_FOR_A_BLOCK: u32 = 8;
/// A block serves outputs that need down to this fraction of its pages.
const MAX_SLACK: usize = 4;

/// The room that all shelves share, outside the budget.
#[derive(Clone)]
pub struct Shelves {
    bytes: Arc<Semaphore>,
    /// The least that a block is charged, which bounds their number.
    min_charge: usize,
}

impl Shelves {
    pub fn beside(budget_bytes: u64) -> Self {
        let bytes = (budget_bytes / 8).min(MAX_BYTES) as usize;
        Self { bytes: Arc::new(Semaphore::new(bytes)), min_charge: bytes / MAX_BLOCKS }
    }

    pub fn shelf(&self) -> Arc<Shelf> {
        Arc::new(Shelf { shelves: self.clone(), state: Mutex::default() })
    }

    fn place(&self, bytes: usize) -> Option<Place> {
        let charge = u32::try_from(bytes.max(self.min_charge)).ok()?;
        let room = Arc::clone(&self.bytes).try_acquire_many_owned(charge).ok()?;
        let block = map(bytes).ok()?;
        let addresses = addresses(&block);
        Some(Place { block: Some(block), addresses, lent_until: 0, was_used: true, _room: room })
    }
}

/// A position counts the bytes that the connection has sent before it.
pub struct Shelf {
    shelves: Shelves,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    places: Vec<Place>,
    /// The peer has read everything before this position.
    confirmed: u64,
    /// Whether the socket has had to copy something large since the last output was made.
    has_copied: bool,
    copies: u32,
    is_retired: bool,
}

struct Place {
    /// `None` while it is a buffer.
    block: Option<MmapMut>,
    addresses: Range<usize>,
    lent_until: u64,
    was_used: bool,
    _room: OwnedSemaphorePermit,
}

#[derive(Clone, Copy)]
pub struct Status {
    pub has_blocks: bool,
    /// Whether a trim would change anything, now or later.
    pub needs_trims: bool,
    /// Whether a block's output has yet to be made or sent.
    pub is_in_use: bool,
    /// The position after the last byte lent.
    pub lent_until: u64,
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

impl Place {
    fn is_free(&self, confirmed: u64) -> bool {
        self.block.is_some() && self.lent_until <= confirmed
    }
}

impl Shelf {
    /// A buffer for an output, if one is free or has been earned.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Buffer> {
        if bytes < MIN_BYTES {
            return None;
        }
        let State { places, confirmed, has_copied, copies, is_retired: false } =
            &mut *self.state.lock()
        else {
            return None;
        };
        let needed = bytes.checked_next_multiple_of(PAGE_BYTES)?;
        let sizes = needed..=needed.saturating_mul(MAX_SLACK);
        let suits =
            |place: &Place| place.is_free(*confirmed) && sizes.contains(&place.addresses.len());
        let has_copied = std::mem::take(has_copied);
        if !places.iter().any(suits) {
            *copies += u32::from(has_copied);
            if *copies >= COPIES_FOR_A_BLOCK && places.len() < MAX_BLOCKS_EACH {
                *copies = 0;
                places.extend(self.shelves.place(needed));
            }
        }
        let free = places.iter_mut().filter(|place| suits(place));
        let place = free.min_by_key(|place| place.addresses.len())?;
        place.was_used = true;
        Some(Buffer::shelved(place.block.take()?, bytes, Arc::clone(self)))
    }

    pub(super) fn give_back(&self, block: MmapMut) {
        let places = &mut self.state.lock().places;
        if let Some(place) = places.iter_mut().find(|place| place.addresses == addresses(&block)) {
            place.block = Some(block);
        }
    }

    /// Whether these bytes may be lent, to be sent before the position `until`.
    pub fn lend(&self, bytes: &[u8], until: u64) -> bool {
        let (state, Range { start, end }) = (&mut *self.state.lock(), addresses(bytes));
        let holds =
            |place: &&mut Place| place.addresses.start <= start && end <= place.addresses.end;
        let Some(place) = state.places.iter_mut().find(holds) else {
            state.has_copied = true;
            return false;
        };
        place.lent_until = place.lent_until.max(until);
        true
    }

    /// For when nothing can be lent after all. It gives no more buffers, so trims empty it.
    pub fn retire(&self) {
        self.state.lock().is_retired = true;
    }

    pub fn confirm(&self, position: u64) {
        self.state.lock().confirmed = position;
    }

    pub fn status(&self) -> Status {
        let State { places, copies, .. } = &*self.state.lock();
        Status {
            has_blocks: !places.is_empty(),
            needs_trims: !places.is_empty() || *copies > 0,
            is_in_use: places.iter().any(|place| place.block.is_none()),
            lent_until: places.iter().map(|place| place.lent_until).max().unwrap_or(0),
        }
    }

    /// Frees the blocks that have gone unused since the last call. Unconfirmed ones stay, since
    /// their pages would.
    pub fn trim(&self) {
        let State { places, confirmed, copies, .. } = &mut *self.state.lock();
        places
            .retain_mut(|place| std::mem::take(&mut place.was_used) || !place.is_free(*confirmed));
        *copies = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 16 << 20;

    /// Has outputs copied until the shelf gives a buffer.
    fn earn(shelf: &Arc<Shelf>, bytes: usize) -> Option<Buffer> {
        (0..=COPIES_FOR_A_BLOCK).find_map(|_| {
            assert!(!shelf.lend(&[0], 1));
            shelf.take(bytes)
        })
    }

    #[test]
    fn a_lent_block_is_written_again_only_after_its_last_byte_is_confirmed() {
        let shelves = Shelves::beside(8 * BYTES as u64);
        let (shelf, other) = (shelves.shelf(), shelves.shelf());
        let mut buffer = earn(&shelf, BYTES).unwrap();
        buffer[7] = 42;
        assert!(shelf.lend(&buffer[100..], 900) && shelf.lend(&buffer[..100], 500));
        assert!(!other.lend(&buffer, 900));
        drop(buffer);
        shelf.confirm(899);
        (0..3).for_each(|_| shelf.trim());
        assert!(earn(&shelf, BYTES).is_none());
        shelf.confirm(900);
        assert!(earn(&other, BYTES).is_none());
        assert_eq!(shelf.take(BYTES / 2).unwrap()[7], 42);
        drop(shelf);
        assert_eq!(earn(&other, BYTES).unwrap()[7], 0);
    }

    #[test]
    fn only_frequent_copies_earn_a_block_and_only_use_keeps_it() {
        let shelf = Shelves::beside(1 << 30).shelf();
        assert!((0..100).all(|_| shelf.take(BYTES).is_none()));
        for _ in 0..100 {
            assert!(!shelf.lend(&[0], 1) && shelf.take(BYTES).is_none());
            shelf.trim();
        }
        let held = earn(&shelf, BYTES).unwrap();
        (0..3).for_each(|_| shelf.trim());
        drop(held);
        assert!(shelf.take(BYTES / 8).is_none() && shelf.take(BYTES).is_some());
        let kept = [(); 2].map(|()| (shelf.trim(), shelf.status().has_blocks).1);
        assert_eq!((kept, shelf.status().needs_trims), ([true, false], false));
        drop(earn(&shelf, BYTES).unwrap());
        shelf.retire();
        assert!(earn(&shelf, BYTES).is_none());
    }

    #[test]
    fn blocks_are_bounded_in_number_and_in_bytes() {
        for (bytes, expected) in [(MIN_BYTES, [8, 8, 8, 8, 0]), (6 << 20, [8, 8, 5, 0, 0])] {
            let shelves = Shelves::beside(u64::MAX);
            let held = [(); 5].map(|()| {
                let shelf = shelves.shelf();
                (0..100).filter_map(|_| earn(&shelf, bytes)).collect::<Vec<_>>()
            });
            assert_eq!(held.each_ref().map(Vec::len), expected);
        }
    }
}
