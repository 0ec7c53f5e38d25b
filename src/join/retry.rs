//! Waiting for a server that is not up yet.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use muster_control::Backoff;

use crate::console::warn;

pub enum Failure {
    Passing(Error),
    Final(Error),
}

/// Asks every server at once, since only the leader among them answers. A final failure is an answer.
pub async fn first_answer<T>(calls: impl Iterator<Item: Future<Output = Result<T, Failure>>>) -> Result<T, Failure> {
    let (mut calls, mut last) = (calls.collect::<FuturesUnordered<_>>(), anyhow!("there is no server"));
    while let Some(outcome) = calls.next().await {
        match outcome {
            Err(Failure::Passing(error)) => last = error,
            answer => return answer,
        }
    }
    Err(Failure::Passing(last))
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
