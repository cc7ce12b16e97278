//! The form in which several workers fill one buffer at once.
#![allow(unsafe_code)]

use super::Buffer;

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
