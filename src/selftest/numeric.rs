//! Seeded random requests of the ops that compute, all valid.

use super::generate::{Generator, VALID, integers, one_level, request};
use crate::{
    engine::Request,
    op::{self, Missing, Op, Pool},
    tensor::{Dtype, Encoding, Layout, Lod, Tensor, convert, product},
};

pub const FLOATS: [Dtype; 4] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16, Dtype::Float64];

impl Generator {
    /// Values of like size, whose sums round at every step, with a few at the edges among them.
    pub fn floats(&mut self, dtype: Dtype, dims: &[u64], lod: Lod) -> Tensor {
        let edges = [0.0, -0.0, 6e-8, -1e-40, 65504.0, -3e38, f64::INFINITY, f64::NAN];
        let rarity = self.pick([20, 2000]);
        let value = |_| match self.rng.u16(..rarity) {
            0 => self.pick(edges),
            _ => self.rng.f64() * 4.0 - 2.0,
        };
        let values: Vec<f64> = (0..product(dims)).map(value).collect();
        let tensor = self.tensor(dtype, dims, Layout::RowMajor, lod);
        let skew = self.rng.usize(..16);
        let mut data = vec![0; skew + tensor.data.len()];
        convert(Dtype::Float64, bytemuck::cast_slice(&values), dtype, &mut data[skew..]);
        Tensor { data: bytes::Bytes::from(data).slice(skew..), ..tensor }
    }

    pub fn quantised(&mut self, encoding: Encoding, rows: u64, columns: u64) -> Tensor {
        let row_bytes = encoding.row_bytes(columns.max(1));
        let stored = self.plain(Dtype::Uint8, &[rows, row_bytes]);
        let dtype = if encoding == Encoding::Int8Rowwise { Dtype::Float32 } else { Dtype::Float16 };
        let trailers = self.floats(dtype, &[rows, 2], Lod::NONE).data;
        let mut data = stored.data.to_vec();
        let places = data.chunks_mut(row_bytes as usize);
        for (row, trailer) in places.zip(trailers.chunks(encoding.trailer_bytes() as usize)) {
            row[row_bytes as usize - trailer.len()..].copy_from_slice(trailer);
        }
        Tensor::new(stored.spec.decoded_as(encoding).expect(VALID), data.into())
    }

    /// In any format that can be pooled.
    pub fn table(&mut self, rows: u64, columns: u64) -> Tensor {
        match self.rng.usize(..5) {
            at @ ..3 => self.floats(FLOATS[at], &[rows, columns], Lod::NONE),
            at => self.quantised(Encoding::ALL[at - 3], rows, columns),
        }
    }

    /// Around every count of vectors that a kernel takes at a time.
    fn width(&mut self) -> u64 {
        let most = self.pick([9, 40, 140, 300]);
        self.rng.u64(..most)
    }

    pub fn pool(&mut self) -> Pool {
        if self.rng.bool() { Pool::Sum } else { self.pick(Pool::NAMED).1 }
    }

    pub fn result_dtype(&mut self) -> Option<Dtype> {
        self.rng.bool().then(|| self.pick(FLOATS))
    }

    /// Ids for a table of this many rows, and what to do with those that it lacks.
    pub fn id_values(&mut self, rows: u64, count: u64, may_skip: bool) -> (Vec<i64>, Missing) {
        let rows = rows as i64;
        let missing = match self.rng.u8(..5) {
            0 if may_skip => Missing::Skip,
            1 if rows > 0 => Missing::Row(self.rng.i64(0..rows)),
            2 | 3 if rows > 0 => Missing::Refuse,
            _ => Missing::Zero,
        };
        let stray = if missing == Missing::Refuse { 0 } else { 2 };
        ((0..count).map(|_| self.rng.i64(-stray..rows + stray)).collect(), missing)
    }

    /// Bags of uniform ids below `rows`. Most are short, as a feature's are: their lengths are
    /// exponential with a mean of about a quarter of the longest.
    pub fn bags(&mut self, rows: u64, count: u64, longest: u64) -> Tensor {
        let length = |_| (-(1.0 - self.rng.f64()).ln() * longest as f64 / 4.0).ceil() as u64;
        let lengths = Vec::from_iter((0..count).map(length).map(|it| it.clamp(1, longest) as i64));
        let values =
            Vec::from_iter((0..lengths.iter().sum()).map(|_: i64| self.rng.u64(..rows) as i64));
        let mut ids = integers(Dtype::Int64, &values);
        ids.spec.set_lod(one_level(&lengths)).expect(VALID);
        ids
    }

    /// An `embedding_bag` of about this many ids, and its inputs after the table.
    pub fn bag_of(&mut self, rows: u64, count: u64) -> (Op, Vec<Tensor>) {
        let (values, missing) = self.id_values(rows, count, true);
        let length = (1..8).rfind(|&length| count.is_multiple_of(length)).unwrap_or(1);
        let depth = self.pick([0, 1, 1, 1, 2]);
        let dims = match depth {
            0 => vec![count / length, length],
            _ if self.rng.bool() => vec![count, 1],
            _ => vec![count],
        };
        let (Tensor { spec, data, .. }, lod) = (self.index(&values), self.lod(dims[0], depth));
        let mut inputs =
            vec![Tensor { data, ..self.tensor(spec.dtype(), &dims, Layout::RowMajor, lod) }];
        let (pool, dtype) = (self.pool(), self.result_dtype());
        if pool == Pool::Sum && self.rng.bool() {
            inputs.push(self.floats(Dtype::Float32, &dims, Lod::NONE));
        }
        let padding_id = (self.rng.u8(..4) == 0).then(|| self.rng.i64(-1..2));
        (Op::EmbeddingBag(op::EmbeddingBag { pool, dtype, padding_id, missing }), inputs)
    }

