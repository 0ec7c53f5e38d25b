//! Waiting longer after each failure.

use std::time::Duration;

/// Delays that double from `first` up to `longest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// For a call that did not get through. The cap bounds how late a restarted store is noticed.
    pub const RECONNECT: Self = Self { first: Duration::from_millis(20), longest: Duration::from_secs(1) };

    /// The delay after this many failures in a row.
    pub fn delay(self, failures: u32) -> Duration {
        match failures.checked_sub(1) {
            None => Duration::ZERO,
            Some(doublings) => self.first.saturating_mul(2u32.saturating_pow(doublings)).min(self.longest),
        }
    }

    /// Sleeps for between half and all of the delay, so that clients which failed together do not return together.
    pub async fn wait(self, failures: u32) {
        if failures > 0 {
            tokio::time::sleep(self.delay(failures).mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap() {
        let delays = [0, 1, 2, 6, 7, u32::MAX].map(|failures| Backoff::RECONNECT.delay(failures).as_millis());
        assert_eq!(delays, [0, 20, 40, 640, 1000, 1000]);
    }
}
