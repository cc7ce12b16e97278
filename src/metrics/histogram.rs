//! Histograms whose buckets double, so that a value's bucket is its logarithm.
//!
//! The exporter's own keep every sample with a timestamp and sort them later, which shows in the
//! cost of a small request.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

/// The histograms of one name.
pub(super) struct Family {
    name: &'static str,
    help: &'static str,
    scale: Scale,
    /// By their labels, as written on the page.
    series: Mutex<BTreeMap<String, Histogram>>,
}

#[derive(Clone, Copy)]
pub(super) struct Scale {
    /// The first bucket's bound, in the units recorded and as the page gives it.
    first: (u64, f64),
    bounds: usize,
}

impl Scale {
    /// Nanoseconds, given as seconds: from 1 µs to 34 s.
    pub const TIME: Self = Self { first: (1000, 1e-6), bounds: 26 };
    /// From 1 to 256.
    pub const COUNT: Self = Self { first: (1, 1.0), bounds: 9 };
}

#[derive(Clone)]
pub struct Histogram(Arc<Series>);

struct Series {
    scale: Scale,
    /// Not cumulative. The last is for what lies past every bound.
    buckets: Box<[AtomicU64]>,
    /// An `f64`, since a busy server's nanoseconds could overflow an integer within weeks.
    sum_bits: AtomicU64,
}

impl Histogram {
    pub fn record(&self, time: Duration) {
        self.record_count(time.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    pub(super) fn record_count(&self, value: u64) {
        let Series { scale, buckets, sum_bits } = &*self.0;
        let doublings = u64::BITS - (value.saturating_sub(1) / scale.first.0).leading_zeros();
        buckets[scale.bounds.min(doublings as usize)].fetch_add(1, Relaxed);
        sum_bits.update(Relaxed, Relaxed, |bits| (f64::from_bits(bits) + value as f64).to_bits());
    }
}

impl Family {
    pub const fn new(name: &'static str, scale: Scale, help: &'static str) -> Self {
        Self { name, help, scale, series: Mutex::new(BTreeMap::new()) }
    }

    /// Needs a label or more, with values that need no escaping.
    pub fn with(&self, labels: &[(&str, &str)]) -> Histogram {
        let labels: Vec<_> =
            labels.iter().map(|(key, value)| format!("{key}=\"{value}\"")).collect();
        let new = || {
            let buckets = (0..=self.scale.bounds).map(|_| AtomicU64::new(0)).collect();
            Histogram(Arc::new(Series { scale: self.scale, buckets, sum_bits: AtomicU64::new(0) }))
        };
        self.series.lock().entry(labels.join(",")).or_insert_with(new).clone()
    }
}

/// Prometheus's text format.
impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, help, scale: Scale { first: (units, first), bounds }, .. } = *self;
        let all = self.series.lock().clone();
        if !all.is_empty() {
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} histogram")?;
        }
        for (labels, Histogram(series)) in all {
            let mut count = 0;
            for (at, bucket) in series.buckets.iter().enumerate() {
                count += bucket.load(Relaxed);
                let bound = first * f64::from(1 << at);
                let bound: &dyn fmt::Display = if at < bounds { &bound } else { &"+Inf" };
                writeln!(f, "{name}_bucket{{{labels},le=\"{bound}\"}} {count}")?;
            }
            let sum = f64::from_bits(series.sum_bits.load(Relaxed)) / (units as f64 / first);
            writeln!(f, "{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {count}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_is_written_once_it_has_a_series() {
        let family = Family::new("jobs", Scale { bounds: 3, ..Scale::COUNT }, "Some jobs.");
        assert_eq!(family.to_string(), "");
        for jobs in [0, 1, 2, 3, 4, 5, 1000] {
            family.with(&[("op", "split"), ("device", "cpu")]).record_count(jobs);
        }
        let expected = r#"# HELP jobs Some jobs.
# TYPE jobs histogram
jobs_bucket{op="split",device="cpu",le="1"} 2
jobs_bucket{op="split",device="cpu",le="2"} 3
jobs_bucket{op="split",device="cpu",le="4"} 5
jobs_bucket{op="split",device="cpu",le="+Inf"} 7
jobs_sum{op="split",device="cpu"} 1015
jobs_count{op="split",device="cpu"} 7
"#;
        assert_eq!(family.to_string(), expected);
    }

    #[test]
    fn a_time_is_counted_under_every_bound_that_it_does_not_pass() {
        let family = Family::new("time", Scale::TIME, "");
        let around =
            |step: u32| [0, 1, 2].map(|past| Duration::from_nanos((1000 << step) - 1 + past));
        let times: Vec<Duration> = (0..28).flat_map(around).collect();
        times.iter().for_each(|&time| family.with(&[("op", "stack")]).record(time));
        let page = family.to_string();
        for step in 0..26 {
            let bound = Duration::from_micros(1 << step);
            let count = times.iter().filter(|&&time| time <= bound).count();
            let seconds = f64::from(1 << step) / 1e6;
            assert!(page.contains(&format!("le=\"{seconds}\"}} {count}\n")), "{seconds}: {page}");
        }
        let sum = page.lines().find_map(|line| line.strip_prefix("time_sum{op=\"stack\"} "));
        let expected = times.iter().sum::<Duration>().as_secs_f64();
        assert!((sum.unwrap().parse::<f64>().unwrap() - expected).abs() < 1e-9);
    }
}
