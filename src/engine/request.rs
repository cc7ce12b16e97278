//! Turns what a caller asked for, in any protocol, into a request: every table, recipe and region
//! is looked up once, here.

use std::{cell::LazyCell, sync::Arc};

use bytes::Bytes;

use super::{DeviceKind, Engine};
use crate::{
    catalog::{Runnable, Snapshot},
    error::{Error, Result, ensure, error, quoted},
    memory::SharedRange,
    metrics::OpLabel,
    op::{NamedStep, Op, Program},
    tensor::{Input, NamedRange, Payload, Spec, Tensor},
};

pub struct Draft {
    pub work: Wanted,
    pub inputs: Vec<Input>,
    pub device: Option<DeviceKind>,
    /// By output position.
    pub output_regions: Vec<Option<NamedRange>>,
}

pub enum Wanted {
    Op(Op),
    Program { steps: Vec<NamedStep>, outputs: Vec<String> },
    Recipe(String),
}

#[derive(Clone, Debug)]
pub enum Work {
    Op(Op),
    /// With the position in the request of each of its inputs.
    Program(Arc<Program>, Vec<usize>),
}

#[derive(Clone)]
pub struct Request {
    pub work: Work,
    /// A chunked input's data is empty until its chunks have come.
    pub inputs: Vec<Tensor>,
    pub device: Option<DeviceKind>,
    pub sharing: Option<Box<Sharing>>,
}

/// A request's ranges of shared memory.
#[derive(Clone, Default)]
pub struct Sharing {
    /// With the position of each.
    pub inputs: Vec<(usize, SharedRange)>,
    /// By position.
    pub outputs: Vec<Option<SharedRange>>,
}

impl Work {
    pub fn label(&self) -> OpLabel {
        match self {
            Self::Op(op) => op.label(),
            Self::Program(program, _) => program.label(),
        }
    }

    /// What its errors start with.
    pub fn title(&self) -> String {
        match self {
            Self::Op(op) => op.label().name().to_owned(),
            Self::Program(program, _) => program.title(),
        }
    }

    /// Its steps' ops. A lone op is step 0.
    pub(super) fn ops(&self) -> impl Iterator<Item = &Op> {
        let (only, steps) = match self {
            Self::Op(op) => (Some(op), &[][..]),
            Self::Program(program, _) => (None, &program.steps[..]),
        };
        only.into_iter().chain(steps.iter().map(|step| &step.op))
    }

    /// The position in the request of one of a step's inputs, unless another step gives it.
    pub(super) fn position(&self, step: usize, input: usize) -> Option<usize> {
        match self {
            Self::Op(_) => Some(input),
            Self::Program(program, positions) => {
                positions.get(*program.steps[step].inputs.get(input)?).copied()
            }
        }
    }

    /// Says which step an error in binding it came from.
    pub(super) fn blame(&self, step: usize, cause: Error) -> Error {
        match self {
            Self::Op(op) => cause.within(op.label().name()),
            Self::Program(program, _) => {
                program.blame(step, cause.within(program.steps[step].op.label().name()))
            }
        }
    }

    /// The positions of the inputs whose values are read, as indices, counts or lengths.
    pub fn integer_inputs(&self) -> Vec<usize> {
        let position = |(step, op): (usize, &Op)| self.position(step, op.integer_input()?);
        self.ops().enumerate().filter_map(position).collect()
    }
}

impl Engine {
    /// Also returns the positions of the inputs that are marked as chunked.
    pub fn resolve(&self, draft: Draft) -> Result<(Request, Vec<usize>)> {
        self.resolve_in(|| self.catalog.snapshot(), draft)
    }

