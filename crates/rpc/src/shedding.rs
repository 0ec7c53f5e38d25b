//! How a replica that cannot serve sends its clients to the others.
//!
//! It cuts their connections and is slow to shake hands, so it loses the race when they dial again. A client with no
//! better choice still gets through, and is told what is wrong.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// Enough for a client to try several other addresses.
const HESITATION: Duration = Duration::from_millis(800);
/// How long a client that had no better choice stays before it must choose again. It covers the wait for an error.
const STAY: Duration = Duration::from_secs(6);

/// A switch. Clones share it.
#[derive(Clone, Default)]
pub struct Shedding(watch::Sender<bool>);

impl Shedding {
    pub fn set(&self, on: bool) {
        self.0.send_if_modified(|current| std::mem::replace(current, on) != on);
    }

    pub fn is_on(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn hesitate(&self) {
        let _ = timeout(HESITATION, self.0.subscribe().wait_for(|on| !on)).await;
    }

    /// Resolves when a connection that was made just now should end.
    pub(crate) async fn cut(self) {
        if self.is_on() {
            sleep(STAY).await;
        }
        let _ = self.0.subscribe().wait_for(|on| *on).await;
    }
}
