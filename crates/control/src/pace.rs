//! How fast one workload may create pods, given how its last ones fared.

use std::time::Duration;

use jiff::Timestamp;
use muster_objects::Condition;
use muster_proto::MAX_BATCH_WRITES;

use crate::Backoff;

/// Between rounds of pods that fail at once. The first round is replaced without delay.
const REPLACEMENT: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };
/// Well above the longest delay, so that waiting it out does not start the count again.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Pace {
    /// The most creates in the next plan.
    burst: usize,
    /// Rounds of pods that failed at once, and when the last one did.
    strikes: u32,
    struck_at: Timestamp,
    /// Many pods of one round make one strike.
    created_since_strike: bool,
    /// The `ReplicaFailure` condition, after a refused create or delete.
    pub refusal: Option<Condition>,
}

impl Default for Pace {
    fn default() -> Self {
        let struck_at = Timestamp::UNIX_EPOCH;
        Self { burst: MAX_BATCH_WRITES, strikes: 0, struck_at, created_since_strike: true, refusal: None }
    }
}

impl Pace {
    /// How many pods may be created now, or else how long to wait.
    pub fn allowance(&self, now: Timestamp) -> Result<usize, Duration> {
        match REPLACEMENT.delay(self.strikes.saturating_sub(1)).saturating_sub(self.since_strike(now)) {
            Duration::ZERO => Ok(self.burst),
            wait => Err(wait),
        }
    }

    /// Each created pod makes room for one more, so the burst doubles with each plan.
    pub fn created(&mut self) {
        self.burst = MAX_BATCH_WRITES.min(self.burst + 1);
        self.created_since_strike = true;
    }

    pub fn refused(&mut self, failure: Condition) {
        self.burst = 1;
        self.refusal = Some(failure);
    }

    pub fn pod_failed_at_once(&mut self, now: Timestamp) {
        if std::mem::take(&mut self.created_since_strike) {
            self.strikes = if self.since_strike(now) < FORGIVEN_AFTER { self.strikes.saturating_add(1) } else { 1 };
            (self.struck_at, self.burst) = (now, 1);
        }
    }

    /// A new spec may have mended the fault.
    pub fn forgive(&mut self) {
        self.strikes = 0;
    }

    /// A clock that was set back ends the wait rather than stretching it.
    fn since_strike(&self, now: Timestamp) -> Duration {
        now.duration_since(self.struck_at).try_into().unwrap_or(Duration::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_round_of_failures_doubles_the_wait_once() {
        let (mut pace, now) = (Pace::default(), Timestamp::UNIX_EPOCH + Duration::from_secs(5000));
        let waits = [(); 4].map(|()| {
            pace.created();
            (0..100).for_each(|_| pace.pod_failed_at_once(now));
            pace.allowance(now).map_err(|wait| wait.as_millis())
        });
        assert_eq!(waits, [Ok(1), Err(500), Err(1000), Err(2000)]);
        assert_eq!(pace.allowance(now + Duration::from_secs(2)), Ok(1));
        assert_eq!(pace.allowance(now - Duration::from_secs(3600)), Ok(1));
    }
}
