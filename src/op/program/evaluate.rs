//! Takes one call of a program to the stages that a device runs: nearly always just one.
//!
//! Steps are first checked as far ahead as their sizes are known, which is to the end unless a step
//! computes another's counts. Then they are fused one by one, and a value is built as a temporary
//! only when a step cannot take it as a view.

use std::{
    borrow::Cow,
    collections::VecDeque,
    mem,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use smallvec::SmallVec;

use super::{
    Program, Step,
    fuse::{BAND_BYTES, Fusion},
    view::{Fused, Source, View},
};
use crate::{
    error::{Result, ensure, error, quoted},
    metrics::OpLabel,
    op::{Binding, Key, Meter, Op, Outline, Pause, Specs, Stage, key::Form},
    tensor::{Spec, Table, Tensor},
};

/// The structures that describe one value.
const VALUE_BYTES: u64 = 512;

pub enum Progress {
    /// Its outputs are to be handed to [`Evaluation::resume`].
    Temporary(Stage),
    Last(Stage),
}

struct Value {
    /// Its data is there only while it is stored.
    tensor: Tensor,
    state: State,
    /// A table with keys whose rows it has, though it has lost their keys.
    lost_keys: Option<Arc<Table>>,
}

enum State {
    /// Its step has not been fused, or it is no longer needed.
    Absent,
    Stored(Arc<Source>),
    /// Stored, and the work of the host rather than of a plan.
    Computed(Arc<Source>),
    Viewed(View),
}

impl Value {
    fn new(tensor: Tensor, state: fn(Arc<Source>) -> State, temporary: Option<Arc<()>>) -> Self {
        let source = Source { data: tensor.data.clone(), _temporary: temporary };
        Self {
            state: if tensor.has_data() { state(Arc::new(source)) } else { State::Absent },
            tensor,
            lost_keys: None,
        }
    }

    /// The table with keys that it is, or is made of.
    fn keyed_table(&self) -> Option<&Arc<Table>> {
        let own = self.tensor.table.as_ref().filter(|table| table.keys.is_some());
        own.or(self.lost_keys.as_ref())
    }

    fn view(&self, lead: usize) -> Cow<'_, View> {
        match &self.state {
            State::Viewed(view) => Cow::Borrowed(view),
            State::Stored(source) | State::Computed(source) => {
                Cow::Owned(View::of(source, &self.tensor.spec, lead))
            }
            State::Absent => unreachable!("a step is fused after those that it reads"),
        }
    }

    fn lead(&self) -> Option<usize> {
        if let State::Viewed(view) = &self.state { Some(view.lead) } else { None }
    }
}

pub struct Evaluation {
    program: Arc<Program>,
    values: Vec<Value>,
    /// The steps that are checked and not yet fused.
    checked: VecDeque<(Outline, Option<Binding>)>,
    fused_steps: usize,
    /// The values that the temporary in flight gives.
    awaited: Vec<usize>,
    temporaries: Vec<(Weak<()>, u64)>,
    missing_ids: u64,
}

type Tensors = SmallVec<[Tensor; 4]>;

impl Evaluation {
    /// An input may lack its data only for [`Evaluation::check`].
    pub fn new(program: Arc<Program>, inputs: impl Iterator<Item = Tensor>) -> Self {
        let mut values = Vec::with_capacity(program.needed_until.len().min(64));
        values.extend(inputs.map(|input| Value::new(input, State::Stored, None)));
        let (checked, awaited, temporaries) = Default::default();
        Self { program, values, checked, fused_steps: 0, awaited, temporaries, missing_ids: 0 }
    }

    /// The number of the step that the last error came from.
    pub fn checked_steps(&self) -> usize {
        self.fused_steps + self.checked.len()
    }

