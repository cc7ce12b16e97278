//! Turns a decoded `RunRequest` into the engine's checked types.

use bytes::Bytes;

use super::proto::{self, op::Kind, run_request::Work, tensor::Payload};
use crate::{
    engine::{DeviceKind, Request},
    error::{Error, Result, ensure, error, quoted},
    metrics::OpLabel,
    op::{Like, Missing, Op, Pieces, Truncate},
    tensor::{Dtype, Layout, Level, Lod, Shape, Spec, Tensor},
};

pub struct Decoded {
    /// A chunked input's data is empty until its chunks have come.
    pub request: Request,
    /// The positions of the inputs marked `chunked`.
    pub chunked: Vec<usize>,
}

pub fn label(request: &proto::RunRequest) -> OpLabel {
    match &request.work {
        Some(Work::Op(proto::Op { kind: Some(kind) })) => match kind {
            Kind::Concat(_) => OpLabel::Concat,
            Kind::Split(_) => OpLabel::Split,
            Kind::ConcatGrad(_) => OpLabel::ConcatGrad,
            Kind::Stack(_) => OpLabel::Stack,
            Kind::GatherRows(_) => OpLabel::GatherRows,
            Kind::ScatterRows(_) => OpLabel::ScatterRows,
            Kind::RepeatRows(_) => OpLabel::RepeatRows,
            Kind::SequenceToBatch(_) => OpLabel::SequenceToBatch,
            Kind::BatchToSequence(_) => OpLabel::BatchToSequence,
            Kind::SequenceConcat(_) => OpLabel::SequenceConcat,
            Kind::SequencePad(_) => OpLabel::SequencePad,
            Kind::SequenceUnpad(_) => OpLabel::SequenceUnpad,
        },
        Some(Work::Program(_)) => OpLabel::Program,
        Some(Work::Recipe(_)) => OpLabel::Recipe,
        _ => OpLabel::Unknown,
    }
}

pub fn no_shared_memory() -> Error {
    error!(Unsupported, "this server has no shared memory")
}

pub fn request(message: proto::RunRequest) -> Result<Decoded> {
    let name = label(&message).name();
    let kind = match message.work {
        Some(Work::Op(proto::Op { kind: Some(kind) })) => kind,
        Some(Work::Program(_)) => {
            return Err(error!(Unsupported, "this server runs one op a request, not programs"));
        }
        Some(Work::Recipe(recipe)) => {
            return Err(error!(NotFound, "there is no recipe {}", quoted(&recipe)));
        }
        _ => return Err(error!(BadRequest, "the request names no op that this server knows")),
    };
    let device = match known(message.device, "device")? {
        proto::Device::Unspecified => None,
        proto::Device::Cpu => Some(DeviceKind::Cpu),
        proto::Device::Cuda => Some(DeviceKind::Cuda),
    };
    if message.output_regions.iter().any(|region| *region != proto::SharedMemory::default()) {
        return Err(no_shared_memory().within("output_regions"));
    }
    let op = op(kind).map_err(|cause| cause.within(name))?;
    let mut chunked = Vec::new();
    let mut inputs = Vec::with_capacity(message.inputs.len());
    for (at, input) in message.inputs.into_iter().enumerate() {
        if input.payload == Some(Payload::Chunked(true)) {
            chunked.push(at);
        }
        inputs
            .push(tensor(input).map_err(|cause| cause.within(format_args!("{name}: input {at}")))?);
    }
    Ok(Decoded { request: Request { op, inputs, device }, chunked })
}

fn known<E: TryFrom<i32>>(number: i32, field: &str) -> Result<E> {
    E::try_from(number)
        .map_err(|_| error!(BadRequest, "{field} is {number}, which this server does not know"))
}

