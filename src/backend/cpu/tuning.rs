//! Chooses, once for each primitive, how its moves are grouped and how many rows make a tile.

use crate::plan::{Pass, Pattern, Unit};

/// A tile's wide rows stay in the first-level cache while every move visits them.
const TILE_BYTES: u64 = 16 << 10;
/// Each move covers at least this much of its lane in a tile, so that it uses whole cache lines
/// and its set-up is repaid, unless the tile would outgrow the second-level cache.
const LANE_BYTES: u64 = 256;
const MAX_TILE_BYTES: u64 = 128 << 10;

pub struct Tuning {
    pub(super) passes: Vec<Schedule>,
}

pub(super) struct Schedule {
    pub units: Vec<Unit>,
    pub tile_steps: u64,
}

impl Tuning {
    pub(super) fn new(pattern: &Pattern) -> Self {
        Self { passes: pattern.passes().iter().map(schedule).collect() }
    }
}

fn schedule(pass: &Pass) -> Schedule {
    let units = pass.units(|first, lane| lane == first && matches!(lane, 1 | 2 | 4 | 8));
    // A lone unit shares its rows with no other, so it gains nothing from tiles.
    let tile_steps = if units.len() <= 1 { u64::MAX } else { tile_steps(pass) };
    Schedule { units, tile_steps }
}

fn tile_steps(pass: &Pass) -> u64 {
    let step_bytes = pass.step_bytes();
    let mean_run = step_bytes / pass.moves().len() as u64;
    let for_lanes = LANE_BYTES.div_ceil(mean_run).min(MAX_TILE_BYTES / step_bytes);
    (TILE_BYTES / step_bytes).max(for_lanes).max(1).next_power_of_two()
}
