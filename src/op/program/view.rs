//! A value that has not been built: column bands of stored tensors, each under a row map.
//!
//! ```text
//!            | user, repeated | item[ids] | cross |        gather, repeat and pad compose the maps,
//! row 0      | user 0         | item 17   | 0     |        concat shifts the bands, split clips them
//! row 1      | user 0         | item 4    | 1     |
//! ```
//!
//! A view takes some leading dims of a tensor together as its rows, and the rest as a row's bytes.
//! A cast or a pooling changes the kernels of its bands.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::{
    maps::{Derivation, Map},
    steps::Origin,
};
use crate::{
    op::fused::{Fused, Kind},
    plan::{Conversion, Fill, Format, Kernel, Move, Place},
    tensor::{Dtype, Spec, product},
};

/// Stored bytes.
pub struct Source {
    pub origin: Origin,
    pub data: Bytes,
    /// Shared by the tensors of one temporary, to show when it has been freed.
    pub _temporary: Option<Arc<()>>,
}

#[derive(Clone)]
struct Band {
    /// `None` for a band of fill.
    source: Option<Arc<Source>>,
    kernel: Kernel,
    src_offset: u64,
    src_stride: u64,
    dst_offset: u64,
    /// As it is written.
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

impl Band {
    /// All of each row of a source.
    fn whole(source: Option<Arc<Source>>, kernel: Kernel, width: u64) -> Self {
        let src_stride = kernel.source_bytes(width);
        Self { source, kernel, src_offset: 0, src_stride, dst_offset: 0, width }
    }

    /// With another kernel after its own, which turns elements of `from` into those of `to`.
    fn then(&self, next: Kernel, from: Dtype, to: Dtype) -> Option<Self> {
        let resized = |bytes: u64| (bytes / from.bytes()).saturating_mul(to.bytes());
        let kernel = if self.source.is_some() { self.kernel.then(next)? } else { Kernel::Copy };
        let (dst_offset, width) = (resized(self.dst_offset), resized(self.width));
        Some(Self { kernel, dst_offset, width, ..self.clone() })
    }
}

impl Derivations {
    fn add(&mut self, derivation: Derivation) -> Map {
        self.list.push(derivation);
        Map::Derived(self.first + self.list.len() - 1)
    }
}

impl View {
    /// A stored value, whose first `lead` dims are its rows.
    pub fn of(source: Source, value: usize, spec: &Spec, lead: usize) -> Self {
        if spec.bytes() == 0 {
            return Self { row_bytes: 0, covered: false, layers: Vec::new() };
        }
        let kernel = match Format::new(spec.dtype(), spec.encoding()) {
            Format::Plain(_) => Kernel::Copy,
            quantised => Kernel::Convert(Conversion::new(quantised, spec.dtype())),
        };
        let map = Map::All { value, lead };
        let band = Band::whole(Some(Arc::new(source)), kernel, row_bytes(spec, lead));
        Self::of_band(band, map, Kind::Identity)
    }

    /// The bags that `map` makes of a stored value's rows.
    pub fn of_bags(source: Source, kernel: Kernel, output: &Spec, map: Map, fill: Fill) -> Self {
        let band = Band::whole(Some(Arc::new(source)), kernel, row_bytes(output, 1));
        Self::of_band(band, map, Kind::Pooled(fill))
    }

    fn of_band(band: Band, map: Map, kind: Kind) -> Self {
        let row_bytes = band.width;
        Self { row_bytes, covered: true, layers: vec![Layer { map, kind, bands: smallvec![band] }] }
    }

    /// Whether its rows are the first `lead` dims of the value that it is.
    pub fn has_rows(&self, spec: &Spec, lead: usize) -> bool {
        self.row_bytes == row_bytes(spec, lead)
    }

    /// Its one band, if that is a whole source from end to end. Such a view can be cut into any rows.
    fn flat_band(&self) -> Option<&Band> {
        let [Layer { kind: Kind::Identity, bands, .. }] = &self.layers[..] else { return None };
        let [band] = &bands[..] else { return None };
        (band.src_stride == band.kernel.source_bytes(band.width)).then_some(band)
    }

    pub fn is_flat(&self) -> bool {
        self.flat_band().is_some()
    }

    /// A flat view again, with the first `lead` dims of the value that it is as its rows.
    pub fn recut(&self, value: usize, spec: &Spec, lead: usize) -> Option<Self> {
        let Band { source, kernel, .. } = self.flat_band()?;
        let band = Band::whole(source.clone(), *kernel, row_bytes(spec, lead));
        Some(Self::of_band(band, Map::All { value, lead }, Kind::Identity))
    }