fn op(kind: Kind) -> Result<Op> {
    Ok(match kind {
        Kind::Concat(op) => {
            Op::Concat { axis: op.axis, output_layout: layout(op.output_layout, "output_layout")? }
        }
        Kind::Split(op) => {
            ensure!(
                op.parts == 0 || op.sections.is_empty(),
                BadRequest,
                "give parts or sections, but both came"
            );
            let pieces = if op.sections.is_empty() {
                Pieces::Parts(op.parts)
            } else {
                Pieces::Sections(op.sections)
            };
            Op::Split { axis: op.axis, pieces, skip: op.skip }
        }
        Kind::ConcatGrad(op) => {
            let each = |(at, piece)| {
                like(piece).map_err(|cause: Error| cause.within(format_args!("like {at}")))
            };
            Op::ConcatGrad {
                axis: op.axis,
                like: op.like.into_iter().enumerate().map(each).collect::<Result<_>>()?,
                skip: op.skip,
            }
        }
        Kind::Stack(op) => Op::Stack { axis: op.axis },
        Kind::GatherRows(op) => Op::GatherRows {
            missing: match known(op.missing, "missing")? {
                proto::Missing::Unspecified => Missing::Refuse,
                proto::Missing::Zero => Missing::Zero,
            },
        },
        Kind::ScatterRows(op) => Op::ScatterRows { rows: op.rows },
        Kind::RepeatRows(_) => Op::RepeatRows,
        Kind::SequenceToBatch(op) => Op::SequenceToBatch { reverse: op.reverse },
        Kind::BatchToSequence(op) => Op::BatchToSequence {
            reverse: op.reverse,
            lod: lod(op.lod).map_err(|cause| cause.within("the lod parameter"))?,
        },
        Kind::SequenceConcat(_) => Op::SequenceConcat,
        Kind::SequencePad(op) => Op::SequencePad {
            length: op.length,
            pad_value: op.pad_value,
            truncate: match known(op.truncate, "truncate")? {
                proto::Truncate::Unspecified => Truncate::Refuse,
                proto::Truncate::KeepFirst => Truncate::KeepFirst,
                proto::Truncate::KeepLast => Truncate::KeepLast,
            },
        },
        Kind::SequenceUnpad(_) => Op::SequenceUnpad,
    })
}

fn like(piece: proto::Like) -> Result<Like> {
    Ok(Like { shape: Shape::from_signed(&piece.shape)?, lod: lod(piece.lod)? })
}

fn layout(number: i32, field: &str) -> Result<Option<Layout>> {
    Ok(match known(number, field)? {
        proto::Layout::Unspecified => None,
        proto::Layout::RowMajor => Some(Layout::RowMajor),
        proto::Layout::Nhwc => Some(Layout::Nhwc),
        proto::Layout::Nchw8c => Some(Layout::Nchw8c),
        proto::Layout::Nchw16c => Some(Layout::Nchw16c),
    })
}

fn lod(levels: Vec<proto::LodLevel>) -> Result<Lod> {
    if levels.is_empty() {
        return Ok(Lod::NONE);
    }
    let level = |(at, level): (usize, proto::LodLevel)| {
        match (level.offsets.is_empty(), level.lengths.is_empty()) {
            (_, true) => Level::from_offsets(level.offsets),
            (true, false) => Level::from_lengths(level.lengths.into_iter()),
            (false, false) => Err(error!(BadLod, "give offsets or lengths, but both came")),
        }
        .map_err(|cause| cause.within(format_args!("LoD level {at}")))
    };
    Lod::new(levels.into_iter().enumerate().map(level).collect::<Result<_>>()?)
}

pub fn tensor(input: proto::Tensor) -> Result<Tensor> {
    let data = match input.payload {
        Some(Payload::Data(data)) => Some(data),
        Some(Payload::Chunked(true)) => None,
        Some(Payload::Chunked(false)) | None => Some(Bytes::new()),
        Some(Payload::Table(table)) => {
            return Err(error!(NotFound, "there is no table {}", quoted(&table)));
        }
        Some(Payload::Shared(_)) => return Err(no_shared_memory()),
    };
    ensure!(input.dtype != 0, BadTensor, "no dtype is given");
    let dtype = Dtype::from_number(input.dtype).ok_or_else(|| {
        error!(BadTensor, "dtype is {}, which this server does not know", input.dtype)
    })?;
    let layout = layout(input.layout, "layout")?.unwrap_or_default();
    let spec =
        Spec::new(dtype, Shape::from_signed(&input.shape)?, layout)?.with_lod(lod(input.lod)?)?;
    if let Some(data) = &data {
        spec.check_data(data.len() as u64)?;
    }
    Ok(Tensor { spec, data: data.unwrap_or_default() })
}
