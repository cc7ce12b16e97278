//! The one lowering behind `cast` and `reshape`: every element in turn, copied or converted.

use smallvec::smallvec;

use crate::{
    plan::{Fill, Kernel, Move, Pass, Pattern, Place, RowMap, RowMaps, SpanSource, Spans},
    tensor::{Layout, Spec, product},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Elements {
    /// Of the output.
    element_bytes: u64,
    pub kernel: Kernel,
    pub layout: Layout,
    /// The channels in a last block that is only partly filled, whose padding must be zeroed; or 0.
    odd_channels: u64,
}

impl Elements {
    pub fn new(kernel: Kernel, output: &Spec) -> Self {
        let layout = output.layout();
        let is_blocked = layout.block() > 1 && output.bytes() > 0;
        let odd_channels = if is_blocked { output.shape()[1] % layout.block() } else { 0 };
        Self { element_bytes: output.dtype().bytes(), kernel, layout, odd_channels }
    }

    /// Whether the output's bytes are the input's.
    pub fn changes_nothing(self) -> bool {
        self.kernel == Kernel::Copy && self.odd_channels == 0
    }

    /// Whether the element stored at this position only pads a block.
    pub fn is_padding(self, spec: &Spec, position: u64) -> bool {
        let block = self.layout.block();
        self.odd_channels > 0 && position % block >= self.odd_channels && {
            let (full, pixels) = block_rows(spec);
            position / block % (full + pixels) >= full
        }
    }

    pub fn map_bytes(self, spec: &Spec) -> u64 {
        if self.odd_channels == 0 {
            0
        } else {
            spec.shape()[0].saturating_mul(2 * Spans::BYTES_EACH)
        }
    }

    /// A row is one element. With padding it is one pixel of a block, and the last blocks have a pass
    /// of their own.
    pub fn maps(self, spec: &Spec) -> RowMaps {
        if self.odd_channels == 0 {
            return smallvec![RowMap::range(0, 0, spec.bytes() / self.element_bytes)];
        }
        let (images, (full, pixels)) = (spec.shape()[0], block_rows(spec));
        let of_each_image = |(first, rows): (u64, u64)| {
            let mut spans = Spans::with_capacity(images as usize);
            for start in (0..images).map(|image| image * (full + pixels) + first) {
                spans.skip_to(start);
                spans.push(rows, SpanSource::From(start));
            }
            spans.finish()
        };
        [(0, full), (full, pixels)].into_iter().map(of_each_image).collect()
    }

    pub fn lower(self) -> Pattern {
        let row_bytes =
            self.element_bytes * if self.odd_channels == 0 { 1 } else { self.layout.block() };
        let dst = Place { slot: 0, offset: 0, row_stride: row_bytes };
        let src = Some(Place { row_stride: self.kernel.source_bytes(row_bytes), ..dst });
        let first = |bytes| Move::of_kernel(self.kernel, src, dst, bytes);
        let mut passes = vec![Pass::mapped(vec![first(row_bytes)], Fill::ZERO)];
        if self.odd_channels > 0 {
            let offset = self.odd_channels * self.element_bytes;
            let padding = Move::new(None, Place { offset, ..dst }, row_bytes - offset, []);
            passes.push(Pass::mapped(vec![first(offset), padding], Fill::ZERO));
        }
        Pattern::new(passes)
    }
}

/// The pixels of one image's full blocks, and of its last.
fn block_rows(spec: &Spec) -> (u64, u64) {
    let pixels = product(&spec.shape()[2..]);
    (spec.shape()[1] / spec.layout().block() * pixels, pixels)
}
