//! Lays a batch out in one stretch of device memory, so that it crosses the bus once each way:
//!
//! ```text
//! | outputs | inputs, indices | records, tasks |
//!  download  `---------- upload ---------------'
//! ```
//!
//! Tables lie elsewhere on the device. The kernel's offsets count from the lowest address that the
//! batch uses, which puts this stretch at the launch's `origin`.

use bytemuck::Pod;

use super::{
    Gpu, Tuning, copy,
    records::{Axis, Divisor, Kind, Task},
    weave,
};
use crate::{
    backend::Work,
    error::{Result, error},
    plan::{Loop, Place, Rows, Unit},
};

/// A cache line of the device. It also pads every slot to the 16 bytes that the kernel may read.
pub const SLOT_ALIGN: u64 = 128;

/// Host bytes, and the offset at which they belong on the device.
pub type Segment<'a> = (u64, &'a [u8]);

pub struct Image<'a> {
    /// Where each job's output buffer starts.
    pub outputs: Vec<u64>,
    pub upload_start: u64,
    /// In order of offset.
    data: Vec<Segment<'a>>,
    records: Records,
    pub launch: Launch,
    /// Whether it reads a table, and so holds only for the address that it was made for.
    pub is_anchored: bool,
}

#[derive(Clone, Copy)]
pub struct Launch {
    pub origin: u64,
    pub tasks: u64,
    pub task_count: u32,
    pub tiles: u32,
}

/// The offsets of one job's slots.
pub struct Slots<'a> {
    inputs: &'a [u64],
    output: u64,
    output_offsets: &'a [u64],
}

impl Slots<'_> {
    pub fn src(&self, place: &Place, row: u64) -> u64 {
        self.inputs[place.slot] + place.offset + row * place.row_stride
    }

    pub fn dst(&self, place: &Place, row: u64) -> u64 {
        self.output + self.output_offsets[place.slot] + place.offset + row * place.row_stride
    }
}

impl<'a> Image<'a> {
    /// For memory that starts at `address`. Its size is the same for any.
    pub fn new(
        batch: impl Iterator<Item = &'a Work<Tuning>> + Clone,
        gpu: &Gpu,
        address: u64,
    ) -> Result<Self> {
        let inputs = batch.clone().flat_map(|work| &work.inputs);
        let tables: Vec<Option<u64>> = inputs.map(|input| gpu.address_of(input)).collect();
        let base = tables.iter().flatten().fold(address, |lowest, &table| lowest.min(table));
        let (origin, is_anchored) = (address - base, tables.iter().any(Option::is_some));
        let mut end = 0u64;
        let mut claim = |bytes: u64| {
            let start = end;
            end += bytes.next_multiple_of(SLOT_ALIGN);
            start
        };
        let outputs: Vec<u64> = batch.clone().map(|work| claim(work.plan.buffer_bytes())).collect();
        let upload_start = claim(0);
        let (mut data, mut offsets) = (Vec::<Segment<'a>>::new(), Vec::with_capacity(tables.len()));
        let mut upload = |bytes: &'a [u8]| {
            let offset = claim(bytes.len() as u64);
            data.push((offset, bytes));
            origin + offset
        };
        let mut tables = tables.into_iter();
        for work in batch.clone() {
            for (input, table) in work.inputs.iter().zip(&mut tables) {
                // A plan that moves nothing reads nothing, however large its inputs.
                let bytes = if work.plan.moved_bytes() > 0 { &input[..] } else { &[] };
                offsets.push(table.map_or_else(|| upload(bytes), |table| table - base));
            }
            for (_, map) in work.plan.passes() {
                if let Rows::Index { index, .. } = map.rows() {
                    offsets.push(upload(bytemuck::cast_slice(index)));
                }
            }
        }

        let mut records =
            Records { start: claim(0), origin, bytes: Vec::new(), tasks: Vec::new(), tiles: 0 };
        let mut rest = &offsets[..];
        for (work, &output) in batch.zip(&outputs) {
            let inputs;
            (inputs, rest) = rest.split_at(work.inputs.len());
            let slots = Slots {
                inputs,
                output: origin + output,
                output_offsets: work.plan.output_offsets(),
            };
            records.add_plan(work, &slots, &mut rest);
        }
        let tiles = i32::try_from(records.tiles).map_err(|_| {
            error!(TooLarge, "the job needs more blocks than a GPU launch can have")
        })?;
        let tasks = std::mem::take(&mut records.tasks);
        let launch = Launch {
            origin,
            task_count: tasks.len() as u32,
            tasks: records.table(tasks),
            tiles: tiles as u32,
        };
        Ok(Self { outputs, upload_start, data, records, launch, is_anchored })
    }

