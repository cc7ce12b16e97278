//! Turns the engine's response into a `ModelInferResponse`.

use bytes::Bytes;
use foldhash::HashMap;

use super::{
    datatypes,
    models::VERSION,
    request::{VALUES_SUFFIX, find_range},
};
use crate::{
    engine::{self, Engine, Response},
    error::{Error, Result, ensure, error, quoted},
    memory::SharedRange,
    server::wire::{
        encode::Outbox,
        inference::{
            InferParameter, ModelInferRequest, ModelInferResponse,
            infer_parameter::ParameterChoice, model_infer_response::InferOutputTensor,
        },
    },
    tensor::{Layout, Tensor, companions},
};

const MAX_SHARED_LODS: usize = 64;
/// What a reply repeats outlives its request's share of the budget, and so must be small.
const MAX_NAME_BYTES: usize = 256;

/// What a reply repeats of its request.
#[derive(Default)]
pub struct Asked {
    model_name: String,
    model_version: String,
    id: String,
    /// None means all.
    outputs: Vec<String>,
    /// The places of the LoDs that go to shared memory, which are written here and not by a job.
    shared_lods: Vec<SharedLod>,
}

struct SharedLod {
    name: String,
    range: SharedRange,
    /// The first input within the range, which the LoD must end before.
    input: Option<SharedRange>,
}

type Output = (String, Tensor, Option<SharedRange>);

impl Asked {
    pub fn of(request: &ModelInferRequest) -> Result<Self> {
        let outputs = request.outputs.iter().map(|output| &output.name);
        let short = [&request.model_name, &request.model_version, &request.id]
            .into_iter()
            .chain(outputs.clone())
            .all(|name| name.len() <= MAX_NAME_BYTES);
        ensure!(
            short,
            BadRequest,
            "an id, a version, or a model's or an output's name, has {MAX_NAME_BYTES} bytes at most"
        );
        let (model_name, id) = (request.model_name.clone(), request.id.clone());
        let model_version = request.model_version.clone();
        Ok(Self {
            model_name,
            model_version,
            id,
            outputs: outputs.cloned().collect(),
            shared_lods: Vec::new(),
        })
    }

    /// What the names of its outputs take, here and in the reply.
    pub fn bytes(&self) -> u64 {
        self.outputs.iter().map(|name| 64 + 2 * name.len() as u64).sum()
    }

    /// For a request that has failed, and whose reservation no longer covers them.
    pub fn forget_outputs(&mut self) {
        (self.outputs, self.shared_lods) = Default::default();
    }

    pub fn place_lods(&mut self, engine: &Engine, request: &ModelInferRequest) -> Result<()> {
        let find = |parameters| find_range(engine, parameters);
        for output in request.outputs.iter().filter(|output| companions::is_companion(&output.name))
        {
            let Some(range) = find(&output.parameters)? else { continue };
            ensure!(
                self.shared_lods.len() < MAX_SHARED_LODS,
                BadRequest,
                "over {MAX_SHARED_LODS} LoDs go to shared memory"
            );
            // An input's own mistakes are reported where it is decoded.
            let inputs = request.inputs.iter().filter_map(|input| find(&input.parameters).ok()?);
            let input = inputs
                .filter(|input| input.overlaps(&range))
                .min_by_key(|input| input.extent().1.start);
            self.shared_lods.push(SharedLod { name: output.name.clone(), range, input });
        }
        Ok(())
    }

    async fn write_lods(&self, outputs: &mut [Output]) -> Result<()> {
        for SharedLod { name, range, input } in &self.shared_lods {
            let Some(at) = outputs.iter().position(|output| output.0 == *name) else { continue };
            let named = |cause: Error| cause.within(format_args!("output {}", quoted(name)));
            let range = range.for_output(outputs[at].1.spec.bytes()).map_err(named)?;
            let mut others = outputs.iter().flat_map(|output| &output.2).chain(input);
            if others.any(|other| other.overlaps(&range)) {
                return Err(named(error!(
                    BadRequest,
                    "it overlaps another tensor in shared memory"
                )));
            }
            let offsets = std::mem::take(&mut outputs[at].1.data);
            if range.gpu().is_some() {
                let range = range.clone();
                let write = tokio::task::spawn_blocking(move || range.write(&offsets));
                write.await.map_err(|_| engine::lost())??;
            } else {
                range.write(&offsets)?;
            }
            range.verify()?;
            outputs[at].2 = Some(range);
        }
        Ok(())
    }