    /// Whether any band pools. Taking its rows by a map would pool a bag again for each use.
    pub fn pools(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.kind, Kind::Pooled(_)))
    }

    /// Whether any band reads quantised rows, which it can only do whole.
    pub fn is_quantised(&self) -> bool {
        self.all_bands().any(|band| band.kernel.is_quantised())
    }

    /// Whether its bands can take this kernel after their own. Bags need every band to give every
    /// row, or zeros for it.
    pub fn can_take(&self, next: Kernel) -> bool {
        let gives_rows = |layer: &Layer| {
            layer.kind.fill().is_none_or(|fill| fill == Fill::ZERO)
                && layer.bands.iter().all(|band| band.source.is_some())
        };
        let fits = match next {
            Kernel::Reduce(..) => self.covered && self.layers.iter().all(gives_rows),
            Kernel::Copy | Kernel::Convert(_) => true,
        };
        fits && self.all_bands().all(|band| band.kernel.then(next).is_some())
    }

    /// With a kernel that it can take, which turns elements of `from` into those of `to`. `layer`
    /// gives each layer's new map and kind.
    fn then(
        &self,
        (next, from, to): (Kernel, Dtype, Dtype),
        mut layer: impl FnMut(&Layer) -> (Map, Kind),
    ) -> Self {
        let band = |band: &Band| band.then(next, from, to).expect("it can take the kernel");
        let layers = self.layers.iter().map(|own| {
            let (map, kind) = layer(own);
            Layer { map, kind, bands: own.bands.iter().map(band).collect() }
        });
        let row_bytes = (self.row_bytes / from.bytes()).saturating_mul(to.bytes());
        Self { row_bytes, covered: self.covered, layers: layers.collect() }
    }

    pub fn cast(&self, kernel: Kernel, from: Dtype, to: Dtype) -> Self {
        match kernel {
            Kernel::Copy => self.clone(),
            _ => self.then((kernel, from, to), |layer| (layer.map, layer.kind.cast(from, to))),
        }
    }

    /// The bags that a map makes of its rows.
    pub fn pooled(
        &self,
        kernel: (Kernel, Dtype, Dtype),
        (bags, fill): (Map, Fill),
        derived: &mut Derivations,
    ) -> Self {
        self.then(kernel, |layer| match layer.kind {
            Kind::Identity => (bags, Kind::Pooled(fill)),
            _ => (derived.add(Derivation::Pooled { bags, inner: layer.map }), Kind::Pooled(fill)),
        })
    }

    fn all_bands(&self) -> impl Iterator<Item = &Band> {
        self.layers.iter().flat_map(|layer| &layer.bands)
    }

    pub fn bands(&self) -> usize {
        self.layers.iter().map(|layer| layer.bands.len()).sum()
    }

    /// Side by side. All have as many rows, or no bytes.
    pub fn join_columns<'a>(views: impl Iterator<Item = &'a Self>) -> Self {
        let mut joined = Self { row_bytes: 0, covered: true, layers: Vec::new() };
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

    /// Some whole elements of every row, if it is not quantised.
    pub fn columns(&self, bytes: Range<u64>) -> Self {
        let clip = |band: &Band| {
            let start = band.dst_offset.max(bytes.start);
            let width = (band.dst_offset + band.width).min(bytes.end).checked_sub(start)?;
            let src_offset = band.src_offset + band.kernel.source_bytes(start - band.dst_offset);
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
        let row_bytes = row_bytes(spec, lead);
        let mut joined = Self { row_bytes, covered: inputs.len() == 1, layers: Vec::new() };
        for rows in inputs {
            joined.layers.extend(rows.view.layers.iter().map(|layer| rows.apply(layer, derived)));
            joined.covered &= rows.view.covered && rows.keeps_blanks();
            if !rows.keeps_blanks() {
                let band = Band::whole(None, Kernel::Copy, row_bytes);
                let map = derived.add(Derivation::Blanks(rows.map));
                joined.layers.push(Layer { map, kind: rows.kind, bands: smallvec![band] });
            }
        }
        joined
    }
}

/// For a value that has some bytes. If it is quantised, this is the size of what a row stands for.
fn row_bytes(spec: &Spec, lead: usize) -> u64 {
    match spec.encoding() {
        None => spec.bytes() / product(&spec.shape()[..lead]),
        Some(_) => product(&spec.shape()[lead..]) * spec.dtype().bytes(),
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
            (Kind::Ranged, Kind::Ranged | Kind::Pooled(_)) => {
                (derived.add(Derivation::RangeOf { outer, inner }), layer.kind)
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
                        slot: *slots.entry(source.origin).or_insert_with(|| {
                            sources.push(Arc::clone(source));
                            sources.len() - 1
                        }),
                        offset: band.src_offset,
                        row_stride: band.src_stride,
                    });
                    let dst = Place { slot, offset: band.dst_offset, row_stride: view.row_bytes };
                    passes[pass].1.push(Move::of_kernel(band.kernel, src, dst, band.width));
                }
            }
        }
        Self { fused: Arc::new(Fused::new(passes)), maps, sources }
    }
}
