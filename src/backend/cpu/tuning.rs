//! Chooses, once for each primitive, how its moves are grouped and how many rows make a tile.

use super::{columns, shuffles};
use crate::plan::{Pass, Pattern, Place, Unit};

/// A tile's wide rows stay in the first-level cache while every move visits them.
const TILE_BYTES: u64 = 16 << 10;
/// Each move covers at least this much of its lane in a tile, so that it uses whole cache lines
/// and its set-up is repaid, unless the tile would outgrow the second-level cache.
const LANE_BYTES: u64 = 512;
const MAX_TILE_BYTES: u64 = 256 << 10;
/// The hardware follows runs of this mean length by itself, and they can be written past the cache.
const LONG_RUN_BYTES: u64 = 512;
/// How far ahead of their copying the lanes of plain columns are asked for.
const LOOKAHEAD_BYTES: u64 = 2048;

pub struct Tuning {
    pub(super) passes: Vec<Schedule>,
}

pub(super) struct Schedule {
    pub units: Vec<Unit>,
    pub tile_steps: u64,
    /// Set if the moves are all neighbouring columns, and no vector transposition suits them.
    pub columns: Option<columns::Shape>,
    /// Empty unless those columns fill rows short enough for byte shuffles.
    pub shuffles: Vec<shuffles::Vector>,
}

impl Tuning {
    pub(super) fn new(pattern: &Pattern) -> Self {
        Self { passes: pattern.passes().iter().map(schedule).collect() }
    }
}

fn schedule(pass: &Pass) -> Schedule {
    let units = pass.units(|first, lane| lane == first && matches!(lane, 1 | 2 | 4 | 8));
    // A lone unit shares its rows with no other, so it gains nothing from tiles.
    if units.len() <= 1 {
        return Schedule { units, tile_steps: u64::MAX, columns: None, shuffles: Vec::new() };
    }
    let (moves, step_bytes) = (pass.moves(), pass.step_bytes());
    let mean_run = step_bytes / moves.len() as u64;
    let wanted = (TILE_BYTES / step_bytes).max(LANE_BYTES.div_ceil(mean_run)).next_power_of_two();
    let tile_steps = wanted.min(1 << (MAX_TILE_BYTES / step_bytes).max(1).ilog2());
    let fills_vectors = |unit: &Unit| match unit {
        Unit::Weave(weave) => weave.moves.len() as u64 * moves[weave.moves.start].run_bytes >= 32,
        Unit::Single(_) => false,
    };
    let columns = match &pass.units(|_, lane| lane <= TILE_BYTES)[..] {
        [Unit::Weave(all)] if mean_run < LONG_RUN_BYTES && !units.iter().any(fills_vectors) => {
            Some(columns::Shape {
                direction: all.direction,
                tile_rows: tile_steps as usize,
                lookahead: (LOOKAHEAD_BYTES / (tile_steps * mean_run)).max(1) as usize,
                prefetch_wide: tile_steps > 1,
            })
        }
        _ => None,
    };
    let is_short = |shape: &columns::Shape| {
        let packed = |(_, wide): (_, Place)| wide.row_stride == step_bytes;
        step_bytes <= shuffles::MAX_ROW_BYTES as u64
            && shape.direction.sides(&moves[0]).is_some_and(packed)
    };
    let shuffles = columns.filter(is_short).map_or_else(Vec::new, |shape| {
        let widths: Vec<usize> = moves.iter().map(|each| each.run_bytes as usize).collect();
        shuffles::for_block(shape.direction, &widths)
    });
    Schedule { units, tile_steps, columns, shuffles }
}