    /// Checks the steps up to the first whose size depends on bytes that are not at hand. Returns
    /// the program's outputs if it got to the end.
    pub fn check(
        &mut self,
        meter: &mut Meter,
    ) -> Result<Option<impl Iterator<Item = &Spec>>, Pause> {
        let program = Arc::clone(&self.program);
        for (at, step) in program.steps.iter().enumerate().skip(self.checked_steps()) {
            let inputs = self.tensors(&step.inputs);
            if step
                .op
                .sizing_input()
                .and_then(|at| inputs.get(at))
                .is_some_and(|input| !input.has_data())
            {
                return Ok(None);
            }
            let blame = |cause| program.blame(at, cause);
            let mut outline = step.op.check(&inputs).map_err(blame)?;
            check_names(&step.op, outline.outputs.len(), step.outputs.len()).map_err(blame)?;
            let lost_keys = self.lost_keys(step, outline.key.sources()).map_err(blame)?;
            // Later checks need the LoDs that binding builds. Indices decide none, and can wait.
            let indexed = matches!(step.op, Op::GatherRows { .. } | Op::ScatterRows { .. });
            let described = VALUE_BYTES * (inputs.len() + step.outputs.len()) as u64;
            meter.charge(described.saturating_add(if indexed {
                0
            } else {
                outline.binding_bytes()
            }))?;
            let binding = (!indexed)
                .then(|| step.op.bind(&inputs, &mut outline))
                .transpose()
                .map_err(blame)?;

            let computed = binding.as_ref().map_or(&[][..], |binding| &binding.computed);
            let moved = outline.outputs.len() - computed.len();
            self.values.extend(outline.outputs.iter().enumerate().map(|(at, spec)| {
                match at.checked_sub(moved) {
                    None => Value {
                        lost_keys: lost_keys.clone(),
                        ..Value::new(Tensor::new(spec.clone(), Bytes::new()), State::Stored, None)
                    },
                    Some(at) => Value::new(
                        Tensor::new(spec.clone(), computed[at].clone()),
                        State::Computed,
                        None,
                    ),
                }
            }));
            self.checked.push_back((outline, binding));
        }
        Ok(Some(self.program.outputs.iter().map(|&value| &self.values[value].tensor.spec)))
    }

    /// Only a gather reads a table by its keys. Any other op leaves them behind, and a gather from
    /// its output would take the caller's keys for row numbers.
    fn lost_keys(&self, step: &Step, sources: usize) -> Result<Option<Arc<Table>>> {
        let mut sources = step.inputs[..sources].iter().map(|&value| &self.values[value]);
        if !matches!(step.op, Op::GatherRows { .. }) {
            return Ok(sources.find_map(Value::keyed_table).cloned());
        }
        match sources.find_map(|source| source.lost_keys.as_ref()) {
            None => Ok(None),
            Some(table) => Err(error!(
                BadRequest,
                "gather_rows: input 0 is made from table {}, whose keys it does not have; \
                 gather from that table first, and then join or split the rows",
                quoted(&table.name)
            )),
        }
    }

    pub fn advance(&mut self, meter: &mut Meter) -> Result<Progress, Pause> {
        let program = Arc::clone(&self.program);
        loop {
            self.temporaries.retain(|(alive, bytes)| {
                alive.strong_count() > 0 || (meter.restate(*bytes, 0), false).1
            });
            self.check(meter)?;
            let Some(step) = program.steps.get(self.fused_steps) else {
                return Ok(Progress::Last(self.stage(&program.outputs, meter)?));
            };
            let integers = step.op.integer_input().map(|at| step.inputs[at]);
            if let Some(value) = integers.filter(|&value| self.values[value].lead().is_some()) {
                return self.build(vec![value], meter);
            }
            if let Some(progress) = self.fuse_step(&program, meter)? {
                return Ok(progress);
            }
        }
    }

    /// Takes the outputs of a temporary, which the meter has required.
    pub fn resume(&mut self, outputs: impl Iterator<Item = Tensor>, meter: &mut Meter) {
        let (temporary, mut bytes) = (Arc::new(()), 0);
        for (value, tensor) in mem::take(&mut self.awaited).into_iter().zip(outputs) {
            bytes += tensor.spec.bytes();
            self.values[value] = Value {
                lost_keys: self.values[value].lost_keys.take(),
                ..Value::new(tensor, State::Stored, Some(Arc::clone(&temporary)))
            };
            self.release(value);
        }
        meter.restate(0, bytes);
        self.temporaries.push((Arc::downgrade(&temporary), bytes));
    }

