//! Encodes narrow columns and transpositions as interleave tasks, which pass through shared memory
//! so that loads and stores both coalesce.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    encoder::{Encoder, Slots, word_bytes},
    records::{self, Band, Divisor, INTERLEAVE_TILE_BYTES, Kind, small_magic},
};
use crate::plan::{Direction, Interleave, Loop, Move, Pass, RowMap, Rows};

/// Wider runs fill whole pages of device memory by themselves, and are copied directly.
pub const MAX_LANE_BYTES: u64 = 1024;
/// The width that bands are cut to: near a tile's square root, so both sides move long stretches.
const BAND_BYTES: u64 = 512;
/// A band names its lanes with one byte each.
const MAX_BAND_LANES: usize = 256;

#[derive(Clone, Copy)]
struct Lane {
    start: u64,
    width: u64,
}

/// Lanes side by side in wide rows. In `outer`, source strides are the lanes' and destination
/// strides the wide rows'.
struct Grid<'a> {
    direction: Direction,
    lanes: &'a [Lane],
    wide: u64,
    wide_stride: u64,
    rows: u64,
    outer: &'a [Loop],
}

pub fn add_columns(
    out: &mut Encoder,
    slots: &Slots<'_>,
    pass: &Pass,
    map: &RowMap,
    found: &Interleave,
) {
    let (direction, moves) = (found.direction, &pass.moves()[found.moves.clone()]);
    let ends =
        |each| ends(slots, each, map, direction).expect("an interleave is ranged and has sources");
    let lanes: SmallVec<[Lane; 32]> =
        moves.iter().map(|each| Lane { start: ends(each).0.0, width: each.run_bytes }).collect();
    let (wide, wide_stride) = ends(&moves[0]).1;
    add(out, &Grid { direction, lanes: &lanes, wide, wide_stride, rows: map.steps(), outer: &[] });
}

/// Returns false, having added nothing, unless the move transposes narrow runs over a range of rows.
pub fn add_transposition(out: &mut Encoder, slots: &Slots<'_>, each: &Move, map: &RowMap) -> bool {
    let Some(at) = each.transposed_loop().filter(|_| each.run_bytes <= MAX_LANE_BYTES) else {
        return false;
    };
    let mut outer: SmallVec<[Loop; 6]> = each.loops[..].into();
    let along_src = outer.remove(at);
    let along_dst = outer.remove(outer.len() - 1);
    let direction = Direction::of(&along_src, &along_dst);
    let Some(((first_lane, lane_row_stride), (wide, wide_row_stride))) =
        ends(slots, each, map, direction)
    else {
        return false;
    };
    let ((lane_count, lane_stride), (rows, wide_stride)) = direction
        .orient((along_dst.count, along_dst.src_stride), (along_src.count, along_src.dst_stride));
    for each in &mut outer {
        (each.src_stride, each.dst_stride) = direction.orient(each.src_stride, each.dst_stride);
    }
    let steps =
        Loop { count: map.steps(), src_stride: lane_row_stride, dst_stride: wide_row_stride };
    outer.insert(0, steps);

    // One band's lanes are listed, and a loop repeats it; those left over make a second task.
    let width = each.run_bytes;
    let band_bytes = BAND_BYTES.max(INTERLEAVE_TILE_BYTES / rows.next_multiple_of(16));
    let per_band =
        if lane_count * width <= 2 * band_bytes { lane_count } else { band_bytes.div_ceil(width) };
    let per_band = per_band.min(MAX_BAND_LANES as u64);
    let repeats = lane_count / per_band;
    for (first, count, repeats) in
        [(0, per_band, repeats), (repeats * per_band, lane_count % per_band, 1)]
    {
        if count > 0 {
            let lanes: Vec<Lane> = (first..first + count)
                .map(|lane| Lane { start: first_lane + lane * lane_stride, width })
                .collect();
            let bands = Loop {
                count: repeats,
                src_stride: per_band * lane_stride,
                dst_stride: per_band * width,
            };
            let outer: SmallVec<[Loop; 6]> =
                outer.iter().copied().chain([bands]).filter(|each| each.count > 1).collect();
            let wide = wide + first * width;
            add(out, &Grid { direction, lanes: &lanes, wide, wide_stride, rows, outer: &outer });
        }
    }
    true
}

/// A move's first address and row stride, on the lane side and on the wide side.
fn ends(
    slots: &Slots<'_>,
    each: &Move,
    map: &RowMap,
    direction: Direction,
) -> Option<((u64, u64), (u64, u64))> {
    let (&Rows::Range { src_first, dst_first }, Some(src)) = (map.rows(), &each.src) else {
        return None;
    };
    Some(direction.orient(
        (slots.src(src, src_first), src.row_stride),
        (slots.dst(&each.dst, dst_first), each.dst.row_stride),
    ))
}

