//! Runs a controller only while it has work, so that a kind which nobody uses costs one empty watch.

use std::convert::Infallible;

use muster_proto::v1::Collection;
use serde::de::IgnoredAny;

use crate::{Mirror, Store};

/// Starts `work` when `resource` gets its first object, and drops it when the last one is gone.
pub async fn while_any(store: &Store, resource: &str, work: impl AsyncFn() -> Infallible) -> Infallible {
    let mut objects = Mirror::<IgnoredAny>::new(store, Collection::all(resource));
    loop {
        until_empty_is(false, &mut objects).await;
        tokio::select! {
            // Boxed, so that a controller which is not running takes no memory.
            never = Box::pin(work()) => return never,
            () = until_empty_is(true, &mut objects) => {}
        }
    }
}

async fn until_empty_is(wanted: bool, objects: &mut Mirror<IgnoredAny>) {
    while objects.iter().next().is_none() != wanted {
        objects.changed().await;
    }
}
