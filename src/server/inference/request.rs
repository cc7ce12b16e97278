//! Turns a `ModelInferRequest` into the engine's form.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    datatypes,
    models::Model,
    parameters::{self, DEVICE, TABLE_SUFFIX},
};
use crate::{
    catalog::Snapshot,
    engine::{DeviceKind, Draft, Engine, Wanted},
    error::{Error, Result, ensure, error, quoted},
    limits::MAX_OUTPUTS,
    memory::SharedRange,
    op::{Op, Param, Signature},
    server::wire::inference::{
        InferParameter, ModelInferRequest, infer_parameter::ParameterChoice,
        model_infer_request::InferInputTensor,
    },
    tensor::{Dtype, Input, Layout, Lod, NamedRange, Payload, Shape, Spec, companions, convert},
};

pub const VALUES_SUFFIX: &str = "__values";
/// What one value of a LoD or a list takes on its way to the op.
const BYTES_PER_VALUE: u64 = 64;

type Parameters = BTreeMap<String, InferParameter>;

pub fn draft(
    engine: &Engine,
    catalog: &Snapshot,
    model: &Model,
    request: ModelInferRequest,
) -> Result<Draft> {
    let ModelInferRequest { parameters, inputs, outputs, raw_input_contents, .. } = request;
    let mut inputs = decode_inputs(inputs, raw_input_contents)?;
    let (mut params, mut device) = (Vec::new(), None);
    for (name, value) in parameters {
        match (name.strip_suffix(TABLE_SUFFIX), value.parameter_choice) {
            _ if !parameters::is_ours(&name, model.parameters())? => {}
            (Some(input), Some(ParameterChoice::StringParam(table))) => {
                inputs.push(Input { name: input.to_owned(), ..Input::bare(Payload::Table(table)) });
            }
            (_, choice) if name == DEVICE => device = decode_device(choice)?,
            // A dtype may be spelt as this protocol spells a datatype.
            (_, Some(ParameterChoice::StringParam(text))) if name == "dtype" => {
                let text = datatypes::dtype(&text).map_or(text, |dtype| dtype.name().to_owned());
                params.push((name, Param::Text(text)));
            }
            (_, choice) => params.push((name, param(choice)?)),
        }
    }
    let is_list = |input: &Input| is_list(model, &input.name);
    let dtype = inputs.iter().find(|input| input.name == "x0").and_then(|x0| match &x0.payload {
        Payload::Table(name) => Some(catalog.table(name).ok()?.spec.dtype()),
        _ => x0.dtype,
    });
    // A recipe may give an input of its own a name like a LoD's.
    let mut look_alikes: Vec<Input> = inputs
        .extract_if(.., |input| {
            companions::is_companion(&input.name) && model.declares(&input.name)
        })
        .collect();
    for input in
        inputs.iter_mut().filter(|input| companions::is_companion(&input.name) || is_list(input))
    {
        fetch(engine, input).map_err(|cause| named(cause, &input.name))?;
    }
    let mut lods = companions::take_lods(&mut inputs)?;
    let work = match model {
        Model::Op(signature) => {
            for list in inputs.extract_if(.., |input| is_list(input)) {
                params.push((
                    list.name.clone(),
                    list_param(&list, dtype).map_err(|cause| named(cause, &list.name))?,
                ));
            }
            inputs.sort_by_key(|input| numbered(&input.name, "x"));
            let in_order =
                inputs.iter().enumerate().all(|(at, input)| numbered(&input.name, "x") == Some(at));
            ensure!(
                in_order,
                BadRequest,
                "an op's inputs must be named x0, x1 and so on, each once"
            );
            Wanted::Op(op(signature, params, &mut lods)?)
        }
        Model::Recipe(runnable) => match params.first() {
            Some((name, _)) => {
                return Err(error!(BadRequest, "a recipe has no parameter {}", quoted(name)));
            }
            // A model's is the name of the very version that was found.
            None => Wanted::Recipe(runnable.recipe.program.recipe.clone().unwrap_or_default()),
        },
    };
    inputs.append(&mut look_alikes);
    companions::attach(&mut inputs, lods)?;

    let mut output_regions = Vec::new();
    for output in outputs.iter().filter(|output| !companions::is_companion(&output.name)) {
        let Some(range) = shared_range(&output.parameters)? else { continue };
        let position = |wanted: &str| match model {
            Model::Op(_) => numbered(wanted, "y").filter(|&at| at < MAX_OUTPUTS),
            Model::Recipe(runnable) => {
                runnable.recipe.program.output_names.iter().position(|name| name == wanted)
            }
        };
        let at = position(&output.name)
            .or_else(|| position(output.name.strip_suffix(VALUES_SUFFIX)?))
            .ok_or_else(|| error!(BadRequest, "{} is not an output", quoted(&output.name)))?;
        output_regions.resize(output_regions.len().max(at + 1), None);
        output_regions[at] = Some(range);
    }
    Ok(Draft { work, inputs, device, output_regions })
}

