//! LoDs as tensors of their own, for the files and protocols that have no place for one.
//!
//! `x__offsets` or `x__lengths` is the LoD of `x`. With several levels they are numbered from the
//! outermost: `x__offsets0`, `x__lengths1`.

use std::collections::BTreeMap;

use super::{Dtype, Input, Integers, Layout, Level, Lod, Payload, Shape, Spec, Tensor};
use crate::error::{Result, ensure, error, quoted};

/// The name of the tensor whose level this is, the level's number, and whether it is lengths.
fn parse(name: &str) -> Option<(&str, usize, bool)> {
    let (owner, rest) = name.rsplit_once("__")?;
    let (number, lengths) = match rest.strip_prefix("offsets") {
        Some(number) => (number, false),
        None => (rest.strip_prefix("lengths")?, true),
    };
    Some((owner, if number.is_empty() { 0 } else { number.parse().ok()? }, lengths))
}

/// The name of the tensor whose LoD this is part of.
pub fn owner(name: &str) -> Option<&str> {
    parse(name).map(|(owner, ..)| owner)
}

pub fn is_companion(name: &str) -> bool {
    owner(name).is_some()
}

/// The values of an integer input whose bytes are at hand.
pub fn integers(input: &Input) -> Result<Vec<i64>> {
    let Payload::Data(data) = &input.payload else {
        return Err(error!(BadRequest, "its values must come in the request itself"));
    };
    let typed = input.dtype.and_then(|dtype| Some((dtype, Integers::new(dtype, data)?)));
    let (dtype, values) =
        typed.ok_or_else(|| error!(DtypeMismatch, "it must have an integer dtype"))?;
    Spec::new(dtype, input.shape.clone(), Layout::RowMajor)?.check_data(data.len() as u64)?;
    let exact = |at: usize| {
        let value = values.exact(at);
        i64::try_from(value).map_err(|_| error!(BadRequest, "{value} is 2^63 or more"))
    };
    (0..values.iter().len()).map(exact).collect()
}

/// Takes the companions out of some inputs, and returns the LoDs that they make, by their owners' names.
pub fn take_lods(inputs: &mut Vec<Input>) -> Result<BTreeMap<String, Lod>> {
    let mut owners = BTreeMap::<String, BTreeMap<usize, Level>>::new();
    for input in inputs.extract_if(.., |input| is_companion(&input.name)) {
        let Some((owner, number, lengths)) = parse(&input.name) else { continue };
        let mut add = || {
            ensure!(
                input.shape.len() == 1,
                BadLod,
                "it must have rank 1, but has shape {}",
                input.shape
            );
            let values = integers(&input)?;
            let level = if lengths {
                Level::from_lengths(values.into_iter())
            } else {
                Level::from_offsets(values)
            };
            let earlier = owners.entry(owner.to_owned()).or_default().insert(number, level?);
            ensure!(earlier.is_none(), BadLod, "that level is given twice");
            Ok(())
        };
        add().map_err(|cause| cause.within(format_args!("input {}", quoted(&input.name))))?;
    }
    let lod = |(owner, levels): (String, BTreeMap<usize, Level>)| {
        let named = || format!("the LoD of {}", quoted(&owner));
        ensure!(
            levels.keys().copied().eq(0..levels.len()),
            BadLod,
            "{} must number its levels from 0",
            named()
        );
        let lod =
            Lod::new(levels.into_values().collect()).map_err(|cause| cause.within(named()))?;
        Ok((owner, lod))
    };
    owners.into_iter().map(lod).collect()
}

/// Gives each input its LoD. Every LoD must have an owner.
pub fn attach(inputs: &mut [Input], mut lods: BTreeMap<String, Lod>) -> Result<()> {
    let mut owned = Vec::new();
    for input in inputs.iter_mut() {
        if let Some(lod) = lods.get(&input.name) {
            input.lod = lod.clone();
            owned.push(&input.name);
        }
    }
    owned.into_iter().for_each(|name| drop(lods.remove(name)));
    match lods.keys().next() {
        Some(owner) => {
            Err(error!(BadRequest, "a LoD is given for {}, which is not an input", quoted(owner)))
        }
        None => Ok(()),
    }
}

/// The name of one level's offsets.
pub fn offsets_name(owner: &str, level: usize, depth: usize) -> String {
    if depth == 1 { format!("{owner}__offsets") } else { format!("{owner}__offsets{level}") }
}

/// A tensor's LoD as named tensors of offsets.
pub fn of(owner: &str, lod: &Lod) -> Result<Vec<(String, Tensor)>> {
    let companion = |(at, level): (usize, &Level)| {
        let spec = Spec::new(
            Dtype::Int64,
            Shape::joined(&[&[level.offsets().len() as u64]])?,
            Layout::RowMajor,
        )?;
        let data = level.offsets().iter().flat_map(|offset| offset.to_le_bytes()).collect();
        Ok((offsets_name(owner, at, lod.depth()), Tensor::new(spec, data)))
    };
    lod.levels().iter().enumerate().map(companion).collect()
}
