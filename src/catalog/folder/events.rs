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
    /// It was written in place, or may have been.
    Rewritten,
    /// Its times were set to the present.
    Touched,
    /// It was opened for writing, and `stat` shows no change.
    Opened,
}

/// For how many scans a count of opens that may be too high is believed.
const UNSURE_SCANS: u32 = 60;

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
    pub opened: u64,
    /// Whether it has been opened since it was created. With no watch of its own yet, `opens` may be too low.
    pub is_uncounted: bool,
    /// Whether it was created since the last scan, under this name or another.
    is_unwatched: bool,
    has_creator: bool,
    /// The scans after which `opens` is given up, if it may be too high.
    unsure_for: Option<u32>,
}

/// A file's own watch, which follows it through links of either kind.
pub type Watch = i32;

pub struct Events {
    inotify: OwnedFd,
    folder: Option<Watch>,
    by_name: HashMap<Name, Activity>,
    by_watch: HashMap<Watch, Activity>,
    /// The last file to leave its name, with the event's cookie.
    moving: (u32, Activity),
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
        self.by_name.retain(|_, activity| activity.opens > 0 && activity.unsure_for != Some(0));
        for activity in self.by_name.values_mut().chain(self.by_watch.values_mut()) {
            let Activity { opens, is_new, opened, unsure_for, .. } = *activity;
            let unsure_for = unsure_for.map(|scans| scans - 1);
            *activity = Activity { opens, is_new, opened, unsure_for, ..Activity::default() };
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
    fn record(&mut self, flags: ReadFlags, cookie: u32, turn: u64, moving: &mut (u32, Self)) {
        if flags.contains(ReadFlags::OPEN) {
            if self.opens == 0 {
                (self.opened, self.times_set) = (turn, false);
            }
            self.opens += 1;
            self.is_uncounted |= self.is_unwatched;
        } else if flags.contains(ReadFlags::ATTRIB) {
            self.times_set = true;
        } else if flags.contains(ReadFlags::CLOSE_WRITE) {
            // `touch` opens a file for writing, sets its times and closes it.
            let how = if self.times_set { How::Touched } else { How::Rewritten };
            self.changes.push((how, if self.opens > 0 { self.opened } else { turn }, turn));
            (self.has_creator, self.closed_by_writer) = (false, true);
            self.close();
        } else if flags.contains(ReadFlags::CLOSE_NOWRITE) {
            // This reader's open may have been merged with that of the creator, who has not closed it.
            self.opens = self.opens.max(2 * u32::from(self.has_creator));
            self.close();
        } else if flags.intersects(ReadFlags::MOVED_FROM | ReadFlags::DELETE) {
            *moving = (cookie, self.clone());
            self.opens = 0;
        } else if flags.intersects(ReadFlags::MOVED_TO | ReadFlags::CREATE) {
            let created = flags.contains(ReadFlags::CREATE);
            let mut changes = std::mem::take(&mut self.changes);
            changes.push((How::Replaced, turn, turn));
            let was = match !created && moving.0 == cookie && moving.1.opens > 0 {
                true => Self { is_new: true, ..std::mem::take(&mut moving.1) },
                false => Self {
                    is_new: created,
                    is_unwatched: created,
                    has_creator: created,
                    ..Self::default()
                },
            };
            *self = Self { changes, opened: turn, closed_by_writer: false, ..was };
        }
    }

    fn close(&mut self) {
        self.opens = self.opens.saturating_sub(1);
        // Until the file has its own watch, this event may stand for several.
        if self.is_unwatched || self.opens == 0 {
            self.unsure_for = (self.opens > 0).then_some(UNSURE_SCANS);
        }
    }
}
