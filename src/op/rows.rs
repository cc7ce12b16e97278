//! `gather_rows`, `scatter_rows` and `repeat_rows`.

use smallvec::smallvec;

use super::{
    ids::{Missing, RowSearch, check_ids, scanned_bytes},
    integers,
    operator::{Operator, Role},
    outline::{Binding, Outline},
    params::{ParamError, Params},
    validate,
};
use crate::{
    error::{Error, Result, ensure, error},
    plan::{BLANK, Conversion, Fill, Format, Kernel, RowMap, SpanSource, Spans},
    tensor::{Level, Lod, Spec, Tensor, product},
};

#[derive(Clone, Debug)]
pub struct GatherRows {
    pub missing: Missing,
}

/// It runs as a gather with blanks, so that each output row is written once, in order.
#[derive(Clone, Debug)]
pub struct ScatterRows {
    pub rows: i64,
}

#[derive(Clone, Debug)]
pub struct RepeatRows;

impl Operator for GatherRows {
    const NAME: &str = "gather_rows";
    const PARAMETERS: &[&str] = &["missing", "missing_row"];
    const INPUTS: &[Role] = &[Role::Rows, Role::Ids];
    const OUTPUTS: &[Role] = &[Role::Rows];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self { missing: Missing::from_params(params)? })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let [table, index] = validate::inputs(inputs, ["table", "index"])?;
        let (_, row) = validate::rows(table)?;
        check_ids(table, index, "index")?;
        let ids = index.spec.shape();
        ensure!(
            !ids.is_empty(),
            ShapeMismatch,
            "input 1 (index) must have rank 1 or more, but has 0"
        );
        let output = validate::row_output(table.spec.dtype(), ids, row)?
            .with_lod(index.spec.lod().clone())?;
        ensure!(self.missing != Missing::Skip, BadRequest, "missing may be skip only in a bag");
        self.missing.check(table)?;
        let fill = (self.missing == Missing::Zero).then_some(Fill::ZERO);
        let kernel = match Format::new(table.spec.dtype(), table.spec.encoding()) {
            Format::Plain(_) => Kernel::Copy,
            quantised => Kernel::Convert(Conversion::new(quantised, output.dtype())),
        };
        Ok(Outline {
            map_bytes: product(ids).saturating_mul(8),
            scanned_bytes: scanned_bytes(table, product(ids)),
            ..Outline::of_computed_rows(row, kernel, fill, output)?
        })
    }

    fn bind(&self, inputs: &[&Tensor], _: &mut Outline) -> Result<Binding> {
        let (table, ids, missing) = (inputs[0], inputs[1], self.missing);
        let (index, missing_ids) =
            RowSearch { table, ids, role: "index", missing, padding_id: None }.rows()?;
        Ok(Binding { missing_ids, ..RowMap::index(index).into() })
    }
}

impl Operator for ScatterRows {
    const NAME: &str = "scatter_rows";
    const PARAMETERS: &[&str] = &["rows"];
    const INPUTS: &[Role] = &[Role::Rows, Role::Index];
    const OUTPUTS: &[Role] = &[Role::Rows];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        let rows = params.integer("rows")?;
        Ok(Self { rows: rows.ok_or_else(|| error!(BadRequest, "scatter_rows needs rows"))? })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let [source, index] = validate::inputs(inputs, ["source", "index"])?;
        let (count, row) = validate::rows(source)?;
        integers::for_rows(index, "index", count)?;
        let rows = self.rows;
        ensure!(rows >= 0, BadRequest, "rows is {rows}, but may not be negative");
        let rows = rows as u64;
        let output = validate::row_output(source.spec.dtype(), &[rows], row)?;
        let map_bytes = match is_dense(count, rows) {
            true => count.saturating_add(rows).saturating_mul(8),
            false => count.saturating_add(1).saturating_mul(16 + 2 * Spans::BYTES_EACH),
        };
        Ok(Outline { map_bytes, ..Outline::of_rows(row, 1, Some(Fill::ZERO), smallvec![output])? })
    }

    fn bind(&self, inputs: &[&Tensor], _: &mut Outline) -> Result<Binding> {
        let rows = self.rows as u64;
        let given = integers::of(inputs[1], "index")?;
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
}

impl Operator for RepeatRows {
    const NAME: &str = "repeat_rows";
    const INPUTS: &[Role] = &[Role::Rows, Role::Counts];
    const OUTPUTS: &[Role] = &[Role::Sequences];

    fn from_params(_: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self)
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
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
        Ok(Outline {
            map_bytes: rows * Spans::BYTES_EACH,
            new_offsets: rows + 1,
            ..Outline::of_rows(row, 1, None, smallvec![output])?
        })
    }

    fn bind(&self, inputs: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        bind_by_lengths(inputs[1], &mut outline.outputs[0], SpanSource::Repeat)
    }
}

/// Whether an entry for each output row costs no more than sorting the index into spans would.
fn is_dense(count: u64, rows: u64) -> bool {
    rows / 12 <= count
}

fn repeated(row: u64, first: u64, second: u64) -> Error {
    error!(
        BadRequest,
        "input 1 (index) has {row} at both positions {first} and {second}, but may not repeat"
    )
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
