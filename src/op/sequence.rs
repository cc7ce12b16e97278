//! `sequence_concat`, `sequence_pad` and `sequence_unpad`.

use smallvec::smallvec;

use super::{
    Binding, Inferred, PadValue, Truncate, integers, key::Form, rows::bind_by_lengths, validate,
};
use crate::{
    error::{Result, ensure, error},
    plan::{Fill, SpanSource, Spans},
    tensor::{Dtype, Level, Lod, Shape, Spec, Tensor},
};

pub(super) fn check_concat(inputs: &[Tensor]) -> Result<Inferred> {
    let dtype = validate::one_dtype(inputs)?;
    let expected = validate::one_level(inputs[0].spec.lod(), "input 0")?.count();
    for (at, input) in inputs.iter().enumerate() {
        let count = validate::one_level(input.spec.lod(), format_args!("input {at}"))?.count();
        ensure!(
            count == expected,
            BadLod,
            "input {at} has {count} sequences, but input 0 has {expected}"
        );
    }
    let (_, row) = validate::rows(&inputs[0])?;
    let output = validate::row_output(dtype, &[validate::joined_extent(inputs, 0)?], row)?;
    let form = Form::Rows { row: Shape::joined(&[row])?, sources: inputs.len(), fill: Fill::ZERO };
    Ok(Inferred {
        table_bytes: (expected * inputs.len()) as u64 * Spans::BYTES_EACH,
        new_offsets: expected as u64 + 1,
        ..Inferred::new(form, smallvec![output])
    })
}

pub(super) fn bind_concat(inputs: &[Tensor], output: &mut Spec) -> Result<Binding> {
    let levels: Vec<&Level> = inputs.iter().map(|input| &input.spec.lod().levels()[0]).collect();
    let count = levels[0].count();
    let mut maps: Vec<Spans> = levels.iter().map(|_| Spans::with_capacity(count)).collect();
    let mut next_row = 0;
    let joined = Level::from_lengths((0..count).map(|sequence| {
        let first_row = next_row;
        for (level, spans) in levels.iter().zip(&mut maps) {
            spans.skip_to(next_row);
            spans.push(level.length(sequence), SpanSource::From(level.offsets()[sequence]));
            next_row += level.length(sequence);
        }
        (next_row - first_row) as i64
    }))?;
    output.set_lod(Lod::single(joined))?;
    Ok(Binding { maps: maps.into_iter().map(Spans::finish).collect(), ..Binding::default() })
}

pub(super) fn check_pad(
    inputs: &[Tensor],
    length: Option<i64>,
    pad_value: &PadValue,
    truncate: Truncate,
) -> Result<Inferred> {
    let [input] = validate::inputs(inputs, ["the sequences"])?;
    let level = validate::one_level(input.spec.lod(), "input 0")?;
    let (dtype, (_, row)) = (input.spec.dtype(), validate::rows(input)?);
    let fill = Fill::repeating(&pad_value.element(dtype)?);
    let longest = level.longest();
    let length = match length {
        None => longest,
        Some(length) => u64::try_from(length)
            .map_err(|_| error!(BadRequest, "length is {length}, but may not be negative"))?,
    };
    ensure!(
        longest <= length || truncate != Truncate::Refuse,
        ShapeMismatch,
        "input 0 has a sequence of {longest} rows, but length is {length}; set truncate to cut it"
    );
    let count = level.count() as u64;
    let outputs = smallvec![
        validate::row_output(dtype, &[count, length], row)?,
        validate::row_output(Dtype::Int64, &[count], &[])?
    ];
    let form = Form::Rows { row: Shape::joined(&[row])?, sources: 1, fill };
    Ok(Inferred {
        table_bytes: count * (8 + 2 * Spans::BYTES_EACH),
        ..Inferred::new(form, outputs)
    })
}

pub(super) fn bind_pad(inputs: &[Tensor], padded: &Spec, truncate: Truncate) -> Binding {
    let level = &inputs[0].spec.lod().levels()[0];
    let length = padded.shape()[1];
    let mut spans = Spans::with_capacity(2 * level.count());
    let keep = |rows: std::ops::Range<u64>| {
        let kept = length.min(rows.end - rows.start);
        spans.push(
            kept,
            SpanSource::From(if truncate == Truncate::KeepLast {
                rows.end - kept
            } else {
                rows.start
            }),
        );
        spans.push(length - kept, SpanSource::Blank);
        kept
    };
    let lengths = level.sequences().map(keep).collect();
    Binding { computed: vec![integers::to_bytes(lengths)], ..spans.finish().into() }
}

pub(super) fn check_unpad(inputs: &[Tensor]) -> Result<Inferred> {
    let [padded, lengths] = validate::inputs(inputs, ["padded", "lengths"])?;
    let shape = padded.spec.shape();
    let [count, longest, row @ ..] = &shape[..] else {
        return Err(error!(
            ShapeMismatch,
            "input 0 (padded) must be [sequences, length, ...], but has shape {shape}"
        ));
    };
    let mut total = 0u64;
    let lengths = integers::for_rows(lengths, "lengths", *count)?;
    for (at, length) in lengths.iter().enumerate() {
        ensure!(
            (0..=*longest as i64).contains(&length),
            BadLod,
            "input 1 (lengths) has {} at position {at}, but input 0, of shape {shape}, allows 0 to {longest}",
            lengths.exact(at)
        );
        total = total.saturating_add(length as u64);
    }
    let output = validate::row_output(padded.spec.dtype(), &[total], row)?;
    Ok(Inferred {
        table_bytes: count * Spans::BYTES_EACH,
        new_offsets: count + 1,
        ..Inferred::new(Form::rows(row)?, smallvec![output])
    })
}

pub(super) fn bind_unpad(inputs: &[Tensor], output: &mut Spec) -> Result<Binding> {
    let longest = inputs[0].spec.shape()[1];
    bind_by_lengths(&inputs[1], output, |sequence| {
        SpanSource::From(sequence.saturating_mul(longest))
    })
}
