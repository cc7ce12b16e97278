//! Encodes a move that converts or reduces. A thread makes each element of its result.

use super::{
    copy,
    encoder::{Encoder, MapTables, Slots},
    records::{self, COPY_TILE_WORDS, Kind, NO_WEIGHTS, THREADS},
};
use crate::{
    plan::{Conversion, Fill, Format, Kernel, Move, RowMap},
    tensor::Encoding,
};

pub fn add(
    out: &mut Encoder,
    slots: &Slots<'_>,
    (each, Conversion { from, via, to }): (&Move, Conversion),
    fill: Fill,
    (map, tables): (&RowMap, MapTables),
) {
    let rows = copy::Walk::new(slots, each, map);
    let (columns, size) = (rows.run_bytes / to.bytes(), to.bytes());
    let rows = rows.record(out, fill, (map, tables.rows), (columns, size));
    let (kind, tile_words, (combine, divisor)) = match each.kernel {
        Kernel::Reduce(_, how) => {
            (Kind::Reduce, THREADS.into(), (how.combine as u32, how.divisor as u32))
        }
        Kernel::Copy | Kernel::Convert(_) => (Kind::Convert, COPY_TILE_WORDS, (0, 0)),
    };
    let from = match from {
        Format::Plain(dtype) => dtype as u32,
        Format::Quantised(Encoding::Int8Rowwise) => records::INT8_ROWWISE,
        Format::Quantised(Encoding::Int4Rowwise) => records::INT4_ROWWISE,
    };
    let record = records::Compute {
        rows,
        offsets: tables.offsets,
        weights: tables.weights.unwrap_or(NO_WEIGHTS),
        from,
        via: via.map_or(0, |dtype| dtype as u32),
        to: to as u32,
        combine,
        divisor,
        unused: 0,
    };
    out.task(kind, record, rows.words.div_ceil(tile_words));
}
