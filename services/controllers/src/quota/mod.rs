//! Checks each quota's status against the objects. The store keeps that status itself, so this mends only what a failed
//! commit or an edit by hand has left wrong.
//!
//! It keeps no mirror. It reads a namespace page by page, and only one that has a quota and has changed.

mod recount;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use muster_control::Store;
use muster_objects::well_known::RESOURCE_QUOTAS;
use muster_objects::{ApiError, Reason};
use muster_proto::v1::{Collection, ListRequest, WatchRequest};
use muster_rpc::client::CALL_TIMEOUT;

use self::recount::{Recount, StoredQuota};

pub async fn run(store: &Store, period: Duration) -> Infallible {
    let mut checked_until = 0;
    loop {
        match check(store, checked_until).await {
            Ok(version) => checked_until = version,
            Err(error) => tracing::warn!(%error, "cannot check the quotas"),
        }
        tokio::time::sleep(period).await;
    }
}

/// Looks at what has changed after one version, and gives the version up to which all is now checked.
async fn check(store: &Store, checked_until: u64) -> Result<u64, ApiError> {
    let mut namespaces = BTreeMap::<_, Recount>::new();
    let version = read(store, Collection::all(RESOURCE_QUOTAS), |json| {
        let quota: StoredQuota = serde_json::from_slice(json)?;
        namespaces.entry(quota.namespace().to_owned()).or_default().add_quota(quota);
        Ok(())
    })
    .await?;
    if version == checked_until {
        return Ok(version);
    }
    let mut outcome = Ok(version);
    for (namespace, recount) in namespaces {
        // One namespace's trouble must not leave the later ones unchecked.
        outcome = check_namespace(store, &namespace, recount, checked_until).await.and(outcome);
    }
    outcome
}

async fn check_namespace(store: &Store, namespace: &str, mut recount: Recount, since: u64) -> Result<(), ApiError> {
    let collection = |resource: &str| Collection { namespace: namespace.into(), ..Collection::all(resource) };
    let mut has_changed = recount.latest_version() > since;
    for resource in recount.resources() {
        has_changed = has_changed || may_have_changed(store, collection(&resource), since).await;
    }
    if !has_changed {
        return Ok(());
    }
    for resource in recount.resources() {
        match read(store, collection(&resource), |json| recount.add_object(&resource, json)).await {
            // A quota may name a custom resource that nobody has defined.
            Err(error) if error.reason != Reason::NotFound => return Err(error),
            _ => {}
        }
    }
    for outcome in store.try_writes(&recount.corrections()).await {
        match outcome.result {
            Ok(_) => tracing::info!(namespace, "corrected a quota's status"),
            Err(error) if error.is_transient() => return Err(error),
            // Mostly the quota has changed during the count, and so is looked at again.
            Err(error) => tracing::debug!(namespace, %error, "a quota's status was not corrected"),
        }
    }
    Ok(())
}

/// A new watch says at once whether anything has happened, which costs far less than a list.
async fn may_have_changed(store: &Store, collection: Collection, after_version: u64) -> bool {
    let watch = store.watch(WatchRequest { collection: Some(collection), after_version, send_initial: false });
    let first = tokio::time::timeout(CALL_TIMEOUT, async { watch.await.ok()?.next().await?.ok() }).await;
    first.ok().flatten().is_none_or(|first| !first.events.is_empty())
}

/// Shows each object of one snapshot to `take`, and gives the snapshot's version.
async fn read(
    store: &Store,
    collection: Collection,
    mut take: impl FnMut(&[u8]) -> serde_json::Result<()>,
) -> Result<u64, ApiError> {
    let mut request = ListRequest { collection: Some(collection), ..ListRequest::default() };
    loop {
        let page = store.list(request.clone()).await?;
        page.objects.iter().try_for_each(|object| take(&object.json)).map_err(ApiError::internal)?;
        if page.continue_token.is_empty() {
            return Ok(page.resource_version);
        }
        request.continue_token = page.continue_token;
    }
}
