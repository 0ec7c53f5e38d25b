//! How fast all sets together may create spares.

use std::time::Duration;

use jiff::Timestamp;
pub use muster_control::Pace;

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
}
