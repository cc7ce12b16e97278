//! `gather_rows`, `scatter_rows` and `repeat_rows`.

use smallvec::smallvec;

use super::{Binding, Inferred, Missing, integers, key::Form, validate};
use crate::{
    error::{Error, Result, ensure, error, quoted},
    plan::{BLANK, RowMap, SpanSource, Spans},
    tensor::{Level, Lod, Spec, Tensor, product},
};

pub(super) fn check_gather(inputs: &[Tensor]) -> Result<Inferred> {
    let [table, index] = validate::inputs(inputs, ["table", "index"])?;
    let (_, row) = validate::rows(table)?;
    integers::of(index, "index")?;
    let ids = index.spec.shape();
    ensure!(!ids.is_empty(), ShapeMismatch, "input 1 (index) must have rank 1 or more, but has 0");
    let output =
        validate::row_output(table.spec.dtype(), ids, row)?.with_lod(index.spec.lod().clone())?;
    Ok(Inferred {
        table_bytes: product(ids).saturating_mul(8),
        ..Inferred::new(Form::rows(row)?, smallvec![output])
    })
}

/// For inputs that have passed a gather's check.
pub fn bind_gather(source: &Tensor, ids: &Tensor, missing: Missing) -> Result<Binding> {
    let (rows, table) = (source.spec.shape()[0], source.table.as_deref());
    let (ids, keys) = (integers::of(ids, "index")?, table.and_then(|table| table.keys.as_ref()));
    let mut index = ids.to_rows();
    if let Some(keys) = keys {
        index.iter_mut().for_each(|id| *id = keys.row(*id as i64).unwrap_or(BLANK));
    }
    let absent = index.iter_mut().filter(|row| **row >= rows).map(|row| *row = BLANK).count();
    if let Some(table) = table.filter(|_| absent > 0) {
        table.missing_ids.increment(absent as u64);
    }
    if absent > 0 && missing == Missing::Refuse {
        let at = index.iter().position(|&row| row == BLANK).unwrap_or_default();
        let why = match table.filter(|_| keys.is_some()) {
            Some(table) => format!("table {} has no such key", quoted(&table.name)),
            None => format!("input 0's row count is {rows}"),
        };
        let id = ids.exact(at);
        return Err(error!(
            IndexOutOfRange,
            "input 1 (index) has {id} at position {at}, but {why}; set missing to get zeros"
        ));
    }
    Ok(Binding { missing_ids: absent as u64, ..RowMap::index(index).into() })
}

pub(super) fn check_scatter(inputs: &[Tensor], rows: i64) -> Result<Inferred> {
    let [source, index] = validate::inputs(inputs, ["source", "index"])?;
    let (count, row) = validate::rows(source)?;
    integers::for_rows(index, "index", count)?;
    ensure!(rows >= 0, BadRequest, "rows is {rows}, but may not be negative");
    let rows = rows as u64;
    let output = validate::row_output(source.spec.dtype(), &[rows], row)?;
    let table_bytes = match is_dense(count, rows) {
        true => count.saturating_add(rows).saturating_mul(8),
        false => count.saturating_add(1).saturating_mul(16 + 2 * Spans::BYTES_EACH),
    };
    Ok(Inferred { table_bytes, ..Inferred::new(Form::rows(row)?, smallvec![output]) })
}

/// Whether an entry for each output row costs no more than sorting the index into spans would.
fn is_dense(count: u64, rows: u64) -> bool {
    rows / 12 <= count
}

/// A scatter runs as a gather with blanks, so that each output row is written once, in order.
pub(super) fn bind_scatter(inputs: &[Tensor], output: &Spec) -> Result<Binding> {
    let rows = output.shape()[0];
    let given = integers::of(&inputs[1], "index")?;
    let index = given.to_rows();
    if let Some(at) = index.iter().position(|&row| row >= rows) {
        return Err(error!(
            IndexOutOfRange,
            "input 1 (index) has {} at position {at}, but the rows parameter is {rows}",
            given.exact(at)
        ));
    }
    if is_dense(index.len() as u64, rows) {
        let mut sources = vec![BLANK; rows as usize];
        for (at, &row) in (0..).zip(&index) {
            match std::mem::replace(&mut sources[row as usize], at) {
                BLANK => {}
                earlier => return Err(repeated(row, earlier, at)),
            }
        }
        return Ok(RowMap::index(sources).into());
    }
    let mut order: Vec<(u64, u64)> = index.into_iter().zip(0..).collect();
    order.sort_unstable();
    if let Some(pair) = order.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return Err(repeated(pair[0].0, pair[0].1, pair[1].1));
    }
    let mut spans = Spans::with_capacity(2 * order.len() + 1);
    let mut next_row = 0;
    for (row, at) in order {
        spans.push(row - next_row, SpanSource::Blank);
        spans.push(1, SpanSource::From(at));
        next_row = row + 1;
    }
    spans.push(rows - next_row, SpanSource::Blank);
    Ok(spans.finish().into())
}

fn repeated(row: u64, first: u64, second: u64) -> Error {
    error!(
        BadRequest,
        "input 1 (index) has {row} at both positions {first} and {second}, but may not repeat"
    )
}

pub(super) fn check_repeat(inputs: &[Tensor]) -> Result<Inferred> {
    let [source, counts] = validate::inputs(inputs, ["source", "counts"])?;
    let (rows, row) = validate::rows(source)?;
    let mut total = 0u64;
    let counts = integers::for_rows(counts, "counts", rows)?;
    for (at, count) in counts.iter().enumerate() {
        ensure!(
            count >= 0,
            BadLod,
            "input 1 (counts) has {} at position {at}, but none may be negative, or 2^63 or more",
            counts.exact(at)
        );
        total = total.saturating_add(count as u64);
    }
    let output = validate::row_output(source.spec.dtype(), &[total], row)?;
    Ok(Inferred {
        table_bytes: rows * Spans::BYTES_EACH,
        new_offsets: rows + 1,
        ..Inferred::new(Form::rows(row)?, smallvec![output])
    })
}

pub(super) fn bind_repeat(inputs: &[Tensor], output: &mut Spec) -> Result<Binding> {
    bind_by_lengths(&inputs[1], output, SpanSource::Repeat)
}

/// Makes one output sequence of each length, from the source that its number gives.
pub(super) fn bind_by_lengths(
    lengths: &Tensor,
    output: &mut Spec,
    source: impl Fn(u64) -> SpanSource,
) -> Result<Binding> {
    let level = Level::from_lengths(integers::of(lengths, "lengths")?.iter())?;
    let mut spans = Spans::with_capacity(level.count());
    for (sequence, rows) in (0..).zip(level.sequences()) {
        spans.push(rows.end - rows.start, source(sequence));
    }
    output.set_lod(Lod::single(level))?;
    Ok(spans.finish().into())
}
