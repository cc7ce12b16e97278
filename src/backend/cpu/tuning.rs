//! Chooses, once for each primitive, how its moves are grouped and how many rows make a tile.

use std::ops::Range;

use super::{columns, family::Profile, shuffles};
use crate::plan::{Direction, Fill, Interleave, Move, Pass, Pattern, Place, Unit};

/// A tile's wide rows stay in the first-level cache while every move visits them.
const TILE_BYTES: u64 = 16 << 10;
/// Each move covers at least this much of its lane in a tile, so that it uses whole cache lines
/// and its set-up is repaid, unless the tile would outgrow the second-level cache.
const LANE_BYTES: u64 = 512;
const MAX_TILE_BYTES: u64 = 256 << 10;
/// The hardware follows runs of this mean length by itself, and they can be written past the cache.
const LONG_RUN_BYTES: u64 = 512;
/// Plain columns prefetch the next tile while they copy one, and so take smaller tiles.
const COLUMN_TILE_BYTES: u64 = 4 << 10;
/// The hardware follows the lanes of this many columns by itself, if their turns are short.
const FEW_COLUMNS: usize = 4;
/// A join of this many columns at most, whose mean run is in this range, goes fastest row by row.
const MAX_COLUMNS_BY_ROWS: usize = 64;
const RUN_BYTES_BY_ROWS: Range<u64> = 65..2048;
/// How far ahead of their copying the lanes of plain columns are prefetched.
const LOOKAHEAD_BYTES: u64 = 2048;

pub struct Tuning {
    pub(super) passes: Vec<Schedule>,
}

