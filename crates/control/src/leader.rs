//! Leadership of a role: a stream held open to the store.

use std::convert::Infallible;

use futures_util::{StreamExt, stream};
use muster_objects::ApiError;
use muster_proto::v1::LeadRequest;
use muster_rpc::host::host_name;
use muster_rpc::status::from_status;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::{Backoff, Store};

/// Runs `term` whenever this process leads `role`, for ever. The future is dropped when the term ends.
///
/// `term` gets a client whose batches the store refuses once the term is over. Mirrors made from it list after the
/// election, so they have seen every write of the previous leader.
pub async fn lead<T>(store: &Store, role: &str, term: impl AsyncFnMut(Store) -> Infallible) -> T {
    lead_at(store, role, async || String::new(), term).await
}

/// As [`lead`], for a process that other services look up and call. `address` is asked before each candidacy.
pub async fn lead_at<T>(
    store: &Store,
    role: &str,
    address: impl AsyncFn() -> String,
    mut term: impl AsyncFnMut(Store) -> Infallible,
) -> T {
    let mut failures = 0u32;
    loop {
        let began = Instant::now();
        let candidacy = LeadRequest { role: role.into(), host: host_name(), address: address().await };
        let Err(error) = stand(store, candidacy, &mut term, &mut failures).await;
        // A candidate that has long waited its turn must be as quick as a leader to stand with the store's next writer.
        if began.elapsed() > Backoff::RECONNECT.longest {
            failures = failures.min(1);
        }
        if failures == 0 {
            tracing::info!(role, %error, "not leading");
        }
        failures = failures.saturating_add(1);
        Backoff::RECONNECT.wait(failures).await;
    }
}

async fn stand(
    store: &Store,
    candidacy: LeadRequest,
    term: &mut impl AsyncFnMut(Store) -> Infallible,
    failures: &mut u32,
) -> Result<Infallible, ApiError> {
    let (answers, mut outbox) = mpsc::channel(1);
    let candidacy = stream::iter([candidacy]);
    let mut responses = store.stand(candidacy.chain(stream::poll_fn(move |context| outbox.poll_recv(context)))).await?;
    let mut next_fence = async || {
        let response = responses.message().await.map_err(from_status)?;
        // A full outbox already holds an answer.
        let _ = answers.try_send(LeadRequest::default());
        response.and_then(|response| response.fence).ok_or_else(|| ApiError::unavailable("the store ended the term"))
    };

    let fence = next_fence().await?;
    tracing::info!(role = fence.role, epoch = fence.epoch, "leading");
    *failures = 0;
    let hold = async {
        loop {
            next_fence().await?;
        }
    };
    tokio::select! {
        lost = hold => lost,
        never = term(store.fenced(fence)) => Ok(never),
    }
}
