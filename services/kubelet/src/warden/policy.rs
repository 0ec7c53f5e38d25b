//! The flags that say when a node is under pressure.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::machine::thresholds::{self, Signal, Thresholds, by_signal};

type Periods = BTreeMap<Signal, Duration>;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Policy {
    /// Evict at once below these, such as memory.available<500Mi,nodefs.available<10%. It replaces every default
    /// [default: the lesser of 10% and 100Mi of memory or 1Gi of disk, and of 5% and 50000 inodes or 500 PIDs]
    #[arg(long = "eviction-hard", value_name = "SIGNAL<AMOUNT,...", value_parser = thresholds::parse)]
    pub given_hard: Option<Thresholds>,
    /// Evict after a grace period below these, in the same form
    #[arg(long = "eviction-soft", value_name = "SIGNAL<AMOUNT,...", value_parser = thresholds::parse, default_value = "", hide_default_value = true)]
    pub soft: Thresholds,
    /// How long each soft threshold must be crossed, such as memory.available=90s
    #[arg(long = "eviction-soft-grace-period", value_name = "SIGNAL=DURATION,...", value_parser = periods, default_value = "", hide_default_value = true)]
    pub soft_periods: Periods,
    /// The most time that a pod gets to stop at a soft threshold
    #[arg(long = "eviction-max-pod-grace-period", value_name = "SECONDS", default_value_t = 0)]
    pub max_pod_grace_seconds: u32,
    /// How much more than the threshold to free, once it is crossed, such as nodefs.available=1Gi
    #[arg(long = "eviction-minimum-reclaim", value_name = "SIGNAL=AMOUNT,...", value_parser = amounts, default_value = "", hide_default_value = true)]
    pub minimum_reclaim: Thresholds,
    /// How long a pressure condition outlasts its cause
    #[arg(long = "eviction-pressure-transition-period", value_name = "DURATION", value_parser = humantime::parse_duration, default_value = "5m")]
    pub transition: Duration,
    /// How often the node's resources and the pods' storage limits are checked
    #[arg(long = "housekeeping-interval", value_name = "DURATION", value_parser = interval, default_value = "10s")]
    pub interval: Duration,
}

impl Policy {
    pub fn hard(&self) -> Thresholds {
        self.given_hard.clone().unwrap_or_else(thresholds::defaults)
    }

    pub fn check(&self) -> Result<()> {
        if let Some(signal) = self.soft.keys().find(|signal| !self.soft_periods.contains_key(signal)) {
            bail!("--eviction-soft: {} needs an --eviction-soft-grace-period", signal.name());
        }
        if let Some(signal) = self.soft_periods.keys().find(|signal| !self.soft.contains_key(signal)) {
            bail!("--eviction-soft-grace-period: {} has no --eviction-soft threshold", signal.name());
        }
        Ok(())
    }
}

fn periods(text: &str) -> Result<Periods, String> {
    by_signal(text, '=', |period| humantime::parse_duration(period).map_err(|error| format!("is no duration: {error}")))
}

fn amounts(text: &str) -> Result<Thresholds, String> {
    by_signal(text, '=', str::parse)
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sane = (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval);
    is_sane.then_some(interval).ok_or_else(|| "must be between 100ms and 1h".into())
}
