//! Writes replies as gRPC messages in which large tensors are referred to, not copied.
//!
//! The generated encoders need one contiguous buffer, and a copy of every LoD for each output.
//! So the few reply messages are written here, by their field numbers in the schema.

use std::{collections::VecDeque, mem};

use bytes::Bytes;
use prost::{
    Message,
    encoding::{encode_varint, encoded_len_varint},
};
use smallvec::SmallVec;

use super::{
    fields::{DELIMITED, VARINT},
    frames::PREFIX_BYTES,
    proto,
};
use crate::{
    engine::{DeviceKind, Response, Stats},
    error::Error,
    limits::MAX_COPIED_OUTPUT_BYTES,
    memory::SharedRange,
    tensor::{self, Layout, Spec},
};

/// Enough copied bytes to be worth a frame of their own, which the socket takes without another copy.
const FULL_BYTES: usize = 256 << 10;
/// More than most messages need around their data.
const FRAMING_BYTES: usize = 128;

/// Where fields go. Writing a message to a `usize` measures it.
trait Sink {
    fn varint(&mut self, value: u64);

    fn data(&mut self, data: &Bytes);

    #[inline(always)]
    fn number(&mut self, field: u64, value: u64) {
        if value != 0 {
            self.varint(field << 3 | VARINT);
            self.varint(value);
        }
    }

    #[inline(always)]
    fn header(&mut self, field: u64, length: usize) {
        self.varint(field << 3 | DELIMITED);
        self.varint(length as u64);
    }

    fn bytes(&mut self, field: u64, data: &Bytes) {
        self.header(field, data.len());
        self.data(data);
    }

    fn text(&mut self, field: u64, text: &str) {
        self.bytes(field, &Bytes::copy_from_slice(text.as_bytes()));
    }

    fn nested(&mut self, field: u64, message: &impl Fields) {
        self.header(field, message.length());
        message.write(self);
    }
}

trait Fields {
    fn write(&self, sink: &mut (impl Sink + ?Sized));

    fn length(&self) -> usize {
        let mut length = 0;
        self.write(&mut length);
        length
    }
}

impl Sink for usize {
    fn varint(&mut self, value: u64) {
        *self += encoded_len_varint(value);
    }

    fn data(&mut self, data: &Bytes) {
        *self += data.len();
    }

    fn nested(&mut self, field: u64, message: &impl Fields) {
        let length = message.length();
        self.header(field, length);
        *self += length;
    }
}

/// A packed list of integers.
impl Fields for &[u64] {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        self.iter().for_each(|&value| sink.varint(value));
    }
}

struct LodLevel<'a>(&'a [u64]);

impl Fields for LodLevel<'_> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.nested(1, &self.0);
    }
}

/// Each output's `lod` fields, encoded. A split's pieces share one LoD, and so share its bytes.
fn encode_lods(outputs: &[tensor::Tensor]) -> Vec<Bytes> {
    let mut encoded = Vec::new();
    if outputs.iter().any(|output| output.spec.lod().depth() > 0) {
        for sharing in outputs.chunk_by(|a, b| a.spec.lod().is_shared_with(b.spec.lod())) {
            let levels =
                || sharing[0].spec.lod().levels().iter().map(|level| LodLevel(level.offsets()));
            let mut length = 0;
            levels().for_each(|level| length.nested(4, &level));
            let mut bytes = Vec::with_capacity(length);
            levels().for_each(|level| bytes.nested(4, &level));
            encoded.extend(std::iter::repeat_n(Bytes::from(bytes), sharing.len()));
        }
    }
    encoded
}

struct Tensor<'a> {
    name: Option<&'a String>,
    spec: &'a Spec,
    /// Encoded.
    lod: Option<&'a Bytes>,
    payload: Payload<'a>,
}

enum Payload<'a> {
    Data(&'a Bytes),
    Chunked,
    Shared(&'a SharedRange),
}

impl Fields for SharedRange {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.text(1, self.region());
        sink.number(2, self.offset);
        sink.number(3, self.size());
    }
}

impl Fields for Tensor<'_> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        let Self { name, spec, lod, payload } = self;
        name.iter().for_each(|name| sink.text(1, name));
        sink.number(2, spec.dtype() as u64);
        sink.nested(3, &&spec.shape()[..]);
        lod.iter().for_each(|lod| sink.data(lod));
        sink.number(5, layout(spec.layout()) as u64);
        match payload {
            Payload::Data(data) => sink.bytes(6, data),
            Payload::Chunked => sink.number(7, 1),
            Payload::Shared(range) => sink.nested(9, *range),
        }
    }
}

