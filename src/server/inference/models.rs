//! Ops and recipes as models.

use std::sync::Arc;

use super::VERSION;
use crate::{
    catalog::{Port, Runnable, Snapshot},
    error::{Reason, Result, ensure, error, quoted},
    metrics::OpLabel,
    tensor::{Dtype, companions},
};

pub enum Model {
    Op(OpLabel),
    Recipe(Arc<Runnable>),
}

impl Model {
    /// An op hides a recipe of the same name.
    pub fn find(catalog: &Snapshot, name: &str, version: &str) -> Result<Self> {
        ensure!(
            version.is_empty() || version == VERSION,
            NotFound,
            "every model has version {VERSION} only"
        );
        if let Some(op) = OpLabel::OPS.into_iter().find(|op| op.name() == name) {
            return Ok(Self::Op(op));
        }
        match catalog.recipe(name) {
            Ok(recipe) => Ok(Self::Recipe(Arc::clone(recipe))),
            Err(cause) if cause.reason() != Reason::NotFound => Err(cause),
            Err(_) => Err(error!(
                NotFound,
                "there is no model {}: it is neither an op nor a recipe",
                quoted(name)
            )),
        }
    }

    pub fn names(catalog: &Snapshot) -> Vec<String> {
        let ops = OpLabel::OPS.map(|op| op.name().to_owned());
        let recipes = catalog.recipe_names().filter(|name| !ops.contains(name));
        ops.iter().chain(recipes).cloned().collect()
    }

    pub fn label(&self) -> OpLabel {
        if let Self::Op(op) = self { *op } else { OpLabel::Recipe }
    }

    pub fn is_ready(catalog: &Snapshot, name: &str, version: &str) -> bool {
        Self::find(catalog, name, version).is_ok_and(|model| match model {
            Self::Op(_) => true,
            Self::Recipe(runnable) => runnable.is_sound,
        })
    }

    /// Its inputs and its outputs, each LoD as tensors of its own.
    pub fn ports(&self, catalog: &Snapshot) -> [Vec<Port>; 2] {
        let ports = match self {
            Self::Op(op) => typical_ports(*op),
            Self::Recipe(runnable) => catalog.ports(runnable),
        };
        ports.map(|ports| ports.into_iter().flat_map(with_companions).collect())
    }
}

fn with_companions(port: Port) -> Vec<Port> {
    let level = |at: usize| Port {
        name: companions::offsets_name(&port.name, at, port.lod_levels),
        dtype: Some(Dtype::Int64),
        dims: vec![-1],
        lod_levels: 0,
    };
    let levels: Vec<Port> = (0..port.lod_levels).map(level).collect();
    [port].into_iter().chain(levels).collect()
}

/// An op takes any dtype and rank, which metadata cannot say. So it describes one use: FP32 matrices.
fn typical_ports(op: OpLabel) -> [Vec<Port>; 2] {
    let float = |rank: usize, lod_levels: usize| (Dtype::Float32, rank, lod_levels);
    let (matrix, ragged, integers) = (float(2, 0), float(2, 1), (Dtype::Int64, 1, 0));
    let (inputs, outputs) = match op {
        OpLabel::Concat => (vec![matrix; 2], vec![matrix]),
        OpLabel::Stack => (vec![matrix; 2], vec![float(3, 0)]),
        OpLabel::Split | OpLabel::ConcatGrad => (vec![matrix], vec![matrix; 2]),
        OpLabel::RepeatRows => (vec![matrix, integers], vec![ragged]),
        OpLabel::SequenceToBatch => (vec![ragged], vec![matrix, integers, integers, integers]),
        OpLabel::BatchToSequence => (vec![matrix], vec![ragged]),
        OpLabel::SequenceConcat => (vec![ragged; 2], vec![ragged]),
        OpLabel::SequencePad => (vec![ragged], vec![float(3, 0), integers]),
        OpLabel::SequenceUnpad => (vec![float(3, 0), integers], vec![ragged]),
        _ => (vec![matrix, integers], vec![matrix]),
    };
    [('x', inputs), ('y', outputs)].map(|(letter, ports)| {
        let port = |(at, (dtype, rank, lod_levels))| Port {
            name: format!("{letter}{at}"),
            dtype: Some(dtype),
            dims: vec![-1; rank],
            lod_levels,
        };
        ports.into_iter().enumerate().map(port).collect()
    })
}
