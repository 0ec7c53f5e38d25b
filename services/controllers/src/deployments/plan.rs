//! The planner: from one Deployment, its ReplicaSets and the time to the writes that take it a step further.

use std::time::Duration;

use jiff::Timestamp;
use muster_control::writes;
use muster_objects::well_known::{DEPLOYMENTS, REPLICA_SETS};
use muster_objects::workload::REVISION_ANNOTATION;
use muster_objects::{Key, Labels, OwnerReference};
use muster_proto::v1::{Owner, Preconditions, Write};
use serde_json::json;

use super::annotations::Edits;
use super::family::{Family, Member};
use super::status;
use super::template::HASH_LABEL;

/// What a write means, once its outcome is known.
#[derive(Debug, Default)]
pub struct Meaning {
    pub creates: bool,
    /// The message of its `ScalingReplicaSet` event.
    pub scaling: Option<String>,
}

#[derive(Default)]
pub struct Steps {
    pub writes: Vec<(Meaning, Write)>,
    pub again_after: Option<Duration>,
}

/// Adopts the strays that the Deployment selects, and releases the sets that it no longer does.
pub fn change_owners<'a>(family: &Family<'a>, strays: impl Iterator<Item = Member<'a>>) -> Vec<Write> {
    let deployment = family.deployment;
    let (selects, uid) = (|(_, set): &Member<'_>| deployment.spec.selector.matches(&set.meta().labels), uid_of(family));
    let owner = || Owner { resource: DEPLOYMENTS.into(), name: family.key.name.to_string(), uid: uid.into() };
    let target = |(key, _): Member<'_>| writes::target(REPLICA_SETS, key);
    let adoptions = strays.filter(selects).map(|set| writes::adopt(target(set), as_seen(set), owner()));
    let releases = family.sets().filter(|set| !selects(set)).map(|set| writes::release(target(set), as_seen(set), uid));
    adoptions.chain(releases).collect()
}

fn uid_of<'a>(family: &Family<'a>) -> &'a str {
    &family.deployment.metadata.meta.uid
}

fn as_seen((_, set): Member<'_>) -> Preconditions {
    Preconditions { uid: set.meta().uid.to_string(), resource_version: set.meta().resource_version }
}

/// `refusal` is why the last attempt to make the current set failed.
pub fn plan(family: &Family<'_>, exists: impl Fn(&Key) -> bool, refusal: Option<&str>, now: Timestamp) -> Steps {
    let (deployment, mut writes) = (family.deployment, Vec::new());
    let is_deleting = deployment.metadata.meta.is_deleting();
    let lacks_set = family.current.is_none() && !deployment.spec.paused && !is_deleting;
    let (mut refusal, mut collides) = (refusal.filter(|_| lacks_set), false);
    if !is_deleting {
        let sizes = family.next_sizes();
        let size = |index: usize| sizes.as_ref()?.get(index).copied();
        writes.extend(family.sets().enumerate().filter_map(|(index, set)| update(family, set, size(index))));
        if lacks_set {
            collides = exists(&Key::new(&family.key.namespace, &family.current_name()));
            match size(family.old.len()).filter(|_| !collides).map(|size| create(family, size)) {
                Some(Ok(step)) => writes.push(step),
                Some(Err(why)) => refusal = Some(why),
                None => {}
            }
        }
        let is_idle = writes.is_empty();
        let delete = |set: Member<'_>| writes::delete(writes::target(REPLICA_SETS, set.0), as_seen(set), None);
        let others = family.expired().filter(|_| is_idle).map(delete).chain(annotate(family));
        writes.extend(others.map(|write| (Meaning::default(), write)));
    }
    let mut status = status::observe(family, refusal, now);
    status.collision_count = status.collision_count.saturating_add(collides.into());
    writes.extend(status::write(family, &status).map(|write| (Meaning::default(), write)));
    Steps { writes, again_after: status::until_deadline(family, &status, now) }
}

fn scaling(name: &str, from: usize, to: usize) -> Option<String> {
    let direction = if to > from { "up" } else { "down" };
    (from != to).then(|| format!("Scaled {direction} replica set {name} from {from} to {to}"))
}

fn update(family: &Family<'_>, (key, set): Member<'_>, size: Option<usize>) -> Option<(Meaning, Write)> {
    let (deployment, is_current) = (family.deployment, family.current.is_some_and(|(current, _)| current == key));
    let (mut edits, mut spec) = (Edits::of(&set.metadata.annotations), serde_json::Map::new());
    edits.steer(deployment, is_current && family.is_at_rest());
    if is_current {
        edits.make_current(deployment, family.current_revision());
        if set.spec.min_ready_seconds != deployment.spec.min_ready_seconds {
            spec.insert("minReadySeconds".into(), deployment.spec.min_ready_seconds.into());
        }
    }
    if size.is_some_and(|size| size + set.spec.replicas > 0) {
        edits.sized_for(&deployment.spec);
    }
    let scaling = size.and_then(|size| scaling(&key.name, set.spec.replicas, size));
    if scaling.is_some() {
        spec.insert("replicas".into(), size.into());
    }
    if spec.is_empty() && edits.changes.is_empty() {
        return None;
    }
    let patch = json!({"metadata": {"uid": set.meta().uid, "annotations": edits.changes}, "spec": spec});
    Some((Meaning { creates: false, scaling }, writes::merge_patch(writes::target(REPLICA_SETS, key), &patch)))
}

fn create(family: &Family<'_>, size: usize) -> Result<(Meaning, Write), &'static str> {
    let (deployment, name, hash) = (family.deployment, family.current_name(), family.hash());
    let (template, labels) = deployment.spec.template.hashed(&hash);
    let mut selector = deployment.spec.selector.clone();
    // It would be released at once, and another made, without end.
    if !selector.matches(&labels) {
        return Err("the selector must not depend on the label pod-template-hash");
    }
    selector.match_labels = selector.match_labels.iter().chain([(HASH_LABEL, &*hash)]).collect();
    let none = Labels::default();
    let mut edits = Edits::of(&none);
    edits.steer(deployment, false);
    edits.make_current(deployment, family.current_revision());
    edits.sized_for(&deployment.spec);
    let owner = OwnerReference {
        api_version: "apps/v1".into(),
        kind: "Deployment".into(),
        name: (*family.key.name).into(),
        uid: uid_of(family).into(),
        controller: true,
        block_owner_deletion: true,
    };
    let set = json!({
        "metadata": {"name": name, "labels": labels, "annotations": edits.changes, "ownerReferences": [owner]},
        "spec": {
            "replicas": size, "minReadySeconds": deployment.spec.min_ready_seconds,
            "selector": selector, "template": template,
        },
    });
    let meaning = Meaning { creates: true, scaling: scaling(&name, 0, size) };
    Ok((meaning, writes::create(REPLICA_SETS, &family.key.namespace, &set)))
}

fn annotate(family: &Family<'_>) -> Option<Write> {
    let metadata = &family.deployment.metadata;
    let mut edits = Edits::of(&metadata.annotations);
    edits.shed_derived();
    // What a user has written since must not be shed.
    let mut patch = match edits.changes.is_empty() {
        true => json!({"metadata": {"uid": metadata.meta.uid}}),
        false => json!({"metadata": {"resourceVersion": metadata.meta.resource_version.to_string()}}),
    };
    if family.current.is_some() {
        edits.set(REVISION_ANNOTATION, Some(&family.current_revision().to_string()));
    }
    patch["metadata"]["annotations"] = json!(edits.changes);
    (!edits.changes.is_empty()).then(|| writes::merge_patch(writes::target(DEPLOYMENTS, family.key), &patch))
}
