//! `reshape`.

use super::{
    operator::{Operator, Role},
    outline::{Binding, Outline},
    params::{ParamError, Params},
    validate,
};
use crate::{
    error::{Result, ensure, error},
    limits::MAX_RANK,
    plan::Kernel,
    tensor::{Tensor, product},
};

#[derive(Clone, Debug)]
pub struct Reshape {
    pub shape: Vec<i64>,
}

impl Operator for Reshape {
    const NAME: &str = "reshape";
    const PARAMETERS: &[&str] = &["shape"];
    const INPUTS: &[Role] = &[Role::Rows];
    const OUTPUTS: &[Role] = &[Role::Rows];

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        let shape = params.integers("shape")?;
        Ok(Self { shape: shape.ok_or_else(|| error!(BadRequest, "reshape needs shape"))? })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let [Tensor { spec, .. }] = validate::inputs(inputs, ["the tensor"])?;
        let (wanted, given) = (&self.shape, spec.shape());
        ensure!(wanted.len() <= MAX_RANK, BadRequest, "shape has more than {MAX_RANK} dims");
        let open = wanted.iter().filter(|&&dim| dim == -1).count();
        ensure!(
            open <= 1 && wanted.iter().all(|&dim| dim >= -1),
            BadRequest,
            "shape is {wanted:?}, but only one dim may be -1, and no other negative"
        );
        let with = |size: u64| {
            Vec::from_iter(wanted.iter().map(|&dim| u64::try_from(dim).unwrap_or(size)))
        };
        let (elements, known) = (product(given), product(&with(1)));
        ensure!(
            open == 0 || known > 0,
            BadRequest,
            "shape is {wanted:?}, in which the -1 could be any size"
        );
        let dims = with(elements / known.max(1));
        ensure!(
            product(&dims) == elements,
            ShapeMismatch,
            "input 0 has shape {given}, whose {elements} elements do not make {wanted:?}"
        );
        let mut output = validate::row_output(spec.dtype(), &dims, &[])?;
        // With no rows, a first dim of -1 stays only where it would with any other number of them.
        let is_recounted =
            wanted.first() == Some(&-1) && !given.is_empty() && known != product(&given[1..]);
        if dims.first() == given.first() && !is_recounted {
            output.set_lod(spec.lod().clone())?;
        }
        Ok(Outline::of_elements(Kernel::Copy, output))
    }

    fn bind(&self, _: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        Ok(outline.bind_elements())
    }
}