/// Merlin sends a ragged tensor as `NAME__values` beside `NAME__offsets`. Here the first is `NAME`.
pub fn drop_values_suffixes(model: &Model, request: &mut ModelInferRequest) {
    for InferInputTensor { name, .. } in &mut request.inputs {
        if name.ends_with(VALUES_SUFFIX) && !model.declares(name) {
            name.truncate(name.len() - VALUES_SUFFIX.len());
        }
    }
}

fn named(cause: Error, input: &str) -> Error {
    cause.within(format_args!("input {}", quoted(input)))
}

/// The 3 of `x3`.
fn numbered(name: &str, prefix: &str) -> Option<usize> {
    name.strip_prefix(prefix)?.parse().ok()
}

fn decode_inputs(inputs: Vec<InferInputTensor>, raw: Vec<Bytes>) -> Result<Vec<Input>> {
    let (is_raw, mut raw) = (!raw.is_empty(), raw.into_iter());
    let mut decode =
        |InferInputTensor { name, datatype, shape, parameters, contents }: &InferInputTensor| {
            let dtype = datatypes::dtype(datatype)?;
            let typed = contents
                .as_ref()
                .map(|contents| datatypes::pack(contents, dtype))
                .transpose()?
                .unwrap_or_default();
            let payload =
                match shared_range(parameters)? {
                    None if !is_raw => Payload::Data(typed),
                    _ if !typed.is_empty() => {
                        return Err(error!(
                            BadRequest,
                            "it has contents, but its bytes also come another way"
                        ));
                    }
                    Some(range) => Payload::Shared(Box::new(range)),
                    None => Payload::Data(raw.next().ok_or_else(|| {
                        error!(BadRequest, "raw_input_contents has no entry for it")
                    })?),
                };
            Ok(Input {
                name: name.clone(),
                dtype: Some(dtype),
                shape: Shape::from_signed(shape)?,
                ..Input::bare(payload)
            })
        };
    let decoded =
        inputs.iter().map(|input| decode(input).map_err(|cause| named(cause, &input.name)));
    let decoded = decoded.collect::<Result<_>>()?;
    ensure!(
        raw.next().is_none(),
        BadRequest,
        "raw_input_contents has more entries than there are inputs for it"
    );
    Ok(decoded)
}

pub fn find_range(engine: &Engine, parameters: &Parameters) -> Result<Option<SharedRange>> {
    let Some(range) = shared_range(parameters)? else { return Ok(None) };
    engine.regions()?.range(&range.region, range.offset, range.size).map(Some)
}

fn shared_range(parameters: &Parameters) -> Result<Option<NamedRange>> {
    parameters.keys().try_for_each(|name| parameters::check_of_tensor(name))?;
    let choice =
        |name: &str| parameters.get(name).and_then(|value| value.parameter_choice.as_ref());
    let count = |name: &str| match choice(name) {
        None => Ok(0),
        Some(&ParameterChoice::Int64Param(value @ 0..)) => Ok(value as u64),
        Some(&ParameterChoice::Uint64Param(value)) => Ok(value),
        Some(_) => Err(error!(BadRequest, "{name} must be an integer that is not negative")),
    };
    ensure!(
        choice("classification").is_none(),
        Unsupported,
        "this server has no classification extension"
    );
    match choice("shared_memory_region") {
        None => Ok(None),
        Some(ParameterChoice::StringParam(region)) => {
            let (offset, size) =
                (count("shared_memory_offset")?, count("shared_memory_byte_size")?);
            Ok(Some(NamedRange { region: region.clone(), offset, size }))
        }
        Some(_) => Err(error!(BadRequest, "shared_memory_region must be a string")),
    }
}

fn decode_device(choice: Option<ParameterChoice>) -> Result<Option<DeviceKind>> {
    match choice {
        Some(ParameterChoice::StringParam(name)) if name == "cpu" => Ok(Some(DeviceKind::Cpu)),
        Some(ParameterChoice::StringParam(name)) if name == "cuda" => Ok(Some(DeviceKind::Cuda)),
        _ => Err(error!(BadRequest, "the parameter device must be \"cpu\" or \"cuda\"")),
    }
}

fn param(choice: Option<ParameterChoice>) -> Result<Param> {
    Ok(match choice.ok_or_else(|| error!(BadRequest, "a parameter has no value"))? {
        ParameterChoice::BoolParam(value) => Param::Bool(value),
        ParameterChoice::Int64Param(value) => Param::Integer(value),
        ParameterChoice::Uint64Param(value) => {
            value.try_into().map_or(Param::Float(value as f64), Param::Integer)
        }
        ParameterChoice::DoubleParam(value) => Param::Float(value),
        ParameterChoice::StringParam(text) => Param::Text(text),
    })
}

