//! Tells another's silence from this process's own, as when it is stopped, frozen or starved of CPU.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// The clock is read this many times within a timeout.
const STEPS: u32 = 10;

/// Runs `work`, which gives up after `timeout`. Also gives for how long this process stood still meanwhile, if that was
/// long enough to explain a failure.
pub async fn noticing_pauses<T>(timeout: Duration, work: impl Future<Output = T>) -> (T, Option<Duration>) {
    let (mut work, step, mut missed) = (std::pin::pin!(work), timeout / STEPS, Duration::ZERO);
    loop {
        let before = Instant::now();
        let outcome = tokio::select! {
            biased;
            outcome = &mut work => Some(outcome),
            () = sleep(step) => None,
        };
        missed += before.elapsed().saturating_sub(step);
        if let Some(outcome) = outcome {
            return (outcome, Some(missed).filter(|missed| *missed > timeout / 2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_wait_is_no_pause_but_a_jump_of_the_clock_is() {
        let timeout = Duration::from_secs(1);
        assert_eq!(noticing_pauses(timeout, sleep(timeout)).await.1, None);
        let (((), pause), ()) =
            tokio::join!(biased; noticing_pauses(timeout, sleep(timeout)), tokio::time::advance(timeout));
        assert_eq!(pause, Some(timeout - timeout / STEPS));
    }
}
