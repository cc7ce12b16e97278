//! The connections that have a place, and which gives way when a newcomer finds none.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};

use super::transport::{Place, Usage};
use crate::metrics;

/// A newcomer has this long to make its first call, and a caller this long between calls.
const GRACE: Duration = Duration::from_secs(1);
/// Evicted connections that may be closing in their own time. As many strangers again are cut off.
const MAX_CLOSING: usize = 128;

pub struct Roster {
    max_connections: usize,
    members: HashMap<u64, Arc<Place>>,
    /// Those that have been evicted and are still open.
    closing: HashSet<u64>,
    next_number: u64,
}

impl Roster {
    pub fn new(max_connections: usize) -> Self {
        let (members, closing) = Default::default();
        Self { max_connections, members, closing, next_number: 0 }
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The newcomer's number, unless every connection is in use.
    pub fn add(&mut self, place: &Arc<Place>) -> Option<u64> {
        if self.members.len() >= self.max_connections {
            self.evict()?;
        }
        self.next_number += 1;
        self.members.insert(self.next_number, Arc::clone(place));
        Some(self.next_number)
    }

    /// For a connection that has closed.
    pub fn remove(&mut self, number: u64) {
        self.members.remove(&number);
        self.closing.remove(&number);
    }

    fn evict(&mut self) -> Option<()> {
        let (number, usage) = self.choose()?;
        match self.closing.len() / MAX_CLOSING {
            0 => self.members.remove(&number)?.leaving.cancel(),
            1 if usage.is_stranger => self.members.remove(&number)?.cut_off(),
            _ => return None,
        }
        self.closing.insert(number);
        metrics::record_evicted_connection();
        Some(())
    }

    /// The longest idle stranger, or else the longest idle of the rest. Strangers that hold most of the
    /// places get no grace, so that a flood of them cannot push out everybody else.
    fn choose(&self) -> Option<(u64, Usage)> {
        let all = || self.members.iter().map(|(&number, place)| (number, place.usage()));
        let is_flooded = all().filter(|(_, usage)| usage.is_stranger).count() > self.count() / 2;
        let now = tokio::time::Instant::now();
        all()
            .filter(|(_, usage)| usage.open_calls == 0)
            .filter(|(_, usage)| {
                usage.idle_since + GRACE <= now || (usage.is_stranger && is_flooded)
            })
            .min_by_key(|&(number, usage)| (!usage.is_stranger, usage.idle_since, number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(roster: &mut Roster) -> Option<Arc<Place>> {
        let place = Place::new(Default::default());
        roster.add(&place).map(|_| place)
    }

    fn leaving(places: &[Arc<Place>]) -> Vec<usize> {
        (0..places.len()).filter(|&at| places[at].leaving.is_cancelled()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn strangers_go_first_then_the_longest_idle_and_never_one_in_use() {
        let mut roster = Roster::new(4);
        let places: Vec<_> = (0..4).flat_map(|_| join(&mut roster)).collect();
        let mut calls = vec![places[0].start_call()];
        for at in [2, 1] {
            drop(places[at].start_call());
            assert!(at == 2 || join(&mut roster).is_none(), "none has been idle for long");
            tokio::time::advance(GRACE / 2).await;
        }
        tokio::time::advance(GRACE).await;
        for expected in [&[3][..], &[2, 3], &[1, 2, 3]] {
            calls.push(join(&mut roster).unwrap().start_call());
            assert_eq!((leaving(&places), roster.count()), (expected.to_vec(), 4));
        }
        assert!(join(&mut roster).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_strangers_takes_half_the_places_and_leaves_a_bounded_number_closing() {
        let mut roster = Roster::new(10);
        let known: Vec<_> = (0..10).flat_map(|_| join(&mut roster)).collect();
        known.iter().for_each(|place| drop(place.start_call()));
        tokio::time::advance(GRACE).await;
        let flood: Vec<_> = (0..1000).flat_map(|_| join(&mut roster)).collect();
        let cut_off = flood.iter().filter(|place| place.usage().is_cut_off).count();
        assert_eq!(
            (leaving(&known).len(), flood.len(), cut_off),
            (6, 2 * MAX_CLOSING, MAX_CLOSING)
        );
        roster.remove(1);
        assert!(join(&mut roster).is_some());
    }
}
