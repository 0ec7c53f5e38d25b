//! How a store knows that no other has written. It is timed in memory, and nothing is stored for it.
//!
//! A store that takes over waits for [`TERM`] before it serves. So whoever has found the head to be its own may answer
//! from memory for that long, counted from when it asked.

use std::time::{Duration, SystemTime};

use muster_objects::ApiError;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

pub const TERM: Duration = Duration::from_millis(250);

pub struct Lease {
    /// Zero for a store that did not take over, for which nobody waits.
    term: Duration,
    sight: watch::Sender<Sight>,
    wanted: Notify,
}

#[derive(Clone, Default)]
pub struct Sight {
    /// By both clocks, since the monotonic one stands still while a machine sleeps.
    confirmed: Option<(Instant, SystemTime)>,
    /// Why the last look at the back end failed.
    pub failure: Option<ApiError>,
}

impl Lease {
    pub fn new(term: Duration) -> Self {
        Self { term, sight: watch::Sender::default(), wanted: Notify::new() }
    }

    /// The head was this store's at some time after `asked`.
    pub fn extend(&self, asked: Instant) {
        self.sight.send_modify(|sight| {
            if sight.confirmed.is_none_or(|(last, _)| last <= asked) {
                sight.confirmed = SystemTime::now().checked_sub(asked.elapsed()).map(|wall| (asked, wall));
            }
            sight.failure = None;
        });
    }

    pub fn fail(&self, error: ApiError) {
        self.sight.send_modify(|sight| sight.failure = Some(error));
    }

    pub fn sights(&self) -> watch::Receiver<Sight> {
        self.sight.subscribe()
    }

    /// Resolves when someone wants the head looked at.
    pub async fn wanted(&self) {
        self.wanted.notified().await;
    }

    /// Succeeds once it is certain that no other store had written by `moment`. Fails while the back end is away.
    pub async fn cover(&self, moment: Instant) -> Result<(), ApiError> {
        let mut sights = self.sights();
        loop {
            let Sight { confirmed, failure } = sights.borrow_and_update().clone();
            if let Some((asked, wall)) = confirmed {
                let slept = wall.elapsed().unwrap_or_default().saturating_sub(asked.elapsed());
                if asked >= moment {
                    return Ok(());
                }
                if moment + slept < asked + self.term {
                    // Renewing early keeps a busy store's reads from ever waiting.
                    if asked.elapsed() > self.term / 2 {
                        self.wanted.notify_one();
                    }
                    return Ok(());
                }
            }
            if let Some(error) = failure {
                return Err(error);
            }
            self.wanted.notify_one();
            let _ = sights.changed().await;
        }
    }
}