/// What the inputs that become LoDs and parameters will take. It goes by their shapes, which
/// their bytes must match before they are read.
pub fn list_bytes(model: &Model, request: &ModelInferRequest) -> u64 {
    let values = |input: &InferInputTensor| {
        input.shape.iter().fold(1u64, |count, &dim| count.saturating_mul(dim as u64))
    };
    lists(model, request)
        .fold(0, |sum, input| sum.saturating_add(values(input).saturating_mul(BYTES_PER_VALUE)))
}

/// Whether [`draft`] will wait for a GPU. An input's mistakes are reported where it is decoded.
pub fn has_lists_on_gpu(engine: &Engine, model: &Model, request: &ModelInferRequest) -> bool {
    let mut ranges =
        lists(model, request).filter_map(|it| find_range(engine, &it.parameters).ok()?);
    ranges.any(|range| range.gpu().is_some())
}

fn lists<'a>(
    model: &'a Model,
    request: &'a ModelInferRequest,
) -> impl Iterator<Item = &'a InferInputTensor> {
    (request.inputs.iter())
        .filter(|input| companions::is_companion(&input.name) || is_list(model, &input.name))
}

fn is_list(model: &Model, name: &str) -> bool {
    matches!(model, Model::Op(_)) && numbered(name, "x").is_none()
}

/// Checks an input whose values become a LoD or a parameter, and copies them if they are shared.
fn fetch(engine: &Engine, input: &mut Input) -> Result<()> {
    let bytes = match &input.payload {
        Payload::Data(data) => data.len() as u64,
        Payload::Shared(range) => range.size,
        Payload::Values(_) | Payload::Chunked | Payload::Table(_) => return Ok(()),
    };
    Spec::new(input.dtype.unwrap_or(Dtype::Int64), input.shape.clone(), Layout::RowMajor)?
        .check_data(bytes)?;
    let is_lod =
        companions::is_companion(&input.name) || matches!(&*input.name, "offsets" | "lengths");
    let rows = input.shape.first().copied().unwrap_or(1);
    ensure!(
        is_lod || rows <= MAX_OUTPUTS as u64,
        BadRequest,
        "it has {rows} entries, over the limit of {MAX_OUTPUTS}"
    );
    if let Payload::Shared(range) = &input.payload {
        let range = engine.regions()?.range(&range.region, range.offset, range.size)?;
        let mut copy = vec![0; range.size() as usize];
        range.read(&mut copy)?;
        input.payload = Payload::Data(copy.into());
    }
    Ok(())
}

/// `dtype` is the first input's.
fn list_param(input: &Input, dtype: Option<Dtype>) -> Result<Param> {
    let list = |values: &[i64]| Param::List(values.iter().copied().map(Param::Integer).collect());
    if let ("pad_value", Payload::Data(element)) = (&*input.name, &input.payload) {
        ensure!(
            input.dtype == dtype && element.len() <= 16,
            DtypeMismatch,
            "it must be one element of x0's datatype"
        );
        return Ok(Param::List(element.iter().map(|&byte| Param::Integer(byte.into())).collect()));
    }
    if let (Some(dtype), Payload::Data(data), [] | [_]) =
        (input.dtype.filter(|it| it.is_float()), &input.payload, &input.shape[..])
    {
        let mut values = vec![0f64; data.len() / dtype.bytes() as usize];
        convert(dtype, data, Dtype::Float64, bytemuck::cast_slice_mut(&mut values));
        return Ok(Param::List(values.into_iter().map(Param::Float).collect()));
    }
    let values = companions::integers(input)
        .map_err(|cause| cause.within("it is not named x0, x1 and so on, and so is a list"))?;
    match input.shape[..] {
        [] | [_] => Ok(list(&values)),
        [_, columns @ 1..=9] => {
            Ok(Param::List(values.chunks(columns as usize).map(list).collect()))
        }
        _ => Err(error!(BadTensor, "a list has rank 1, or a row for each shape")),
    }
}

/// Takes the LoDs that belong to the op's parameters, such as `lod` and `like0`.
fn op(
    signature: &Signature,
    params: Vec<(String, Param)>,
    lods: &mut BTreeMap<String, Lod>,
) -> Result<Op> {
    let op = signature.build(params, lods).map_err(|error| error.1)?;
    let reorders =
        matches!(&op, Op::Concat(op) if op.output_layout.is_some_and(|it| it != Layout::RowMajor));
    ensure!(!reorders, Unsupported, "this protocol carries row-major tensors only");
    Ok(op)
}
