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
/// Changes no further apart than this come from one hand.
const AT_ONCE: Duration = SETTLE.saturating_mul(2);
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
        /// The last moment for a write to the other to begin. A touch of it has the whole window.
        until: Instant,
    },
    /// With the change that completed it, and how long the first half had waited for that.
    Matched {
        half: Half,
        change: Change,
        gap: Duration,
    },
    /// A half waited, and then both changed at once. Either that was a whole push, which took the
    /// waiting half's place, or one push ended as the next began. Only a fourth change would tell.
    /// So too when a start finds one half much newer than the other.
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
    /// This half has changed, and the other has not.
    Lone(Half, Other),
}

pub enum Other {
    Awaited,
    BeingCopied,
    TooLate,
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
    /// Counts a scan's changes. Two files that one swap has brought belong together.
    pub fn update(&mut self, folder: &Folder<Contents>, swapped: bool, now: Instant) {
        self.0.retain(|names, pair| {
            if swapped && as_found(folder, names).is_some() {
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
            let state = as_found(folder, &names).map_or(State::Confirmed, State::found);
            Pair { state, counted: served }
        });
        if on_trust && as_found(folder, &names).is_none() {
            pair.state = State::Found;
        }
        pair.update(folder, &names, now);
        match pair.state {
            State::Confirmed => Verdict::OneVersion,
            State::Lone { half, .. } if folder.is_copying(&names[1 - half as usize]) => {
                Verdict::Lone(half, Other::BeingCopied)
            }
            State::Lone { half, since, .. } => {
                let is_late = now > since + PAIR_WINDOW;
                Verdict::Lone(half, if is_late { Other::TooLate } else { Other::Awaited })
            }
            State::Found | State::Matched { .. } | State::Doubtful { .. } => Verdict::Changing,
        }
    }

    /// For two files that are just what is served, as after a half was put back.
    pub fn confirm(&mut self, names: &[Name; 2]) {
        self.0.get_mut(names).into_iter().for_each(|pair| pair.state = State::Confirmed);
    }
}

/// The two files, if they were found together and neither has changed since.
fn as_found<'a>(folder: &'a Folder<Contents>, names: &[Name; 2]) -> Option<[&'a File; 2]> {
    let [rows, keys] = [folder.file(&names[0])?, folder.file(&names[1])?];
    (rows.found_in? == keys.found_in?).then_some([rows, keys])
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
    /// A start may fall between the halves of a push, and only the files' own times show that.
    fn found(files: [&File; 2]) -> Self {
        let [Ok(rows), Ok(keys)] = files.map(|file| &file.seen) else { return Self::Found };
        let mut halves = [(Half::Rows, rows), (Half::Keys, keys)];
        halves.sort_by_cached_key(|(_, seen)| seen.status.age());
        let [(half, newer), (_, older)] = halves;
        // A copy may have begun long before it ended.
        let born = newer.stamp.since_birth().filter(|&born| born <= older.status.age() + AT_ONCE);
        let gap = older.status.age().saturating_sub(born.unwrap_or(newer.status.age()));
        let file = files[half as usize];
        match file.found_in == Some(0) && gap >= AT_ONCE {
            true => Self::doubtful(half, file.last_change, gap),
            false => Self::Found,
        }
    }

    fn doubtful(half: Half, since: Instant, gap: Duration) -> Self {
        Self::Doubtful { half, since, wait: (2 * gap).clamp(MIN_DOUBT, PAIR_WINDOW) }
    }

    fn after(self, changed: Half, change: Change) -> Self {
        // A stray touch must not pair with the first half of the next push.
        let is_write = matches!(change.how, How::Replaced | How::Rewritten);
        let until = change.ended + if is_write { PAIR_WINDOW } else { AT_ONCE };
        let lone = |until| Self::Lone { half: changed, since: change.ended, until };
        let pair_with = |since: Instant, deadline: Instant| {
            let gap = change.began.saturating_duration_since(since);
            match change.began <= if is_write { deadline } else { since + PAIR_WINDOW } {
                true => Self::Matched { half: changed, change, gap },
                false => lone(until),
            }
        };
        match self {
            Self::Confirmed => lone(until),
            Self::Found => self,
            _ if change.how == How::Opened => self,
            Self::Lone { half, since, until } if changed != half => pair_with(since, until),
            Self::Lone { until: earlier, .. } => lone(until.max(earlier)),
            Self::Doubtful { half, since, .. } if changed != half => {
                pair_with(since, since + PAIR_WINDOW)
            }
            Self::Doubtful { .. } | Self::Matched { .. } if !is_write => self,
            Self::Doubtful { .. } => lone(until),
            Self::Matched { half, change: last, gap } => {
                let goes_on = changed == half && !change.follows_rest;
                let was_under_way = goes_on || change.first_turn < last.last_turn;
                let at_once = change.began <= last.ended + AT_ONCE;
                match change.how {
                    How::Rewritten if was_under_way => self,
                    _ if changed != half && at_once && gap >= AT_ONCE => {
                        Self::doubtful(changed, change.ended, gap)
                    }
                    _ => lone(until),
                }
            }
        }
    }
}