pub(super) struct Schedule {
    pub units: Vec<Unit>,
    /// Whether the last two moves are run as one, after the units: see [`ends_in_padded_block`].
    pub is_padded: bool,
    pub tile_steps: u64,
    /// Set if the moves are all neighbouring columns, and no vector transposition suits them.
    pub columns: Option<columns::Shape>,
    /// Set if the moves are a join that goes row by row, as far as that can. It says whether that
    /// holds for a large output too, which could be written past the cache instead.
    pub by_rows: Option<ByRows>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ByRows {
    Always,
    UnlessStreaming,
}

impl Tuning {
    pub(super) fn new(profile: Profile, pattern: &Pattern) -> Self {
        Self { passes: pattern.passes().iter().map(|pass| schedule(profile, pass)).collect() }
    }
}

fn schedule(profile: Profile, pass: &Pass) -> Schedule {
    let mut units = pass.units(|first, lane| lane == first && matches!(lane, 1 | 2 | 4 | 8));
    let is_padded = ends_in_padded_block(pass);
    if is_padded {
        // Moves with loops are in no interleave, so each is a unit.
        units.truncate(units.len() - 2);
    }
    // A lone unit shares its rows with no other, so it gains nothing from tiles. Long runs are read
    // up to twice as fast from one source at a time, except by the copy that prefetches both
    // sides, which needs its destination in order.
    let is_lone = units.len() + usize::from(is_padded) <= 1;
    let by_rows = by_rows(profile, pass);
    if is_lone || (joins_long_runs(pass) && profile.streaming_stores) {
        return Schedule { units, is_padded, tile_steps: u64::MAX, columns: None, by_rows };
    }
    let moves = pass.moves();
    let fills_vectors = |unit: &Unit| match unit {
        Unit::Interleave(all) => all.moves.len() as u64 * moves[all.moves.start].run_bytes >= 32,
        Unit::Single(_) => false,
    };
    let columns = match &pass.units(|_, lane| lane <= TILE_BYTES)[..] {
        [Unit::Interleave(all)]
            if mean_run(pass) < LONG_RUN_BYTES && !units.iter().any(fills_vectors) =>
        {
            Some(column_shape(profile, pass, all))
        }
        _ => None,
    };
    Schedule {
        units,
        is_padded,
        tile_steps: tile_steps(pass, TILE_BYTES, LANE_BYTES),
        columns,
        by_rows,
    }
}

fn by_rows(profile: Profile, pass: &Pass) -> Option<ByRows> {
    let [Unit::Interleave(all)] = &pass.units(|_, _| true)[..] else { return None };
    let (count, mean) = (pass.moves().len(), mean_run(pass));
    let suits = all.direction == Direction::Join
        && all.wide_stride == pass.step_bytes()
        && count <= MAX_COLUMNS_BY_ROWS
        && RUN_BYTES_BY_ROWS.contains(&mean);
    match mean {
        _ if !suits => None,
        LONG_RUN_BYTES.. => Some(ByRows::UnlessStreaming),
        _ if profile.min_columns_for_turns.is_some_and(|least| count >= least) => None,
        _ => Some(ByRows::Always),
    }
}

/// Whether the last move but one joins planes of channels into the start of each pixel, and the last
/// zeroes the rest of the same pixels.
fn ends_in_padded_block(pass: &Pass) -> bool {
    let [.., join, padding] = pass.moves() else { return false };
    let ([pixels, channels], [padded]) = (&join.loops[..], &padding.loops[..]) else {
        return false;
    };
    let joined_bytes = channels.count.saturating_mul(join.run_bytes);
    pass.is_ranged()
        && join.transposed_loop().is_some()
        && (padding.src, pass.fill()) == (None, Fill::ZERO)
        && padding.dst == Place { offset: join.dst.offset.saturating_add(joined_bytes), ..join.dst }
        && (padded.count, padded.dst_stride) == (pixels.count, pixels.dst_stride)
        && joined_bytes.checked_add(padding.run_bytes) == Some(pixels.dst_stride)
}

fn mean_run(pass: &Pass) -> u64 {
    pass.step_bytes() / pass.moves().len() as u64
}

/// Whether the runs are long, and each move reads its source from end to end.
fn joins_long_runs(pass: &Pass) -> bool {
    let is_whole = |each: &Move| each.src.is_some_and(|src| src.row_stride == each.run_bytes);
    mean_run(pass) >= LONG_RUN_BYTES && pass.moves().iter().all(is_whole)
}

/// Enough steps for `wide_bytes` in all, and for `lane_bytes` of an average move.
fn tile_steps(pass: &Pass, wide_bytes: u64, lane_bytes: u64) -> u64 {
    let wanted = (wide_bytes / pass.step_bytes()).max(lane_bytes.div_ceil(mean_run(pass)));
    wanted.next_power_of_two().min(1 << (MAX_TILE_BYTES / pass.step_bytes()).max(1).ilog2())
}

fn column_shape(profile: Profile, pass: &Pass, all: &Interleave) -> columns::Shape {
    let Interleave { direction, wide_stride, .. } = *all;
    let is_few = pass.moves().len() <= FEW_COLUMNS;
    let rows = match is_few {
        true => tile_steps(pass, COLUMN_TILE_BYTES / 2, 0),
        false => tile_steps(pass, COLUMN_TILE_BYTES, LANE_BYTES),
    };
    let lookahead = (LOOKAHEAD_BYTES / (rows * mean_run(pass))).max(1) as usize;
    let takes_turns = direction == Direction::Join
        && profile.min_columns_for_turns.is_some_and(|least| pass.moves().len() >= least)
        && pass.step_bytes() <= TILE_BYTES;
    let suits_shuffles =
        wide_stride == pass.step_bytes() && wide_stride <= shuffles::MAX_ROW_BYTES as u64;
    let shuffles = suits_shuffles.then(|| {
        let widths: Vec<usize> = pass.moves().iter().map(|each| each.run_bytes as usize).collect();
        shuffles::for_block(direction, &widths)
    });
    columns::Shape {
        direction,
        wide_stride: wide_stride as usize,
        tile_rows: rows as usize,
        lookahead: (!is_few).then_some(lookahead),
        prefetch_wide: rows > 1,
        turn_rows: takes_turns.then(|| match mean_run(pass) {
            ..32 => columns::LONG_TURN,
            _ => columns::SHORT_TURN,
        }),
        shuffles: shuffles.unwrap_or_default(),
    }
}
