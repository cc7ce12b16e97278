//! One request's way to the job that answers it, as a state machine. It stops wherever its driver has
//! to act: to reserve memory, to move to another thread, or to run a temporary.

use std::sync::Arc;

use bytes::Bytes;

use super::{DeviceKind, Request, Response, Sharing, Stats, Work};
use crate::{
    error::{Result, ensure},
    limits::{MAX_COPIED_OUTPUT_BYTES, MAX_REPLY_OFFSETS},
    memory::{Pool, SharedRange},
    metrics::OpLabel,
    op::{Evaluation, Meter, Op, Outline, Pause, Progress, Stage},
    plan::OUTPUT_ALIGN,
    tensor::Spec,
};

/// The structures that describe one input or output, in the job, the plan and the reply.
const BYTES_PER_TENSOR: u64 = 512;
/// An offset takes ten bytes at most on the wire.
const WIRE_BYTES_PER_OFFSET: u64 = 10;

pub struct Course {
    request: Request,
    device: DeviceKind,
    meter: Meter,
    state: State,
    /// The outputs' bytes that travel in the reply, once they are known.
    inline_bytes: u64,
    earlier: Option<Stats>,
}

// An op is the common case, and is kept out of a box to spare it an allocation.
#[allow(clippy::large_enum_variant)]
enum State {
    Fresh,
    Op(Outline),
    /// With the stage that waits for its memory, if there is one.
    Program(Box<(Evaluation, Option<Progress>)>),
}

pub enum Next {
    /// Reserve this much in all beside the inputs, and go on.
    Room(u64),
    /// Go on where it may take long.
    Slow,
    /// Submit this, and hand its response to [`Course::resume`].
    Temporary(Ready),
    Last(Ready),
}

/// A stage whose memory is reserved.
pub struct Ready {
    pub(super) stage: Stage,
    pub(super) label: OpLabel,
    pub(super) device: DeviceKind,
    /// Held until the last byte of the reply is gone.
    pub(super) reply_bytes: u64,
    pub(super) sharing: Option<Box<Sharing>>,
    pub(super) names: Option<Arc<[String]>>,
    /// The sum over the temporaries before it.
    pub(super) earlier: Option<Stats>,
}

impl Ready {
    /// Keeps this much more of the reservation until the reply has gone.
    pub fn keeping(self, bytes: u64) -> Self {
        Self { reply_bytes: self.reply_bytes + bytes, ..self }
    }
}

impl Course {
    pub(super) fn new(request: Request, device: DeviceKind) -> Self {
        Self {
            request,
            device,
            meter: Meter::default(),
            state: State::Fresh,
            inline_bytes: 0,
            earlier: None,
        }
    }

    pub fn inline_bytes(&self) -> u64 {
        self.inline_bytes
    }

    /// Goes on with `room_bytes` reserved beside the inputs.
    pub fn advance(
        &mut self,
        room_bytes: u64,
        may_be_slow: bool,
        pool: &Arc<Pool>,
    ) -> Result<Next> {
        self.meter.allow(room_bytes, may_be_slow);
        self.step(pool).or_else(|pause| match pause {
            Pause::Room(bytes) => Ok(Next::Room(bytes)),
            Pause::Slow => Ok(Next::Slow),
            Pause::Failed(error) => Err(error),
        })
    }

    pub fn resume(&mut self, Response { outputs, stats, .. }: Response) {
        self.earlier = Some(stats);
        if let State::Program(program) = &mut self.state {
            program.0.resume(outputs.into_iter(), &mut self.meter);
        }
    }

    fn step(&mut self, pool: &Arc<Pool>) -> Result<Next, Pause> {
        if let State::Fresh = self.state {
            self.copy_shared_integers(pool)?;
            let inputs = &self.request.inputs;
            self.state = match &self.request.work {
                Work::Op(op) => State::Op(op.check(inputs)?),
                Work::Program(program, positions) => {
                    let inputs = positions.iter().map(|&at| inputs[at].clone());
                    State::Program(Box::new((Evaluation::new(Arc::clone(program), inputs), None)))
                }
            };
        }
        let Request { work, inputs, sharing, .. } = &mut self.request;
        let (meter, inline_bytes) = (&mut self.meter, &mut self.inline_bytes);
        let mut require_reply = |meter: &Meter, outputs: &[Spec], new_offsets, job_bytes: u64| {
            let regions = match sharing {
                Some(sharing) => sharing
                    .fit(outputs)
                    .map_err(|cause| cause.within(work.title()))
                    .map(|()| &sharing.outputs[..])?,
                None => &[],
            };
            let size = ReplySize::of(outputs, regions, new_offsets)?;
            *inline_bytes = size.inline_bytes;
            meter.require(size.bytes.saturating_add(job_bytes)).map(|()| size.bytes)
        };
        let (stage, reply_bytes, names) = match (&mut self.state, &*work) {
            (State::Op(outline), Work::Op(op)) => {
                let job_bytes = job_bytes(outline, inputs.len());
                let reply_bytes =
                    require_reply(meter, &outline.outputs, outline.new_offsets, job_bytes)?;
                meter.charge(outline.binding_bytes())?;
                let binding = op.bind(inputs, outline)?;
                let State::Op(Outline { key, outputs, .. }) =
                    std::mem::replace(&mut self.state, State::Fresh)
                else {
                    unreachable!("the state was just matched")
                };
                (
                    Stage::of(key, outputs, binding, inputs.drain(..).map(|input| input.data)),
                    reply_bytes,
                    None,
                )
            }
            (State::Program(state), Work::Program(program, _)) => {
                let (evaluation, waiting) = &mut **state;
                let progress = waiting.take().map_or_else(|| evaluation.advance(meter), Ok)?;
                let required = match &progress {
                    Progress::Last(stage) => {
                        require_reply(meter, &stage.outputs, 0, stage.described_bytes())
                    }
                    Progress::Temporary(stage) => {
                        let size = ReplySize::of(&stage.outputs, &[], 0)?.bytes;
                        meter.require(size.saturating_add(stage.described_bytes())).map(|()| 0)
                    }
                };
                match (required, progress) {
                    (Err(pause), progress) => return Err((*waiting = Some(progress), pause).1),
                    (Ok(bytes), Progress::Last(stage)) => {
                        (stage, bytes, Some(Arc::clone(&program.output_names)))
                    }
                    (Ok(_), Progress::Temporary(stage)) => {
                        return Ok(Next::Temporary(self.ready(stage)));
                    }
                }
            }
            _ => unreachable!("the state was made from the work"),
        };
        // Only the job may keep the inputs now, since their memory is given back when it has run.
        self.state = State::Fresh;
        self.request.inputs.clear();
        Ok(Next::Last(Ready {
            reply_bytes,
            names,
            sharing: self.request.sharing.take(),
            ..self.ready(stage)
        }))
    }

