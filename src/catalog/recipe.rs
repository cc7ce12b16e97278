//! A named program with declared inputs, and the fitting of a caller's inputs to it.

use std::{fmt, sync::Arc};

use crate::{
    error::{Result, ensure, error, quoted},
    op::Program,
    tensor::{Dtype, Input, Layout, Payload, Shape, Spec},
};

pub struct Recipe {
    pub program: Arc<Program>,
    /// In the order of the program's inputs.
    pub inputs: Vec<(String, Origin)>,
    /// How many dims have names.
    pub(super) named_dims: usize,
    /// The lines that its inputs and its steps start on.
    pub(super) input_lines: Vec<usize>,
    pub(super) step_lines: Vec<usize>,
}

pub enum Origin {
    Caller(Declared),
    Table(String),
    /// An int64 vector.
    Values(Vec<Dim>),
}

pub struct Declared {
    pub dtype: Dtype,
    pub dims: Vec<Dim>,
    pub layout: Layout,
    pub lod_levels: usize,
}

#[derive(Clone)]
pub enum Dim {
    Fixed(i64),
    Any,
    /// Equal wherever the name is used. The number tells the names apart.
    Named(usize, String),
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Any => f.write_str("any"),
            Self::Named(_, name) => f.write_str(name),
        }
    }
}

/// The size of each named dim, once an input has shown it.
type Sizes = [Option<u64>];

impl Dim {
    fn size(&self, named: &Sizes) -> Option<u64> {
        match self {
            Self::Fixed(size) => Some(*size as u64),
            Self::Any => None,
            Self::Named(number, _) => named[*number],
        }
    }
}

impl Recipe {
    /// The inputs that a caller sends, in order.
    pub fn declared(&self) -> impl Iterator<Item = (&str, &Declared)> {
        self.inputs.iter().filter_map(|(name, origin)| match origin {
            Origin::Caller(declared) => Some((name.as_str(), declared)),
            _ => None,
        })
    }

    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().filter_map(|(_, origin)| {
            if let Origin::Table(name) = origin { Some(&**name) } else { None }
        })
    }

    /// Checks and completes the caller's inputs, and appends the recipe's own. Returns the position
    /// of each of the program's inputs.
    pub fn fit(&self, inputs: &mut Vec<Input>) -> Result<Vec<usize>> {
        let positions = self.positions(inputs)?;
        let mut named = vec![None; self.named_dims];
        let mut order: Vec<_> = self.declared().zip(&positions).collect();
        // Those whose shapes are easiest to know go first, and show the named dims to the rest.
        order.sort_by_key(|&((_, declared), &at)| match inputs[at].shape.is_empty() {
            true => declared.dims.iter().filter(|dim| !matches!(dim, Dim::Fixed(_))).count(),
            false => 0,
        });
        for ((name, declared), &at) in order {
            let fitted = declared.fit(&mut inputs[at], &mut named);
            fitted.map_err(|cause| cause.within(format_args!("input {}", quoted(name))))?;
        }
        let mut callers = positions.into_iter();
        let position = |(name, origin): &(String, Origin)| {
            let input = match origin {
                Origin::Caller(_) => return Ok(callers.next().unwrap_or_default()),
                Origin::Table(table) => Input::bare(Payload::Table(table.clone())),
                Origin::Values(values) => {
                    let word = |value: &Dim| value.size(&named).unwrap_or_default().to_le_bytes();
                    let data = Payload::Data(values.iter().flat_map(word).collect());
                    let shape = Shape::joined(&[&[values.len() as u64]])?;
                    Input { dtype: Some(Dtype::Int64), shape, ..Input::bare(data) }
                }
            };
            inputs.push(Input { name: name.clone(), ..input });
            Ok(inputs.len() - 1)
        };
        self.inputs.iter().map(position).collect()
    }

    /// Where each declared input is: by name, or in order if none has a name.
    fn positions(&self, inputs: &[Input]) -> Result<Vec<usize>> {
        let takes = || self.declared().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
        let count = self.declared().count();
        if inputs.iter().all(|input| input.name.is_empty()) {
            ensure!(
                inputs.len() == count,
                BadRequest,
                "it takes {count} inputs ({}), but {} came",
                takes(),
                inputs.len()
            );
            return Ok((0..count).collect());
        }
        let mut positions = vec![None; count];
        for (at, input) in inputs.iter().enumerate() {
            let name = || quoted(&input.name);
            let found = self.declared().position(|(declared, _)| declared == input.name);
            let found = found.ok_or_else(|| {
                error!(BadRequest, "it has no input {}; it takes {}", name(), takes())
            })?;
            ensure!(
                positions[found].replace(at).is_none(),
                BadRequest,
                "input {} came twice",
                name()
            );
        }
        let given = |((name, _), at): ((&str, _), Option<usize>)| {
            at.ok_or_else(|| {
                error!(BadRequest, "input {} is missing; it takes {}", quoted(name), takes())
            })
        };
        self.declared().zip(positions).map(given).collect()
    }
}