fn add(out: &mut Encoder, grid: &Grid<'_>) {
    let lane_numbers = grid.lanes.iter().flat_map(|lane| [lane.start, lane.width]);
    let granule = word_bytes(lane_numbers.chain(grid.outer.iter().map(|each| each.src_stride)));
    let cuts = cut_bands(grid, granule);
    let widest = cuts.iter().map(|(_, columns)| columns.end - columns.start).max().unwrap_or(1);
    let tile_rows = tile_rows(grid.rows, widest, granule);

    let bands: SmallVec<[Band; 4]> = cuts
        .into_iter()
        .map(|(lanes, columns)| band(out, grid, &grid.lanes[lanes], columns, granule, tile_rows))
        .collect();
    let row_tiles = grid.rows.div_ceil(tile_rows);
    let tiles =
        bands.len() as u64 * row_tiles * grid.outer.iter().map(|each| each.count).product::<u64>();
    let record = records::Interleave {
        wide_stride: grid.wide_stride,
        rows: grid.rows,
        band_count: Divisor::new(bands.len() as u64),
        row_tiles: Divisor::new(row_tiles),
        bands: out.table(bands),
        axes: out.axes(grid.outer),
        axis_count: grid.outer.len() as u32,
        granule_bytes: granule as u32,
    };
    let kind = if grid.direction == Direction::Join { Kind::Join } else { Kind::Split };
    out.task(kind, record, tiles);
}

/// Each band's lanes and columns.
fn cut_bands(grid: &Grid<'_>, granule: u64) -> SmallVec<[(Range<usize>, Range<u64>); 4]> {
    let total: u64 = grid.lanes.iter().map(|lane| lane.width).sum();
    // A tile has enough rows for 16 bytes of the narrowest lane.
    let most = INTERLEAVE_TILE_BYTES / (16 / granule);
    // Whole rows make one stretch, which can move in 16-byte words whatever the row's length.
    let keep_whole = total == grid.wide_stride
        && total <= most
        && (total <= 4 * BAND_BYTES || !total.is_multiple_of(16));
    let target = if keep_whole { total } else { total.div_ceil((total / BAND_BYTES).max(1)) };
    let mut cuts = SmallVec::new();
    let (mut first, mut start, mut end) = (0, 0, 0);
    for (at, lane) in grid.lanes.iter().enumerate() {
        let width = end - start;
        // A cut on a 16-byte edge keeps the words wide, so one is sought a while past the target.
        let due = width >= target && (width >= 2 * target || (grid.wide + end).is_multiple_of(16));
        if due || width + lane.width > most || at - first == MAX_BAND_LANES {
            cuts.push((first..at, start..end));
            (first, start) = (at, end);
        }
        end += lane.width;
    }
    cuts.push((first..grid.lanes.len(), start..end));
    cuts
}

/// As many rows as fit, rounded so that each lane's share starts on as coarse an edge as it can.
fn tile_rows(rows: u64, band_bytes: u64, granule: u64) -> u64 {
    let (unit, most) = (16 / granule, INTERLEAVE_TILE_BYTES / band_bytes);
    let step = unit.max((1 << most.ilog2()) / 4);
    (most / step * step).min(rows.next_multiple_of(unit))
}

fn band(
    out: &mut Encoder,
    grid: &Grid<'_>,
    lanes: &[Lane],
    columns: Range<u64>,
    granule: u64,
    tile_rows: u64,
) -> Band {
    let (wide, width) = (grid.wide + columns.start, columns.end - columns.start);
    let within_tile =
        if width == grid.wide_stride { [tile_rows * width, 0] } else { [width, grid.wide_stride] };
    let word =
        word_bytes(grid.outer.iter().map(|each| each.dst_stride).chain(within_tile).chain([wide]));
    let mut end = 0;
    let table = out.table(lanes.iter().map(|lane| {
        end += lane.width;
        records::Lane {
            start: lane.start,
            column: (end - lane.width) as u16,
            width: lane.width as u16,
            width_magic: small_magic(lane.width),
        }
    }));
    let owners = lanes
        .iter()
        .enumerate()
        .flat_map(|(at, lane)| std::iter::repeat_n(at as u8, (lane.width / granule) as usize));
    Band {
        wide,
        lanes: table,
        owners: out.table(owners),
        width: width as u32,
        width_magic: small_magic(width),
        word_bytes: word as u32,
        tile_rows: tile_rows as u32,
        tile_rows_magic: small_magic(tile_rows),
        unused: 0,
    }
}
