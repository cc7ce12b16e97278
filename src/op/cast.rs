//! `cast`.

use super::{
    elements::Elements,
    operator::{Operator, Role},
    outline::{Binding, Outline},
    params::{ParamError, Params},
    validate,
};
use crate::{
    error::{Result, ensure, error},
    plan::{Conversion, Format, Kernel},
    tensor::{Dtype, Integers, Tensor},
};

#[derive(Clone, Debug)]
pub struct Cast {
    pub dtype: Dtype,
}

impl Operator for Cast {
    const NAME: &str = "cast";
    const PARAMETERS: &[&str] = &["dtype"];
    const INPUTS: &[Role] = &[Role::Rows];
    const OUTPUTS: &[Role] = &[Role::Rows];
    const TAKES_LAYOUTS: bool = true;

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        Ok(Self { dtype: params.dtype()?.ok_or_else(|| error!(BadRequest, "cast needs dtype"))? })
    }

    fn checks_values(&self) -> bool {
        self.dtype.whole_range().is_some()
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let [Tensor { spec, .. }] = validate::inputs(inputs, ["the tensor"])?;
        let (from, to) = (spec.dtype(), self.dtype);
        for (dtype, owner) in [(from, "input 0"), (to, "dtype")] {
            ensure!(
                dtype.is_float() || dtype.whole_range().is_some(),
                DtypeMismatch,
                "{owner} is {dtype}, but only bools, integers and floats of 16 bits or more are cast"
            );
        }
        ensure!(
            to.is_float() || !from.is_float(),
            DtypeMismatch,
            "input 0 is {from}, and a float is never made {to}; round it before sending it"
        );
        let kernel = match from == to {
            true => Kernel::Copy,
            false => Kernel::Convert(Conversion::new(Format::Plain(from), to)),
        };
        let output = validate::output(to, spec.shape().clone(), spec.layout())?;
        let outline = Outline::of_elements(kernel, output.with_lod(spec.lod().clone())?);
        Ok(Outline { scanned_bytes: if self.narrows(from) { spec.bytes() } else { 0 }, ..outline })
    }

    fn bind(&self, inputs: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        let (Tensor { spec, data, .. }, to) = (inputs[0], self.dtype);
        let integers = Integers::new(spec.dtype(), data).filter(|_| self.narrows(spec.dtype()));
        if let (Some(integers), Some(range)) = (integers, to.whole_range()) {
            let elements = Elements::new(Kernel::Copy, spec);
            let misfit = (0..integers.iter().len()).find(|&at| {
                !range.contains(&integers.exact(at)) && !elements.is_padding(spec, at as u64)
            });
            if let Some(at) = misfit {
                let value = integers.exact(at);
                return Err(error!(
                    BadTensor,
                    "input 0 has {value} at position {at}, which does not fit {to}"
                ));
            }
        }
        Ok(outline.bind_elements())
    }
}

impl Cast {
    /// Whether some integer of this dtype would not fit.
    fn narrows(&self, from: Dtype) -> bool {
        let ranges = from.whole_range().zip(self.dtype.whole_range());
        ranges.is_some_and(|(from, to)| from.start < to.start || from.end > to.end)
    }
}
