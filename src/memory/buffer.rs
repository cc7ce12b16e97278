//! Buffers from the pool or a shelf, and the form in which several workers fill one at once.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use memmap2::MmapMut;

use super::{Pool, Shelf};

/// Initialised bytes whose address never changes.
pub struct Buffer {
    storage: Storage,
}

enum Storage {
    Small(Vec<u8>),
    Mapped { block: MmapMut, len: usize, home: Home },
}

enum Home {
    Pool(Arc<Pool>),
    Shelf(Arc<Shelf>),
}

impl Buffer {
    pub(super) fn small(len: usize) -> Self {
        Self { storage: Storage::Small(vec![0; len]) }
    }

    pub(super) fn pooled(block: MmapMut, len: usize, pool: Arc<Pool>) -> Self {
        Self { storage: Storage::Mapped { block, len, home: Home::Pool(pool) } }
    }

    pub(super) fn shelved(block: MmapMut, len: usize, shelf: Arc<Shelf>) -> Self {
        Self { storage: Storage::Mapped { block, len, home: Home::Shelf(shelf) } }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.storage, Storage::Small(Vec::new())) {
            Storage::Small(_) => {}
            Storage::Mapped { block, home: Home::Pool(pool), .. } => pool.give_back(block),
            Storage::Mapped { block, home: Home::Shelf(shelf), .. } => shelf.give_back(block),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Small(bytes) => bytes,
            Storage::Mapped { block, len, .. } => &block[..*len],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Small(bytes) => bytes,
            Storage::Mapped { block, len, .. } => &mut block[..*len],
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// A buffer that is written through a raw pointer, so that workers can fill disjoint parts of it.
/// Safe code can reach the bytes only by taking the buffer back.
pub struct SharedBuffer {
    buffer: Buffer,
    start: *mut u8,
}

// SAFETY: the pointer is into memory that `buffer` owns, and `Buffer` is `Send`.
unsafe impl Send for SharedBuffer {}
// SAFETY: a shared reference yields only the pointer, and every use of that is itself unsafe.
unsafe impl Sync for SharedBuffer {}

impl SharedBuffer {
    pub fn new(mut buffer: Buffer) -> Self {
        Self { start: buffer.as_mut_ptr(), buffer }
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn into_inner(self) -> Buffer {
        self.buffer
    }
}
