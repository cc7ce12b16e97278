//! The requests that a load is made of, and the checks on their replies.

use std::{ops::RangeInclusive, path::Path, rc::Rc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::ValueEnum;

use crate::{
    client::request_message,
    engine::{Draft, Wanted},
    formats::TensorFile,
    op::{self, Missing, Op, Pool},
    selftest::{
        generate::{Generator, integers},
        reference,
    },
    server::proto,
    tensor::{Dtype, Input, Payload, Tensor},
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// A concat of 4 float32 [1, 64] on axis 1.
    Small,
    /// The same, with an input named differently each time, so that no request is like the last.
    Unique,
    /// A concat of 27 [256, 16].
    Medium,
    /// The same of 4 [4096, 256].
    Large,
    /// The recipe in examples/recipes/ranking.toml, for 500 candidates with fresh ids.
    Ranking,
    /// The recipe that examples/make_pooled.py writes: 256 bags of 1 to 40 fresh ids in each of 26 tables.
    Pooled,
}

const POOLED_TABLES: usize = 26;
const LONGEST_BAG: u64 = 40;

/// What a job knows of one table.
pub struct Table {
    pub rows: u64,
    pub columns: usize,
    /// Without it, the columns that come from the table go unchecked.
    pub tensor: Option<Tensor>,
}

/// Some columns of the output, and where each row's bytes must have come from.
enum Columns {
    Rows(Bytes),
    Repeated(Bytes),
    Gathered(Rc<Table>, Vec<i64>),
    Pooled(Rc<Table>, Tensor),
}

pub struct Case {
    pub request: proto::RunRequest,
    dtype: Dtype,
    rows: usize,
    columns: Vec<Columns>,
}

pub struct Reply {
    pub response: proto::RunResponse,
    /// The first output's bytes, unless they are in shared memory.
    pub data: Bytes,
}

impl From<proto::RunResponse> for Reply {
    fn from(response: proto::RunResponse) -> Self {
        let data = match response.outputs.first().and_then(|output| output.payload.clone()) {
            Some(proto::tensor::Payload::Data(data)) => data,
            _ => Bytes::new(),
        };
        Self { response, data }
    }
}

impl Table {
    pub fn read(&mut self, folder: &Path, name: &str) -> Result<()> {
        let [plain, other] =
            ["npy", "safetensors"].map(|kind| folder.join(format!("{name}.{kind}")));
        let path = if other.exists() { other } else { plain };
        let read = || {
            let (mut file, contents) = TensorFile::open(&path)?;
            let dims = [self.rows, self.columns as u64];
            let entry =
                contents.entries.iter().find(|it| it.name == name && it.spec.shape()[..] == dims);
            let entry = entry.context("it is not the server's table")?;
            anyhow::Ok(Tensor::new(
                entry.spec.clone(),
                Bytes::from_owner(file.read(entry, |_| {})?),
            ))
        };
        self.tensor = Some(read().with_context(|| path.display().to_string())?);
        Ok(())
    }
}

impl Scenario {
    /// The tables that its recipe reads, and the script that makes them.
    pub fn tables(self) -> (Vec<String>, &'static str) {
        match self {
            Self::Small | Self::Unique | Self::Medium | Self::Large => (Vec::new(), ""),
            Self::Ranking => (vec!["item".into(), "author".into()], "examples/make_tables.py"),
            Self::Pooled => (
                (0..POOLED_TABLES).map(|at| format!("pooled_{at}")).collect(),
                "examples/make_pooled.py",
            ),
        }
    }

    pub fn batch_sizes(self, vary: bool) -> RangeInclusive<u64> {
        let rows = match self {
            Self::Small | Self::Unique => return 1..=if vary { 4 } else { 1 },
            Self::Medium | Self::Pooled => 256,
            Self::Large => 4096,
            Self::Ranking => 500,
        };
        if vary { rows / 2..=rows + rows / 2 } else { rows..=rows }
    }

    /// How many different requests are made beforehand; none if each is drawn afresh.
    pub fn variants(self, vary: bool) -> u64 {
        match (self, vary) {
            (Self::Small, _) => 64,
            // Far more than a server remembers.
            (Self::Unique, _) => 1024,
            (Self::Medium, true) => 32,
            (Self::Medium, false) => 4,
            (Self::Large, true) => 5,
            (Self::Large, false) => 2,
            (Self::Ranking | Self::Pooled, _) => 0,
        }
    }

    pub fn case(self, generator: &mut Generator, tables: &[Rc<Table>], rows: u64) -> Result<Case> {
        let (count, dims) = match self {
            Self::Small | Self::Unique => (4, [rows, 64]),
            Self::Medium => (27, [rows, 16]),
            Self::Large => (4, [rows, 256]),
            Self::Ranking => return ranking(generator, tables, rows),
            Self::Pooled => return pooled(generator, tables, rows),
        };
        let inputs: Vec<Tensor> =
            (0..count).map(|_| generator.plain(Dtype::Float32, &dims)).collect();
        // Joined beforehand, since checking a reply piece by piece can take as long as the call.
        let columns = vec![Columns::Rows(side_by_side(&inputs, dims[0] as usize))];
        let mut request =
            message(Wanted::Op(Op::Concat(op::Concat { axis: 1, output_layout: None })), inputs)?;
        if self == Self::Unique {
            request.inputs[0].name = format!("{:08x}", generator.rng.u32(..));
        }
        Ok(Case { request, dtype: Dtype::Float32, rows: dims[0] as usize, columns })
    }
}

fn side_by_side(inputs: &[Tensor], rows: usize) -> Bytes {
    let mut joined = Vec::with_capacity(inputs.iter().map(|input| input.data.len()).sum());
    for row in 0..rows {
        for Tensor { data, .. } in inputs {
            let width = data.len() / rows;
            joined.extend_from_slice(&data[row * width..][..width]);
        }
    }
    joined.into()
}

fn ranking(generator: &mut Generator, tables: &[Rc<Table>], candidates: u64) -> Result<Case> {
    let [user, cross] =
        [[1, 200], [candidates, 13]].map(|dims| generator.plain(Dtype::Float16, &dims));
    let (mut inputs, mut columns) = (vec![user.clone()], vec![Columns::Repeated(user.data)]);
    for table in tables {
        let ids: Vec<i64> =
            (0..candidates).map(|_| generator.rng.u64(..table.rows) as i64).collect();
        inputs.push(integers(Dtype::Int64, &ids));
        columns.push(Columns::Gathered(Rc::clone(table), ids));
    }
    columns.push(Columns::Rows(cross.data.clone()));
    inputs.push(cross);
    let request = message(Wanted::Recipe("ranking".to_owned()), inputs)?;
    Ok(Case { request, dtype: Dtype::Float16, rows: candidates as usize, columns })
}

fn pooled(generator: &mut Generator, tables: &[Rc<Table>], bags: u64) -> Result<Case> {
    let mut inputs =
        Vec::from_iter(tables.iter().map(|it| generator.bags(it.rows, bags, LONGEST_BAG)));
    let pooled =
        tables.iter().zip(&inputs).map(|(it, ids)| Columns::Pooled(Rc::clone(it), ids.clone()));
    let dense = generator.plain(Dtype::Float32, &[bags, 13]);
    let columns = pooled.chain([Columns::Rows(dense.data.clone())]).collect();
    inputs.push(dense);
    let request = message(Wanted::Recipe("pooled".to_owned()), inputs)?;
    Ok(Case { request, dtype: Dtype::Float32, rows: bags as usize, columns })
}

fn message(work: Wanted, inputs: Vec<Tensor>) -> Result<proto::RunRequest> {
    let input = |Tensor { spec, data, .. }| Input {
        dtype: Some(spec.dtype()),
        shape: spec.shape().clone(),
        lod: spec.lod().clone(),
        ..Input::bare(Payload::Data(data))
    };
    let inputs = inputs.into_iter().map(input).collect();
    request_message(Draft { work, inputs, device: None, output_regions: Vec::new() })
}

impl Case {
    fn width(&self, columns: &Columns) -> usize {
        match columns {
            Columns::Rows(data) => data.len() / self.rows,
            Columns::Repeated(row) => row.len(),
            Columns::Gathered(table, _) | Columns::Pooled(table, _) => {
                table.columns * self.dtype.bytes() as usize
            }
        }
    }

    pub fn output_bytes(&self) -> usize {
        self.rows * self.columns.iter().map(|columns| self.width(columns)).sum::<usize>()
    }

    pub fn check(&self, outputs: &[proto::Tensor], data: &[u8]) -> Result<()> {
        let row_bytes = self.output_bytes() / self.rows;
        let shape = [self.rows, row_bytes / self.dtype.bytes() as usize].map(|dim| dim as i64);
        let described =
            matches!(outputs, [only] if only.dtype == self.dtype as i32 && only.shape == shape);
        ensure!(
            described && data.len() == self.output_bytes(),
            "a reply has the wrong dtype, shape or size"
        );
        let mut start = 0;
        for columns in &self.columns {
            let (width, pooled) = (self.width(columns), self.pooled(columns)?);
            for (row, found) in data.chunks_exact(row_bytes).enumerate() {
                let expected = match columns {
                    Columns::Rows(data) => Some((data, row)),
                    Columns::Repeated(data) => Some((data, 0)),
                    Columns::Gathered(table, ids) => {
                        table.tensor.as_ref().map(|table| (&table.data, ids[row] as usize))
                    }
                    Columns::Pooled(..) => pooled.as_ref().map(|data| (data, row)),
                };
                ensure!(
                    expected.is_none_or(
                        |(data, at)| data[at * width..][..width] == found[start..][..width]
                    ),
                    "a reply has a wrong byte in row {row}"
                );
            }
            start += width;
        }
        Ok(())
    }

    /// What the reference makes of a table's bags, if the table is at hand.
    fn pooled(&self, columns: &Columns) -> Result<Option<Bytes>> {
        let Columns::Pooled(table, ids) = columns else { return Ok(None) };
        let (pool, dtype, missing) = (Pool::Sum, Some(self.dtype), Missing::Refuse);
        let op = Op::EmbeddingBag(op::EmbeddingBag { pool, dtype, padding_id: None, missing });
        let pool = |table: Tensor| Ok(reference::run(&op, &[table, ids.clone()])?.remove(0).data);
        table.tensor.clone().map(pool).transpose()
    }
}
