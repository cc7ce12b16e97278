//! Applies one checked step to its inputs' views.

use std::borrow::Cow;

use smallvec::{SmallVec, smallvec};

use super::view::{Kind, Rows, View};
use crate::{
    op::{Basis, Missing, Op, Outline, key::Form, splice::Splice},
    plan::{Direction, RowMap},
    tensor::{Layout, Spec, Tensor, product},
};

/// What one step may add to the bands that its inputs and outputs take anyway. Joining a value to
/// itself doubles its bands, so without a bound a short program could need any number.
const MAX_NEW_BANDS: usize = 8192;
/// A band, its layer and its move.
pub const BAND_BYTES: u64 = 384;
/// Composed maps may always take this much. Past it, they must be smaller than what they stand for.
const FREE_TABLE_BYTES: u64 = 4 << 20;

pub type Views = SmallVec<[View; 1]>;

pub struct Fusion<'a> {
    pub op: &'a Op,
    pub step: usize,
    pub outline: &'a Outline,
    pub maps: &'a [RowMap],
    /// The inputs whose bytes are moved.
    pub inputs: &'a [Tensor],
}

impl Fusion<'_> {
    /// How many leading dims its inputs' views must take as rows, given the first view that exists.
    /// `None` for a step that bands cannot express.
    pub fn lead(&self, existing: Option<usize>) -> Option<usize> {
        let plain = |splice: &Splice| {
            let layouts = splice.pieces.iter().map(|piece| piece.layout);
            layouts.chain([splice.layout]).all(|layout| layout == Layout::RowMajor)
        };
        match &self.outline.key.form {
            Form::Splice(splice) if !plain(splice) => None,
            Form::Splice(Splice { axis: 0, .. }) => {
                Some(existing.unwrap_or(self.inputs[0].spec.shape().len().min(1)))
            }
            Form::Splice(splice) => Some(splice.axis),
            _ => Some(if matches!(self.op, Op::SequenceUnpad) { 2 } else { 1 }),
        }
    }

    /// What fusing allocates at most, and whether that is better than building the inputs first.
    pub fn cost(&self, views: &[Cow<'_, View>]) -> (u64, bool) {
        let outputs = &self.outline.outputs;
        let copies = if self.splits() { outputs.len() } else { 1 };
        let bands = copies * views.iter().map(|view| view.bands()).sum::<usize>();
        let table_bytes = match self.columns() {
            None if bands <= MAX_NEW_BANDS + views.len() + outputs.len() => {
                self.rows(views).fold(0u64, |sum, rows| sum.saturating_add(rows.table_bytes()))
            }
            _ => 0,
        };
        let input_bytes =
            self.inputs.iter().fold(0u64, |sum, each| sum.saturating_add(each.spec.bytes()));
        let worth_it = bands <= MAX_NEW_BANDS + views.len() + outputs.len()
            && table_bytes <= input_bytes.max(FREE_TABLE_BYTES);
        (table_bytes.saturating_add(BAND_BYTES * (1 + bands as u64)), worth_it)
    }

    /// A view for each output that has bytes to move, in order.
    pub fn apply(&self, views: &[Cow<'_, View>]) -> Views {
        let (lead, outputs) = (views[0].lead, &self.outline.outputs);
        let has_bytes = |spec: &Spec| spec.bytes() > 0;
        if !self.splits() && !has_bytes(&outputs[0]) {
            return smallvec![];
        }
        match (self.columns(), self.splits()) {
            (Some(_), false) => {
                smallvec![View::join_columns(lead, views.iter().map(|view| &**view))]
            }
            (Some(_), true) if !has_bytes(&self.inputs[0].spec) => smallvec![],
            (Some(splice), true) => {
                let unit = product(&splice.whole[lead + 1..]) * self.outline.key.element_bytes;
                let mut end = 0;
                let cut = splice.pieces.iter().filter_map(|piece| {
                    end += piece.extent * unit;
                    (piece.wanted && piece.extent > 0)
                        .then(|| views[0].columns(end - piece.extent * unit..end))
                });
                cut.collect()
            }
            (None, true) => (self.rows(views).zip(outputs).filter(|(_, spec)| has_bytes(spec)))
                .map(|(rows, spec)| View::join_rows(&[rows], spec, lead))
                .collect(),
            (None, false) => {
                // Padding, stacking and ids of several dims add leading dims, and unpadding takes one away.
                let lead = lead + outputs[0].shape().len() - self.inputs[0].spec.shape().len();
                let rows: SmallVec<[Rows<'_>; 2]> = self.rows(views).collect();
                smallvec![View::join_rows(&rows, &outputs[0], lead)]
            }
        }
    }

    fn splits(&self) -> bool {
        matches!(&self.outline.key.form, Form::Splice(splice) if splice.direction == Direction::Split)
    }

    /// The splice, if it runs along the rows' bytes.
    fn columns(&self) -> Option<&Splice> {
        match &self.outline.key.form {
            Form::Splice(splice) if splice.axis > 0 => Some(splice),
            _ => None,
        }
    }

    /// Each of the step's maps, with the view that it reads.
    fn rows<'a>(&'a self, views: &'a [Cow<'_, View>]) -> impl Iterator<Item = Rows<'a>> {
        let kind = match (&self.outline.key.form, self.op) {
            (Form::Rows { fill, .. }, Op::GatherRows { missing: Missing::Zero })
            | (Form::Rows { fill, .. }, Op::ScatterRows { .. } | Op::SequencePad { .. }) => {
                Kind::Mapped(Some(*fill))
            }
            (Form::Rows { .. }, _) => Kind::Mapped(None),
            _ => Kind::Ranged,
        };
        self.maps.iter().enumerate().map(move |(at, map)| {
            let at = if self.splits() { 0 } else { at };
            let (view, shape) = (&*views[at], self.inputs[at].spec.shape());
            let map = match kind {
                // Folding overflows only for a tensor with no bytes, whose map is never used.
                Kind::Ranged if view.lead > 1 => {
                    map.folded(product(&shape[1..view.lead])).unwrap_or(RowMap::EMPTY)
                }
                _ => map.clone(),
            };
            Rows { view, map, kind, basis: Basis::of(self.outline.key.op, self.step) }
        })
    }
}
