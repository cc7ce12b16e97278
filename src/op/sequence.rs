//! `sequence_concat`, `sequence_pad` and `sequence_unpad`.

use smallvec::smallvec;

use super::{
    integers,
    operator::{Operator, Role},
    outline::{Binding, Outline},
    pad_value::PadValue,
    params::{ParamError, Params},
    rows::bind_by_lengths,
    validate,
};
use crate::{
    error::{Result, ensure, error},
    plan::{Fill, SpanSource, Spans},
    tensor::{Dtype, Level, Lod, Tensor},
};

#[derive(Clone, Debug)]
pub struct SequenceConcat;

#[derive(Clone, Debug)]
pub struct SequencePad {
    pub length: Option<i64>,
    pub pad_value: PadValue,
    pub truncate: Truncate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truncate {
    Refuse,
    KeepFirst,
    KeepLast,
}

#[derive(Clone, Debug)]
pub struct SequenceUnpad;

impl Operator for SequenceConcat {
    const NAME: &str = "sequence_concat";
    const INPUTS: &[Role] = &[Role::Sequences, Role::Sequences];
    const OUTPUTS: &[Role] = &[Role::Sequences];

    fn from_params(_: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self)
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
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
        let (_, row) = validate::rows(inputs[0])?;
        let output = validate::row_output(dtype, &[validate::joined_extent(inputs, 0)?], row)?;
        Ok(Outline {
            map_bytes: (expected * inputs.len()) as u64 * Spans::BYTES_EACH,
            new_offsets: expected as u64 + 1,
            ..Outline::of_rows(row, inputs.len(), None, smallvec![output])?
        })
    }

    fn bind(&self, inputs: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        let levels: Vec<&Level> =
            inputs.iter().map(|input| &input.spec.lod().levels()[0]).collect();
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
        outline.outputs[0].set_lod(Lod::single(joined))?;
        Ok(Binding { maps: maps.into_iter().map(Spans::finish).collect(), ..Binding::default() })
    }
}

impl Operator for SequencePad {
    const NAME: &str = "sequence_pad";
    const PARAMETERS: &[&str] = &["length", "pad_value", "truncate"];
    const INPUTS: &[Role] = &[Role::Sequences];
    const OUTPUTS: &[Role] = &[Role::Stacked, Role::Counts];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        let choices = [
            ("refuse", Truncate::Refuse),
            ("keep_first", Truncate::KeepFirst),
            ("keep_last", Truncate::KeepLast),
        ];
        Ok(Self {
            length: params.integer("length")?,
            pad_value: params.pad_value()?.unwrap_or(PadValue::ZERO),
            truncate: params.choice("truncate", &choices)?.unwrap_or(Truncate::Refuse),
        })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let [input] = validate::inputs(inputs, ["the sequences"])?;
        let level = validate::one_level(input.spec.lod(), "input 0")?;
        let (dtype, (_, row)) = (input.spec.dtype(), validate::rows(input)?);
        let fill = Fill::repeating(&self.pad_value.element(dtype)?);
        let longest = level.longest();
        let length = match self.length {
            None => longest,
            Some(length) => u64::try_from(length)
                .map_err(|_| error!(BadRequest, "length is {length}, but may not be negative"))?,
        };
        ensure!(
            longest <= length || self.truncate != Truncate::Refuse,
            ShapeMismatch,
            "input 0 has a sequence of {longest} rows, but length is {length}; set truncate to cut it"
        );
        let count = level.count() as u64;
        let outputs = smallvec![
            validate::row_output(dtype, &[count, length], row)?,
            validate::row_output(Dtype::Int64, &[count], &[])?
        ];
        Ok(Outline {
            map_bytes: count * (8 + 2 * Spans::BYTES_EACH),
            ..Outline::of_rows(row, 1, Some(fill), outputs)?
        })
    }

    fn bind(&self, inputs: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        let level = &inputs[0].spec.lod().levels()[0];
        let length = outline.outputs[0].shape()[1];
        let mut spans = Spans::with_capacity(2 * level.count());
        let keep = |rows: std::ops::Range<u64>| {
            let kept = length.min(rows.end - rows.start);
            spans.push(
                kept,
                SpanSource::From(if self.truncate == Truncate::KeepLast {
                    rows.end - kept
                } else {
                    rows.start
                }),
            );
            spans.push(length - kept, SpanSource::Blank);
            kept
        };
        let lengths = level.sequences().map(keep).collect();
        Ok(Binding { computed: vec![integers::to_bytes(lengths)], ..spans.finish().into() })
    }
}

impl Operator for SequenceUnpad {
    const NAME: &str = "sequence_unpad";
    const INPUTS: &[Role] = &[Role::Stacked, Role::Counts];
    const OUTPUTS: &[Role] = &[Role::Sequences];

    fn from_params(_: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self)
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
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
        Ok(Outline {
            map_bytes: count * Spans::BYTES_EACH,
            new_offsets: count + 1,
            row_dims: 2,
            ..Outline::of_rows(row, 1, None, smallvec![output])?
        })
    }

    fn bind(&self, inputs: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        let longest = inputs[0].spec.shape()[1];
        bind_by_lengths(inputs[1], &mut outline.outputs[0], |sequence| {
            SpanSource::From(sequence.saturating_mul(longest))
        })
    }
}
