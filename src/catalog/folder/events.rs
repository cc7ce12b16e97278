//! What inotify adds to a scan: who has a file open, and the order of the changes between two scans.
//! It needs no ownership, but hears nothing of what other machines do to a network file system.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::Name;

/// How a file came to differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    /// Another file took its name.
    Replaced,
    /// A writer closed it.
    Rewritten,
    /// Its times changed, and nothing says that its bytes did.
    Touched,
}

/// What has happened to one file since the last scan.
#[derive(Clone, Default)]
pub struct Activity {
    /// The opens that have not been closed. inotify does not say which of them are for writing.
    pub opens: u32,
    /// Whether it was created, or renamed while open, so that those who have it open may be writing it.
    pub is_new: bool,
    pub closed_by_writer: bool,
    pub times_set: bool,
    /// Each with the turn at which it began, and the turn at which it was over.
    pub changes: Vec<(How, u64, u64)>,
    /// The turn at which `opens` last left zero.
    opened: u64,
}

/// A file's own watch, which follows it through links of either kind.
pub type Watch = i32;

pub struct Events {
    inotify: OwnedFd,
    folder: Option<Watch>,
    by_name: HashMap<Name, Activity>,
    by_watch: HashMap<Watch, Activity>,
    /// The cookie and the opens of the last file to leave its name.
    moving: (u32, u32),
}

impl Events {
    pub fn new() -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (by_name, by_watch, moving) = Default::default();
        Ok(Self { inotify, folder: None, by_name, by_watch, moving })
    }

    /// Follows this folder in place of the last.
    pub fn watch_folder(&mut self, real: &Path) -> io::Result<()> {
        // A write is not asked for, since a large copy would overflow the queue with them.
        let flags = file_flags() | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let watch = inotify::add_watch(&self.inotify, real, flags | WatchFlags::EXCL_UNLINK);
        if self.folder != watch.ok() {
            self.folder.iter().for_each(|&old| self.remove(old));
            self.folder = watch.ok();
            self.by_name.clear();
        }
        Ok(watch.map(drop)?)
    }

    /// The kernel merges equal events that follow each other, which would lose count of the opens.
    /// With a watch on the file too, its events and the folder's take turns, and none is merged.
    pub fn watch_file(&mut self, real: &Path) -> Option<Watch> {
        let watch = inotify::add_watch(&self.inotify, real, file_flags()).ok()?;
        self.by_watch.entry(watch).or_default();
        Some(watch)
    }

    /// Empties the kernel's queue. `turn` counts the events.
    pub fn read(&mut self, turn: &mut u64) {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // This many is more than the queue holds, and bounds the time that a busy folder can take.
        for _ in 0..1 << 16 {
            let Ok(event) = reader.next() else { return };
            let flags = event.events();
            *turn += 1;
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                // A count that has missed a close would hold its file for ever.
                let all = self.by_name.values_mut().chain(self.by_watch.values_mut());
                all.for_each(|activity| activity.opens = 0);
            }
            let activity = match event.file_name() {
                Some(name) if self.folder == Some(event.wd()) => {
                    Some(self.by_name.entry(OsStr::from_bytes(name.to_bytes()).into()).or_default())
                }
                Some(_) => None,
                None => self.by_watch.get_mut(&event.wd()),
            };
            if let Some(activity) = activity {
                activity.record(flags, event.cookie(), *turn, &mut self.moving);
            }
        }
    }

    /// What the folder's watch and the file's own have seen.
    pub fn activity(&self, name: &OsStr, watch: Option<Watch>) -> Activity {
        let mut activity = self.by_name.get(name).cloned().unwrap_or_default();
        if let Some(own) = watch.and_then(|watch| self.by_watch.get(&watch)) {
            activity.opens = activity.opens.max(own.opens);
            activity.closed_by_writer |= own.closed_by_writer;
            activity.times_set |= own.times_set;
        }
        activity
    }

    /// Forgets all but who has a file open, and drops the watches that are no longer used.
    pub fn end_scan(&mut self, used: &HashSet<Watch>) {
        let unused = self.by_watch.extract_if(|watch, _| !used.contains(watch));
        for (watch, _) in unused.collect::<Vec<_>>() {
            self.remove(watch);
        }
        self.by_name.retain(|_, activity| activity.opens > 0);
        for activity in self.by_name.values_mut().chain(self.by_watch.values_mut()) {
            let Activity { opens, is_new, opened, .. } = *activity;
            *activity = Activity { opens, is_new, opened, ..Activity::default() };
        }
    }

    fn remove(&self, watch: Watch) {
        // The kernel has already dropped the watch of a file that is gone.
        let _ = inotify::remove_watch(&self.inotify, watch);
    }
}

fn file_flags() -> WatchFlags {
    WatchFlags::OPEN | WatchFlags::CLOSE | WatchFlags::ATTRIB
}

impl Activity {
    fn record(&mut self, flags: ReadFlags, cookie: u32, turn: u64, moving: &mut (u32, u32)) {
        if flags.contains(ReadFlags::OPEN) {
            if self.opens == 0 {
                (self.opened, self.times_set) = (turn, false);
            }
            self.opens += 1;
        } else if flags.contains(ReadFlags::ATTRIB) {
            self.times_set = true;
        } else if flags.contains(ReadFlags::CLOSE_WRITE) {
            // `touch` opens a file for writing, sets its times and closes it.
            let how = if self.times_set { How::Touched } else { How::Rewritten };
            self.changes.push((how, if self.opens > 0 { self.opened } else { turn }, turn));
            (self.opens, self.closed_by_writer) = (self.opens.saturating_sub(1), true);
        } else if flags.contains(ReadFlags::CLOSE_NOWRITE) {
            self.opens = self.opens.saturating_sub(1);
        } else if flags.intersects(ReadFlags::MOVED_FROM | ReadFlags::DELETE) {
            *moving = (cookie, std::mem::take(&mut self.opens));
        } else if flags.intersects(ReadFlags::MOVED_TO | ReadFlags::CREATE) {
            let created = flags.contains(ReadFlags::CREATE);
            self.opens = if !created && moving.0 == cookie { moving.1 } else { 0 };
            (self.is_new, self.closed_by_writer) = (created || self.opens > 0, false);
            self.opened = turn;
            self.changes.push((How::Replaced, turn, turn));
        }
    }
}
