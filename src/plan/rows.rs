//! Row maps: for each step of a pass, the row that it writes and the row that it reads.

use std::{ops::Range, sync::Arc};

use super::Bags;

/// In an index, the entry for a row that gets the fill.
pub const BLANK: u64 = u64::MAX;

/// Destination rows rise with the steps in every form, so no two steps write the same row.
#[derive(Clone, Debug)]
pub enum Rows {
    /// Step `i` copies row `src_first + i` to row `dst_first + i`.
    Range {
        src_first: u64,
        dst_first: u64,
    },
    /// Step `i` copies row `index[i]` to row `dst_first + i`.
    Index {
        dst_first: u64,
        index: Arc<Vec<u64>>,
    },
    Spans(Arc<Vec<Span>>),
    /// Step `i` pools bag `first_bag + i` into row `dst_first + i`. An empty bag gets the fill.
    Bags {
        first_bag: u64,
        dst_first: u64,
        bags: Arc<Bags>,
    },
}

/// Consecutive steps that write consecutive rows.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub first_step: u64,
    pub rows: u64,
    pub dst_row: u64,
    pub source: SpanSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanSource {
    /// Consecutive rows from this one.
    From(u64),
    /// This row again and again.
    Repeat(u64),
    Blank,
}

impl SpanSource {
    /// The source that an entry of an index stands for.
    pub fn of_entry(row: u64) -> Self {
        if row == BLANK { Self::Blank } else { Self::From(row) }
    }

    /// The source of what is left after some rows.
    pub(super) fn after(self, rows: u64) -> Self {
        match self {
            Self::From(row) => Self::From(row + rows),
            other => other,
        }
    }
}

/// Rows, and how far they reach on each side. A reach that overflows saturates, and then fails
/// the plan's bounds check.
#[derive(Clone, Debug)]
pub struct RowMap {
    rows: Rows,
    steps: u64,
    src_rows: u64,
    dst_rows: u64,
}

impl RowMap {
    pub const EMPTY: Self = Self::range(0, 0, 0);

    pub const fn range(src_first: u64, dst_first: u64, steps: u64) -> Self {
        Self {
            rows: Rows::Range { src_first, dst_first },
            steps,
            src_rows: src_first.saturating_add(steps),
            dst_rows: dst_first.saturating_add(steps),
        }
    }

    pub fn index(index: Vec<u64>) -> Self {
        Self::index_from(0, index)
    }

    pub(super) fn index_from(dst_first: u64, index: Vec<u64>) -> Self {
        let (src_rows, steps) = (reach(&index), index.len() as u64);
        Self {
            rows: Rows::Index { dst_first, index: Arc::new(index) },
            steps,
            src_rows,
            dst_rows: dst_first.saturating_add(steps),
        }
    }

    /// For an index whose reach is known.
    pub(super) fn shared_index(index: Arc<Vec<u64>>, src_rows: u64) -> Self {
        let steps = index.len() as u64;
        Self { rows: Rows::Index { dst_first: 0, index }, steps, src_rows, dst_rows: steps }
    }

    pub fn bags(bags: Bags) -> Self {
        let count = bags.count();
        Self::some_bags(Arc::new(bags), 0, 0, count)
    }

    pub(super) fn some_bags(bags: Arc<Bags>, first_bag: u64, dst_first: u64, steps: u64) -> Self {
        assert!(first_bag + steps <= bags.count());
        let (src_rows, dst_rows) = (bags.src_rows(), dst_first.saturating_add(steps));
        Self { rows: Rows::Bags { first_bag, dst_first, bags }, steps, src_rows, dst_rows }
    }

    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// One past the last row read.
    pub(super) fn src_rows(&self) -> u64 {
        self.src_rows
    }

    /// One past the last row written.
    pub(super) fn dst_rows(&self) -> u64 {
        self.dst_rows
    }

    /// The same range with every row cut into `fold` rows.
    pub fn folded(&self, fold: u64) -> Option<Self> {
        let Rows::Range { src_first, dst_first } = self.rows else { return None };
        Some(Self::range(
            src_first.checked_mul(fold)?,
            dst_first.checked_mul(fold)?,
            self.steps.checked_mul(fold)?,
        ))
    }
}

/// One past the last row that an index names.
pub(super) fn reach(index: &[u64]) -> u64 {
    // Adding one wraps BLANK to zero, so blanks reach no row.
    index.iter().fold(0, |most: u64, row| most.max(row.wrapping_add(1)))
}

impl Span {
    /// The parts of `spans` that fall within some steps.
    pub fn clip(spans: &[Self], steps: Range<u64>) -> impl Iterator<Item = Self> + '_ {
        let first = spans.partition_point(|span| span.first_step + span.rows <= steps.start);
        spans[first..].iter().take_while(move |span| span.first_step < steps.end).map(move |span| {
            let first_step = span.first_step.max(steps.start);
            let skipped = first_step - span.first_step;
            Self {
                first_step,
                rows: (span.first_step + span.rows).min(steps.end) - first_step,
                dst_row: span.dst_row + skipped,
                source: span.source.after(skipped),
            }
        })
    }
}

/// Builds a map of spans by walking the destination from its first row.
pub struct Spans {
    spans: Vec<Span>,
    steps: u64,
    src_rows: u64,
    next_row: u64,
}

impl Spans {
    /// What the budget is charged for each span.
    pub const BYTES_EACH: u64 = size_of::<Span>() as u64;

    pub fn with_capacity(spans: usize) -> Self {
        Self { spans: Vec::with_capacity(spans), steps: 0, src_rows: 0, next_row: 0 }
    }

    /// Writes the next `rows` destination rows.
    pub fn push(&mut self, rows: u64, source: SpanSource) {
        if rows == 0 {
            return;
        }
        self.spans.push(Span { first_step: self.steps, rows, dst_row: self.next_row, source });
        self.src_rows = self.src_rows.max(match source {
            SpanSource::From(row) => row.saturating_add(rows),
            SpanSource::Repeat(row) => row.saturating_add(1),
            SpanSource::Blank => 0,
        });
        self.steps = self.steps.saturating_add(rows);
        self.next_row = self.next_row.saturating_add(rows);
    }

    /// Leaves the destination rows before this one to another pass.
    pub fn skip_to(&mut self, row: u64) {
        self.next_row = self.next_row.max(row);
    }

    pub fn finish(self) -> RowMap {
        let dst_rows = self.spans.last().map_or(0, |last| last.dst_row.saturating_add(last.rows));
        RowMap {
            rows: Rows::Spans(Arc::new(self.spans)),
            steps: self.steps,
            src_rows: self.src_rows,
            dst_rows,
        }
    }
}
