//! Fits the defaults of `--memory-budget` and `--table-memory` into the memory that there is.

const DEFAULT_BUDGET_BYTES: u64 = 1 << 30;
/// A smaller budget would refuse ordinary requests for good.
const MIN_DEFAULT_BYTES: u64 = 16 << 20;
/// For the program itself, its connections and its caches.
const FIXED_BYTES: u64 = 128 << 20;
/// Where the system does not say.
const ASSUMED_BYTES: u64 = 4 << 30;

#[derive(Debug, PartialEq, Eq)]
pub struct Sizes {
    pub budget_bytes: u64,
    pub table_bytes: u64,
}

/// Windows, idle buffers and rounding take up to half as much again.
fn footprint(budget_bytes: u64) -> u64 {
    budget_bytes + budget_bytes / 2
}

impl Sizes {
    /// A size that is not given takes what the other leaves. If neither is, they share evenly.
    pub fn within(usable: Option<u64>, budget: Option<u64>, tables: Option<u64>) -> Self {
        let usable_bytes = usable.unwrap_or(ASSUMED_BYTES);
        let room = usable_bytes.saturating_sub(FIXED_BYTES);
        // What is given may leave nothing. That is warned of, and is no reason to cripple the other.
        let beside = |other: Option<u64>| {
            let left = other.and_then(|other| room.checked_sub(other));
            left.filter(|&left| left >= footprint(MIN_DEFAULT_BYTES)).unwrap_or(room / 2)
        };
        let default = |fitting: u64| fitting.min(usable_bytes / 2).max(MIN_DEFAULT_BYTES);
        let budget_bytes =
            budget.unwrap_or_else(|| default(beside(tables) / 3 * 2).min(DEFAULT_BUDGET_BYTES));
        let table_bytes = tables.unwrap_or_else(|| default(beside(Some(footprint(budget_bytes)))));
        Self { budget_bytes, table_bytes }
    }

    /// The most that the process may then take.
    pub fn needed_bytes(&self) -> u64 {
        FIXED_BYTES + footprint(self.budget_bytes) + self.table_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_mib(usable: u64, budget: Option<u64>, tables: Option<u64>) -> (u64, u64) {
        let bytes = |mib: u64| mib << 20;
        let sizes = Sizes::within(Some(bytes(usable)), budget.map(bytes), tables.map(bytes));
        assert!(sizes.needed_bytes() <= bytes(usable), "{sizes:?} in {usable} MiB");
        (sizes.budget_bytes >> 20, sizes.table_bytes >> 20)
    }

    #[test]
    fn defaults_fit_together_and_beside_what_is_given() {
        assert_eq!(in_mib(1024, None, None), (298, 448));
        assert_eq!(in_mib(1024, None, Some(0)), (512, 0));
        assert_eq!(in_mib(1024, None, Some(800)), (64, 800));
        assert_eq!(in_mib(1024, Some(500), None), (500, 146));
        assert_eq!(in_mib(4096, None, None), (1024, 2048));
        for usable in (192..20_000).step_by(7) {
            in_mib(usable, None, None);
            in_mib(usable, None, Some(0));
        }
    }

    #[test]
    fn a_size_that_cannot_fit_leaves_the_other_at_its_usual_default() {
        let within = |budget, tables| Sizes::within(Some(8 << 30), budget, tables);
        assert_eq!(within(None, Some(1 << 40)).budget_bytes, 1 << 30);
        assert_eq!(within(Some(1 << 40), None).table_bytes >> 20, 4032);
    }
}
