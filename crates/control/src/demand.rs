//! Runs a controller only while it has work, so that a kind which nobody uses costs one empty watch.

use std::convert::Infallible;

use futures_util::future::select_all;
use muster_proto::v1::Collection;
use serde::de::IgnoredAny;

use crate::{Mirror, Store};

/// Starts `work` when `resource` gets its first object, and drops it when the last one is gone.
pub async fn while_any(store: &Store, resource: &str, work: impl AsyncFn() -> Infallible) -> Infallible {
    while_any_of(store, [resource], work).await
}

/// As [`while_any`], for work that several resources share.
pub async fn while_any_of<const N: usize>(
    store: &Store,
    resources: [&str; N],
    work: impl AsyncFn() -> Infallible,
) -> Infallible {
    const { assert!(N > 0) };
    let mut objects = resources.map(|resource| Mirror::new(store, Collection::all(resource)));
    loop {
        until_empty_is(false, &mut objects).await;
        tokio::select! {
            // Boxed, so that a controller which is not running takes no memory.
            never = Box::pin(work()) => return never,
            () = until_empty_is(true, &mut objects) => {}
        }
    }
}

async fn until_empty_is(wanted: bool, mirrors: &mut [Mirror<IgnoredAny>]) {
    while mirrors.iter().all(|objects| objects.iter().next().is_none()) != wanted {
        select_all(mirrors.iter_mut().map(|objects| Box::pin(objects.changed()))).await;
    }
}
