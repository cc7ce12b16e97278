//! A value that has not been built: column bands of stored tensors, each under a row map.
//!
//! ```text
//!            | user, repeated | item[ids] | cross |        gather, repeat and pad compose the maps,
//! row 0      | user 0         | item 17   | 0     |        concat shifts the bands, split clips them
//! row 1      | user 0         | item 4    | 1     |
//! ```
//!
//! A view takes a tensor's first `lead` dims together as its rows, and the rest as a row's bytes.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::maps::{Derivation, Map};
use crate::{
    op::fused::{Fused, Kind},
    plan::{Move, Place},
    tensor::{Spec, product},
};

/// A stored value.
pub struct Source {
    pub value: usize,
    pub data: Bytes,
    /// Shared by the tensors of one temporary, to show when it has been freed.
    pub _temporary: Option<Arc<()>>,
}

#[derive(Clone)]
struct Band {
    /// `None` for a band of fill.
    source: Option<Arc<Source>>,
    src_offset: u64,
    src_stride: u64,
    dst_offset: u64,
    width: u64,
}

/// Bands that share a map, and so a pass.
#[derive(Clone)]
struct Layer {
    map: Map,
    kind: Kind,
    bands: SmallVec<[Band; 1]>,
}

/// Its bands write each of its bytes once.
#[derive(Clone)]
pub struct View {
    pub lead: usize,
    row_bytes: u64,
    /// Whether there are layers, and each writes every row.
    covered: bool,
    layers: Vec<Layer>,
}

/// One input of a row op, and the rows that are taken from it.
pub struct Rows<'a> {
    pub view: &'a View,
    pub map: Map,
    pub kind: Kind,
}

/// The maps that fusing one step derives, numbered from `first`.
pub struct Derivations {
    pub first: usize,
    pub list: Vec<Derivation>,
}

/// The passes that build some views, with the map of each and the source of each slot.
pub struct Emitted {
    pub fused: Arc<Fused>,
    pub maps: Vec<Map>,
    pub sources: Vec<Arc<Source>>,
}

impl Layer {
    fn with_bands(&self, bands: SmallVec<[Band; 1]>) -> Self {
        Self { bands, ..*self }
    }
}

impl Derivations {
    fn add(&mut self, derivation: Derivation) -> Map {
        self.list.push(derivation);
        Map::Derived(self.first + self.list.len() - 1)
    }
}

impl View {
    pub fn of(source: Source, spec: &Spec, lead: usize) -> Self {
        if spec.bytes() == 0 {
            return Self { lead, row_bytes: 0, covered: false, layers: Vec::new() };
        }
        let width = spec.bytes() / product(&spec.shape()[..lead]);
        let (map, source) = (Map::All { value: source.value, lead }, Some(Arc::new(source)));
        let band = Band { source, src_offset: 0, src_stride: width, dst_offset: 0, width };
        let layers = vec![Layer { map, kind: Kind::Identity, bands: smallvec![band] }];
        Self { lead, row_bytes: width, covered: true, layers }
    }

    pub fn bands(&self) -> usize {
        self.layers.iter().map(|layer| layer.bands.len()).sum()
    }

