//! The flags that decide what a write becomes. Every replica of the store should be given the same.

use std::time::Duration;

use crate::claims::Ranges;

#[derive(Clone, Debug, clap::Args)]
pub struct Policy {
    #[command(flatten)]
    pub ranges: Ranges,
    /// How long pods tolerate a lost node, unless they say otherwise
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pub pod_eviction_timeout: Duration,
}

impl Policy {
    /// The eviction timeout, rounded up so that no pod goes early.
    pub fn toleration_seconds(&self) -> i64 {
        self.pod_eviction_timeout.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(i64::MAX)
    }
}
