//! What a run measured.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use serde::Serialize;

/// A part that was left out is null.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub one_more_replica: Option<Spread>,
    pub pods_ready_per_second: Option<f64>,
    pub churn: Option<Churn>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Churn {
    pub pods_deleted_per_second: f64,
    pub read: Option<Spread>,
    pub write: Option<Spread>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spread {
    samples: usize,
    median_ms: f64,
    p99_ms: f64,
}

impl Spread {
    /// By nearest rank.
    pub fn of(mut samples: Vec<Duration>) -> Option<Self> {
        samples.sort_unstable();
        let percentile = |percent: usize| {
            let rank = (samples.len() * percent).div_ceil(100);
            Some(samples.get(rank.checked_sub(1)?)?.as_micros() as f64 / 1000.0)
        };
        Some(Self { samples: samples.len(), median_ms: percentile(50)?, p99_ms: percentile(99)? })
    }
}

impl Display for Figures {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let spread = |out: &mut Formatter<'_>, what: &str, spread: &Option<Spread>| {
            let Some(Spread { samples, median_ms, p99_ms }) = spread else { return Ok(()) };
            writeln!(out, "{what:27}median {median_ms:.1} ms, 99th percentile {p99_ms:.1} ms, of {samples}")
        };
        spread(out, "One more replica to Ready", &self.one_more_replica)?;
        if let Some(rate) = self.pods_ready_per_second {
            writeln!(out, "{:27}{rate:.0} a second", "Pods made Ready")?;
        }
        let Some(Churn { pods_deleted_per_second, read, write }) = &self.churn else { return Ok(()) };
        writeln!(out, "{:27}{pods_deleted_per_second:.0} a second", "Pods deleted")?;
        spread(out, "One read meanwhile", read)?;
        spread(out, "One write meanwhile", write)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_and_need_one() {
        let spread = |count: u64| Spread::of((1..=count).rev().map(Duration::from_millis).collect());
        assert_eq!(spread(200), Some(Spread { samples: 200, median_ms: 100.0, p99_ms: 198.0 }));
        assert_eq!(spread(1), Some(Spread { samples: 1, median_ms: 1.0, p99_ms: 1.0 }));
        assert_eq!(spread(0), None);
    }
}
