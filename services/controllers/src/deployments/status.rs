//! A Deployment's counts and conditions.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use muster_control::writes;
use muster_objects::time::whole_seconds;
use muster_objects::well_known::DEPLOYMENTS;
use muster_proto::v1::{Preconditions, Write};
use serde_json::json;

use super::family::Family;
use super::view::{Condition, SetStatus, Status, find};

const AVAILABLE: &str = "Available";
const PROGRESSING: &str = "Progressing";
const REPLICA_FAILURE: &str = "ReplicaFailure";
// Clients act on these reasons.
const COMPLETE: &str = "NewReplicaSetAvailable";
const OVERDUE: &str = "ProgressDeadlineExceeded";
const PAUSED: &str = "DeploymentPaused";
const UPDATED: &str = "ReplicaSetUpdated";
pub const NOT_CREATED: &str = "ReplicaSetCreateError";

fn condition(kind: &str, status: &str, reason: &str, message: &str, now: Timestamp) -> Condition {
    let [kind, status, reason, message] = [kind, status, reason, message].map(String::from);
    Condition { kind, status, reason, message, last_update_time: whole_seconds(now) }
}

/// `refusal` is why the current set could not be made.
pub fn observe(family: &Family<'_>, refusal: Option<&str>, now: Timestamp) -> Status {
    let (spec, stored) = (&family.deployment.spec, &family.deployment.status);
    let all = || family.leaving.iter().copied().chain(family.sets()).map(|(_, set)| set);
    let sum = |count: fn(&SetStatus) -> usize| all().map(|set| count(&set.status)).sum::<usize>();
    let available = sum(|set| set.available_replicas);
    let mut status = Status {
        observed_generation: family.deployment.metadata.meta.generation,
        replicas: sum(|set| set.replicas),
        updated_replicas: family.current.map_or(0, |(_, set)| set.status.replicas),
        ready_replicas: sum(|set| set.ready_replicas),
        available_replicas: available,
        unavailable_replicas: (all().map(|set| set.spec.replicas).sum::<usize>().saturating_sub(available))
            .min(i32::MAX as usize),
        collision_count: stored.collision_count,
        conditions: Vec::new(),
    };
    let availability = if available >= spec.fewest_available() {
        condition(AVAILABLE, "True", "MinimumReplicasAvailable", "Enough replicas are available.", now)
    } else {
        condition(AVAILABLE, "False", "MinimumReplicasUnavailable", "Too few replicas are available.", now)
    };
    let failure = all().filter_map(|set| find(&set.status.conditions, REPLICA_FAILURE)).last();
    let failure = failure.map(|it| condition(REPLICA_FAILURE, &it.status, &it.reason, &it.message, now));
    let has_advanced = status.updated_replicas > stored.updated_replicas
        || status.ready_replicas > stored.ready_replicas
        || status.available_replicas > stored.available_replicas
        || status.replicas - status.updated_replicas < stored.replicas.saturating_sub(stored.updated_replicas);
    let progress = progress(family, &status, has_advanced, refusal, now);
    for mut new in [availability, progress].into_iter().chain(failure) {
        let says_the_same =
            |old: &&Condition| (&old.status, &old.reason, &old.message) == (&new.status, &new.reason, &new.message);
        if let Some(old) = find(&stored.conditions, &new.kind).filter(says_the_same)
            && !(new.reason == UPDATED && has_advanced)
        {
            new.last_update_time = old.last_update_time;
        }
        status.conditions.push(new);
    }
    status
}

fn progress(
    family: &Family<'_>,
    status: &Status,
    has_advanced: bool,
    refusal: Option<&str>,
    now: Timestamp,
) -> Condition {
    let (spec, subject) = (&family.deployment.spec, format!("ReplicaSet {:?}", family.current_name()));
    let say = |status, reason, what: &str| condition(PROGRESSING, status, reason, &format!("{subject} {what}"), now);
    let any_stored = find(&family.deployment.status.conditions, PROGRESSING);
    // What was said of another set belongs to an earlier rollout.
    let stored = any_stored.filter(|it| it.message.starts_with(&subject) && it.reason != NOT_CREATED);
    let is_all_updated = status.replicas == status.updated_replicas;
    let is_complete = family.is_at_rest() && [status.replicas, status.available_replicas] == [spec.replicas; 2];
    if spec.paused {
        let overdue = stored.filter(|stored| stored.reason == OVERDUE).cloned();
        return overdue.unwrap_or_else(|| condition(PROGRESSING, "Unknown", PAUSED, "The rollout is paused.", now));
    }
    match (refusal, stored) {
        (Some(why), _) => say("False", NOT_CREATED, &format!("cannot be created: {why}")),
        _ if is_complete && is_all_updated => say("True", COMPLETE, "has rolled out."),
        (_, None) if any_stored.is_some_and(|it| it.reason == PAUSED) => {
            say("Unknown", "DeploymentResumed", "may roll out again.")
        }
        (_, None) if family.current.is_none() => say("True", "NewReplicaSetCreated", "is new."),
        (_, None) => say("True", "FoundNewReplicaSet", "has the current template."),
        // Scaling and failing pods are no rollout, and have no deadline.
        (_, Some(stored)) if stored.reason == COMPLETE && is_all_updated => stored.clone(),
        (_, Some(stored)) if has_advanced || stored.reason == COMPLETE => say("True", UPDATED, "is rolling out."),
        (_, Some(stored)) if time_left(family, stored, now) == Some(Duration::ZERO) => {
            say("False", OVERDUE, "has made no progress within the deadline.")
        }
        (_, Some(stored)) => stored.clone(),
    }
}

/// Nothing if no deadline runs.
fn time_left(family: &Family<'_>, progress: &Condition, now: Timestamp) -> Option<Duration> {
    // The stored time has lost up to a second.
    let allowed = SignedDuration::from_secs(family.deployment.spec.progress_deadline_seconds.saturating_add(1));
    let left = allowed.saturating_sub(now.duration_since(progress.last_update_time));
    (![COMPLETE, OVERDUE, PAUSED, NOT_CREATED].contains(&&*progress.reason))
        .then(|| left.try_into().unwrap_or_default())
}

pub fn until_deadline(family: &Family<'_>, status: &Status, now: Timestamp) -> Option<Duration> {
    time_left(family, find(&status.conditions, PROGRESSING)?, now)
}

/// Nothing if the stored status says the same. Conditions that others have added stay.
pub fn write(family: &Family<'_>, status: &Status) -> Option<Write> {
    let mut stored = family.deployment.status.clone();
    let own = [AVAILABLE, PROGRESSING, REPLICA_FAILURE];
    stored.conditions = own.iter().filter_map(|kind| find(&stored.conditions, kind)).cloned().collect();
    if stored == *status {
        return None;
    }
    let unless_zero = |count: usize| (count > 0).then_some(count);
    let fields = json!({
        "observedGeneration": status.observed_generation,
        "replicas": unless_zero(status.replicas),
        "updatedReplicas": unless_zero(status.updated_replicas),
        "readyReplicas": unless_zero(status.ready_replicas),
        "availableReplicas": unless_zero(status.available_replicas),
        "unavailableReplicas": unless_zero(status.unavailable_replicas),
        "collisionCount": unless_zero(status.collision_count as usize),
        "conditions": status.conditions,
    });
    let removed: &[&str] = if find(&status.conditions, REPLICA_FAILURE).is_some() { &[] } else { &[REPLICA_FAILURE] };
    let uid = Preconditions::uid(&family.deployment.metadata.meta.uid);
    Some(writes::set_status(writes::target(DEPLOYMENTS, family.key), uid, &fields, removed))
}
