//! The ops. Each is pure, and takes a request to a plan in three steps:
//!
//! 1. [`Op::check`] validates and infers the outputs. It builds nothing large, so a request that
//!    would swell is refused by the budget before it has cost anything.
//! 2. [`Key::lower`] gives the moves, on a cache miss. It sees the key alone, so a cached
//!    primitive cannot depend on something that the key leaves out.
//! 3. [`Op::bind`] builds this call's row maps and LoDs, checking every index.
//!
//! A [`Program`] takes each of its steps through the first and the last, and fuses their maps.

mod batch;
mod concat;
mod geometry;
mod integers;
mod key;
mod pad_value;
mod params;
mod program;
mod rows;
mod sequence;
mod splice;
mod split;
mod stage;
mod validate;

use bytes::Bytes;
pub use key::Key;
pub use pad_value::PadValue;
pub use params::{Param, ParamError};
pub use program::{Evaluation, NamedStep, Place, Program, Progress};
pub use rows::bind_gather;
use smallvec::{SmallVec, smallvec};
pub use split::{Like, Pieces};
pub use stage::{Basis, Meter, Pause, Stage};

use self::key::Form;
use crate::{
    error::{Result, ensure},
    limits::MAX_INPUTS,
    metrics::OpLabel,
    plan::{RowMap, RowMaps},
    tensor::{Layout, Lod, Spec, Tensor},
};

#[derive(Clone, Debug)]
pub enum Op {
    Concat { axis: i64, output_layout: Option<Layout> },
    Split { axis: i64, pieces: Pieces, skip: Vec<i64> },
    ConcatGrad { axis: i64, like: Vec<Like>, skip: Vec<i64> },
    Stack { axis: i64 },
    GatherRows { missing: Missing },
    ScatterRows { rows: i64 },
    RepeatRows,
    SequenceToBatch { reverse: bool },
    BatchToSequence { reverse: bool, lod: Lod },
    SequenceConcat,
    SequencePad { length: Option<i64>, pad_value: PadValue, truncate: Truncate },
    SequenceUnpad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Refuse,
    Zero,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truncate {
    Refuse,
    KeepFirst,
    KeepLast,
}

pub type Specs = SmallVec<[Spec; 1]>;

/// What a valid request will give, and what binding it will allocate.
pub struct Outline {
    pub key: Key,
    /// Without the LoDs that binding has yet to build.
    pub outputs: Specs,
    /// An upper bound on the bytes of row tables and scratch.
    pub table_bytes: u64,
    /// The offsets in the LoDs that binding will build.
    pub new_offsets: u64,
    /// Row maps that cost too little to be left to binding.
    maps: RowMaps,
}

#[derive(Default)]
pub struct Binding {
    pub maps: RowMaps,
    /// The values of the last outputs, which are computed rather than moved.
    pub computed: Vec<Bytes>,
    /// The ids that were not found, and got the fill.
    pub missing_ids: u64,
}

impl Outline {
    /// What [`Op::bind`] allocates at most.
    pub fn binding_bytes(&self) -> u64 {
        self.table_bytes.saturating_add(8 * self.new_offsets)
    }
}

/// What one family's `check` returns; [`Op::check`] completes the key.
struct Inferred {
    form: Form,
    outputs: Specs,
    table_bytes: u64,
    new_offsets: u64,
    maps: RowMaps,
}

impl Inferred {
    fn new(form: Form, outputs: Specs) -> Self {
        Self { form, outputs, table_bytes: 0, new_offsets: 0, maps: RowMaps::new() }
    }
}

impl From<RowMap> for Binding {
    fn from(map: RowMap) -> Self {
        Self { maps: smallvec![map], ..Self::default() }
    }
}

impl Op {
    pub fn label(&self) -> OpLabel {
        match self {
            Self::Concat { .. } => OpLabel::Concat,
            Self::Split { .. } => OpLabel::Split,
            Self::ConcatGrad { .. } => OpLabel::ConcatGrad,
            Self::Stack { .. } => OpLabel::Stack,
            Self::GatherRows { .. } => OpLabel::GatherRows,
            Self::ScatterRows { .. } => OpLabel::ScatterRows,
            Self::RepeatRows => OpLabel::RepeatRows,
            Self::SequenceToBatch { .. } => OpLabel::SequenceToBatch,
            Self::BatchToSequence { .. } => OpLabel::BatchToSequence,
            Self::SequenceConcat => OpLabel::SequenceConcat,
            Self::SequencePad { .. } => OpLabel::SequencePad,
            Self::SequenceUnpad => OpLabel::SequenceUnpad,
        }
    }

