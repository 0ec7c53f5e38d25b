//! Waiting for a server that is not up yet.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use muster_control::Backoff;

use crate::console::warn;

pub enum Failure {
    Passing(Error),
    Final(Error),
}

/// Repeats an attempt until it succeeds, fails for good, or `patience` runs out.
pub async fn persist<T>(patience: Duration, attempt: impl AsyncFn() -> Result<T, Failure>) -> Result<T> {
    let (mut last, mut failures) = (anyhow!("there is no answer"), 0u32);
    let attempts = async {
        loop {
            last = match attempt().await {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(error)) => error,
            };
            if failures == 0 {
                warn(&format!("{last:#}; trying for up to {}", humantime::format_duration(patience)));
            }
            failures = failures.saturating_add(1);
            Backoff::RECONNECT.wait(failures).await;
        }
    };
    tokio::time::timeout(patience, attempts).await.unwrap_or(Err(last))
}