impl Declared {
    /// With -1 for a dim that is open.
    pub fn signed_dims(&self) -> Vec<i64> {
        self.dims.iter().map(|dim| if let Dim::Fixed(size) = dim { *size } else { -1 }).collect()
    }

    fn fit(&self, input: &mut Input, named: &mut Sizes) -> Result<()> {
        let Self { dtype, dims, layout, lod_levels } = self;
        let given = *input.dtype.get_or_insert(*dtype);
        ensure!(given == *dtype, DtypeMismatch, "it is {given}, but the recipe declares {dtype}");
        let given = input.layout;
        ensure!(given == *layout, BadTensor, "it is {given}, but the recipe declares {layout}");
        let depth = input.lod.depth();
        ensure!(
            depth == *lod_levels,
            BadLod,
            "it has {depth} LoD levels, but the recipe declares {lod_levels}"
        );
        if input.shape.is_empty() {
            input.shape = self.infer_shape(&input.payload, named)?;
        }
        let shape = &input.shape;
        let mismatch = |why: &str| {
            error!(ShapeMismatch, "it has shape {shape}, but the recipe declares {dims:?}{why}")
        };
        if shape.len() != dims.len() {
            return Err(mismatch(""));
        }
        for (dim, &size) in dims.iter().zip(shape.iter()) {
            match (dim, dim.size(named)) {
                (Dim::Named(number, _), None) => named[*number] = Some(size),
                (Dim::Named(_, name), Some(known)) if known != size => {
                    return Err(mismatch(&format!(", and {name} is {known} elsewhere")));
                }
                (_, Some(known)) if known != size => return Err(mismatch("")),
                _ => {}
            }
        }
        Ok(())
    }

    /// One open dim follows from the number of bytes.
    fn infer_shape(&self, payload: &Payload, named: &Sizes) -> Result<Shape> {
        let dims = &self.dims;
        let with = |open: u64| {
            let sizes: Vec<u64> = dims.iter().map(|dim| dim.size(named).unwrap_or(open)).collect();
            Shape::joined(&[&sizes])
        };
        let unit = Spec::new(self.dtype, with(1)?, self.layout)?.bytes();
        let bytes = match payload {
            Payload::Data(data) => Some(data.len() as u64),
            Payload::Shared(range) => Some(range.size),
            Payload::Chunked | Payload::Table(_) => None,
        };
        let padded = self.layout.block() > 1 && dims[1].size(named).is_none();
        match (dims.iter().filter(|dim| dim.size(named).is_none()).count(), bytes) {
            (0, _) => with(0),
            (1, Some(bytes)) if unit > 0 && !padded => {
                ensure!(
                    bytes % unit == 0,
                    BadTensor,
                    "{bytes} bytes do not make {} {dims:?}",
                    self.dtype
                );
                with(bytes / unit)
            }
            _ => Err(error!(BadTensor, "it needs a shape, since its bytes do not settle {dims:?}")),
        }
    }
}
