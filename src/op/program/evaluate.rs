//! Takes one call of a program to the stages that a device runs: nearly always just one.
//!
//! A compiled program is only bound. Any other is checked as far ahead as its sizes are known, which
//! is to the end unless a step computes another's counts. Then its steps are fused one by one, and a
//! value is built as a temporary only when a step cannot take it as a view.

use std::{
    mem,
    sync::{Arc, Weak},
};

use bytes::Bytes;

use super::{
    compiled::Compiled,
    fuse::{Obstacle, State, Views},
    maps::Maps,
    steps::Steps,
    view::{Derivations, Emitted},
};
use crate::{
    op::{
        meter::{Meter, Pause},
        stage::Stage,
    },
    tensor::Tensor,
};

pub enum Progress {
    /// Its outputs are to be handed to [`Evaluation::resume`].
    Temporary(Stage),
    Last(Stage),
}

pub struct Evaluation {
    steps: Steps,
    compiled: Option<Arc<Compiled>>,
    maps: Maps,
    views: Views,
    fused_steps: usize,
    /// The values that the temporary in flight gives.
    awaited: Vec<usize>,
    temporaries: Vec<(Weak<()>, u64)>,
}

impl Evaluation {
    pub fn new(steps: Steps, compiled: Option<Arc<Compiled>>) -> Self {
        let (maps, views, awaited, temporaries) = Default::default();
        Self { steps, compiled, maps, views, fused_steps: 0, awaited, temporaries }
    }

    pub fn advance(&mut self, meter: &mut Meter) -> Result<Progress, Pause> {
        if let Some(compiled) = &self.compiled {
            if let Some(stage) = compiled.bind(&mut self.steps, &mut self.maps, meter)? {
                return Ok(Progress::Last(stage));
            }
            (self.compiled, self.maps) = Default::default();
        }
        loop {
            for (_, bytes) in
                self.temporaries.extract_if(.., |(alive, _)| alive.strong_count() == 0)
            {
                meter.restate(bytes, 0);
            }
            self.steps.check(meter)?;
            if self.fused_steps == self.steps.program.steps.len() {
                return self.stage(&self.steps.program.outputs, meter).map(Progress::Last);
            }
            match self.fuse_step(meter)? {
                None => self.end_step(),
                Some(Obstacle::Layout) => {
                    self.steps.bind(self.fused_steps, meter)?;
                    return Ok(self.run_alone());
                }
                Some(Obstacle::Views(mut values)) => {
                    values.sort_unstable();
                    values.dedup();
                    let stage = self.stage(&values, meter)?;
                    self.awaited = values;
                    return Ok(Progress::Temporary(stage));
                }
            }
        }
    }

    /// Takes the outputs of a temporary, which the meter has required.
    pub fn resume(&mut self, outputs: impl Iterator<Item = Tensor>, meter: &mut Meter) {
        let (temporary, mut bytes) = (Arc::new(()), 0);
        for (value, tensor) in mem::take(&mut self.awaited).into_iter().zip(outputs) {
            bytes += tensor.spec.bytes();
            self.steps.values[value].tensor = tensor;
            self.views.set(value, State::Stored(Some(Arc::clone(&temporary))));
            self.release(value);
        }
        meter.restate(0, bytes);
        self.temporaries.push((Arc::downgrade(&temporary), bytes));
    }

    fn fuse_step(&mut self, meter: &mut Meter) -> Result<Option<Obstacle>, Pause> {
        let at = self.fused_steps;
        let (lead, band_bytes) = match self.views.measure(&self.steps, at) {
            Ok(measures) => measures,
            Err(obstacle) => return Ok(Some(obstacle)),
        };
        self.steps.bind(at, meter)?;
        meter.afford(band_bytes)?;
        let mut derived = Derivations { first: self.maps.count(), list: Vec::new() };
        let results = self.views.fuse(&self.steps, at, lead, &mut derived);
        let (map_bytes, is_worth_it) = self.maps.cost(&derived.list, &self.steps, at);
        if !is_worth_it && let unbuilt @ [_, ..] = &self.views.among(self.steps.sources(at))[..] {
            return Ok(Some(Obstacle::Views(unbuilt.to_vec())));
        }
        meter.charge(band_bytes.saturating_add(map_bytes))?;
        self.maps.derive(&derived.list, &self.steps);
        self.views.keep(&self.steps, at, results);
        Ok(None)
    }

    /// Runs the next step, which is bound, as the op that it is, on stored inputs.
    fn run_alone(&mut self) -> Progress {
        let (program, steps) = (Arc::clone(&self.steps.program), &mut self.steps);
        let (step, (outline, binding)) =
            (&program.steps[self.fused_steps], &mut steps.checked[self.fused_steps]);
        let binding = binding.take().expect("the step was just bound");
        let inputs = step.inputs.iter().map(|&value| steps.values[value].tensor.data.clone());
        let stage = Stage::of(outline.key.clone(), outline.outputs.clone(), binding, inputs);
        let stage = Stage { missing_ids: steps.missing_ids, ..stage };
        self.end_step();
        if self.fused_steps == program.steps.len()
            && step.outputs.clone().eq(program.outputs.iter().copied())
        {
            return Progress::Last(stage);
        }
        self.awaited = step.outputs.clone().collect();
        Progress::Temporary(stage)
    }

    fn end_step(&mut self) {
        let program = Arc::clone(&self.steps.program);
        let step = &program.steps[self.fused_steps];
        self.fused_steps += 1;
        step.inputs
            .iter()
            .copied()
            .chain(step.outputs.clone())
            .for_each(|value| self.release(value));
    }

    fn release(&mut self, value: usize) {
        if self.steps.program.needed_until[value] <= self.fused_steps {
            self.steps.values[value].tensor.data = Bytes::new();
            self.views.set(value, State::Stored(None));
        }
    }

    fn stage(&self, values: &[usize], meter: &mut Meter) -> Result<Stage, Pause> {
        meter.charge(self.views.emitted_bytes(values))?;
        let Emitted { fused, maps, sources } = self.views.emit(&self.steps, values);
        let sources = sources.iter().map(|source| source.data.clone());
        Ok(self.maps.stage(&self.steps, values, (fused, &maps), sources))
    }
}