    fn fuse_step(
        &mut self,
        program: &Program,
        meter: &mut Meter,
    ) -> Result<Option<Progress>, Pause> {
        let (at, step) = (self.fused_steps, &program.steps[self.fused_steps]);
        let inputs = self.tensors(&step.inputs);
        let (outline, binding) = &mut self.checked[0];
        let binding = match binding {
            Some(binding) => binding,
            None => {
                meter.charge(outline.binding_bytes())?;
                let bound =
                    step.op.bind(&inputs, outline).map_err(|cause| program.blame(at, cause))?;
                self.missing_ids += bound.missing_ids;
                binding.insert(bound)
            }
        };
        let sources = &step.inputs[..outline.key.sources()];
        let fusion = Fusion {
            op: &step.op,
            step: at,
            outline,
            maps: &binding.maps,
            inputs: &inputs[..sources.len()],
        };
        let lead = fusion.lead(sources.iter().find_map(|&value| self.values[value].lead()));
        let viewed_other_than = |lead: Option<usize>| -> Vec<usize> {
            let differs =
                |value: &usize| self.values[*value].lead().is_some_and(|own| Some(own) != lead);
            sources.iter().copied().filter(differs).collect()
        };
        let unfit = viewed_other_than(lead);
        if !unfit.is_empty() {
            return self.build(unfit, meter).map(Some);
        }
        let Some(lead) = lead else { return Ok(Some(self.run_alone(program, inputs))) };

        let views: SmallVec<[_; 4]> =
            sources.iter().map(|&value| self.values[value].view(lead)).collect();
        let (bytes, worth_it) = fusion.cost(&views);
        if !worth_it && let viewed @ [_, ..] = &viewed_other_than(None)[..] {
            drop(views);
            return self.build(viewed.to_vec(), meter).map(Some);
        }
        meter.charge(bytes)?;
        let mut results = fusion.apply(&views).into_iter();
        drop(views);
        for value in &mut self.values[step.outputs.clone()] {
            if matches!(value.state, State::Absent)
                && let Some(view) = results.next()
            {
                value.state = State::Viewed(view);
            }
        }
        self.end_step(program);
        Ok(None)
    }

    /// Runs the next step as the op that it is, on stored inputs.
    fn run_alone(&mut self, program: &Program, inputs: Tensors) -> Progress {
        let outputs = program.steps[self.fused_steps].outputs.clone();
        let Some((Outline { key, outputs: specs, .. }, Some(binding))) = self.end_step(program)
        else {
            unreachable!("a step is bound before it runs")
        };
        let stage = Stage {
            missing_ids: self.missing_ids,
            ..Stage::of(key, specs, binding, inputs.into_iter().map(|input| input.data))
        };
        if self.fused_steps == program.steps.len()
            && outputs.clone().eq(program.outputs.iter().copied())
        {
            return Progress::Last(stage);
        }
        self.awaited = outputs.collect();
        Progress::Temporary(stage)
    }

    fn end_step(&mut self, program: &Program) -> Option<(Outline, Option<Binding>)> {
        let step = &program.steps[self.fused_steps];
        self.fused_steps += 1;
        step.inputs
            .iter()
            .copied()
            .chain(step.outputs.clone())
            .for_each(|value| self.release(value));
        self.checked.pop_front()
    }

    fn release(&mut self, value: usize) {
        if self.program.needed_until[value] <= self.fused_steps {
            self.values[value].tensor.data = Bytes::new();
            self.values[value].state = State::Absent;
        }
    }

    fn build(&mut self, mut values: Vec<usize>, meter: &mut Meter) -> Result<Progress, Pause> {
        values.sort_unstable();
        values.dedup();
        let stage = self.stage(&values, meter)?;
        self.awaited = values;
        Ok(Progress::Temporary(stage))
    }

    fn stage(&self, values: &[usize], meter: &mut Meter) -> Result<Stage, Pause> {
        // An output that is named again has its bands again.
        let bands = |&value: &usize| {
            if let State::Viewed(view) = &self.values[value].state { view.bands() } else { 1 }
        };
        meter.charge(BAND_BYTES * values.iter().map(bands).sum::<usize>() as u64)?;
        let (mut views, mut outputs, mut computed) =
            (SmallVec::<[_; 2]>::new(), Specs::new(), Vec::new());
        for (at, value) in values.iter().map(|&value| &self.values[value]).enumerate() {
            outputs.push(value.tensor.spec.clone());
            match &value.state {
                State::Computed(source) => computed.push((at, source.data.clone())),
                _ => views.push(value.view(value.tensor.spec.shape().len().min(1))),
            }
        }
        let (fused, maps, bases, sources) = Fused::emit(views.iter().map(|view| &**view));
        // The moves are in bytes, so programs and recipes of any dtype share a primitive.
        let key = Key { op: OpLabel::Program, element_bytes: 1, form: Form::Fused(fused) };
        Ok(Stage { key, maps, bases, sources, outputs, computed, missing_ids: self.missing_ids })
    }

    fn tensors(&self, values: &[usize]) -> Tensors {
        values.iter().map(|&value| self.values[value].tensor.clone()).collect()
    }
}

fn check_names(op: &Op, outputs: usize, names: usize) -> Result<()> {
    ensure!(
        outputs == names,
        BadRequest,
        "{} gives {outputs} outputs, but the step names {names}; name one \"\" to leave it unused",
        op.label().name()
    );
    Ok(())
}
