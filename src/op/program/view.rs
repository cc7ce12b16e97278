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

use crate::{
    op::{Basis, stage::Bases},
    plan::{Composition, Fill, Move, Pass, Pattern, Place, RowMap, RowMaps, Spans},
    tensor::{Spec, product},
};

/// A stored tensor's bytes.
pub struct Source {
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

/// What a map can be whatever the row counts are, so that the cache's key does not depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Identity,
    Ranged,
    /// With the fill of its blank rows, if it may have any.
    Mapped(Option<Fill>),
}

impl Kind {
    fn fill(self) -> Option<Fill> {
        if let Self::Mapped(fill) = self { fill } else { None }
    }
}

/// Bands that share a map, and so a pass.
#[derive(Clone)]
struct Layer {
    map: Arc<RowMap>,
    kind: Kind,
    basis: Basis,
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
    pub map: RowMap,
    pub kind: Kind,
    pub basis: Basis,
}

impl Layer {
    fn with_bands(&self, bands: SmallVec<[Band; 1]>) -> Self {
        Self { map: Arc::clone(&self.map), bands, ..*self }
    }
}

impl View {
    pub fn of(source: &Arc<Source>, spec: &Spec, lead: usize) -> Self {
        if spec.bytes() == 0 {
            return Self { lead, row_bytes: 0, covered: false, layers: Vec::new() };
        }
        let rows = product(&spec.shape()[..lead]);
        let width = spec.bytes() / rows;
        let source = Some(Arc::clone(source));
        let band = Band { source, src_offset: 0, src_stride: width, dst_offset: 0, width };
        let map = Arc::new(RowMap::range(0, 0, rows));
        let (kind, basis) = (Kind::Identity, Basis::Independent);
        let layers = vec![Layer { map, kind, basis, bands: smallvec![band] }];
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
    pub fn join_rows(inputs: &[Rows<'_>], spec: &Spec, lead: usize) -> Self {
        let row_bytes = spec.bytes() / product(&spec.shape()[..lead]);
        let mut joined = Self { lead, row_bytes, covered: inputs.len() == 1, layers: Vec::new() };
        for rows in inputs {
            joined.layers.extend(rows.view.layers.iter().map(|layer| rows.apply(layer)));
            joined.covered &= rows.view.covered && rows.keeps_blanks();
            if !rows.keeps_blanks() {
                let band = Band {
                    source: None,
                    src_offset: 0,
                    src_stride: 0,
                    dst_offset: 0,
                    width: row_bytes,
                };
                let (map, basis) = (Arc::new(rows.map.blanks()), rows.basis.with(rows.basis));
                joined.layers.push(Layer { map, kind: rows.kind, basis, bands: smallvec![band] });
            }
        }
        joined
    }
}

impl Rows<'_> {
    /// What joining these rows allocates for maps, at most.
    pub fn table_bytes(&self) -> u64 {
        let blanks =
            if self.keeps_blanks() { 0 } else { self.map.runs() as u64 * Spans::BYTES_EACH };
        let composed = self.view.layers.iter().filter_map(|layer| self.composition(layer));
        composed.fold(blanks, |sum, each| sum.saturating_add(each.bytes()))
    }

    /// Whether the view's own bands can write the blank rows. If not, a band of fill does.
    fn keeps_blanks(&self) -> bool {
        let Some(fill) = self.kind.fill() else { return true };
        let agrees = |layer: &Layer| layer.kind.fill().is_none_or(|own| own == fill);
        self.view.covered && self.view.layers.iter().all(agrees)
    }

    /// `None` where the result is this map as it stands.
    fn composition<'a>(&'a self, layer: &'a Layer) -> Option<Composition<'a>> {
        let (covered, keep_blanks) = (self.view.covered, self.keeps_blanks());
        let composition = Composition { outer: &self.map, inner: &layer.map, covered, keep_blanks };
        (layer.kind != Kind::Identity || !keep_blanks).then_some(composition)
    }

    fn apply(&self, layer: &Layer) -> Layer {
        let composition = self.composition(layer);
        let basis = if composition.is_some() { self.basis.with(layer.basis) } else { self.basis };
        let (map, kind) = match (self.kind, layer.kind, composition) {
            (kind, _, None) => (self.map.clone(), kind),
            (Kind::Ranged, Kind::Ranged, _) => (self.map.range_of(&layer.map), Kind::Ranged),
            (outer, inner, Some(composition)) => {
                let fill = inner.fill().or(outer.fill().filter(|_| composition.keep_blanks));
                (composition.build(), Kind::Mapped(fill))
            }
        };
        Layer { map: Arc::new(map), kind, basis, bands: layer.bands.clone() }
    }
}

/// The passes that build some views: a cache key, since it has no row count in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fused {
    passes: Vec<(Kind, Vec<Move>)>,
}

impl Fused {
    /// Also gives a map and its basis for each pass, and the bytes of each source slot.
    pub(super) fn emit<'a>(
        views: impl Iterator<Item = &'a View>,
    ) -> (Self, RowMaps, Bases, SmallVec<[Bytes; 4]>) {
        let (mut fused, mut maps, mut sources) = (Self::default(), RowMaps::new(), SmallVec::new());
        let (mut bases, mut passes, mut slots) =
            (Bases::new(), HashMap::default(), HashMap::default());
        for (slot, view) in views.enumerate() {
            for Layer { map, kind, basis, bands } in &view.layers {
                let pass = *passes.entry((Arc::as_ptr(map), *kind)).or_insert_with(|| {
                    maps.push(RowMap::clone(map));
                    bases.push(*basis);
                    fused.passes.push((*kind, Vec::with_capacity(bands.len())));
                    fused.passes.len() - 1
                });
                for band in bands {
                    let src = band.source.as_ref().map(|source| Place {
                        slot: *slots.entry(Arc::as_ptr(source)).or_insert_with(|| {
                            sources.push(source.data.clone());
                            sources.len() - 1
                        }),
                        offset: band.src_offset,
                        row_stride: band.src_stride,
                    });
                    let dst = Place { slot, offset: band.dst_offset, row_stride: view.row_bytes };
                    fused.passes[pass].1.push(Move::new(src, dst, band.width, []));
                }
            }
        }
        (fused, maps, bases, sources)
    }

    pub fn lower(&self) -> Pattern {
        let pass = |(kind, moves): &(Kind, Vec<Move>)| match kind {
            Kind::Identity | Kind::Ranged => Pass::ranged(moves.clone()),
            Kind::Mapped(fill) => Pass::mapped(moves.clone(), fill.unwrap_or(Fill::ZERO)),
        };
        Pattern::new(self.passes.iter().map(pass).collect())
    }

    pub fn heap_bytes(&self) -> u64 {
        self.passes.iter().map(|pass| (1 + pass.1.capacity()) * size_of::<Move>()).sum::<usize>()
            as u64
    }
}
