//! Tries a recipe on made-up inputs, to find its mistakes and the form of its outputs.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    recipe::{Declared, Dim, Origin, Recipe},
    recipe_file::Mistake,
};
use crate::{
    error::{Result, quoted},
    op::{Evaluation, Meter, Pause},
    tensor::{Dtype, Level, Lod, Shape, Spec, Tensor},
};

const MAX_BYTES: u64 = 256 << 20;
/// Integer inputs up to this size can be given values.
const MAX_FILLED_BYTES: u64 = 1 << 20;
/// It divides by every small number of parts.
pub const ROUND_SIZE: u64 = 840;

#[derive(Clone, Copy)]
pub struct Sample {
    /// Every open dim, and the number of sequences.
    pub size: u64,
    /// What a caller's integers all are.
    pub integers: u64,
}

/// An input or output, as far as it can be known beforehand.
pub struct Port {
    pub name: String,
    pub dtype: Option<Dtype>,
    /// -1 for a dim that is open.
    pub dims: Vec<i64>,
    pub lod_levels: usize,
}

impl Recipe {
    /// The outputs, if all the steps could be checked.
    pub(super) fn try_out(
        &self,
        sample: Sample,
        tables: &BTreeMap<String, Tensor>,
    ) -> Result<Option<Vec<Spec>>, Mistake> {
        let mut inputs = Vec::new();
        for ((_, origin), &line) in self.inputs.iter().zip(&self.input_lines) {
            let input = match origin {
                Origin::Table(name) => tables
                    .get(name)
                    .cloned()
                    .ok_or_else(|| format!("there is no table {}", quoted(name))),
                Origin::Values(values) => sample.vector(values).map_err(|cause| cause.to_string()),
                Origin::Caller(declared) => {
                    sample.input(declared).map_err(|cause| cause.to_string())
                }
            };
            inputs.push(input.map_err(|message| Mistake { line, message })?);
        }
        let mut evaluation = Evaluation::new(Arc::clone(&self.program), inputs.into_iter());
        let mut meter = Meter::default();
        meter.allow(MAX_BYTES, true);
        match evaluation.check(&mut meter).map(|outputs| Some(outputs?.cloned().collect())) {
            Ok(outputs) => Ok(outputs),
            Err(Pause::Room(_) | Pause::Slow) => Ok(None),
            Err(Pause::Failed(cause)) => {
                let message = format!("{cause} (with open dims taken as {})", sample.size);
                Err(Mistake { line: self.step_lines[evaluation.checked_steps()], message })
            }
        }
    }

    /// The sizes that its inputs declare, which a caller's counts may have to be.
    pub(super) fn fixed_sizes(&self) -> impl Iterator<Item = u64> {
        self.declared()
            .flat_map(|(_, declared)| declared.signed_dims())
            .filter_map(|dim| dim.try_into().ok())
    }

    /// Its inputs and its outputs. An output's dim counts as fixed if two samples agree on it.
    pub fn ports(&self, tables: &BTreeMap<String, Tensor>) -> [Vec<Port>; 2] {
        let input = |(name, declared): (&str, &Declared)| Port {
            name: name.to_owned(),
            dtype: Some(declared.dtype),
            dims: declared.signed_dims(),
            lod_levels: declared.lod_levels,
        };
        let samples = [(ROUND_SIZE, 1), (2 * ROUND_SIZE, 0), (2, 1), (1, 0)].into_iter();
        let tried = samples.filter_map(|(size, value)| {
            self.try_out(Sample { size, integers: value }, tables).ok()?
        });
        let tried: Vec<Vec<Spec>> = tried.take(2).collect();
        let output = |(at, name): (usize, &String)| {
            let [first, second] =
                [0, 1].map(|sample| tried.get(sample).map(|outputs| &outputs[at]));
            let dim = |(axis, &dim): (usize, &u64)| {
                if second.is_some_and(|other| other.shape()[axis] == dim) { dim as i64 } else { -1 }
            };
            Port {
                name: name.clone(),
                dtype: first.map(Spec::dtype),
                dims: first
                    .map_or(vec![-1], |spec| spec.shape().iter().enumerate().map(dim).collect()),
                lod_levels: first.map_or(0, |spec| spec.lod().depth()),
            }
        };
        [
            self.declared().map(input).collect(),
            self.program.output_names.iter().enumerate().map(output).collect(),
        ]
    }
}

impl Sample {
    fn sized(self, dims: &[Dim]) -> Vec<u64> {
        dims.iter()
            .map(|dim| if let Dim::Fixed(fixed) = dim { *fixed as u64 } else { self.size })
            .collect()
    }

    fn vector(self, values: &[Dim]) -> Result<Tensor> {
        let spec =
            Spec::new(Dtype::Int64, Shape::joined(&[&[values.len() as u64]])?, Default::default())?;
        Ok(Tensor::new(spec, self.sized(values).into_iter().flat_map(u64::to_le_bytes).collect()))
    }

    fn input(self, declared: &Declared) -> Result<Tensor> {
        let (dims, count) = (self.sized(&declared.dims), self.size.max(1));
        // The rows are spread evenly in one kind of sample, and all in one sequence in the other.
        let level = |above: usize| {
            let total = if above == 0 { dims.first().copied().unwrap_or_default() } else { count };
            let used = if self.integers == 0 { 1 } else { count };
            let length =
                |at: usize| if (at as u64) < used { (total + at as u64) / used } else { 0 };
            Level::from_lengths((0..count as usize).map(|at| length(at) as i64))
        };
        let lod = Lod::new((0..declared.lod_levels).rev().map(level).collect::<Result<_>>()?)?;
        let spec =
            Spec::new(declared.dtype, Shape::joined(&[&dims])?, declared.layout)?.with_lod(lod)?;
        let counts =
            matches!(spec.dtype(), Dtype::Int32 | Dtype::Int64) && spec.bytes() <= MAX_FILLED_BYTES;
        let word = self.integers.to_le_bytes().into_iter().take(spec.dtype().bytes() as usize);
        let data = word.cycle().take(if counts { spec.bytes() as usize } else { 0 }).collect();
        Ok(Tensor::new(spec, data))
    }
}
