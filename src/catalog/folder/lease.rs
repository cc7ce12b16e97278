//! Asks the kernel whether any process has a file open for writing, or mapped so.
#![allow(unsafe_code)]

use std::{fs::File, io, os::fd::AsRawFd};

use rustix::fs::StatFs;

/// ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs, by the numbers that `statfs` gives.
const LOCAL: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];
/// The `libc` crate lacks it.
const F_SETSIG: libc::c_int = 10;

#[cfg(test)]
thread_local! {
    /// Lets a test play a user who does not own the files.
    pub static DENIED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether every writer to a file system goes through this kernel.
pub fn is_local(file_system: &StatFs) -> bool {
    LOCAL.contains(&(file_system.f_type as u32))
}

/// A read lease is refused while there is a writer. `None` where none can be had for another
/// reason: it takes the file's owner, and NFS and SMB refuse one whenever their server has granted none.
pub fn has_writer(file: &File) -> Option<bool> {
    #[cfg(test)]
    if DENIED.get() {
        return None;
    }
    rustix::fs::fstatfs(file).ok().filter(is_local)?;
    let control = |command: libc::c_int, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and each of the commands below takes one integer.
        let status = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // A writer that comes during the lease has us sent a signal. SIGIO, the default, would end the
    // process; this one is ignored.
    control(F_SETSIG, libc::SIGURG).ok()?;
    match control(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => control(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
        Err(cause) => (cause.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}
