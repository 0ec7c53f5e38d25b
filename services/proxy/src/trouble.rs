//! Telling people of a fault, and trying again without filling the log.

use std::time::Duration;

use muster_control::{Backoff, Recorder, Severity, Store, Subject};
use muster_objects::Key;

/// The cap bounds how late a mended machine is noticed.
const RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(5) };

/// Reports what only a person can mend, in the log and as an event on the Node.
#[derive(Clone)]
pub struct Alarm(Recorder, Subject);

impl Alarm {
    pub fn new(store: &Store, node: &str) -> Self {
        // `kubectl describe` also finds a node's events under its name in place of its uid.
        Self(Recorder::start(store, "proxy", node), Subject::new("Node", &Key::cluster_wide(node), node))
    }

    pub fn raise(&self, problem: String) {
        tracing::warn!("{problem}");
        self.0.record(self.1.clone(), Severity::Warning, "NetworkProblem", problem);
    }
}

#[derive(Default)]
pub struct Trouble {
    failures: u32,
    said: String,
}

impl Trouble {
    /// Logs the error unless it is the same as the last, and waits longer each time.
    pub async fn pause(&mut self, error: anyhow::Error) {
        let line = format!("{error:#}");
        if line != self.said {
            tracing::error!("{line}");
            self.said = line;
        }
        self.failures = self.failures.saturating_add(1);
        RETRY.wait(self.failures).await;
    }

    pub fn end(&mut self) {
        if self.failures > 0 {
            tracing::info!(was = self.said, "recovered");
            *self = Self::default();
        }
    }
}

/// The first success of `attempt`.
pub async fn persist<T, F: Future<Output = anyhow::Result<T>>>(mut attempt: impl FnMut() -> F) -> T {
    let mut trouble = Trouble::default();
    loop {
        match attempt().await {
            Ok(value) => {
                trouble.end();
                return value;
            }
            Err(error) => trouble.pause(error).await,
        }
    }
}