pub fn layout(layout: Layout) -> proto::Layout {
    match layout {
        Layout::RowMajor => proto::Layout::Unspecified,
        Layout::Nhwc => proto::Layout::Nhwc,
        Layout::Nchw8c => proto::Layout::Nchw8c,
        Layout::Nchw16c => proto::Layout::Nchw16c,
    }
}

pub fn device(kind: DeviceKind) -> proto::Device {
    match kind {
        DeviceKind::Cpu => proto::Device::Cpu,
        DeviceKind::Cuda => proto::Device::Cuda,
    }
}

impl Fields for Stats {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.number(1, device(self.device) as u64);
        sink.number(2, self.cache_hit.into());
        sink.number(3, self.batch_jobs as u64);
        sink.number(4, self.queue_time.as_nanos() as u64);
        sink.number(5, self.kernel_time.as_nanos() as u64);
        sink.number(6, self.missing_ids);
    }
}

/// A response in which the outputs at some positions, given in order, are marked `chunked`.
struct RunResponse<'a> {
    response: &'a Response,
    chunked: &'a [usize],
    lods: Vec<Bytes>,
    /// Measured once, since every message around this one asks for it.
    length: usize,
}

impl<'a> RunResponse<'a> {
    fn new(response: &'a Response, chunked: &'a [usize]) -> Self {
        let unmeasured =
            Self { response, chunked, lods: encode_lods(&response.outputs), length: 0 };
        let mut length = 0;
        unmeasured.write(&mut length);
        Self { length, ..unmeasured }
    }
}

impl Fields for RunResponse<'_> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        let Self { response, chunked, lods, .. } = self;
        sink.nested(2, &response.stats);
        for (at, output) in response.outputs.iter().enumerate() {
            let payload = match response.regions.get(at) {
                Some(Some(range)) => Payload::Shared(range),
                _ if chunked.binary_search(&at).is_ok() => Payload::Chunked,
                _ => Payload::Data(&output.data),
            };
            let name = response.names.as_ref().and_then(|names| names.get(at));
            sink.nested(1, &Tensor { name, spec: &output.spec, lod: lods.get(at), payload });
        }
    }

    fn length(&self) -> usize {
        self.length
    }
}

struct Chunk<'a>(usize, &'a Bytes);

impl Fields for Chunk<'_> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.number(1, self.0 as u64);
        sink.bytes(2, self.1);
    }
}

impl Fields for Error {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        let (reason, message) = (self.reason(), self.message().to_owned());
        let error =
            proto::Error { code: reason.code() as i32, reason: reason.name().to_owned(), message };
        sink.data(&error.encode_to_vec().into());
    }
}

struct StreamResponse<'a, B> {
    id: u64,
    /// The body's field number, and the body.
    body: (u64, &'a B),
    last: bool,
}

impl<B: Fields> Fields for StreamResponse<'_, B> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.number(1, self.id);
        sink.number(5, self.last.into());
        sink.nested(self.body.0, self.body.1);
    }
}

/// An encoded `ModelInferResponse`, and its `raw_output_contents`.
struct InferResponse<'a>(&'a Bytes, &'a [Bytes]);

impl Fields for InferResponse<'_> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.data(self.0);
        self.1.iter().for_each(|data| sink.bytes(6, data));
    }
}

struct StreamInferResponse<'a>(InferResponse<'a>);

impl Fields for StreamInferResponse<'_> {
    fn write(&self, sink: &mut (impl Sink + ?Sized)) {
        sink.nested(2, &self.0);
    }
}

/// Encoded messages, as pieces to send in order.
#[derive(Default)]
pub struct Outbox {
    ready: VecDeque<Bytes>,
    staged: Staged,
    /// The memory of the response being written.
    writing: Bytes,
}

/// Copied bytes, which keep the reservations of their responses until they have been sent.
#[derive(Default)]
struct Staged {
    bytes: Vec<u8>,
    memory: SmallVec<[Bytes; 1]>,
}

impl Staged {
    fn take(&mut self) -> Bytes {
        // Room that was made in vain would stay, outside the budget, until the piece had gone.
        self.bytes.shrink_to(2 * (self.bytes.len() + FRAMING_BYTES));
        Bytes::from_owner(mem::take(self))
    }
}

impl AsRef<[u8]> for Staged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct Kept {
    bytes: Bytes,
    _memory: Bytes,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Sink for Vec<u8> {
    #[inline(always)]
    fn varint(&mut self, value: u64) {
        encode_varint(value, self);
    }

    fn data(&mut self, data: &Bytes) {
        self.extend_from_slice(data);
    }
}

impl Sink for Outbox {
    #[inline(always)]
    fn varint(&mut self, value: u64) {
        self.staged.bytes.varint(value);
    }

