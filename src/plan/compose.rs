//! Composes row maps, so that rows chosen from chosen rows can be copied in one move.

use std::{ops::Range, sync::Arc};

use super::{BLANK, RowMap, Rows, SpanSource, Spans};

/// Consecutive destination rows with one kind of source.
#[derive(Clone, Copy)]
struct Run {
    dst_row: u64,
    rows: u64,
    source: SpanSource,
}

impl Run {
    fn clipped(self, to: &Range<u64>) -> Self {
        let dst_row = self.dst_row.max(to.start);
        let rows = (self.dst_row + self.rows).min(to.end).saturating_sub(dst_row);
        Self { dst_row, rows, source: self.source.after(dst_row - self.dst_row) }
    }
}

/// One map after another. `outer` reads the rows that `inner` writes, and its spans of consecutive
/// rows do not read a row twice. A row that `inner` does not write is left unwritten.
pub struct Composition<'a> {
    pub outer: &'a RowMap,
    pub inner: &'a RowMap,
    /// Whether `inner` writes every row that `outer` reads.
    pub covered: bool,
    /// Whether the rows that `outer` leaves blank are blank in the result, or unwritten.
    pub keep_blanks: bool,
}

impl Composition<'_> {
    /// What [`Composition::build`] allocates at most.
    pub fn bytes(&self) -> u64 {
        self.index_bytes().unwrap_or(self.most_spans().saturating_mul(Spans::BYTES_EACH))
    }

    fn most_spans(&self) -> u64 {
        match self.outer.rows() {
            Rows::Index { index, .. } => index.len() as u64,
            _ => self.outer.runs() as u64 + self.inner.runs() as u64,
        }
    }

    /// The size of an index with an entry for each row, if that is the better form.
    fn index_bytes(&self) -> Option<u64> {
        let scattered =
            [self.outer, self.inner].iter().any(|map| matches!(map.rows(), Rows::Index { .. }));
        let bytes = self.outer.steps().checked_mul(8)?;
        let unbroken = self.outer.dst_first() + self.outer.steps() == self.outer.dst_rows();
        let fits = scattered && unbroken && self.covered && self.keep_blanks;
        (fits && bytes <= self.most_spans() * Spans::BYTES_EACH).then_some(bytes)
    }

    pub fn build(&self) -> RowMap {
        if self.index_bytes().is_some() {
            return RowMap::index_from(self.outer.dst_first(), self.entries());
        }
        let mut spans = Spans::with_capacity(self.most_spans() as usize);
        self.walk(|run| {
            spans.skip_to(run.dst_row);
            spans.push(run.rows, run.source);
        });
        spans.finish()
    }

    /// The result as an index, for one that is covered, unbroken and keeps its blanks.
    pub(super) fn entries(&self) -> Vec<u64> {
        let mut index = Vec::with_capacity(self.outer.steps() as usize);
        match (self.outer.rows(), self.inner.rows()) {
            (Rows::Index { index: outer, .. }, Rows::Index { dst_first: 0, index: inner }) => {
                index.extend(outer.iter().map(|&row| *inner.get(row as usize).unwrap_or(&BLANK)));
            }
            (_, Rows::Index { dst_first: 0, index: inner }) => {
                for Run { rows, source, .. } in self.outer.all_runs() {
                    let end = index.len() + rows as usize;
                    match source {
                        SpanSource::From(row) => {
                            index.extend(&inner[row as usize..][..rows as usize])
                        }
                        SpanSource::Repeat(row) => index.resize(end, inner[row as usize]),
                        SpanSource::Blank => index.resize(end, BLANK),
                    }
                }
            }
            _ => self.walk(|Run { rows, source, .. }| {
                index.extend((0..rows).map(|step| match source {
                    SpanSource::From(row) => row + step,
                    SpanSource::Repeat(row) => row,
                    SpanSource::Blank => BLANK,
                }));
            }),
        }
        index
    }

    /// Gives the result's runs in order.
    fn walk(&self, mut each: impl FnMut(Run)) {
        for outer in self.outer.all_runs() {
            match outer.source {
                SpanSource::Blank if self.keep_blanks => each(outer),
                SpanSource::Blank => {}
                SpanSource::From(first) => {
                    for inner in self.inner.runs_within(first..first + outer.rows) {
                        each(Run { dst_row: outer.dst_row + (inner.dst_row - first), ..inner });
                    }
                }
                SpanSource::Repeat(row) => {
                    for inner in self.inner.runs_within(row..row + 1) {
                        let source = match inner.source {
                            SpanSource::From(row) => SpanSource::Repeat(row),
                            other => other,
                        };
                        each(Run { source, ..outer });
                    }
                }
            }
        }
    }
}

impl RowMap {
    /// A map that writes only the rows that this one leaves blank.
    pub fn blanks(&self) -> Self {
        let blank = || self.all_runs().filter(|run| run.source == SpanSource::Blank);
        let mut spans = Spans::with_capacity(blank().count());
        for run in blank() {
            spans.skip_to(run.dst_row);
            spans.push(run.rows, run.source);
        }
        spans.finish()
    }

    /// This range of the rows that another range, or a map of bags, writes.
    pub fn range_of(&self, inner: &Self) -> Self {
        let mut map = Self::EMPTY;
        Composition { outer: self, inner, covered: false, keep_blanks: true }.walk(|run| {
            if let SpanSource::From(row) = run.source {
                map = match inner.rows() {
                    Rows::Bags { bags, .. } => {
                        Self::some_bags(Arc::clone(bags), row, run.dst_row, run.rows)
                    }
                    _ => Self::range(row, run.dst_row, run.rows),
                };
            }
        });
        map
    }

    /// The entries in its table, or 1 for a range.
    pub fn runs(&self) -> usize {
        match self.rows() {
            Rows::Range { .. } | Rows::Bags { .. } => 1,
            Rows::Index { index, .. } => index.len(),
            Rows::Spans(spans) => spans.len(),
        }
    }

    fn dst_first(&self) -> u64 {
        match self.rows() {
            Rows::Range { dst_first, .. }
            | Rows::Index { dst_first, .. }
            | Rows::Bags { dst_first, .. } => *dst_first,
            Rows::Spans(spans) => spans.first().map_or(0, |span| span.dst_row),
        }
    }

    fn run(&self, at: usize) -> Run {
        let (dst_row, rows, source) = match self.rows() {
            Rows::Range { src_first, dst_first }
            | Rows::Bags { first_bag: src_first, dst_first, .. } => {
                (*dst_first, self.steps(), SpanSource::From(*src_first))
            }
            Rows::Index { dst_first, index } => {
                (dst_first + at as u64, 1, SpanSource::of_entry(index[at]))
            }
            Rows::Spans(spans) => (spans[at].dst_row, spans[at].rows, spans[at].source),
        };
        Run { dst_row, rows, source }
    }

    fn all_runs(&self) -> impl Iterator<Item = Run> {
        (0..self.runs()).map(|at| self.run(at))
    }

    /// The parts of its runs that write these rows.
    fn runs_within(&self, rows: Range<u64>) -> impl Iterator<Item = Run> {
        let first = match self.rows() {
            Rows::Range { .. } | Rows::Bags { .. } => 0,
            Rows::Index { dst_first, .. } => rows.start.saturating_sub(*dst_first) as usize,
            Rows::Spans(spans) => {
                spans.partition_point(|span| span.dst_row + span.rows <= rows.start)
            }
        };
        (first..self.runs())
            .map(move |at| self.run(at).clipped(&rows))
            .take_while(|run| run.rows > 0)
    }
}
