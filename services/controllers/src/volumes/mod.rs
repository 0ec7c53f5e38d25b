//! Persistent storage: binds claims to volumes, makes local-path volumes, and reclaims them.

mod binder;
mod binding;
mod ephemeral;
mod horizon;
mod reclaim;
#[cfg(test)]
mod tests;
mod view;

use std::collections::HashMap;
use std::convert::Infallible;

use muster_control::{Recorder, Severity, Store, Subject, while_any, writes};
use muster_objects::well_known::{PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES};
use muster_objects::{Key, Meta};
use muster_proto::v1::Write;
use serde_json::{Value, json};

use self::binder::Binder;
use self::ephemeral::EphemeralClaims;
use self::reclaim::Reclaimer;

pub async fn run(store: &Store) -> Infallible {
    let bind = async || muster_control::run(Binder::new(store), store).await;
    let reclaim = async || muster_control::run(Reclaimer::new(store), store).await;
    tokio::select! {
        never = while_any(store, PERSISTENT_VOLUME_CLAIMS, bind) => never,
        never = while_any(store, PERSISTENT_VOLUMES, reclaim) => never,
        never = muster_control::run(EphemeralClaims::new(store), store) => never,
    }
}

/// A merge patch that applies only to the version that was judged.
fn patch_as_seen(resource: &str, key: &Key, meta: &Meta, mut patch: Value) -> Write {
    patch["metadata"]["resourceVersion"] = meta.resource_version.to_string().into();
    writes::merge_patch(writes::target(resource, key), &patch)
}

fn has_finalizer(meta: &Meta, name: &str) -> bool {
    meta.finalizers.iter().any(|held| **held == *name)
}

fn set_finalizer(resource: &str, key: &Key, meta: &Meta, name: &str, is_held: bool) -> Write {
    let others = meta.finalizers.iter().map(|held| &**held).filter(|held| *held != name);
    let finalizers = Vec::from_iter(others.chain(is_held.then_some(name)));
    patch_as_seen(resource, key, meta, json!({"metadata": {"finalizers": finalizers}}))
}

/// Something that users should hear of.
#[derive(Clone, Debug, PartialEq)]
struct Notice {
    severity: Severity,
    reason: &'static str,
    message: String,
}

impl Notice {
    fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { severity: Severity::Normal, reason, message: message.into() }
    }

    fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, reason, message: message.into() }
    }
}

/// Records a notice as an event unless it is the last one about its object, however often that is planned.
struct Notices {
    kind: &'static str,
    recorder: Recorder,
    last: HashMap<Key, Notice>,
}

impl Notices {
    fn new(store: &Store, kind: &'static str) -> Self {
        Self { kind, recorder: Recorder::start(store, "persistentvolume-controller", ""), last: HashMap::new() }
    }

    fn tell(&mut self, key: &Key, uid: &str, notice: Notice) {
        if self.last.insert(key.clone(), notice.clone()).is_none_or(|last| last != notice) {
            self.recorder.record(Subject::new(self.kind, key, uid), notice.severity, notice.reason, notice.message);
        }
    }

    fn forget(&mut self, key: &Key) {
        self.last.remove(key);
    }
}
