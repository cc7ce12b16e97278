//! `split` and `concat_grad`.

use super::{
    operator::{Operator, Role},
    outline::{Binding, Outline, Specs},
    params::{ParamError, Params},
    splice::{Piece, PieceList, Splice},
    validate,
};
use crate::{
    error::{Result, ensure, error},
    limits::MAX_OUTPUTS,
    plan::{Direction, Sizes},
    tensor::{Lod, Shape, Spec, Tensor},
};

#[derive(Clone, Debug)]
pub struct Split {
    pub axis: i64,
    pub pieces: Pieces,
    pub skip: Vec<i64>,
}

#[derive(Clone, Debug)]
pub struct ConcatGrad {
    pub axis: i64,
    pub like: Vec<Like>,
    pub skip: Vec<i64>,
}

#[derive(Clone, Debug)]
pub enum Pieces {
    Parts(i64),
    Sections(Vec<i64>),
}

/// One input of the concat whose gradient is being cut.
#[derive(Clone, Debug)]
pub struct Like {
    pub shape: Shape,
    pub lod: Lod,
}

impl Operator for Split {
    const NAME: &str = "split";
    const PARAMETERS: &[&str] = &["axis", "parts", "sections", "skip"];
    const INPUTS: &[Role] = &[Role::Rows];
    const OUTPUTS: &[Role] = &[Role::Rows, Role::Rows];
    const TAKES_LAYOUTS: bool = true;

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        let axis = params.axis()?;
        let pieces = match (params.integer("parts")?, params.integers("sections")?) {
            (Some(parts), None) => Pieces::Parts(parts),
            (None, Some(sections)) => Pieces::Sections(sections),
            _ => return Err(error!(BadRequest, "split takes parts or sections").into()),
        };
        Ok(Self { axis, pieces, skip: params.integers("skip")?.unwrap_or_default() })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let Self { axis, pieces, skip } = self;
        let [Tensor { spec: whole, .. }] = validate::inputs(inputs, ["the tensor"])?;
        let axis = validate::axis(*axis, whole.shape().len())?;
        let extents = match pieces {
            Pieces::Parts(parts) => equal_extents(*parts, whole.shape(), axis)?,
            Pieces::Sections(sections) => listed_extents(sections, whole.shape(), axis)?,
        };
        cut(
            whole,
            axis,
            &extents,
            skip,
            |_| if axis == 0 { Lod::NONE } else { whole.lod().clone() },
        )
    }

    fn bind(&self, _: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        Ok(outline.take_maps())
    }
}

impl Operator for ConcatGrad {
    const NAME: &str = "concat_grad";
    const PARAMETERS: &[&str] = &["axis", "like", "skip"];
    const INPUTS: &[Role] = &[Role::Rows];
    const OUTPUTS: &[Role] = &[Role::Rows, Role::Rows];
    const TAKES_LAYOUTS: bool = true;

    fn from_params(params: &mut Params<'_>) -> Result<Self, ParamError> {
        let axis = params.axis()?;
        let shapes = params.shapes("like")?.into_iter().flatten().enumerate();
        let like = |(at, shape)| Like {
            shape,
            lod: params.lod(&format!("like{at}")).unwrap_or(Lod::NONE),
        };
        Ok(Self {
            axis,
            like: shapes.map(like).collect(),
            skip: params.integers("skip")?.unwrap_or_default(),
        })
    }

    fn check(&self, inputs: &[&Tensor]) -> Result<Outline> {
        let Self { axis, like, skip } = self;
        let [Tensor { spec: whole, .. }] = validate::inputs(inputs, ["the gradient"])?;
        let shape = whole.shape();
        let axis = validate::axis(*axis, shape.len())?;
        ensure!(!like.is_empty(), BadRequest, "like must list the concat's inputs, but is empty");
        check_count(like.len() as u64)?;
        for (at, piece) in like.iter().enumerate() {
            ensure!(
                piece.shape.agrees_except(shape, axis),
                ShapeMismatch,
                "like {at} has shape {}, but input 0 has {shape}; they must agree except on axis {axis}",
                piece.shape
            );
            piece
                .lod
                .check_rows(&piece.shape)
                .map_err(|cause| cause.within(format_args!("like {at}")))?;
        }
        let extents: Sizes = like.iter().map(|piece| piece.shape[axis]).collect();
        check_total("the shapes in like", total(&extents), shape, axis)?;
        cut(whole, axis, &extents, skip, |at| like[at].lod.clone())
    }

