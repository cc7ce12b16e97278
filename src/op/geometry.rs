//! Where a tensor's elements lie under its layout, and the moves that copy a box of them from one
//! tensor to another. Row-major is the case with no blocks.
//!
//! Arithmetic saturates: only a tensor with no bytes has dims that overflow.

use smallvec::SmallVec;

use crate::{
    limits::MAX_RANK,
    plan::{Loop, Move, Place},
    tensor::Layout,
};

const CHANNELS: usize = 1;

/// One side of a copy: a slot, the strides of the tensor in it, and the box's corner.
#[derive(Clone, Copy)]
pub struct View {
    slot: usize,
    element_bytes: u64,
    /// In bytes, for each logical axis. A blocked layout's channel stride is within the block.
    strides: [u64; MAX_RANK],
    block: u64,
    block_stride: u64,
    first_channel: u64,
    offset: u64,
}

impl View {
    pub fn new(slot: usize, dims: &[u64], layout: Layout, element_bytes: u64) -> Self {
        let block = layout.block();
        let mut strides = [0; MAX_RANK];
        let mut next = element_bytes;
        let mut step = |count: u64| {
            let stride = next;
            next = next.saturating_mul(count);
            stride
        };
        let mut block_stride = None;
        match layout {
            Layout::RowMajor => {
                (1..dims.len()).rev().for_each(|axis| strides[axis] = step(dims[axis]))
            }
            Layout::Nhwc => {
                [CHANNELS, 3, 2].into_iter().for_each(|axis| strides[axis] = step(dims[axis]))
            }
            Layout::Nchw8c | Layout::Nchw16c => {
                strides[CHANNELS] = step(block);
                strides[3] = step(dims[3]);
                strides[2] = step(dims[2]);
                block_stride = Some(step(dims[CHANNELS].div_ceil(block)));
            }
        }
        strides[0] = next;
        let block_stride = block_stride.unwrap_or(strides[CHANNELS]);
        Self { slot, element_bytes, strides, block, block_stride, first_channel: 0, offset: 0 }
    }

    /// Moves the corner along an axis. Rows are left to the row map.
    pub fn starting_at(mut self, axis: usize, start: u64) -> Self {
        match axis {
            0 => {}
            CHANNELS => self.first_channel = start,
            _ => self.offset = start.saturating_mul(self.strides[axis]),
        }
        self
    }

    /// The offset of the box's channel `channel` within a row.
    fn offset_of(&self, channel: u64) -> u64 {
        let channel = self.first_channel + channel;
        let within = channel % self.block * self.element_bytes;
        (channel / self.block)
            .saturating_mul(self.block_stride)
            .saturating_add(within)
            .saturating_add(self.offset)
    }

    fn place(&self, channel: u64) -> Place {
        Place { slot: self.slot, offset: self.offset_of(channel), row_stride: self.strides[0] }
    }

    /// How many channels from this one on are evenly spaced.
    fn even_channels(&self, channel: u64) -> u64 {
        match self.block {
            1 => u64::MAX,
            block => block - (self.first_channel + channel) % block,
        }
    }
}

/// Appends the moves that copy a box of these dims; `dims[0]` is not used.
///
/// Channels are evenly spaced only within a block. So they are cut into a head, whole periods of
/// the larger block and a tail, and each of those at the block edges of either side.
pub fn copy_box(src: &View, dst: &View, dims: &[u64], moves: &mut Vec<Move>) {
    if dims[1..].contains(&0) {
        return;
    }
    let channels = dims.get(CHANNELS).copied().unwrap_or(1);
    let coarser = if src.block > dst.block { src } else { dst };
    let period = coarser.block;
    let head = (coarser.even_channels(0) % period).min(channels);
    let periods = (channels - head) / period;
    let tail = head + periods * period;

    let stepping = |count: u64, from: u64, by: u64| Loop {
        count,
        src_stride: src.offset_of(from + by) - src.offset_of(from),
        dst_stride: dst.offset_of(from + by) - dst.offset_of(from),
    };
    let along = |axis: usize, count| Loop {
        count,
        src_stride: src.strides[axis],
        dst_stride: dst.strides[axis],
    };
    let even = |at: u64, end: u64| src.even_channels(at).min(dst.even_channels(at)).min(end - at);

    for (first, end, repeats) in [(0, head, 1), (head, head + period, periods), (tail, channels, 1)]
    {
        let mut at = first;
        while at < end {
            let length = even(at, end);
            // Two equal stretches, as between blocks of 8 and of 16, make one move.
            let twins =
                if end - at == 2 * length && even(at + length, end) == length { 2 } else { 1 };
            let mut loops: SmallVec<[Loop; 10]> =
                (2..dims.len()).map(|axis| along(axis, dims[axis])).collect();
            loops.extend([
                along(CHANNELS, length),
                stepping(twins, at, length),
                stepping(repeats, at, period),
            ]);
            moves.push(Move::new(Some(src.place(at)), dst.place(at), dst.element_bytes, loops));
            at += twins * length;
        }
    }
}

/// Appends the move that zeroes the channels padding a tensor's last block, if it has any.
pub fn zero_padding(dst: &View, dims: &[u64], moves: &mut Vec<Move>) {
    if dst.block > 1 {
        let channels = dims[CHANNELS];
        let padding = channels.next_multiple_of(dst.block) - channels;
        let loops = [2, 3].map(|axis| Loop {
            count: dims[axis],
            src_stride: 0,
            dst_stride: dst.strides[axis],
        });
        moves.push(Move::new(None, dst.place(channels), padding * dst.element_bytes, loops));
    }
}
