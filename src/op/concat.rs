//! `concat` and `stack`.

use smallvec::smallvec;

use super::{
    Inferred,
    splice::{Piece, Splice},
    validate,
};
use crate::{
    error::{Result, ensure},
    plan::Direction,
    tensor::{Layout, Lod, Shape, Spec, Tensor},
};

pub(super) fn check(
    inputs: &[Tensor],
    axis: i64,
    output_layout: Option<Layout>,
) -> Result<Inferred> {
    let first = &inputs[0].spec;
    let axis = validate::axis(axis, first.shape().len())?;
    let dtype = validate::one_dtype(inputs)?;
    let whole = first.shape().with_dim(axis, validate::joined_extent(inputs, axis)?)?;
    let layout = output_layout.unwrap_or(first.layout());
    let mut output = validate::output(dtype, whole.clone(), layout)?;
    let mut new_offsets = 0;
    if axis == 0 {
        new_offsets = appended_offsets(inputs)?;
    } else {
        output.set_lod(first.lod().clone())?;
    }
    let pieces = inputs
        .iter()
        .map(|input| Piece {
            extent: input.spec.shape()[axis],
            layout: input.spec.layout(),
            wanted: true,
        })
        .collect();
    let splice = Splice { direction: Direction::Join, axis, whole, layout, pieces };
    Ok(Inferred { new_offsets, ..splice.into_inferred(smallvec![output])? })
}

/// How many offsets appending the LoDs takes: none unless every input has a LoD.
fn appended_offsets(inputs: &[Tensor]) -> Result<u64> {
    let mut depths = inputs
        .iter()
        .map(|input| input.spec.lod().depth())
        .enumerate()
        .filter(|(_, depth)| *depth > 0);
    let Some((first_at, first)) = depths.next() else { return Ok(0) };
    let mut with_lod = 1;
    for (at, depth) in depths {
        ensure!(
            depth == first,
            BadLod,
            "input {at} has {depth} LoD levels, but input {first_at} has {first}"
        );
        with_lod += 1;
    }
    let offsets = inputs.iter().map(|input| input.spec.lod().offset_count());
    Ok(if with_lod == inputs.len() { offsets.sum() } else { 0 })
}

pub(super) fn append_lods(inputs: &[Tensor], output: &mut Spec) -> Result<()> {
    let lods = inputs.iter().map(|input| input.spec.lod());
    output.set_lod(Lod::appended(lods, inputs[0].spec.lod().depth()))
}

pub(super) fn check_stack(inputs: &[Tensor], axis: i64) -> Result<Inferred> {
    let first = &inputs[0].spec;
    let each = first.shape();
    let axis = validate::axis(axis, each.len() + 1)?;
    let dtype = validate::one_dtype(inputs)?;
    for (at, input) in inputs.iter().enumerate() {
        let shape = input.spec.shape();
        ensure!(
            shape == each,
            ShapeMismatch,
            "input {at} has shape {shape}, but input 0 has {each}; they must be equal"
        );
    }
    let count = inputs.len() as u64;
    let stacked = Shape::joined(&[&each[..axis], &[count], &each[axis..]])
        .map_err(|cause| cause.within("the output"))?;
    let mut output = validate::output(dtype, stacked.clone(), Layout::RowMajor)?;
    let (whole, extent) = match each.first() {
        // The bytes are those of a concat on axis 0, whose key has no row count in it.
        Some(&rows) if axis == 0 => (each.clone(), if first.bytes() == 0 { 0 } else { rows }),
        _ => (stacked, 1),
    };
    if axis != 0 {
        output.set_lod(first.lod().clone())?;
    }
    let pieces = smallvec![Piece { extent, layout: Layout::RowMajor, wanted: true }; inputs.len()];
    Splice { direction: Direction::Join, axis, whole, layout: Layout::RowMajor, pieces }
        .into_inferred(smallvec![output])
}
