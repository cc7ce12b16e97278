//! What an op or a program hands to a device, and the meter that it answers to on the way there.

use bytes::Bytes;
use smallvec::{SmallVec, smallvec};

use super::{Binding, Key, Op, Specs};
use crate::{error::Error, metrics::OpLabel, plan::RowMaps, tensor::Tensor};

/// How a row map depends on the ids that a request's gathers are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Independent,
    /// It is this step's own map.
    Gather(usize),
    /// It was worked out from such a map.
    Derived,
}

pub type Bases = SmallVec<[Basis; 2]>;

impl Basis {
    /// That of a step's own maps.
    pub(super) fn of(op: OpLabel, step: usize) -> Self {
        if op == OpLabel::GatherRows { Self::Gather(step) } else { Self::Independent }
    }

    /// That of a map which is worked out from two.
    pub(super) fn with(self, other: Self) -> Self {
        if [self, other] == [Self::Independent; 2] { self } else { Self::Derived }
    }
}

/// All that a plan is bound from.
pub struct Stage {
    pub key: Key,
    pub maps: RowMaps,
    /// One for each map.
    pub bases: Bases,
    pub sources: SmallVec<[Bytes; 4]>,
    pub outputs: Specs,
    /// The outputs that were computed rather than moved, by position and in order. The others are
    /// the plan's slots.
    pub computed: Vec<(usize, Bytes)>,
    /// The ids that the request has so far looked up and not found.
    pub missing_ids: u64,
}

impl Stage {
    /// What its key, its primitive and its slots take, generously.
    pub fn described_bytes(&self) -> u64 {
        6 * self.key.heap_bytes() + 64 * self.sources.len() as u64
    }

    /// Checks and binds one op, with no bound on what that builds.
    pub fn unmetered(op: &Op, inputs: &[Tensor]) -> crate::error::Result<Self> {
        let mut outline = op.check(inputs)?;
        let binding = op.bind(inputs, &mut outline)?;
        Ok(Self::of(
            outline.key,
            outline.outputs,
            binding,
            inputs.iter().map(|input| input.data.clone()),
        ))
    }

    /// One op, whose first inputs have these bytes.
    pub fn of(
        key: Key,
        outputs: Specs,
        binding: Binding,
        inputs: impl Iterator<Item = Bytes>,
    ) -> Self {
        let computed = (outputs.len() - binding.computed.len()..).zip(binding.computed).collect();
        Self {
            sources: inputs.take(key.sources()).collect(),
            bases: smallvec![Basis::of(key.op, 0); binding.maps.len()],
            key,
            maps: binding.maps,
            outputs,
            computed,
            missing_ids: binding.missing_ids,
        }
    }
}

/// Tables of this size take about a millisecond to build.
const QUICK_BYTES: u64 = 2 << 20;
/// What may be built before it is reserved, so that a small request asks the budget only once.
const SLACK_BYTES: u64 = 64 << 10;

/// Why a request's preparation has stopped. After the first two it can be taken up where it was.
pub enum Pause {
    /// It needs this much memory in all, beside its inputs.
    Room(u64),
    /// What comes next takes too long for a thread that others are waiting for.
    Slow,
    Failed(Error),
}

impl From<Error> for Pause {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Is asked before anything is built whose size the caller chooses.
#[derive(Default)]
pub struct Meter {
    room_bytes: u64,
    /// What may still be built on this thread.
    effort_bytes: u64,
    held_bytes: u64,
}

impl Meter {
    /// Starts a turn with this much reserved.
    pub fn allow(&mut self, room_bytes: u64, may_be_slow: bool) {
        self.room_bytes = room_bytes;
        self.effort_bytes = if may_be_slow { u64::MAX } else { QUICK_BYTES };
    }

    /// For bytes that are about to be built, and are kept until the request has run.
    pub fn charge(&mut self, bytes: u64) -> Result<(), Pause> {
        let total = self.held_bytes.saturating_add(bytes);
        if total > self.room_bytes.saturating_add(SLACK_BYTES) {
            return Err(Pause::Room(total));
        }
        self.effort_bytes = self.effort_bytes.checked_sub(bytes).ok_or(Pause::Slow)?;
        self.held_bytes = total;
        Ok(())
    }

    /// Passes only if all that is held, and this much more, is reserved.
    pub fn require(&self, more_bytes: u64) -> Result<(), Pause> {
        let total = self.held_bytes.saturating_add(more_bytes);
        if total > self.room_bytes { Err(Pause::Room(total)) } else { Ok(()) }
    }

    /// Restates a part of what is held that has already been required.
    pub fn restate(&mut self, before: u64, after: u64) {
        self.held_bytes = self.held_bytes - before + after;
    }
}