    /// A reply with no outputs.
    pub fn head(&self, streamed: bool) -> ModelInferResponse {
        let last =
            streamed.then(|| parameter("triton_final_response", ParameterChoice::BoolParam(true)));
        ModelInferResponse {
            model_name: self.model_name.clone(),
            model_version: self.model_version.clone(),
            id: self.id.clone(),
            parameters: last.into_iter().collect(),
            ..Default::default()
        }
    }

    /// Returns the message and its length.
    pub async fn answer(&self, response: &Response, streamed: bool) -> Result<(Outbox, usize)> {
        let (mut head, mut contents) = (self.head(streamed), Vec::<Bytes>::new());
        head.model_version = response.model.map_or(VERSION.into(), |it| it.version.to_string());
        let update = response.model.map(|it| ParameterChoice::Int64Param(it.update as i64));
        head.parameters.extend(update.map(|update| parameter("update", update)));
        if let missing @ 1.. = response.stats.missing_ids {
            let count = ParameterChoice::Int64Param(missing as i64);
            head.parameters.extend([parameter("missing_ids", count)]);
        }
        let mut all = all_outputs(response)?;
        self.write_lods(&mut all).await?;
        for (name, Tensor { spec, data, .. }, range) in self.choose(all)? {
            let parameters = range.into_iter().flat_map(|range| {
                [
                    parameter(
                        "shared_memory_region",
                        ParameterChoice::StringParam(range.region().into()),
                    ),
                    parameter(
                        "shared_memory_offset",
                        ParameterChoice::Int64Param(range.offset as i64),
                    ),
                    parameter(
                        "shared_memory_byte_size",
                        ParameterChoice::Int64Param(range.size() as i64),
                    ),
                ]
            });
            head.outputs.push(InferOutputTensor {
                name,
                datatype: datatypes::name(spec.dtype()).into(),
                shape: spec.shape().signed(),
                parameters: parameters.collect(),
            });
            contents.push(data);
        }
        let mut outbox = Outbox::default();
        let length = outbox.inference(&head, &contents, streamed, response);
        Ok((outbox, length))
    }

    fn choose(&self, all: Vec<Output>) -> Result<Vec<Output>> {
        if self.outputs.is_empty() {
            return Ok(all);
        }
        let some = all.iter().take(8).map(|output| &*output.0).collect::<Vec<_>>().join(", ");
        let mut left: HashMap<String, Output> =
            all.into_iter().map(|output| (output.0.clone(), output)).collect();
        let take = |name: &String| {
            let output =
                left.remove(name).or_else(|| left.remove(name.strip_suffix(VALUES_SUFFIX)?));
            output.map(|(_, tensor, range)| (name.clone(), tensor, range)).ok_or_else(|| {
                error!(
                    BadRequest,
                    "output {} is asked for twice, or is not among {some}",
                    quoted(name)
                )
            })
        };
        self.outputs.iter().map(take).collect()
    }
}

fn parameter(name: &str, choice: ParameterChoice) -> (String, InferParameter) {
    (name.to_owned(), InferParameter { parameter_choice: Some(choice) })
}

fn all_outputs(response: &Response) -> Result<Vec<Output>> {
    let mut all = Vec::new();
    for (at, output) in response.outputs.iter().enumerate() {
        let name =
            response.names.as_ref().map_or_else(|| format!("y{at}"), |names| names[at].clone());
        let layout = output.spec.layout();
        ensure!(
            layout == Layout::RowMajor,
            Unsupported,
            "output {} is {layout}, but this protocol carries row-major tensors only",
            quoted(&name)
        );
        let levels = companions::of(&name, output.spec.lod())?;
        all.push((name, output.clone(), response.regions.get(at).cloned().flatten()));
        all.extend(levels.into_iter().map(|(name, offsets)| (name, offsets, None)));
    }
    Ok(all)
}
