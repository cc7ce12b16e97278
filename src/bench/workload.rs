//! Workload files, and the random requests that they stand for.

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::lookups;
use crate::{
    engine::Request,
    limits::MAX_INPUTS,
    memory::{Pool, system},
    op::{self, Missing, Op, PadValue, Pieces, Truncate},
    selftest::generate::{Generator, integers, one_level, request},
    tensor::{Dtype, Layout, Shape, Spec, Tensor, product},
};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Concat,
    Split,
    GatherRows,
    ScatterRows,
    RepeatRows,
    SequenceToBatch,
    SequencePad,
    /// The pooled job.
    EmbeddingBag,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    op: Kind,
    /// The pooled job also takes an encoding.
    dtype: String,
    #[serde(default)]
    axis: i64,
    /// A concat's inputs, a split's outputs, the pooled job's tables, or a row op's one source.
    pieces: Vec<Vec<i64>>,
    #[serde(default = "one")]
    repeat: usize,
    #[serde(default)]
    layout: Layout,
    output_layout: Option<Layout>,
    /// The rows gathered, the times that each row is repeated, or the longest sequence or bag.
    #[serde(default)]
    rows: u32,
    /// The pooled job's bags for each table, and its columns of dense features.
    #[serde(default)]
    bags: u32,
    #[serde(default)]
    dense: u32,
    /// How many such requests run as one batch.
    #[serde(default = "one")]
    pub batch: usize,
}

fn one() -> usize {
    1
}

pub fn parse(text: &str) -> Result<Vec<Workload>> {
    let workloads: Vec<Workload> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(!workloads.is_empty(), "it lists no workloads");
    Ok(workloads)
}

impl Workload {
    /// The tensors whose bytes are moved, in the kind of buffer that the server receives them in.
    pub fn sources(&self, generator: &mut Generator) -> Result<Vec<Tensor>> {
        let specs = self.source_specs()?;
        let bytes = specs.iter().fold(0u64, |sum, spec| sum.saturating_add(spec.bytes()));
        check_room(bytes.saturating_mul(self.batch as u64))?;
        if self.op == Kind::EmbeddingBag {
            return specs.into_iter().map(|spec| lookups::table(spec, generator)).collect();
        }
        let mut buffer = Pool::new(0).take(bytes as usize)?;
        generator.rng.fill(&mut buffer);
        let mut data = Bytes::from_owner(buffer);
        Ok(specs
            .into_iter()
            .map(|spec| Tensor { data: data.split_to(spec.bytes() as usize), spec, table: None })
            .collect())
    }

    fn shapes(&self) -> Result<Vec<Shape>> {
        let count = self.pieces.len().saturating_mul(self.repeat);
        ensure!(
            (1..=MAX_INPUTS).contains(&count),
            "it has {count} pieces, but must have 1 to {MAX_INPUTS}"
        );
        Ok(self
            .pieces
            .iter()
            .cycle()
            .take(count)
            .map(|dims| Shape::from_signed(dims))
            .collect::<Result<_, _>>()?)
    }

    fn source_specs(&self) -> Result<Vec<Spec>> {
        if self.op == Kind::EmbeddingBag {
            let shapes = self.shapes()?.into_iter();
            return shapes.map(|shape| lookups::table_spec(&self.dtype, shape)).collect();
        }
        let dtype = Dtype::from_name(&self.dtype)?;
        let specs: Vec<Spec> = self
            .shapes()?
            .into_iter()
            .map(|shape| Spec::new(dtype, shape, self.layout))
            .collect::<Result<_, _>>()?;
        if self.op != Kind::Split {
            return Ok(specs);
        }
        // A split's input is what a concat of its outputs would give.
        let pieces: Vec<Tensor> =
            specs.into_iter().map(|spec| Tensor::new(spec, Bytes::new())).collect();
        Ok(Op::Concat(op::Concat { axis: self.axis, output_layout: None })
            .check(&Tensor::borrowed(&pieces))?
            .outputs
            .into_vec())
    }

    /// A request on these sources, with indices or lengths drawn afresh.
    pub fn request(&self, mut inputs: Vec<Tensor>, generator: &mut Generator) -> Result<Request> {
        let (rng, rows) = (&mut generator.rng, i64::from(self.rows));
        let source_rows = inputs[0].spec.shape().first().map_or(0, |&rows| rows as i64);
        let is_splice = matches!(self.op, Kind::Concat | Kind::Split);
        ensure!(is_splice || source_rows > 0, "its source has no rows");
        ensure!(
            is_splice || self.op == Kind::ScatterRows || rows > 0,
            "it needs a positive \"rows\""
        );
        let op = match self.op {
            Kind::EmbeddingBag => {
                let most_ids = product(&[self.bags.into(), self.rows.into(), inputs.len() as u64]);
                check_room(most_ids.saturating_mul(8).max(product(&[
                    self.bags.into(),
                    self.dense.into(),
                    4,
                ])))?;
                return lookups::request(inputs, (self.bags, self.rows, self.dense), generator);
            }
            Kind::Concat => {
                Op::Concat(op::Concat { axis: self.axis, output_layout: self.output_layout })
            }
            Kind::Split => {
                let extent =
                    |shape: &Shape| shape[self.axis.rem_euclid(shape.len() as i64) as usize] as i64;
                Op::Split(op::Split {
                    axis: self.axis,
                    pieces: Pieces::Sections(self.shapes()?.iter().map(extent).collect()),
                    skip: Vec::new(),
                })
            }
            Kind::GatherRows => {
                inputs.push(integers(
                    Dtype::Int64,
                    &(0..rows).map(|_| rng.i64(0..source_rows)).collect::<Vec<_>>(),
                ));
                Op::GatherRows(op::GatherRows { missing: Missing::Refuse })
            }
            Kind::ScatterRows => {
                let mut places: Vec<i64> = (0..source_rows).collect();
                rng.shuffle(&mut places);
                inputs.push(integers(Dtype::Int64, &places));
                Op::ScatterRows(op::ScatterRows { rows: source_rows })
            }
            Kind::RepeatRows => {
                inputs.push(integers(Dtype::Int64, &vec![rows; source_rows as usize]));
                Op::RepeatRows(op::RepeatRows)
            }
            Kind::SequenceToBatch | Kind::SequencePad => {
                // Lengths come in pairs that add up alike, so the output's size is the same every time.
                let mut lengths = vec![source_rows % rows];
                (0..source_rows / rows)
                    .map(|_| rng.i64(0..=rows))
                    .for_each(|length| lengths.extend([length, rows - length]));
                inputs[0].spec.set_lod(one_level(&lengths))?;
                let (length, pad_value, truncate) = (Some(rows), PadValue::ZERO, Truncate::Refuse);
                match self.op == Kind::SequencePad {
                    true => Op::SequencePad(op::SequencePad { length, pad_value, truncate }),
                    false => Op::SequenceToBatch(op::SequenceToBatch { reverse: false }),
                }
            }
        };
        Ok(request(op, inputs))
    }
}

pub fn check_room(bytes: u64) -> Result<()> {
    let available = system::available_bytes().unwrap_or(u64::MAX);
    ensure!(
        bytes <= available,
        "it needs {bytes} more bytes of memory, but {available} are available"
    );
    Ok(())
}