    /// Everything to upload, in order of offset.
    pub fn segments(&self) -> impl Iterator<Item = Segment<'_>> {
        self.data.iter().copied().chain([self.records()])
    }

    pub fn records(&self) -> Segment<'_> {
        (self.records.start, &self.records.bytes)
    }

    pub fn device_bytes(&self) -> u64 {
        self.records.start + self.records.bytes.len() as u64
    }
}

/// The kernel's instructions, as they are written.
pub struct Records {
    start: u64,
    origin: u64,
    bytes: Vec<u8>,
    tasks: Vec<Task>,
    tiles: u64,
}

impl Records {
    /// `indices` starts with the offsets of this plan's indices, and is moved past them.
    fn add_plan(&mut self, work: &Work<Tuning>, slots: &Slots<'_>, indices: &mut &[u64]) {
        for ((pass, map), units) in work.plan.passes().zip(&work.plan.tuning().passes) {
            let table = match map.rows() {
                Rows::Range { .. } => 0,
                Rows::Index { .. } => indices.split_off_first().copied().unwrap_or(0),
                Rows::Spans(spans) => self.table(spans.iter().map(copy::span_record)),
            };
            for unit in units.iter().filter(|_| map.steps() > 0) {
                match unit {
                    Unit::Weave(found) if map.steps() > 1 => {
                        weave::add_columns(self, slots, pass, map, found)
                    }
                    // A single row has nothing to transpose.
                    Unit::Weave(found) => {
                        let moves = &pass.moves()[found.moves.clone()];
                        moves
                            .iter()
                            .for_each(|each| copy::add(self, slots, each, pass.fill(), map, table));
                    }
                    Unit::Single(at) => {
                        let each = &pass.moves()[*at];
                        if !weave::add_transposition(self, slots, each, map) {
                            copy::add(self, slots, each, pass.fill(), map, table);
                        }
                    }
                }
            }
        }
    }

    /// Appends a table on a 16-byte edge, and returns its offset on the device.
    pub fn table<T: Pod>(&mut self, items: impl IntoIterator<Item = T>) -> u64 {
        self.bytes.resize(self.bytes.len().next_multiple_of(16), 0);
        let offset = self.origin + self.start + self.bytes.len() as u64;
        items.into_iter().for_each(|item| self.bytes.extend_from_slice(bytemuck::bytes_of(&item)));
        offset
    }

    /// Takes loops outermost first, as a move has them.
    pub fn axes(&mut self, loops: &[Loop]) -> u64 {
        self.table(loops.iter().rev().map(|each| Axis {
            count: Divisor::new(each.count),
            src_stride: each.src_stride,
            dst_stride: each.dst_stride,
        }))
    }

    pub fn task(&mut self, kind: Kind, record: impl Pod, tiles: u64) {
        let record = self.table([record]);
        self.tasks.push(Task { first_tile: self.tiles as u32, kind: kind as u32, record });
        self.tiles += tiles;
    }
}

/// The widest word, up to 16 bytes, of which all these addresses and sizes are multiples.
pub fn word_bytes(numbers: impl IntoIterator<Item = u64>) -> u64 {
    1 << numbers.into_iter().fold(16, |bits, number| bits | number).trailing_zeros()
}