    fn data(&mut self, data: &Bytes) {
        if data.len() < MAX_COPIED_OUTPUT_BYTES {
            return self.staged.bytes.extend_from_slice(data);
        }
        self.staged.memory.push(self.writing.clone());
        self.ready.push_back(self.staged.take());
        // An encoded LoD is no slice of the response's memory, and must keep its reservation too.
        let kept = Kept { bytes: data.clone(), _memory: self.writing.clone() };
        self.ready.push_back(Bytes::from_owner(kept));
    }
}

impl Outbox {
    /// Returns the message's length.
    pub fn response(&mut self, response: &Response) -> usize {
        self.message(&RunResponse::new(response, &[]), response.memory.clone())
    }

    pub fn result(&mut self, id: u64, response: &Response, chunked: &[usize]) {
        let message = StreamResponse {
            id,
            body: (2, &RunResponse::new(response, chunked)),
            last: chunked.is_empty(),
        };
        self.message(&message, response.memory.clone());
    }

    pub fn chunk(&mut self, id: u64, tensor: usize, data: Bytes, last: bool) {
        self.message(&StreamResponse { id, body: (3, &Chunk(tensor, &data)), last }, data.clone());
    }

    pub fn error(&mut self, id: u64, error: &Error) {
        self.message(&StreamResponse { id, body: (4, error), last: true }, Bytes::new());
    }

    /// The Open Inference Protocol's reply. Returns its length.
    pub fn inference(
        &mut self,
        head: &Bytes,
        contents: &[Bytes],
        streamed: bool,
        response: &Response,
    ) -> usize {
        let (message, memory) = (InferResponse(head, contents), response.memory.clone());
        if streamed {
            self.message(&StreamInferResponse(message), memory)
        } else {
            self.message(&message, memory)
        }
    }

    /// Makes room at once for the results that will share the next frame, given their data's sizes.
    pub fn expect(&mut self, sizes: impl Iterator<Item = usize>) {
        let (mut data_bytes, mut count) = (0, 0);
        for size in sizes {
            if size >= MAX_COPIED_OUTPUT_BYTES || data_bytes >= FULL_BYTES {
                break;
            }
            (data_bytes, count) = (data_bytes + size, count + 1);
        }
        self.staged.bytes.reserve(data_bytes + count * FRAMING_BYTES);
    }

    /// Whether enough has gathered to be worth a frame of its own.
    pub fn is_full(&self) -> bool {
        !self.ready.is_empty() || self.staged.bytes.len() >= FULL_BYTES
    }

    pub fn next_piece(&mut self) -> Option<Bytes> {
        if self.ready.is_empty() && !self.staged.bytes.is_empty() {
            return Some(self.staged.take());
        }
        self.ready.pop_front()
    }

    pub fn into_pieces(mut self) -> impl Iterator<Item = Bytes> {
        std::iter::from_fn(move || self.next_piece())
    }

    /// The bytes that are referred to, which are all but a frame's worth.
    pub fn ready_bytes(&self) -> u64 {
        self.ready.iter().map(|piece| piece.len() as u64).sum()
    }

    fn message(&mut self, message: &impl Fields, memory: Bytes) -> usize {
        let length = message.length();
        self.writing = memory;
        let copied = if length < 2 * MAX_COPIED_OUTPUT_BYTES { length } else { FRAMING_BYTES };
        self.staged.bytes.reserve(PREFIX_BYTES + copied);
        self.staged.bytes.push(0);
        self.staged.bytes.extend_from_slice(&(length as u32).to_be_bytes());
        message.write(self);
        let memory = mem::take(&mut self.writing);
        if !self.staged.bytes.is_empty() {
            self.staged.memory.push(memory);
        }
        length
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    #[test]
    fn room_is_made_for_one_frame_of_copied_results_at_most() {
        let room = |sizes: &mut dyn Iterator<Item = usize>| {
            let mut outbox = Outbox::default();
            outbox.expect(sizes);
            outbox.staged.bytes.capacity()
        };
        assert_eq!(room(&mut [MAX_COPIED_OUTPUT_BYTES, 10].into_iter()), 0);
        assert_eq!(room(&mut repeat_n(1024, 3)), 3 * (1024 + FRAMING_BYTES));
        assert_eq!(room(&mut repeat_n(1024, 1000)), FULL_BYTES / 1024 * (1024 + FRAMING_BYTES));
    }
}