    pub(super) fn embedding_bag(&mut self) -> Request {
        let (rows, columns, most) = (self.rng.u64(..12), self.width(), self.pick([8, 40, 120]));
        let (table, count) = (self.table(rows, columns), self.rng.u64(..most));
        let (op, others) = self.bag_of(rows, count);
        request(op, [vec![table], others].concat())
    }

    pub(super) fn quantised_gather(&mut self) -> Request {
        let (encoding, rows, columns) =
            (self.pick(Encoding::ALL), self.rng.u64(..12), self.width());
        let count = self.dim() % 60;
        let (values, missing) = self.id_values(rows, count, false);
        let inputs = vec![self.quantised(encoding, rows, columns), self.ids(&values)];
        request(Op::GatherRows(op::GatherRows { missing }), inputs)
    }

    pub fn sequence_pool_op(&mut self) -> Op {
        let (pool, dtype, pad_value) =
            (self.pool(), self.result_dtype(), self.pick([0.0, 0.0, -1.3]));
        Op::SequencePool(op::SequencePool { pool, dtype, pad_value })
    }

    pub(super) fn sequence_pool(&mut self) -> Request {
        let (rows, width, depth) = (self.rng.u64(..30), self.width(), self.rng.usize(1..3));
        let dims =
            self.pick([vec![rows], vec![rows, width], vec![rows, width], vec![rows, 2, width / 2]]);
        let (dtype, lod) = (FLOATS[self.rng.usize(..3)], self.lod(rows, depth));
        request(self.sequence_pool_op(), vec![self.floats(dtype, &dims, lod)])
    }

    pub(super) fn cast(&mut self) -> Request {
        let castable = Dtype::all().filter(|it| it.is_float() || it.whole_range().is_some());
        let castable: Vec<Dtype> = castable.chain(FLOATS).collect();
        let (from, to) = (self.pick(castable.clone()), self.pick(castable));
        let to = if from.is_float() && !to.is_float() { self.pick(FLOATS) } else { to };
        let has_layout = self.rng.u8(..4) == 0;
        let rank = if has_layout { 4 } else { self.rng.usize(..4) };
        let (dims, layout) = (self.dims(rank, 3000), self.layout(has_layout));
        let lod = dims.first().map_or(Lod::NONE, |&rows| self.lod(rows, rank % 2));
        let mut input = self.tensor(from, &dims, layout, lod);
        // Random bits are nearly all huge, so most words are shifted into the ranges that matter.
        let size = from.bytes() as usize;
        let word = |bytes: &[u8]| {
            let value = match (from.whole_range(), to.whole_range()) {
                (Some(from), Some(to)) => {
                    self.rng.i128(from.start.max(to.start)..from.end.min(to.end))
                }
                (Some(_), None) if from != Dtype::Bool => {
                    (self.rng.i64(..) >> self.rng.u8(..64)).into()
                }
                _ if from == Dtype::Float64 && self.rng.bool() => {
                    let tie = f64::from(f32::from_bits(self.rng.u32(..) & !0xfff));
                    i128::from(tie.to_bits()) + self.rng.i128(-1..2)
                }
                _ => return bytes.to_vec(),
            };
            value.to_le_bytes()[..size].to_vec()
        };
        input.data = input.data.chunks(size).flat_map(word).collect();
        request(Op::Cast(op::Cast { dtype: to }), vec![input])
    }

    /// Another shape of as many elements, made by joining, adding and splitting dims.
    pub fn reshape_op(&mut self, dims: &[u64]) -> Op {
        let mut shape: Vec<i64> = dims.iter().map(|&dim| dim as i64).collect();
        for _ in 0..self.rng.usize(1..3) {
            let at = self.rng.usize(..=shape.len());
            match shape[at..] {
                [first, second, ..] if self.rng.bool() => {
                    drop(shape.splice(at..at + 2, [first * second]))
                }
                [even, ..] if even % 2 == 0 => drop(shape.splice(at..=at, [even / 2, 2])),
                _ => shape.insert(at, 1),
            }
        }
        if self.rng.u8(..4) > 0 && !shape.contains(&0) {
            let at = if self.rng.bool() { 0 } else { self.rng.usize(..shape.len()) };
            shape[at] = -1;
        }
        Op::Reshape(op::Reshape { shape })
    }

    pub(super) fn reshape(&mut self) -> Request {
        let input = self.sequences();
        request(self.reshape_op(input.spec.shape()), vec![input])
    }

    /// Bags that workers share by rows and by columns, and a cast that they share.
    pub(super) fn large_numeric(&mut self) -> Vec<Request> {
        let mut requests = Vec::new();
        for (columns, lengths) in [(200, vec![9000, 0, 3]), (24, vec![17; 2000])] {
            let values =
                Vec::from_iter((0..lengths.iter().sum()).map(|_: i64| self.rng.i64(0..50)));
            let mut ids = self.index(&values);
            ids.spec.set_lod(one_level(&lengths)).expect(VALID);
            let (pool, missing) = (Pool::Mean, Missing::Refuse);
            let op = op::EmbeddingBag { pool, dtype: None, padding_id: None, missing };
            requests.push(request(Op::EmbeddingBag(op), vec![self.table(50, columns), ids]));
        }
        let halves = self.plain(Dtype::Float16, &[1001, 403]);
        requests.push(request(Op::Cast(op::Cast { dtype: Dtype::Float32 }), vec![halves]));
        requests
    }
}
