//! When the pods of one node are deleted: after a loss, or for a NoExecute taint.

use std::collections::HashMap;
use std::time::Duration;

use muster_control::{Severity, Subject, writes};
use muster_objects::Key;
use muster_objects::well_known::PODS;
use muster_proto::v1::Preconditions;

use super::{Event, Sequel, Step};
use crate::liveness::Liveness;
use crate::views::{Node, Pod, Taint};

/// All times are on the clock of [`Liveness`]. It is empty while nothing threatens the node's pods.
#[derive(Default)]
pub struct Evictions {
    /// When each pod was first seen under threat, by UID. So one that comes later gets the whole of its toleration.
    pods_since: HashMap<Box<str>, Duration>,
    taints_since: Vec<(Taint, Duration)>,
    /// When a taint next evicts a pod. A loss needs no timer, since each of its confirmations brings a plan.
    next_due: Option<Duration>,
}

impl Evictions {
    pub fn is_due(&self, liveness: &Liveness) -> bool {
        !liveness.is_braked() && self.next_due.is_some_and(|due| due <= liveness.clock())
    }

    pub fn plan(&mut self, name: &str, node: &Node, pods: &[(&Key, &Pod)], liveness: &Liveness) -> Vec<Step> {
        let (before, now, loss) = (std::mem::take(self), liveness.next_round(), liveness.loss(name));
        for taint in node.evicting_taints() {
            let known = before.taints_since.iter().find(|(known, _)| known.says_the_same(taint));
            self.taints_since.push((taint.clone(), known.map_or(now, |(_, since)| *since)));
        }
        if loss.is_none() && self.taints_since.is_empty() && !node.is_tainted_unreachable() {
            return Vec::new();
        }
        let (mut steps, default) = (Vec::new(), liveness.timing().eviction_timeout);
        for (key, pod) in pods.iter().filter(|(_, pod)| pod.grace_seconds.is_none()) {
            let pod_since = before.pods_since.get(&pod.uid).copied().unwrap_or(now);
            self.pods_since.insert(pod.uid.clone(), pod_since);
            let end = |since: Duration, limit: Option<Duration>| since.max(pod_since).checked_add(limit?);

            // Only witnesses that were asked after the pod's time ran out can condemn it.
            let is_lost_for_good = loss.filter(|_| !pod.is_finished).is_some_and(|loss| {
                end(loss.since, pod.tolerates_loss_for(default)).is_some_and(|end| loss.confirmed_at >= Some(end))
            });
            let ends = self.taints_since.iter().filter_map(|(it, since)| Some((end(*since, pod.tolerates(it))?, it)));
            let first = ends.min_by_key(|(end, _)| *end);
            self.next_due = self.next_due.into_iter().chain(first.map(|(end, _)| end)).min();
            if is_lost_for_good {
                steps.push(evict(key, pod, format!("Deleting the pod, since node {name} has stayed lost")));
            } else if let Some((_, taint)) = first.filter(|(end, _)| *end <= liveness.clock() && !liveness.is_braked())
            {
                let why = format!("Deleting the pod, since node {name} has the taint {}:{}", taint.key, taint.effect);
                steps.push(evict(key, pod, why));
            }
        }
        steps
    }
}

fn evict(key: &Key, pod: &Pod, message: String) -> Step {
    // A user may be giving the pod a toleration at this moment.
    let unchanged = Preconditions { resource_version: pod.version, ..Preconditions::uid(&pod.uid) };
    let subject = Subject::new("Pod", key, &pod.uid);
    let event = Event { subject, severity: Severity::Warning, reason: "Evicted", message };
    (writes::delete(writes::target(PODS, key), unchanged, None), Sequel::Tell(event))
}
