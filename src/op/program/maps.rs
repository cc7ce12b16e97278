//! Names for row maps, which hold for any row counts, and the maps that they stand for in one call.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;

use super::steps::Steps;
use crate::{
    op::{fused::Fused, key::Key, stage::Stage},
    plan::{Bags, Composition, RowMap, Rows, Spans},
    tensor::product,
};

/// Derived maps may always take this much. Past it, they must be smaller than what they stand for.
const FREE_MAP_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Map {
    /// Every row of a value, whose first `lead` dims are its rows.
    All { value: usize, lead: usize },
    /// One that binding a step gives.
    Own { step: usize, at: usize },
    /// The same, for a range of the first dim of a value that has several dims as its rows.
    Folded { step: usize, at: usize, value: usize, lead: usize },
    /// The result of the derivation with this number.
    Derived(usize),
}

pub enum Derivation {
    Blanks(Map),
    RangeOf {
        outer: Map,
        inner: Map,
    },
    Composed {
        outer: Map,
        inner: Map,
        covered: bool,
        keep_blanks: bool,
    },
    /// A step's bags, of the rows that `inner` gives.
    Pooled {
        bags: Map,
        inner: Map,
    },
}

/// The results of one call's derivations so far.
#[derive(Default)]
pub struct Maps(Vec<RowMap>);

impl Maps {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// What one step's derivations allocate at most, and whether that is better than building the
    /// step's inputs first.
    pub fn cost(&self, derivations: &[Derivation], steps: &Steps, step: usize) -> (u64, bool) {
        let bytes = |derivation: &Derivation| match *derivation {
            Derivation::Blanks(map) => self.get(map, steps).runs() as u64 * Spans::BYTES_EACH,
            Derivation::RangeOf { .. } => 0,
            Derivation::Pooled { bags, .. } => {
                size_of_val(bags_of(&self.get(bags, steps)).members()) as u64
            }
            Derivation::Composed { outer, inner, covered, keep_blanks } => {
                let (outer, inner) = (&self.get(outer, steps), &self.get(inner, steps));
                Composition { outer, inner, covered, keep_blanks }.bytes()
            }
        };
        let bytes = derivations.iter().map(bytes).fold(0, u64::saturating_add);
        let inputs = steps.sources(step).iter().map(|&value| steps.spec(value).bytes());
        (bytes, bytes <= inputs.fold(0, u64::saturating_add).max(FREE_MAP_BYTES))
    }

    pub fn derive(&mut self, derivations: &[Derivation], steps: &Steps) {
        for derivation in derivations {
            let get = |map| self.get(map, steps);
            let map = match *derivation {
                Derivation::Blanks(map) => get(map).blanks(),
                Derivation::Pooled { bags, inner } => {
                    RowMap::bags(bags_of(&get(bags)).through(&get(inner)))
                }
                Derivation::RangeOf { outer, inner } => get(outer).range_of(&get(inner)),
                Derivation::Composed { outer, inner, covered, keep_blanks } => {
                    Composition { outer: &get(outer), inner: &get(inner), covered, keep_blanks }
                        .build()
                }
            };
            self.0.push(map);
        }
    }

    /// The stage that gives these values by these passes, each under its map.
    pub fn stage(
        &self,
        steps: &Steps,
        values: &[usize],
        (fused, maps): (Arc<Fused>, &[Map]),
        sources: impl Iterator<Item = Bytes>,
    ) -> Stage {
        let outputs = values.iter().map(|&value| &steps.values[value]);
        let computed = outputs.clone().enumerate().filter(|(_, value)| value.is_computed);
        Stage {
            key: Key::Fused(fused),
            maps: maps.iter().map(|&map| self.get(map, steps).into_owned()).collect(),
            sources: sources.collect(),
            outputs: outputs.map(|value| value.tensor.spec.clone()).collect(),
            computed: computed.map(|(at, value)| (at, value.tensor.data.clone())).collect(),
            missing_ids: steps.missing_ids,
        }
    }

    fn get<'a>(&'a self, map: Map, steps: &'a Steps) -> Cow<'a, RowMap> {
        let own = |step: usize, at: usize| {
            &steps.checked[step].1.as_ref().expect("a step is bound before its maps are used").maps
                [at]
        };
        match map {
            Map::All { value, lead } => {
                Cow::Owned(RowMap::range(0, 0, product(&steps.spec(value).shape()[..lead])))
            }
            Map::Own { step, at } => Cow::Borrowed(own(step, at)),
            // Folding overflows only for a tensor with no bytes, whose map is never used.
            Map::Folded { step, at, value, lead } => {
                let fold = product(&steps.spec(value).shape()[1..lead]);
                Cow::Owned(own(step, at).folded(fold).unwrap_or(RowMap::EMPTY))
            }
            Map::Derived(number) => Cow::Borrowed(&self.0[number]),
        }
    }
}

fn bags_of(map: &RowMap) -> &Bags {
    let Rows::Bags { bags, .. } = map.rows() else { unreachable!("a step that pools binds bags") };
    bags
}
