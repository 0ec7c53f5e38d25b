//! How fast one set may create pods, given how its last ones fared, and how fast all sets together may create spares.

use std::time::Duration;

use jiff::Timestamp;
use muster_control::Backoff;
use muster_objects::Condition;
use muster_proto::MAX_BATCH_WRITES;

/// Between rounds of pods that fail at once. The first round is replaced without delay.
const REPLACEMENT: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };
/// Well above the longest delay, so that waiting it out does not start the count again.
const FORGIVEN_AFTER: Duration = Duration::from_secs(600);

/// Several full nodes are covered at once. A larger loss is spread out, to spare the nodes that are left.
pub const SPARES_AT_ONCE: u32 = 500;
const SPARE_INTERVAL: Duration = Duration::from_millis(10);
/// Long enough that thousands of waiting sets cost little.
pub const RATION_WAIT: Duration = Duration::from_millis(500);

/// The spares that the whole cluster may still have.
#[derive(Debug, Default)]
pub struct Ration {
    /// How long it takes, from `counted_at`, to be whole again.
    debt: Duration,
    counted_at: Timestamp,
}

impl Ration {
    /// Grants as many as it can. A clock that was set back neither adds nor takes away.
    pub fn take(&mut self, wanted: usize, now: Timestamp) -> usize {
        let passed = now.duration_since(std::mem::replace(&mut self.counted_at, now));
        self.debt = self.debt.saturating_sub(passed.try_into().unwrap_or_default());
        let mut granted = 0;
        while granted < wanted && self.debt < SPARE_INTERVAL * SPARES_AT_ONCE {
            self.debt += SPARE_INTERVAL;
            granted += 1;
        }
        granted
    }
}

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
    fn spares_come_in_a_burst_and_then_at_a_steady_rate() {
        let mut ration = Ration::default();
        let asked = [(1000, 110), (1000, 900), (1001, 900), (5, 900), (6, 900), (5000, 900)];
        let granted = asked.map(|(second, wanted)| ration.take(wanted, Timestamp::from_second(second).unwrap()));
        assert_eq!(granted, [110, 390, 100, 0, 100, 500]);
    }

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
