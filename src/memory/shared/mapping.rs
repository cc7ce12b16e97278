//! A mapping that is safe to touch even after its object has shrunk.
//!
//! Shared memory objects cannot be sealed, and touching a page past an object's end raises SIGBUS.
//! The handler here lays private pages over the whole mapping and marks it, so that the copy runs to
//! its end and its request is then failed. Going through `pwrite` instead would cost a second copy.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    fs::File,
    mem, ptr,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use memmap2::{MmapOptions, MmapRaw};

use crate::error::{Result, error};

/// Regions that are registered or still in use.
pub const MAX_REGIONS: usize = 1024;

/// A mapping's pages, as the handler sees them. It can take no lock, and so reads only atomics.
struct Guard {
    taken: AtomicBool,
    /// Zero while the rest is not valid.
    start: AtomicUsize,
    end: AtomicUsize,
    faulted: AtomicBool,
}

static GUARDS: [Guard; MAX_REGIONS] = [const {
    Guard {
        taken: AtomicBool::new(false),
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        faulted: AtomicBool::new(false),
    }
}; MAX_REGIONS];
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

pub struct Mapping {
    map: MmapRaw,
    writable: bool,
    guard: &'static Guard,
}

impl Mapping {
    pub fn new(file: &File, offset: u64, size: usize, writable: bool) -> Result<Self> {
        EARLIER_HANDLER.get_or_init(install_handler);
        let mut options = MmapOptions::new();
        options.offset(offset).len(size);
        let map = if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }
            .map_err(|cause| error!(Overloaded, "it cannot be mapped: {cause}"))?;
        let guard =
            (GUARDS.iter().find(|guard| !guard.taken.swap(true, SeqCst))).ok_or_else(|| {
                error!(Overloaded, "the server has {MAX_REGIONS} regions; unregister one")
            })?;
        let start = map.as_ptr() as usize;
        guard.faulted.store(false, SeqCst);
        guard.end.store(start + size, SeqCst);
        guard.start.store(start - start % rustix::param::page_size(), SeqCst);
        Ok(Self { map, writable, guard })
    }

    pub fn is_intact(&self) -> bool {
        !self.guard.faulted.load(SeqCst)
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range stays mapped and readable while `self` lives. Another process can change
        // it under the reference, so the bytes are only ever copied: no decision rests on them.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr(), self.map.len()) }
    }

    pub fn writable_at(&self, offset: usize) -> *mut u8 {
        if self.writable { self.map.as_mut_ptr().wrapping_add(offset) } else { ptr::null_mut() }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(self.writable && offset + bytes.len() <= self.map.len());
        // SAFETY: the range is within the mapping, which may be written.
        unsafe { ptr::copy(bytes.as_ptr(), self.writable_at(offset), bytes.len()) }
    }
}

impl Drop for Mapping {
    /// This runs before the pages are unmapped, so a guard never covers another's memory.
    fn drop(&mut self) {
        self.guard.start.store(0, SeqCst);
        self.guard.taken.store(false, SeqCst);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the form that SA_SIGINFO calls.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
        earlier
    }
}

/// When this returns, the instruction that faulted runs again.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, which for this signal has an address.
    let address = unsafe { (*info).si_addr() } as usize;
    for guard in &GUARDS {
        let (start, end) = (guard.start.load(SeqCst), guard.end.load(SeqCst));
        // Reading the start again shows that the two belong to one mapping.
        if start != 0 && (start..end).contains(&address) && guard.start.load(SeqCst) == start {
            guard.faulted.store(true, SeqCst);
            let flags =
                libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: these pages are the mapping's own, and the thread that faulted keeps it alive.
            if unsafe { libc::mmap(start as *mut c_void, end - start, access, flags, -1, 0) }
                != libc::MAP_FAILED
            {
                return;
            }
        }
    }
    // Any other fault is left to whatever would have had it.
    // SAFETY: the action is one that the kernel gave, or all zeros, which is the default.
    unsafe {
        libc::sigaction(
            signal,
            &EARLIER_HANDLER.get().copied().unwrap_or(mem::zeroed()),
            ptr::null_mut(),
        )
    };
}
