//! `gather_rows`, `scatter_rows` and `repeat_rows`.

use smallvec::smallvec;

use super::{Binding, Inferred, Missing, integers::Integers, key::Form, validate};
use crate::{
    error::{Error, Result, ensure, error, quoted},
    plan::{BLANK, RowMap, SpanSource, Spans},
    tensor::{Level, Lod, Spec, Tensor},
};

pub(super) fn check_gather(inputs: &[Tensor]) -> Result<Inferred> {
    let [table, index] = validate::inputs(inputs, ["table", "index"])?;
    let (_, row) = validate::rows(table)?;
    let count = Integers::new(index, "index")?.count();
    let output = validate::row_output(table.spec.dtype(), &[count], row)?
        .with_lod(index.spec.lod().clone())?;
    Ok(Inferred {
        table_bytes: count.saturating_mul(8),
        ..Inferred::new(Form::rows(row)?, smallvec![output])
    })
}

/// For inputs that have passed a gather's check.
pub fn gather_map(source: &Tensor, ids: &Tensor, missing: Missing) -> Result<RowMap> {
    let (rows, table) = (source.spec.shape()[0], source.table.as_deref());
    let (ids, keys) = (Integers::new(ids, "index")?, table.and_then(|table| table.keys.as_ref()));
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
        let id = ids.iter().nth(at).unwrap_or_default();
        return Err(error!(
            IndexOutOfRange,
            "input 1 (index) has {id} at position {at}, but {why}; set missing to get zeros"
        ));
    }
    Ok(RowMap::index(index))
}

fn check_range(index: &[u64], rows: u64) -> Result<()> {
    match index.iter().position(|&row| row >= rows) {
        None => Ok(()),
        Some(at) => Err(error!(
            IndexOutOfRange,
            "input 1 (index) has {} at position {at}, but the rows parameter is {rows}",
            index[at] as i64
        )),
    }
}

pub(super) fn check_scatter(inputs: &[Tensor], rows: i64) -> Result<Inferred> {
    let [source, index] = validate::inputs(inputs, ["source", "index"])?;
    let (count, row) = validate::rows(source)?;
    Integers::for_rows(index, "index", count)?;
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
    let index = Integers::new(&inputs[1], "index")?.to_rows();
    check_range(&index, rows)?;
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
    for (at, count) in Integers::for_rows(counts, "counts", rows)?.iter().enumerate() {
        ensure!(
            count >= 0,
            BadLod,
            "input 1 (counts) has {count} at position {at}, but none may be negative"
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
    let level = Level::from_lengths(Integers::new(lengths, "lengths")?.iter())?;
    let mut spans = Spans::with_capacity(level.count());
    for (sequence, rows) in (0..).zip(level.sequences()) {
        spans.push(rows.end - rows.start, source(sequence));
    }
    output.set_lod(Lod::single(level))?;
    Ok(spans.finish().into())
}
