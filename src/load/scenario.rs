//! The requests that a load is made of, and the checks on their replies.

use std::{ops::RangeInclusive, path::Path, rc::Rc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::ValueEnum;

use crate::{
    client::request_message,
    engine::{Draft, Wanted},
    formats::TensorFile,
    op::{self, Op},
    selftest::generate::{Generator, integers},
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
}

/// The ranking recipe's tables.
pub const TABLES: [&str; 2] = ["item", "author"];

/// What the ranking job knows of one table.
pub struct Table {
    pub rows: u64,
    pub row_bytes: usize,
    /// Without it, the columns gathered from the table go unchecked.
    pub data: Option<Bytes>,
}

/// Some columns of the output, and where each row's bytes must have come from.
enum Columns {
    Rows(Bytes),
    Repeated(Bytes),
    Gathered(Rc<Table>, Vec<i64>),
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
        let path = folder.join(format!("{name}.npy"));
        let read = || {
            let (mut file, contents) = TensorFile::open(&path)?;
            let entry = &contents.entries[0];
            ensure!(
                entry.spec.bytes() == self.rows * self.row_bytes as u64,
                "it is not the server's table"
            );
            Ok(Bytes::from_owner(file.read(entry, |_| {})?))
        };
        self.data = Some(read().with_context(|| path.display().to_string())?);
        Ok(())
    }
}

impl Scenario {
    pub fn batch_sizes(self, vary: bool) -> RangeInclusive<u64> {
        let rows = match self {
            Self::Small | Self::Unique => return 1..=if vary { 4 } else { 1 },
            Self::Medium => 256,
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
            (Self::Ranking, _) => 0,
        }
    }

    pub fn case(self, generator: &mut Generator, tables: &[Rc<Table>], rows: u64) -> Result<Case> {
        let (count, dims) = match self {
            Self::Small | Self::Unique => (4, [rows, 64]),
            Self::Medium => (27, [rows, 16]),
            Self::Large => (4, [rows, 256]),
            Self::Ranking => return ranking(generator, tables, rows),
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

fn message(work: Wanted, inputs: Vec<Tensor>) -> Result<proto::RunRequest> {
    let input = |Tensor { spec, data, .. }| Input {
        dtype: Some(spec.dtype()),
        shape: spec.shape().clone(),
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
            Columns::Gathered(table, _) => table.row_bytes,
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
        for (row, mut rest) in data.chunks_exact(row_bytes).enumerate() {
            for columns in &self.columns {
                let width = self.width(columns);
                let expected = match columns {
                    Columns::Rows(data) => Some(&data[row * width..][..width]),
                    Columns::Repeated(data) => Some(&data[..]),
                    Columns::Gathered(table, ids) => {
                        table.data.as_ref().map(|data| &data[ids[row] as usize * width..][..width])
                    }
                };
                let found = rest.split_off(..width);
                ensure!(
                    expected.is_none() || expected == found,
                    "a reply has a wrong byte in row {row}"
                );
            }
        }
        Ok(())
    }
}
