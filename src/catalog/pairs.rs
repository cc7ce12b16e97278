//! Decides when keys and rows that lie in two files are one version.
//!
//! Nothing in the files says so, so it goes by their changes. They come in twos, one to each half:
//!
//! ```text
//!              a half changes            the other follows soon          both are at rest
//! Confirmed  ----------------->  Lone  ------------------------>  Matched  -------------->  Confirmed
//!                                 ^                                  |
//!                                 +----- a third change comes -------+
//! ```

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::folder::{Change, File, Folder, How, Name, SETTLE};
use crate::formats::Contents;

/// How long a half waits for a copy of the other to begin.
pub const PAIR_WINDOW: Duration = Duration::from_secs(30);
const MIN_DOUBT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    Rows,
    Keys,
}

#[derive(Clone, Copy)]
enum State {
    /// The two were found together, as at a start or behind a swapped link, and have no past.
    Found,
    Confirmed,
    Lone {
        half: Half,
        since: Instant,
    },
    /// With the change that completed it, and how long the first half had waited for that.
    Matched {
        half: Half,
        change: Change,
        gap: Duration,
    },
    /// A half waited, and then both changed at once. Either that was a whole push, which took the
    /// waiting half's place, or one push ended as the next began. Only a fourth change would tell.
    Doubtful {
        half: Half,
        since: Instant,
        wait: Duration,
    },
}

pub enum Verdict {
    OneVersion,
    /// It will soon be known.
    Changing,
    /// This half has changed, and the other has not. If `expired`, a change to the other is too late.
    Lone {
        half: Half,
        expired: bool,
    },
}

struct Pair {
    state: State,
    /// For each half, the turn of the last change that has been counted.
    counted: [u64; 2],
}

/// By the names of the rows' file and the keys'.
#[derive(Default)]
pub struct Pairs(HashMap<[Name; 2], Pair>);

impl Pairs {
    /// Counts a scan's changes. Two files that are both behind a swapped link belong together.
    pub fn update(&mut self, folder: &Folder<Contents>, swapped: bool, now: Instant) {
        self.0.retain(|names, pair| {
            if swapped && are_as_found(folder, names) {
                pair.state = State::Found;
            }
            pair.update(folder, names, now);
            names.iter().any(|name| folder.file(name).is_some())
        });
    }

    /// `served` has, for each half, the turn up to which its changes are part of what is served.
    /// With `on_trust`, the two need only be at rest.
    pub fn verdict(
        &mut self,
        folder: &Folder<Contents>,
        names: [Name; 2],
        served: [u64; 2],
        on_trust: bool,
        now: Instant,
    ) -> Verdict {
        let pair = self.0.entry(names.clone()).or_insert_with(|| {
            let state = if are_as_found(folder, &names) { State::Found } else { State::Confirmed };
            Pair { state, counted: served }
        });
        if on_trust {
            pair.state = State::Found;
        }
        pair.update(folder, &names, now);
        match pair.state {
            State::Confirmed => Verdict::OneVersion,
            State::Lone { half, since } => {
                let is_coming = folder.is_copying(&names[1 - half as usize]);
                Verdict::Lone { half, expired: now > since + PAIR_WINDOW && !is_coming }
            }
            State::Found | State::Matched { .. } | State::Doubtful { .. } => Verdict::Changing,
        }
    }

    /// For two files that are just what is served, as after a half was put back.
    pub fn confirm(&mut self, names: &[Name; 2]) {
        self.0.get_mut(names).into_iter().for_each(|pair| pair.state = State::Confirmed);
    }
}

fn are_as_found(folder: &Folder<Contents>, names: &[Name; 2]) -> bool {
    names.iter().all(|name| folder.file(name).is_some_and(|file| file.is_as_found))
}

impl Pair {
    fn update(&mut self, folder: &Folder<Contents>, names: &[Name; 2], now: Instant) {
        let mut changes = Vec::new();
        for half in [Half::Rows, Half::Keys] {
            let (file, counted) =
                (folder.file(&names[half as usize]), &mut self.counted[half as usize]);
            let all = file.iter().flat_map(|file| &file.changes);
            changes.extend(all.filter(|it| it.last_turn > *counted).map(|change| (half, *change)));
            *counted = file.map_or(0, File::last_turn).max(*counted);
        }
        changes.sort_by_key(|(_, change)| change.last_turn);
        for (half, change) in changes {
            self.state = self.state.after(half, change);
        }
        let is_over = match self.state {
            State::Found | State::Matched { .. } => true,
            State::Doubtful { since, wait, .. } => now >= since + wait,
            State::Confirmed | State::Lone { .. } => false,
        };
        if is_over && !names.iter().any(|name| folder.is_copying(name)) {
            self.state = State::Confirmed;
        }
    }
}

impl State {
    fn after(self, changed: Half, change: Change) -> Self {
        let lone = Self::Lone { half: changed, since: change.ended };
        match self {
            Self::Found => self,
            Self::Confirmed => lone,
            Self::Lone { half, since } | Self::Doubtful { half, since, .. } => {
                let gap = change.began.saturating_duration_since(since);
                match changed != half && gap <= PAIR_WINDOW {
                    true => Self::Matched { half: changed, change, gap },
                    false
                        if change.how == How::Touched && matches!(self, Self::Doubtful { .. }) =>
                    {
                        self
                    }
                    false => lone,
                }
            }
            Self::Matched { half, change: last, gap } => {
                let was_under_way = changed == half || change.first_turn < last.last_turn;
                let at_once = change.began <= last.ended + 2 * SETTLE;
                match change.how {
                    How::Touched => self,
                    How::Rewritten if was_under_way => self,
                    _ if changed != half && at_once && gap >= 2 * SETTLE => {
                        let wait = (2 * gap).clamp(MIN_DOUBT, PAIR_WINDOW);
                        Self::Doubtful { half: changed, since: change.ended, wait }
                    }
                    _ => lone,
                }
            }
        }
    }
}