    /// For a draft that was made with a snapshot at hand. A plain op never asks for it.
    pub fn resolve_in(
        &self,
        catalog: impl FnOnce() -> Arc<Snapshot>,
        draft: Draft,
    ) -> Result<(Request, Vec<usize>)> {
        let Draft { work, mut inputs, device, output_regions } = draft;
        let catalog = LazyCell::new(catalog);
        let work = match work {
            Wanted::Op(op) => Work::Op(op),
            Wanted::Program { steps, outputs } => {
                let names = inputs.iter().map(|input| input.name.as_str());
                let program = Program::new(None, names, steps, outputs)
                    .map_err(|(_, cause)| cause.within("program"))?;
                Work::Program(Arc::new(program), (0..inputs.len()).collect())
            }
            Wanted::Recipe(name) => {
                let Runnable { recipe, sizes, .. } = &**catalog.recipe(&name)?;
                let mut fit = || {
                    for input in &mut inputs {
                        if let Payload::Table(name) = &input.payload {
                            let table = catalog.table(name)?;
                            describe_as(input, table)?;
                        }
                    }
                    recipe.fit(sizes, &mut inputs)
                };
                let positions = fit().map_err(|cause| cause.within(recipe.program.title()))?;
                Work::Program(Arc::clone(&recipe.program), positions)
            }
        };

        let (mut chunked, mut sharing) = (Vec::new(), Sharing::default());
        let mut tensors = Vec::with_capacity(inputs.len());
        for (at, mut input) in inputs.into_iter().enumerate() {
            let name = std::mem::take(&mut input.name);
            let tensor = || {
                let (mut table, payload) =
                    (None, std::mem::replace(&mut input.payload, Payload::Chunked));
                let data = match payload {
                    Payload::Data(data) => Some(data),
                    Payload::Chunked => (chunked.push(at), None).1,
                    Payload::Table(name) => {
                        let found = catalog.table(&name)?;
                        describe_as(&mut input, found)?;
                        table = found.table.clone();
                        Some(found.data.clone())
                    }
                    Payload::Shared(range) => {
                        sharing.inputs.push((at, self.range(&range)?));
                        sharing.inputs.last().map(|(_, range)| range.bytes())
                    }
                };
                Ok(Tensor { table, ..complete(input, data)? })
            };
            tensors.push(tensor().map_err(|cause: Error| {
                let named = if name.is_empty() { name } else { format!(" ({})", quoted(&name)) };
                cause.within(format_args!("{}: input {at}{named}", work.title()))
            })?);
        }
        if output_regions.iter().any(Option::is_some) {
            for (at, range) in output_regions.iter().enumerate() {
                let range = range.as_ref().map(|range| self.range(range)).transpose();
                sharing.outputs.push(
                    range.map_err(|cause| cause.within(format_args!("output_regions {at}")))?,
                );
            }
        }
        let sharing = (sharing.inputs.len() + sharing.outputs.len() > 0).then(|| Box::new(sharing));
        Ok((Request { work, inputs: tensors, device, sharing }, chunked))
    }

    pub(super) fn range(
        &self,
        NamedRange { region, offset, size }: &NamedRange,
    ) -> Result<SharedRange> {
        self.regions()?.range(region, *offset, *size)
    }
}

/// Gives an input its table's dtype and shape, which must be what it says, if it says.
fn describe_as(input: &mut Input, Tensor { spec, table, .. }: &Tensor) -> Result<()> {
    let name = || quoted(table.as_ref().map_or("", |table| &table.name));
    let (dtype, shape) = (spec.dtype(), spec.shape());
    let given = *input.dtype.get_or_insert(dtype);
    ensure!(
        given == dtype,
        DtypeMismatch,
        "it is given as {given}, but table {} is {dtype}",
        name()
    );
    ensure!(
        input.shape.is_empty() || input.shape == *shape,
        ShapeMismatch,
        "it is given shape {}, but table {} has {shape}",
        input.shape,
        name()
    );
    input.shape = shape.clone();
    Ok(())
}

#[inline]
fn complete(input: Input, data: Option<Bytes>) -> Result<Tensor> {
    let dtype = input.dtype.ok_or_else(|| error!(BadTensor, "no dtype is given"))?;
    let spec = Spec::new(dtype, input.shape, input.layout)?.with_lod(input.lod)?;
    if let Some(data) = &data {
        spec.check_data(data.len() as u64)?;
    }
    Ok(Tensor::new(spec, data.unwrap_or_default()))
}

impl Sharing {
    /// Cuts each output's range to its size. No output may overlap another, or an input.
    pub(super) fn fit(&mut self, outputs: &[Spec]) -> Result<()> {
        let mut extents = Vec::new();
        for (at, place) in self.outputs.iter_mut().enumerate() {
            let Some(range) = place else { continue };
            let output = outputs.get(at).ok_or_else(|| {
                error!(
                    BadRequest,
                    "output_regions has a range at {at}, but there are {} outputs",
                    outputs.len()
                )
            })?;
            *range = range
                .for_output(output.bytes())
                .map_err(|cause| cause.within(format_args!("output {at}")))?;
            extents.push((range.extent(), ("output", at)));
        }
        extents.extend(self.inputs.iter().map(|(at, range)| (range.extent(), ("input", *at))));
        extents.retain(|((_, bytes), _)| !bytes.is_empty());
        extents.sort_by_key(|((object, bytes), _)| (*object, bytes.start));
        for of_one_object in extents.chunk_by(|a, b| a.0.0 == b.0.0) {
            // How far the inputs and the outputs so far reach, and which reaches there.
            let mut reach = [(0, ("", 0)); 2];
            for ((_, bytes), (kind, at)) in of_one_object {
                let is_output = usize::from(*kind == "output");
                if let Some((_, (other, other_at))) =
                    reach[1 - is_output..].iter().find(|(end, _)| *end > bytes.start)
                {
                    return Err(error!(
                        BadRequest,
                        "{kind} {at} overlaps {other} {other_at} in shared memory"
                    ));
                }
                reach[is_output] = reach[is_output].max((bytes.end, (*kind, *at)));
            }
        }
        Ok(())
    }

    /// Fails if any of the bytes were not really there while the request ran.
    pub(super) fn verify(&self) -> Result<()> {
        let inputs = self.inputs.iter().map(|(_, range)| range);
        inputs.chain(self.outputs.iter().flatten()).try_for_each(SharedRange::verify)
    }
}