    /// The input whose values decide the output's size. [`Op::check`] reads no other's bytes, so
    /// it can run while they are still arriving.
    pub fn sizing_input(&self) -> Option<usize> {
        matches!(self, Self::RepeatRows | Self::SequenceUnpad).then_some(1)
    }

    /// The input whose values are read, as indices, counts or lengths.
    pub fn integer_input(&self) -> Option<usize> {
        let indexed = matches!(self, Self::GatherRows { .. } | Self::ScatterRows { .. });
        self.sizing_input().or(indexed.then_some(1))
    }

    pub fn check(&self, inputs: &[Tensor]) -> Result<Outline> {
        let op = self.label();
        let Inferred { form, outputs, table_bytes, new_offsets, maps } =
            self.infer(inputs).map_err(|error| error.within(op.name()))?;
        let key = Key { op, element_bytes: inputs[0].spec.dtype().bytes(), form };
        Ok(Outline { key, outputs, table_bytes, new_offsets, maps })
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Inferred> {
        let count = inputs.len();
        ensure!(count > 0, BadRequest, "no inputs came");
        ensure!(
            count <= MAX_INPUTS,
            BadRequest,
            "{count} inputs are over the limit of {MAX_INPUTS}"
        );
        if !matches!(self, Self::Concat { .. } | Self::Split { .. } | Self::ConcatGrad { .. }) {
            validate::row_major(inputs)?;
        }
        match self {
            Self::Concat { axis, output_layout } => concat::check(inputs, *axis, *output_layout),
            Self::Stack { axis } => concat::check_stack(inputs, *axis),
            Self::Split { axis, pieces, skip } => split::check(inputs, *axis, pieces, skip),
            Self::ConcatGrad { axis, like, skip } => split::check_grad(inputs, *axis, like, skip),
            Self::GatherRows { .. } => rows::check_gather(inputs),
            Self::ScatterRows { rows } => rows::check_scatter(inputs, *rows),
            Self::RepeatRows => rows::check_repeat(inputs),
            Self::SequenceToBatch { .. } => batch::check_to_batch(inputs),
            Self::BatchToSequence { lod, .. } => batch::check_to_sequence(inputs, lod),
            Self::SequenceConcat => sequence::check_concat(inputs),
            Self::SequencePad { length, pad_value, truncate } => {
                sequence::check_pad(inputs, *length, pad_value, *truncate)
            }
            Self::SequenceUnpad => sequence::check_unpad(inputs),
        }
    }

    /// Takes the inputs that were checked, now with all their bytes, and completes the outputs.
    pub fn bind(&self, inputs: &[Tensor], outline: &mut Outline) -> Result<Binding> {
        let outputs = &mut outline.outputs;
        match self {
            Self::Concat { .. }
            | Self::Stack { .. }
            | Self::Split { .. }
            | Self::ConcatGrad { .. } => {
                if outline.new_offsets > 0 {
                    concat::append_lods(inputs, &mut outputs[0])?;
                }
                Ok(Binding { maps: std::mem::take(&mut outline.maps), ..Binding::default() })
            }
            Self::GatherRows { missing } => bind_gather(&inputs[0], &inputs[1], *missing),
            Self::ScatterRows { .. } => rows::bind_scatter(inputs, &outputs[0]),
            Self::RepeatRows => rows::bind_repeat(inputs, &mut outputs[0]),
            Self::SequenceToBatch { reverse } => Ok(batch::bind_to_batch(inputs, *reverse)),
            Self::BatchToSequence { reverse, .. } => {
                Ok(batch::bind_to_sequence(&outputs[0], *reverse))
            }
            Self::SequenceConcat => sequence::bind_concat(inputs, &mut outputs[0]),
            Self::SequencePad { truncate, .. } => {
                Ok(sequence::bind_pad(inputs, &outputs[0], *truncate))
            }
            Self::SequenceUnpad => sequence::bind_unpad(inputs, &mut outputs[0]),
        }
        .map_err(|error| error.within(self.label().name()))
    }
}