    fn bind(&self, _: &[&Tensor], outline: &mut Outline) -> Result<Binding> {
        Ok(outline.take_maps())
    }
}

fn check_count(count: u64) -> Result<()> {
    ensure!(
        count <= MAX_OUTPUTS as u64,
        BadRequest,
        "{count} pieces are over the limit of {MAX_OUTPUTS}"
    );
    Ok(())
}

/// Wide enough that no list of extents can wrap.
fn total(extents: &[u64]) -> u128 {
    extents.iter().map(|&extent| u128::from(extent)).sum()
}

fn check_total(what: &str, total: u128, shape: &Shape, axis: usize) -> Result<()> {
    let extent = shape[axis];
    ensure!(
        total == u128::from(extent),
        ShapeMismatch,
        "{what} add up to {total}, but input 0, of shape {shape}, has {extent} on axis {axis}"
    );
    Ok(())
}

fn equal_extents(parts: i64, shape: &Shape, axis: usize) -> Result<Sizes> {
    ensure!(
        parts > 0,
        BadRequest,
        "give sections or a positive number of parts, but parts is {parts}"
    );
    let parts = parts as u64;
    check_count(parts)?;
    ensure!(
        shape[axis].is_multiple_of(parts),
        ShapeMismatch,
        "input 0 has shape {shape}, and axis {axis} does not divide into {parts} equal parts"
    );
    Ok(Sizes::from_elem(shape[axis] / parts, parts as usize))
}

fn listed_extents(sections: &[i64], shape: &Shape, axis: usize) -> Result<Sizes> {
    check_count(sections.len() as u64)?;
    let mut open = None;
    for (at, &section) in sections.iter().enumerate().filter(|(_, section)| **section < 0) {
        ensure!(
            section == -1,
            BadRequest,
            "section {at} is {section}, but the only negative section is -1"
        );
        if let Some(earlier) = open.replace(at) {
            return Err(error!(
                BadRequest,
                "sections {earlier} and {at} are both -1, but only one may be"
            ));
        }
    }
    let mut extents: Sizes = sections.iter().map(|&section| section.max(0) as u64).collect();
    if let Some(at) = open {
        extents[at] = u128::from(shape[axis]).saturating_sub(total(&extents)) as u64;
    }
    check_total("the sections", total(&extents), shape, axis)?;
    Ok(extents)
}

fn cut(
    whole: &Spec,
    axis: usize,
    extents: &[u64],
    skip: &[i64],
    lod_of: impl Fn(usize) -> Lod,
) -> Result<Outline> {
    let layout = whole.layout();
    let mut pieces: PieceList =
        extents.iter().map(|&extent| Piece { extent, layout, wanted: true }).collect();
    for &position in skip {
        let piece =
            usize::try_from(position).ok().and_then(|at| pieces.get_mut(at)).ok_or_else(|| {
                error!(
                    IndexOutOfRange,
                    "skip names piece {position}, but the pieces are 0 to {}",
                    extents.len() - 1
                )
            })?;
        piece.wanted = false;
    }
    let mut outputs = Specs::with_capacity(pieces.len());
    for (at, piece) in pieces.iter().enumerate().filter(|(_, piece)| piece.wanted) {
        let shape = whole.shape().with_dim(axis, piece.extent)?;
        outputs.push(validate::output(whole.dtype(), shape, layout)?.with_lod(lod_of(at))?);
    }
    let element_bytes = whole.dtype().bytes();
    let splice = Splice {
        direction: Direction::Split,
        element_bytes,
        axis,
        whole: whole.shape().clone(),
        layout,
        pieces,
    };
    Outline::of_splice(splice, outputs)
}
