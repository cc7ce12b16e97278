//! Encodes one move as a copy task, in the widest words that its real addresses allow.

use super::{
    encoder::{Encoder, Slots, word_bytes},
    records::{self, COPY_TILE_WORDS, Divisor, Kind, RowsKind},
};
use crate::plan::{BLANK, Fill, Move, RowMap, Rows, Span, SpanSource};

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

/// `rows` is the offset of the map's index or spans, if it has them.
pub fn add(out: &mut Encoder, slots: &Slots<'_>, each: &Move, fill: Fill, map: &RowMap, rows: u64) {
    let (rows_kind, src_row, dst_row) = match *map.rows() {
        Rows::Range { src_first, dst_first } => (RowsKind::Range, src_first, dst_first),
        Rows::Index { dst_first, .. } => (RowsKind::Index, 0, dst_first),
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
    let src = each.src.map(|src| slots.src(&src, src_row));
    let dst = slots.dst(&each.dst, dst_row);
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
    let step_words = each.loops.iter().map(|each| each.count).product::<u64>() * run_words;
    let words = steps * step_words;
    let tiles = words.div_ceil(COPY_TILE_WORDS);
    let span_hints = match map.rows() {
        Rows::Spans(spans) => out.table(hints(spans, tiles, step_words)),
        _ => 0,
    };
    let record = records::Copy {
        src: src.unwrap_or(BLANK),
        dst,
        src_row_stride,
        dst_row_stride,
        words,
        run_bytes,
        run_words: Divisor::new(run_words),
        axes: out.axes(&each.loops),
        rows,
        span_hints,
        fill: fill.0,
        word_bytes: word as u32,
        axis_count: each.loops.len() as u32,
        rows_kind: rows_kind as u32,
        unused: 0,
    };
    out.task(kind, record, tiles);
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