    fn ready(&self, stage: Stage) -> Ready {
        let (label, device, earlier) = (self.request.work.label(), self.device, self.earlier);
        Ready { stage, label, device, reply_bytes: 0, sharing: None, names: None, earlier }
    }

    /// Their owner could change them between their check and their use.
    fn copy_shared_integers(&mut self, pool: &Arc<Pool>) -> Result<(), Pause> {
        let Request { work, inputs, sharing: Some(sharing), .. } = &mut self.request else {
            return Ok(());
        };
        let read = work.integer_inputs();
        let shared = || sharing.inputs.iter().filter(|(at, _)| read.contains(at));
        self.meter.charge(shared().map(|(_, range)| range.size()).sum())?;
        for (at, range) in shared() {
            let mut copy = pool.take(range.size() as usize)?;
            copy.copy_from_slice(range.as_ref());
            range.verify()?;
            inputs[*at].data = Bytes::from_owner(copy);
        }
        Ok(())
    }
}

/// What a request will need beside its inputs, as far as that shows before all their bytes have come.
pub fn forecast(request: &Request) -> Result<u64> {
    let Request { work, inputs, sharing, .. } = request;
    let regions = sharing.as_ref().map_or(&[][..], |sharing| &sharing.outputs);
    let unread = |op: &Op| {
        op.sizing_input().and_then(|at| inputs.get(at)).is_some_and(|input| !input.has_data())
    };
    match work {
        // Counts in shared memory may be looked at only once they have been copied.
        _ if sharing.as_ref().is_some_and(|sharing| !sharing.inputs.is_empty()) => Ok(0),
        Work::Op(op) if unread(op) => Ok(0),
        Work::Op(op) => {
            let outline = op.check(inputs)?;
            let size = ReplySize::of(&outline.outputs, regions, outline.new_offsets)?;
            Ok(size.bytes.saturating_add(job_bytes(&outline, inputs.len())))
        }
        Work::Program(program, positions) => {
            let mut evaluation = Evaluation::new(
                Arc::clone(program),
                positions.iter().map(|&at| inputs[at].clone()),
            );
            let mut meter = Meter::default();
            meter.allow(0, false);
            match evaluation.check(&mut meter) {
                Err(Pause::Failed(error)) => Err(error),
                Ok(Some(outputs)) => {
                    let size = ReplySize::of(&outputs.cloned().collect::<Vec<_>>(), regions, 0)?;
                    Ok(size.bytes.saturating_add(PROGRAM_BYTES))
                }
                _ => Ok(0),
            }
        }
    }
}

/// Enough for the tables of most programs, so that few have to ask again once their upload is done.
const PROGRAM_BYTES: u64 = 64 << 10;

fn job_bytes(outline: &Outline, inputs: usize) -> u64 {
    outline.table_bytes.saturating_add(BYTES_PER_TENSOR * inputs as u64)
}

struct ReplySize {
    bytes: u64,
    inline_bytes: u64,
}

impl ReplySize {
    /// `new_offsets` counts the LoDs that the outputs do not have yet.
    fn of(outputs: &[Spec], regions: &[Option<SharedRange>], new_offsets: u64) -> Result<Self> {
        let offsets =
            new_offsets + outputs.iter().map(|output| output.lod().offset_count()).sum::<u64>();
        ensure!(
            offsets <= MAX_REPLY_OFFSETS,
            TooLarge,
            "the result has {offsets} LoD offsets, but under any flags a reply holds {MAX_REPLY_OFFSETS} at most"
        );
        // LoDs that the outputs share with the inputs outlive the request's message, so count too.
        let sharing = outputs.chunk_by(|a, b| a.lod().is_shared_with(b.lod()));
        let held_offsets =
            new_offsets + sharing.map(|outputs| outputs[0].lod().offset_count()).sum::<u64>();
        let mut size =
            Self { bytes: offsets * WIRE_BYTES_PER_OFFSET + 8 * held_offsets, inline_bytes: 0 };
        for (at, output) in outputs.iter().enumerate() {
            let bytes = if let Some(Some(_)) = regions.get(at) { 0 } else { output.bytes() };
            let framing =
                BYTES_PER_TENSOR + OUTPUT_ALIGN + bytes.min(MAX_COPIED_OUTPUT_BYTES as u64);
            size.bytes = size.bytes.saturating_add(bytes + framing);
            size.inline_bytes = size.inline_bytes.saturating_add(bytes);
        }
        Ok(size)
    }
}
