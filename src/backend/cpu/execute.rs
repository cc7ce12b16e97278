//! Runs one part of a plan: turns slots, rows and loops into pointers for the copy routines.
//!
//! Everything here is sound for one reason. A `Work` pairs a plan that passed its bounds check with
//! buffers of the sizes checked, and the pointers formed are only those that the plan describes.
#![allow(unsafe_code)]

use std::{ops::Range, ptr};

use smallvec::SmallVec;

use super::{
    columns::{Column, Shape},
    compute::{self, Band, Convert, Reduce},
    dispatch,
    grid::{Grid, Spaced},
    isa::Mode,
    runs::{Indexed, Strided},
    tuning::{ByRows, Tuning},
};
use crate::{
    backend::Work,
    plan::{
        Bags, Conversion, Direction, Interleave, Kernel, Loop, MAX_LOOPS, Move, Part, Pass, Place,
        Rows, Share, Span, SpanSource, Unit,
    },
};

/// The lanes whose pointers are worked out at a time.
const LANE_GROUP: usize = 128;

pub(super) fn run(mode: Mode, work: &Work<Tuning>, part: &Part) {
    let plan = work.plan();
    for index in part.passes.clone() {
        let (pass, map) = plan.pass(index);
        let schedule = &plan.tuning().passes[index];
        let walker = Walker { work, pass, mode, share: part.share };
        let (mut first, end) = (part.steps.start, part.steps.end.min(map.steps()));
        let by_rows =
            schedule.by_rows.is_some_and(|when| when == ByRows::Always || !mode.streaming);
        if let Rows::Range { src_first, dst_first } = map.rows()
            && by_rows
            && end > first + 1
        {
            let all = walker.all_columns(Direction::Join, src_first + first, dst_first + first);
            // SAFETY: these steps are within the pass's map, and the schedule was made for the pass.
            first +=
                unsafe { dispatch::join_by_rows(mode.isa, &all, (end - first) as usize) } as u64;
        }
        if let (Some(shape), Rows::Range { src_first, dst_first }) = (&schedule.columns, map.rows())
            && end > first + 1
        {
            let (src_row, dst_row) = (src_first + first, dst_first + first);
            // SAFETY: these steps are within the map that the pass was checked with.
            unsafe { walker.columns(shape, src_row, dst_row, end - first) };
            continue;
        }
        while first < end {
            let tile = first..first.saturating_add(schedule.tile_steps).min(end);
            first = tile.end;
            for unit in &schedule.units {
                // SAFETY: the tile is within the steps of the map that the pass was checked with.
                unsafe { walker.unit(unit, map.rows(), tile.clone()) };
            }
            if schedule.is_padded {
                let Rows::Range { src_first, dst_first } = map.rows() else {
                    unreachable!("only a ranged pass has a padded block")
                };
                // SAFETY: as above, and the schedule was made for this pass.
                tile.for_each(|step| unsafe { walker.padded(src_first + step, dst_first + step) });
            }
        }
    }
    if mode.streaming {
        dispatch::fence();
    }
}

/// Its unsafe methods need moves of `pass`, and rows that the pass's map gives.
struct Walker<'a> {
    work: &'a Work<Tuning>,
    pass: &'a Pass,
    mode: Mode,
    share: Share,
}

