//! Deleting. A request only marks the object. It is removed by whichever write first leaves nothing that holds it.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use muster_kinds::Kind;
use muster_objects::deletion::{GRACE_FIELD, holds_on};
use muster_objects::well_known::{DEFAULT_NAMESPACE, FOREGROUND_FINALIZER, NAMESPACES, ORPHAN_FINALIZER, PODS};
use muster_objects::{ApiError, Key, time};
use muster_proto::v1::{DeleteRequest, Propagation};
use muster_rpc::Service;
use serde_json::{Map, Value};

use super::{Context, Draft, section, set, take_list};
use crate::record::{Record, text};
use crate::state::Filter;

/// They exist from the first start, and cannot be deleted.
pub const SYSTEM_NAMESPACES: &[&str] = &[DEFAULT_NAMESPACE, "kube-node-lease", "kube-public", "kube-system"];

impl Context<'_> {
    pub(super) fn delete(&self, request: DeleteRequest) -> Result<Draft, ApiError> {
        let stored = self.existing(&self.address(request.target.clone())?, "delete", "")?;
        let is_for_a_node = stored.kind.resource == PODS && self.caller.service() == Some(Service::NodeController);
        let (reason, message) = match request.grace_period_seconds {
            Some(0) => ("DeletionByPodGC", "The pod's node does not exist"),
            _ => ("DeletionByTaintManager", "The pod does not tolerate its node's NoExecute taint"),
        };
        let mut draft = self.mark_deleted(stored.clone(), request)?;
        if is_for_a_node {
            self.mark_disrupted(&stored, &mut draft, reason, message);
        }
        Ok(draft)
    }

    pub(super) fn mark_deleted(&self, stored: Arc<Record>, request: DeleteRequest) -> Result<Draft, ApiError> {
        let unknown = |_| ApiError::bad_request(format_args!("propagation {} is unknown", request.propagation));
        let propagation = Propagation::try_from(request.propagation).map_err(unknown)?;
        let (kind, key) = (stored.kind, stored.key.clone());
        let mut draft = Draft::of(stored, request.preconditions)?;
        if kind.resource == NAMESPACES {
            if SYSTEM_NAMESPACES.contains(&&*key.name) {
                return Err(ApiError::forbidden(NAMESPACES, &key.name, "this namespace may not be deleted"));
            }
            set(section(&mut draft.object, "status"), "phase", "Terminating");
        }
        let requested = request.grace_period_seconds;
        let grace = kind.grace_period(&draft.object, requested);
        let metadata = section(&mut draft.object, "metadata");
        match metadata.get(GRACE_FIELD).and_then(Value::as_i64) {
            None => {
                mark(metadata, self.now, grace);
                let generation = metadata.get("generation").and_then(Value::as_i64);
                set(metadata, "generation", generation.map(|generation| generation.saturating_add(1)));
            }
            Some(earlier) if grace < earlier && (requested.is_some() || grace == 0) => {
                let deadline = metadata.get("deletionTimestamp").and_then(|deadline| text(deadline).parse().ok());
                mark(metadata, shifted(deadline.unwrap_or(self.now), -earlier), grace);
            }
            Some(_) => {}
        }
        set_propagation(metadata, propagation);
        Ok(Draft { options: request.options.unwrap_or_default(), ..draft })
    }

    /// Whether an object is marked, with no grace period, finalizer or content left to wait for.
    pub(super) fn is_due_for_removal(&self, kind: &Kind, key: &Key, object: &Value) -> bool {
        holds_on(object).is_some_and(|mut holds| holds.next().is_none())
            && !(kind.resource == NAMESPACES && self.has_content(&key.name))
    }

    fn has_content(&self, namespace: &str) -> bool {
        let mut staged = self.staged.changes().iter().filter_map(|change| change.live());
        staged.any(|record| &*record.key.namespace == namespace)
            || muster_kinds::all().iter().filter(|kind| kind.namespaced).any(|kind| {
                let filter = Filter::namespace(kind, namespace);
                self.state.select(&filter, None).any(|record| self.get(kind, &record.key).is_some())
            })
    }
}

/// `deletionTimestamp` is when the grace period ends.
fn mark(metadata: &mut Map<String, Value>, asked_at: Timestamp, grace: i64) {
    set(metadata, "deletionTimestamp", time::format(shifted(asked_at, grace)));
    set(metadata, GRACE_FIELD, grace);
}

fn shifted(time: Timestamp, seconds: i64) -> Timestamp {
    time.checked_add(SignedDuration::from_secs(seconds)).unwrap_or(time)
}

/// The garbage collector acts on these finalizers, and removes them when it is done.
fn set_propagation(metadata: &mut Map<String, Value>, propagation: Propagation) {
    let wanted = match propagation {
        Propagation::Unspecified => return,
        Propagation::Background => None,
        Propagation::Foreground => Some(FOREGROUND_FINALIZER),
        Propagation::Orphan => Some(ORPHAN_FINALIZER),
    };
    let mut finalizers = take_list(metadata, "finalizers");
    finalizers
        .retain(|name| Some(text(name)) == wanted || ![FOREGROUND_FINALIZER, ORPHAN_FINALIZER].contains(&text(name)));
    finalizers.extend(wanted.map(Value::from).filter(|wanted| !finalizers.contains(wanted)));
    set(metadata, "finalizers", finalizers);
}