    /// Side by side. All have one lead and as many rows, or no bytes.
    pub fn join_columns<'a>(lead: usize, views: impl Iterator<Item = &'a Self>) -> Self {
        let mut joined = Self { lead, row_bytes: 0, covered: true, layers: Vec::new() };
        let mut plain = None;
        for view in views.filter(|view| view.row_bytes > 0) {
            for layer in &view.layers {
                let fresh = joined.layers.len();
                let at =
                    if layer.kind == Kind::Identity { *plain.get_or_insert(fresh) } else { fresh };
                if at == fresh {
                    joined.layers.push(layer.with_bands(smallvec![]));
                }
                let shifted = |band: &Band| Band {
                    dst_offset: band.dst_offset + joined.row_bytes,
                    ..band.clone()
                };
                joined.layers[at].bands.extend(layer.bands.iter().map(shifted));
            }
            joined.row_bytes += view.row_bytes;
            joined.covered &= view.covered;
        }
        joined
    }

    /// Some bytes of every row.
    pub fn columns(&self, bytes: Range<u64>) -> Self {
        let clip = |band: &Band| {
            let start = band.dst_offset.max(bytes.start);
            let width = (band.dst_offset + band.width).min(bytes.end).checked_sub(start)?;
            let src_offset = band.src_offset + (start - band.dst_offset);
            (width > 0).then(|| Band {
                src_offset,
                dst_offset: start - bytes.start,
                width,
                ..band.clone()
            })
        };
        let layers = self
            .layers
            .iter()
            .map(|layer| layer.with_bands(layer.bands.iter().filter_map(clip).collect()));
        let layers = layers.filter(|layer| !layer.bands.is_empty()).collect();
        Self { row_bytes: bytes.end - bytes.start, layers, ..*self }
    }

    /// The rows that each input's map gives, which together are all of `spec`'s.
    pub fn join_rows(
        inputs: &[Rows<'_>],
        spec: &Spec,
        lead: usize,
        derived: &mut Derivations,
    ) -> Self {
        let row_bytes = spec.bytes() / product(&spec.shape()[..lead]);
        let mut joined = Self { lead, row_bytes, covered: inputs.len() == 1, layers: Vec::new() };
        for rows in inputs {
            joined.layers.extend(rows.view.layers.iter().map(|layer| rows.apply(layer, derived)));
            joined.covered &= rows.view.covered && rows.keeps_blanks();
            if !rows.keeps_blanks() {
                let band = Band {
                    source: None,
                    src_offset: 0,
                    src_stride: 0,
                    dst_offset: 0,
                    width: row_bytes,
                };
                let map = derived.add(Derivation::Blanks(rows.map));
                joined.layers.push(Layer { map, kind: rows.kind, bands: smallvec![band] });
            }
        }
        joined
    }
}

impl Rows<'_> {
    /// Whether the view's own bands can write the blank rows. If not, a band of fill does.
    fn keeps_blanks(&self) -> bool {
        let Some(fill) = self.kind.fill() else { return true };
        let agrees = |layer: &Layer| layer.kind.fill().is_none_or(|own| own == fill);
        self.view.covered && self.view.layers.iter().all(agrees)
    }

    fn apply(&self, layer: &Layer, derived: &mut Derivations) -> Layer {
        let (outer, inner) = (self.map, layer.map);
        let (covered, keep_blanks) = (self.view.covered, self.keeps_blanks());
        let (map, kind) = match (self.kind, layer.kind) {
            (kind, Kind::Identity) if keep_blanks => (outer, kind),
            (Kind::Ranged, Kind::Ranged) => {
                (derived.add(Derivation::RangeOf { outer, inner }), Kind::Ranged)
            }
            (outer_kind, inner_kind) => {
                let fill = inner_kind.fill().or(outer_kind.fill().filter(|_| keep_blanks));
                (
                    derived.add(Derivation::Composed { outer, inner, covered, keep_blanks }),
                    Kind::Mapped(fill),
                )
            }
        };
        Layer { map, kind, bands: layer.bands.clone() }
    }
}

impl Emitted {
    pub fn of<'a>(views: impl Iterator<Item = &'a View>) -> Self {
        let (mut passes, mut maps, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        let (mut pass_numbers, mut slots) = (HashMap::default(), HashMap::default());
        for (slot, view) in views.enumerate() {
            for Layer { map, kind, bands } in &view.layers {
                let pass = *pass_numbers.entry((*map, *kind)).or_insert_with(|| {
                    maps.push(*map);
                    passes.push((*kind, Vec::with_capacity(bands.len())));
                    passes.len() - 1
                });
                for band in bands {
                    let src = band.source.as_ref().map(|source| Place {
                        slot: *slots.entry(source.value).or_insert_with(|| {
                            sources.push(Arc::clone(source));
                            sources.len() - 1
                        }),
                        offset: band.src_offset,
                        row_stride: band.src_stride,
                    });
                    let dst = Place { slot, offset: band.dst_offset, row_stride: view.row_bytes };
                    passes[pass].1.push(Move::new(src, dst, band.width, []));
                }
            }
        }
        Self { fused: Arc::new(Fused::new(passes)), maps, sources }
    }
}