impl Walker<'_> {
    fn src(&self, place: &Place, row: u64) -> *const u8 {
        let start = self.work.inputs[place.slot].as_ptr();
        start.wrapping_add((place.offset + row * place.row_stride) as usize)
    }

    fn dst(&self, place: &Place, row: u64) -> *mut u8 {
        let start = self.work.output_start(place.slot);
        start.wrapping_add((place.offset + row * place.row_stride) as usize)
    }

    #[inline(always)]
    unsafe fn unit(&self, unit: &Unit, rows: &Rows, steps: Range<u64>) {
        let count = steps.end - steps.start;
        let moves = self.pass.moves();
        // SAFETY: each call gets the rows that the map gives for these steps.
        unsafe {
            match (unit, rows) {
                (Unit::Interleave(found), Rows::Range { src_first, dst_first }) => {
                    self.interleave(found, src_first + steps.start, dst_first + steps.start, count);
                }
                (Unit::Interleave(_), _) => unreachable!("only a ranged pass has interleaves"),
                (Unit::Single(at), Rows::Range { src_first, dst_first }) => {
                    let source = SpanSource::From(src_first + steps.start);
                    self.span(&moves[*at], source, dst_first + steps.start, count);
                }
                (Unit::Single(at), Rows::Spans(spans)) => {
                    for span in Span::clip(spans, steps) {
                        self.span(&moves[*at], span.source, span.dst_row, span.rows);
                    }
                }
                (Unit::Single(at), Rows::Index { dst_first, index }) => {
                    let index = &index[steps.start as usize..steps.end as usize];
                    self.gather(&moves[*at], index, dst_first + steps.start);
                }
                (Unit::Single(at), Rows::Bags { first_bag, dst_first, bags }) => {
                    let some = first_bag + steps.start..first_bag + steps.end;
                    if let Some(share) = self.share.of_bag_move(*at, moves.len()) {
                        Walker { share, ..*self }.pool(
                            &moves[*at],
                            bags,
                            some,
                            dst_first + steps.start,
                        );
                    }
                }
            }
        }
    }

    /// This part's share of the columns of a move that computes, from these rows on.
    fn band(&self, each: &Move, conversion: Conversion, src_row: u64, dst_row: u64) -> Band {
        let (src, columns) = (each.src.expect("it computes"), self.share.range(each.columns()));
        Band {
            conversion,
            src: self.src(&src, src_row),
            src_stride: src.row_stride as usize,
            dst: self.dst(&each.dst, dst_row),
            dst_stride: each.dst.row_stride as usize,
            row_columns: each.columns() as usize,
            columns: columns.start as usize..columns.end as usize,
            fill: self.pass.fill(),
        }
    }

    unsafe fn pool(&self, each: &Move, bags: &Bags, some: Range<u64>, dst_row: u64) {
        let Kernel::Reduce(conversion, reduction) = each.kernel else {
            unreachable!("a plan has only reductions under a map of bags")
        };
        let (band, offsets) = (self.band(each, conversion, 0, dst_row), bags.offsets(some));
        let members = &bags.members()[..offsets[offsets.len() - 1] as usize];
        let work = Reduce { band, reduction, offsets, members, weights: bags.weights() };
        // SAFETY: the plan's check covered every member that is not blank.
        unsafe { compute::reduce(self.mode.isa, &work) }
    }

    /// A converting move over consecutive destination rows.
    #[inline(never)]
    unsafe fn convert(
        &self,
        each: &Move,
        how: Conversion,
        source: SpanSource,
        dst_row: u64,
        rows: u64,
    ) {
        let src_row =
            if let SpanSource::From(row) | SpanSource::Repeat(row) = source { row } else { 0 };
        let (mut band, mut rows) = (self.band(each, how, src_row, dst_row), rows as usize);
        // SAFETY: the band's rows are the move's, in the steps that the caller vouches for.
        unsafe {
            match source {
                SpanSource::Blank => return (0..rows).for_each(|row| band.fill_row(row)),
                SpanSource::Repeat(_) => band.src_stride = 0,
                SpanSource::From(_) if rows > 1 && each.is_contiguous() => {
                    (band.columns.end, rows) = (band.columns.end * rows, 1);
                }
                SpanSource::From(_) => {}
            }
            compute::convert(self.mode.isa, &Convert { band, rows, index: None });
        }
    }

    unsafe fn gather(&self, each: &Move, index: &[u64], dst_row: u64) {
        // SAFETY: the plan's check covered every entry of the index that is not blank.
        unsafe {
            if let Kernel::Convert(conversion) = each.kernel {
                let (band, rows) = (self.band(each, conversion, 0, dst_row), index.len());
                return compute::convert(
                    self.mode.isa,
                    &Convert { band, rows, index: Some(index) },
                );
            }
            if let Some(src) =
                each.src.filter(|_| each.loops.is_empty() && self.share == Share::WHOLE)
            {
                let walk = Indexed {
                    src: self.src(&src, 0),
                    src_stride: src.row_stride as usize,
                    dst: self.dst(&each.dst, dst_row),
                    dst_stride: each.dst.row_stride as usize,
                    index,
                    fill: self.pass.fill(),
                    prefetches_for_write: self.mode.isa.profile().gather_prefetches_for_write,
                };
                return dispatch::copy(self.mode, walk, each.run_bytes as usize);
            }
            for (dst_row, &row) in (dst_row..).zip(index) {
                self.span(each, SpanSource::of_entry(row), dst_row, 1);
            }
        }
    }

    /// One move over consecutive destination rows.
    #[inline(always)]
    unsafe fn span(&self, each: &Move, source: SpanSource, dst_row: u64, rows: u64) {
        if let Kernel::Convert(conversion) = each.kernel {
            // SAFETY: these are the rows that the caller vouches for.
            return unsafe { self.convert(each, conversion, source, dst_row, rows) };
        }
        // A null source stands for the fill.
        let (src, src_stride) = match (&each.src, source) {
            (Some(src), SpanSource::From(row)) => (self.src(src, row), src.row_stride),
            (Some(src), SpanSource::Repeat(row)) => (self.src(src, row), 0),
            _ => (ptr::null(), each.run_bytes),
        };
        let walk = Strided {
            src,
            src_stride: src_stride as usize,
            dst: self.dst(&each.dst, dst_row),
            dst_stride: each.dst.row_stride as usize,
            count: rows as usize,
        };
        let bytes = each.run_bytes as usize;
        // SAFETY: the walk visits the move's first run in each of the rows.
        unsafe {
            if !each.loops.is_empty() || self.share != Share::WHOLE {
                self.nests(each, walk);
            } else if walk.src_stride == bytes && walk.dst_stride == bytes {
                self.runs(Strided { count: 1, ..walk }, bytes * walk.count);
            } else {
                self.runs(walk, bytes);
            }
        }
    }

    #[inline(always)]
    unsafe fn runs(&self, walk: Strided, bytes: usize) {
        // SAFETY: the caller vouches for the runs.
        unsafe {
            match walk.src.is_null() {
                true => dispatch::fill_each(self.mode, self.pass.fill(), walk, bytes),
                false => dispatch::copy(self.mode, walk, bytes),
            }
        }
    }

    /// This part's share of a move's loops, in each row of a walk.
    #[inline(never)]
    unsafe fn nests(&self, each: &Move, rows: Strided) {
        let mut loops = [Loop { count: 1, src_stride: 0, dst_stride: 0 }; MAX_LOOPS];
        let loops = &mut loops[..each.loops.len()];
        loops.copy_from_slice(&each.loops);
        let mut run = 0..each.run_bytes;
        let (src_offset, dst_offset) = match loops.iter_mut().max_by_key(|each| each.count) {
            Some(longest) if longest.count * 64 > each.run_bytes => {
                let turns = self.share.range(longest.count);
                longest.count = turns.end - turns.start;
                (turns.start * longest.src_stride, turns.start * longest.dst_stride)
            }
            _ => {
                run = self.share.range(each.run_bytes);
                (run.start, run.start)
            }
        };
        let bytes = run.end - run.start;
        if bytes == 0 || loops.iter().any(|each| each.count == 0) {
            return;
        }
        let transpose =
            each.transposed_loop().filter(|_| bytes == each.run_bytes && !rows.src.is_null());
        if let Some(along_src) = transpose {
            let last = loops.len() - 1;
            loops[along_src..last].rotate_left(1);
        }
        for row in 0..rows.count {
            let src = advance(rows.src, (row * rows.src_stride) as u64 + src_offset);
            let dst = rows.dst.wrapping_add(row * rows.dst_stride + dst_offset as usize);
            // SAFETY: the loops are the move's own, one of them cut short.
            unsafe { self.nest(loops, src, dst, bytes as usize, transpose.is_some()) };
        }
    }

    /// With `transpose`, the last two loops run along the source and along the destination.
    unsafe fn nest(
        &self,
        loops: &[Loop],
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        transpose: bool,
    ) {
        // SAFETY: every arm visits exactly the runs that the loops describe.
        unsafe {
            match *loops {
                [] => self.runs(Strided::once(src, dst), bytes),
                [Loop { count, src_stride, dst_stride }] => {
                    let (src_stride, dst_stride) = (src_stride as usize, dst_stride as usize);
                    let walk = Strided { src, src_stride, dst, dst_stride, count: count as usize };
                    self.runs(walk, bytes);
                }
                [along_src, along_dst] if transpose => {
                    let grid = grid(along_src, along_dst, src.cast_mut(), dst, bytes);
                    dispatch::transpose(self.mode, grid);
                }
                [outer, ref inner @ ..] => {
                    for turn in 0..outer.count {
                        let src = advance(src, turn * outer.src_stride);
                        let dst = dst.add((turn * outer.dst_stride) as usize);
                        self.nest(inner, src, dst, bytes, transpose);
                    }
                }
            }
        }
    }

    /// This part's share of the pixels that the last two moves write in one row, if the schedule
    /// found them to be a padded block.
    unsafe fn padded(&self, src_row: u64, dst_row: u64) {
        let [.., join, _] = self.pass.moves() else { unreachable!("a padded block is two moves") };
        let (pixels, channels) = (join.loops[0], join.loops[1]);
        let share = self.share.range(pixels.count);
        let (first, wide) = self.ends(join, Direction::Join, src_row, dst_row);
        let first = first.wrapping_add((share.start * pixels.src_stride) as usize);
        let grid = Grid {
            direction: Direction::Join,
            lanes: Spaced { first, stride: channels.src_stride as usize },
            lane_count: channels.count as usize,
            wide: wide.wrapping_add((share.start * pixels.dst_stride) as usize),
            wide_stride: pixels.dst_stride as usize,
            rows: (share.end - share.start) as usize,
            width: join.run_bytes as usize,
        };
        // SAFETY: the grid's runs are one move's, and the rest of its wide rows the other's.
        unsafe { dispatch::join_padded(self.mode, grid) };
    }

    /// Every move, as a column from these rows on.
    fn all_columns(
        &self,
        direction: Direction,
        src_row: u64,
        dst_row: u64,
    ) -> SmallVec<[Column; 32]> {
        let column = |each: &Move| {
            let (lane, wide) = self.ends(each, direction, src_row, dst_row);
            Column { lane, wide, width: each.run_bytes as usize }
        };
        self.pass.moves().iter().map(column).collect()
    }

    /// For more than one step, which is never cut into shares.
    unsafe fn columns(&self, shape: &Shape, src_row: u64, dst_row: u64, rows: u64) {
        let all = self.all_columns(shape.direction, src_row, dst_row);
        // SAFETY: the columns' runs are exactly those of these moves in these rows, and the shape
        // is this pass's.
        unsafe { dispatch::columns(self.mode.isa, shape, &all, rows as usize) };
    }

    /// A move's first run in these rows, on the lane side and on the wide side.
    fn ends(
        &self,
        each: &Move,
        direction: Direction,
        src_row: u64,
        dst_row: u64,
    ) -> (*mut u8, *mut u8) {
        let src = each.src.as_ref().map_or(ptr::null(), |src| self.src(src, src_row));
        direction.orient(src.cast_mut(), self.dst(&each.dst, dst_row))
    }

    unsafe fn interleave(&self, interleave: &Interleave, src_row: u64, dst_row: u64, rows: u64) {
        // Narrow columns are too little to share, so the first share of a step takes them all.
        if self.share.range(1).is_empty() {
            return;
        }
        let ends = |each| self.ends(each, interleave.direction, src_row, dst_row);
        let mut lanes = [ptr::null_mut(); LANE_GROUP];
        for group in self.pass.moves()[interleave.moves.clone()].chunks(LANE_GROUP) {
            lanes.iter_mut().zip(group).for_each(|(lane, each)| *lane = ends(each).0);
            let grid = Grid {
                direction: interleave.direction,
                lanes: &lanes[..group.len()],
                lane_count: group.len(),
                wide: ends(&group[0]).1,
                wide_stride: interleave.wide_stride as usize,
                rows: rows as usize,
                width: group[0].run_bytes as usize,
            };
            // SAFETY: the grid's runs are exactly those of these moves in these rows.
            unsafe { dispatch::transpose(self.mode, grid) };
        }
    }
}

/// Moves a source on, leaving the null that stands for the fill as it is.
fn advance(src: *const u8, bytes: u64) -> *const u8 {
    if src.is_null() { src } else { src.wrapping_add(bytes as usize) }
}

/// Two loops as a grid.
fn grid(
    along_src: Loop,
    along_dst: Loop,
    src: *mut u8,
    dst: *mut u8,
    width: usize,
) -> Grid<Spaced> {
    let src_lines =
        (Spaced { first: src, stride: along_dst.src_stride as usize }, along_dst.count as usize);
    let dst_lines =
        (Spaced { first: dst, stride: along_src.dst_stride as usize }, along_src.count as usize);
    let direction = Direction::of(&along_src, &along_dst);
    let ((lanes, lane_count), (wide, rows)) = direction.orient(src_lines, dst_lines);
    Grid { direction, lanes, lane_count, wide: wide.first, wide_stride: wide.stride, rows, width }
}
