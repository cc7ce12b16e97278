//! `concat` and `stack`.

use smallvec::smallvec;

use super::{
    operator::{Operator, Role},
    outline::{Binding, Outline},
    params::{ParamError, Params},
    splice::{Piece, Splice},
    validate,
};
use crate::{
    error::{Result, ensure},
    plan::Direction,
    tensor::{Layout, Lod, Shape, Tensor},
};

#[derive(Clone, Debug)]
pub struct Concat {
    pub axis: i64,
    pub output_layout: Option<Layout>,
}

#[derive(Clone, Debug)]
pub struct Stack {
    pub axis: i64,
}

impl Operator for Concat {
    const NAME: &str = "concat";
    const PARAMETERS: &[&str] = &["axis", "output_layout"];
    const INPUTS: &[Role] = &[Role::Rows, Role::Rows];
    const OUTPUTS: &[Role] = &[Role::Rows];
    const TAKES_LAYOUTS: bool = true;

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        let layouts = Layout::ALL.map(|each| (each.key(), each));
        Ok(Self { axis: params.axis()?, output_layout: params.choice("output_layout", &layouts)? })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let first = &inputs[0].spec;
        let axis = validate::axis(self.axis, first.shape().len())?;
        let dtype = validate::one_dtype(inputs)?;
        let whole = first.shape().with_dim(axis, validate::joined_extent(inputs, axis)?)?;
        let layout = self.output_layout.unwrap_or(first.layout());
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
        let splice = Splice {
            direction: Direction::Join,
            element_bytes: dtype.bytes(),
            axis,
            whole,
            layout,
            pieces,
        };
        Ok(Outline { new_offsets, ..Outline::of_splice(splice, smallvec![output])? })
    }

    fn bind(&self, inputs: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        if outline.new_offsets > 0 {
            let lods = inputs.iter().map(|input| input.spec.lod());
            outline.outputs[0].set_lod(Lod::appended(lods, inputs[0].spec.lod().depth()))?;
        }
        Ok(outline.take_maps())
    }
}

/// How many offsets appending the LoDs takes: none unless every input has a LoD.
fn appended_offsets(inputs: &[&Tensor]) -> Result<u64> {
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

impl Operator for Stack {
    const NAME: &str = "stack";
    const PARAMETERS: &[&str] = &["axis"];
    const INPUTS: &[Role] = &[Role::Rows, Role::Rows];
    const OUTPUTS: &[Role] = &[Role::Stacked];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self { axis: params.axis()? })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let first = &inputs[0].spec;
        let each = first.shape();
        let axis = validate::axis(self.axis, each.len() + 1)?;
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
        let pieces =
            smallvec![Piece { extent, layout: Layout::RowMajor, wanted: true }; inputs.len()];
        let splice = Splice {
            direction: Direction::Join,
            element_bytes: dtype.bytes(),
            axis,
            whole,
            layout: Layout::RowMajor,
            pieces,
        };
        Outline::of_splice(splice, smallvec![output])
    }

    fn bind(&self, _: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        Ok(outline.take_maps())
    }
}
