//! Encodes one move as a copy task, in the widest words that its real addresses allow.

use super::{
    encoder::{Encoder, Slots, word_bytes},
    records::{self, COPY_TILE_WORDS, Divisor, Kind, RowsKind},
};
use crate::plan::{BLANK, Fill, Loop, Move, RowMap, Rows, Span, SpanSource};

/// From here on a run at odd addresses goes faster in shifted 16-byte words than in narrow ones.
const MIN_SHIFTED_BYTES: u64 = 48;

pub fn span_record(span: &Span) -> records::Span {
    let (src_row, src_step) = match span.source {
        SpanSource::From(row) => (row, 1),
        SpanSource::Repeat(row) => (row, 0),
        SpanSource::Blank => (BLANK, 0),
    };
    records::Span { first_step: span.first_step, dst_row: span.dst_row, src_row, src_step }
}

/// A move under its row map, at its real addresses. Rows that lie end to end are one run.
pub struct Walk<'a> {
    loops: &'a [Loop],
    rows_kind: RowsKind,
    steps: u64,
    pub run_bytes: u64,
    src: Option<u64>,
    dst: u64,
    src_row_stride: u64,
    dst_row_stride: u64,
}

impl<'a> Walk<'a> {
    pub fn new(slots: &Slots<'_>, each: &'a Move, map: &RowMap) -> Self {
        let (rows_kind, src_row, dst_row) = match *map.rows() {
            Rows::Range { src_first, dst_first } => (RowsKind::Range, src_first, dst_first),
            Rows::Index { dst_first, .. } | Rows::Bags { dst_first, .. } => {
                (RowsKind::Index, 0, dst_first)
            }
            Rows::Spans(_) => (RowsKind::Spans, 0, 0),
        };
        let (steps, run_bytes, src_row_stride, dst_row_stride) =
            match rows_kind == RowsKind::Range && each.is_contiguous() {
                true => (1, each.run_bytes * map.steps(), 0, 0),
                false => (
                    map.steps(),
                    each.run_bytes,
                    each.src.map_or(0, |src| src.row_stride),
                    each.dst.row_stride,
                ),
            };
        let (src, dst) =
            (each.src.map(|src| slots.src(&src, src_row)), slots.dst(&each.dst, dst_row));
        Self {
            loops: &each.loops,
            rows_kind,
            steps,
            run_bytes,
            src,
            dst,
            src_row_stride,
            dst_row_stride,
        }
    }

    /// For runs of so many words of this size. `rows` is the offset of the map's table, if it has one.
    pub fn record(
        &self,
        out: &mut Encoder,
        fill: Fill,
        (map, rows): (&RowMap, u64),
        (run_words, word_bytes): (u64, u64),
    ) -> records::Copy {
        let step_words = self.loops.iter().map(|each| each.count).product::<u64>() * run_words;
        let words = self.steps * step_words;
        let span_hints = match map.rows() {
            Rows::Spans(spans) => {
                out.table(hints(spans, words.div_ceil(COPY_TILE_WORDS), step_words))
            }
            _ => 0,
        };
        records::Copy {
            src: self.src.unwrap_or(BLANK),
            dst: self.dst,
            src_row_stride: self.src_row_stride,
            dst_row_stride: self.dst_row_stride,
            words,
            run_bytes: self.run_bytes,
            run_words: Divisor::new(run_words),
            axes: out.axes(self.loops),
            rows,
            span_hints,
            fill: fill.0,
            word_bytes: word_bytes as u32,
            axis_count: self.loops.len() as u32,
            rows_kind: self.rows_kind as u32,
            unused: 0,
        }
    }
}

/// `rows` is the offset of the map's index or spans, if it has them.
pub fn add(out: &mut Encoder, slots: &Slots<'_>, each: &Move, fill: Fill, map: &RowMap, rows: u64) {
    let walk = Walk::new(slots, each, map);
    let Walk { src, dst, run_bytes, src_row_stride, dst_row_stride, .. } = walk;
    let strides = each.loops.iter().flat_map(|each| [each.src_stride, each.dst_stride]);
    let word = word_bytes(
        [src.unwrap_or(0), dst, run_bytes, src_row_stride, dst_row_stride]
            .into_iter()
            .chain(strides),
    );
    let (kind, run_words) = match word < 16 && run_bytes >= MIN_SHIFTED_BYTES && fill == Fill::ZERO
    {
        // A run starts at most this far into an aligned word.
        true => (Kind::ShiftedCopy, (16 - word + run_bytes).div_ceil(16)),
        false => (Kind::Copy, run_bytes / word),
    };
    let record = walk.record(out, fill, (map, rows), (run_words, word));
    out.task(kind, record, record.words.div_ceil(COPY_TILE_WORDS));
}

/// The span in which each tile starts, then the last span. A thread searches only between two.
fn hints(spans: &[Span], tiles: u64, step_words: u64) -> impl Iterator<Item = u32> + '_ {
    let mut at = 0;
    (0..=tiles).map(move |tile| {
        let step = tile * COPY_TILE_WORDS / step_words;
        at += spans[at + 1..].iter().take_while(|span| span.first_step <= step).count();
        at as u32
    })
}
