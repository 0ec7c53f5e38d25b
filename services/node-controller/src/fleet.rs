//! Every node with its pods and its kubelet's last words, and the plan for each. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Cache, Change, Index, Outcome, Severity, Subject, writes};
use muster_objects::well_known::PODS;
use muster_objects::{Condition, Key, Reason};
use muster_proto::v1::{GetNodeInfoResponse, Preconditions, ProbeResponse, Write};
use serde_json::json;

use crate::liveness::{Liveness, Standing, Timing};
use crate::status;
use crate::views::{Facts, Node, Pod, READY};

/// For a node that pods name to appear.
const MISSING_NODE_GRACE: Duration = Duration::from_secs(30);

pub type Name = Arc<str>;

pub struct Event {
    pub subject: Subject,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

/// What a write is for.
enum Purpose {
    /// With the event that a change of readiness earns.
    Status(Option<Event>),
    MarkUnready(Box<str>),
    Evict(Subject),
    Remove,
}

struct Member {
    node: Arc<Node>,
    /// From the last probe: readiness, and the digest of the facts.
    report: Option<(Condition, u64)>,
    facts: Option<(Facts, u64)>,
    /// Pods are marked once for each loss. A kubelet that still reaches the store would undo it again and again.
    marked: HashSet<Box<str>>,
}

/// A node that does not exist, though pods may name it.
struct Missing {
    since: Duration,
    /// A store version at which it was seen to be deleted, or zero. A later pod may be meant for a new node of the name.
    absent_at: u64,
    overdue: bool,
}

pub struct Fleet {
    liveness: Liveness,
    members: HashMap<Name, Member>,
    missing: HashMap<Name, Missing>,
    pods_by_node: Index<Box<str>>,
    sent: HashMap<Name, Vec<Purpose>>,
}

impl Fleet {
    pub fn new(timing: Timing) -> Self {
        let (members, missing, pods_by_node, sent) = Default::default();
        Self { liveness: Liveness::new(timing), members, missing, pods_by_node, sent }
    }

    pub fn timing(&self) -> Timing {
        self.liveness.timing()
    }

    /// Takes a change that was current at the store's `version`.
    pub fn node_changed(&mut self, Change { key, new, .. }: Change<Node>, version: u64) {
        let name = key.name;
        let Some(node) = new else {
            self.members.remove(&name);
            self.liveness.remove(&name);
            self.missing.insert(name, Missing { since: self.liveness.clock(), absent_at: version, overdue: false });
            return;
        };
        self.missing.remove(&name);
        match self.members.get_mut(&name).filter(|member| member.node.uid == node.uid) {
            Some(member) => {
                if member.node.kubelet != node.kubelet {
                    self.liveness.address_changed(&name, node.kubelet.is_some());
                }
                member.node = node;
            }
            None => {
                self.liveness.add(name.clone(), node.kubelet.is_some(), node.ready.is_none());
                self.members.insert(name, Member { node, report: None, facts: None, marked: HashSet::new() });
            }
        }
    }

    /// Gives the pod's node if that needs a plan, which a node that answers never does.
    pub fn pod_changed(&mut self, change: &Change<Pod>) -> Option<Name> {
        self.pods_by_node.follow(change, |pod| pod.node.clone());
        let name = change.new.as_ref()?.node.as_deref()?;
        if self.members.contains_key(name) {
            return (self.liveness.standing(name) >= Standing::Lost).then(|| name.into());
        }
        let fresh = Missing { since: self.liveness.clock(), absent_at: 0, overdue: false };
        (self.missing.entry(name.into()).or_insert(fresh).absent_at > 0).then(|| name.into())
    }

    /// Says whether the node needs a plan.
    pub fn probed(&mut self, name: &str, answer: &ProbeResponse) -> bool {
        let Some(member) = self.members.get_mut(name) else { return false };
        let report = Some((status::readiness(answer), answer.info_digest));
        let is_news = self.liveness.heard(name) || member.report != report;
        if is_news {
            (member.report, member.marked) = (report, HashSet::new());
        }
        is_news
    }

    pub fn described(&mut self, name: &str, info: GetNodeInfoResponse) {
        if let Some(member) = self.members.get_mut(name) {
            let digest = info.info_digest;
            member.facts = Some((status::facts(info), digest));
        }
    }

    /// See [`Liveness::round`]. It gives the nodes that need a plan.
    pub fn round(&mut self, afresh: bool) -> Vec<Name> {
        let mut concerned = self.liveness.round(afresh);
        self.missing.retain(|name, missing| {
            let waited = self.liveness.clock() - missing.since >= MISSING_NODE_GRACE;
            let has_pods = self.pods_by_node.get(&**name).next().is_some();
            missing.overdue = waited && self.liveness.may_touch_pods();
            concerned.extend((missing.overdue && has_pods).then(|| name.clone()));
            has_pods || !waited
        });
        concerned
    }

    pub fn plan(&mut self, name: &Name, pods: &Cache<Pod>, now: Timestamp) -> Vec<Write> {
        let pods = self.pods_by_node.get(&**name).filter_map(|key| Some((key, &**pods.get(key)?)));
        let standing = self.liveness.standing(name);
        let steps: Vec<_> = match (self.members.get(name), self.missing.get_mut(name)) {
            (Some(member), _) => {
                let fates = pods.filter_map(|(key, pod)| member.fate_of(key, pod, standing));
                member.status(name, standing, now).into_iter().chain(fates).collect()
            }
            (None, Some(missing)) => missing.remove_pods(pods, self.liveness.clock()),
            (None, None) => Vec::new(),
        };
        let (writes, purposes): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        if !purposes.iter().any(|purpose| matches!(purpose, Purpose::Evict(_))) {
            self.liveness.evicted(name);
        }
        if !purposes.is_empty() {
            self.sent.insert(name.clone(), purposes);
        }
        writes
    }

    pub fn applied(&mut self, name: &str, outcomes: &[Outcome]) -> Vec<Event> {
        let (mut events, mut evicting, mut refused) = (Vec::new(), false, false);
        for (purpose, outcome) in self.sent.remove(name).into_iter().flatten().zip(outcomes) {
            match (purpose, &outcome.result) {
                (Purpose::Status(event), Ok(_)) => events.extend(event),
                (Purpose::MarkUnready(uid), Ok(_)) => {
                    self.members.get_mut(name).map(|member| member.marked.insert(uid));
                }
                (Purpose::Evict(subject), Ok(_)) => {
                    evicting = true;
                    let message = format!("Deleting the pod, since node {name} has stayed silent");
                    events.push(Event { subject, severity: Severity::Warning, reason: "Evicted", message });
                }
                (Purpose::Evict(_), Err(error)) => {
                    refused |= !matches!(error.reason, Reason::NotFound | Reason::Conflict)
                }
                _ => {}
            }
        }
        if evicting && !refused {
            self.liveness.evicted(name);
        }
        events
    }
}

impl Member {
    fn status(&self, name: &str, standing: Standing, now: Timestamp) -> Option<(Write, Purpose)> {
        let (ready, facts) = match standing {
            Standing::Awaited => return None,
            Standing::Answering => {
                let (ready, digest) = self.report.as_ref()?;
                let facts = self.facts.as_ref().filter(|(_, of_facts)| of_facts == digest).map(|(facts, _)| facts);
                // A node opens to pods only together with the capacity that they are fitted against.
                (Some(ready.clone()).filter(|ready| facts.is_some() || !ready.is_true()), facts)
            }
            Standing::Silent | Standing::Lost | Standing::Dead => (Some(status::silence(&self.node)), None),
        };
        let write = status::update(name, &self.node, ready.as_ref(), facts, now)?;
        let turned = ready.filter(|ready| self.node.ready.as_ref().is_none_or(|stored| stored.status != ready.status));
        let event = turned.map(|ready| {
            let (severity, reason) =
                if ready.is_true() { (Severity::Normal, "NodeReady") } else { (Severity::Warning, "NodeNotReady") };
            let subject = Subject::new("Node", &Key::cluster_wide(name), &self.node.uid);
            Event { subject, severity, reason, message: ready.message }
        });
        Some((write, Purpose::Status(event)))
    }

    fn fate_of(&self, key: &Key, pod: &Pod, standing: Standing) -> Option<(Write, Purpose)> {
        let (target, same_pod) = (|| writes::target(PODS, key), || Preconditions::uid(&pod.uid));
        if standing == Standing::Dead && pod.grace_seconds.is_none() && !pod.is_never_evicted {
            Some((writes::delete(target(), same_pod(), None), Purpose::Evict(Subject::new("Pod", key, &pod.uid))))
        } else if standing >= Standing::Lost && pod.ready && !self.marked.contains(&pod.uid) {
            let fields = json!({"conditions": [Condition::new(READY, "False", "NodeNotReady", "Its node is silent")]});
            Some((writes::set_status(target(), same_pod(), &fields, &[]), Purpose::MarkUnready(pod.uid.clone())))
        } else {
            None
        }
    }
}

impl Missing {
    /// No kubelet will ever confirm that these pods have stopped, so they get no grace period.
    fn remove_pods<'a>(
        &mut self,
        pods: impl Iterator<Item = (&'a Key, &'a Pod)>,
        clock: Duration,
    ) -> Vec<(Write, Purpose)> {
        // Replacements that name the same node get a grace of their own.
        let overdue = std::mem::take(&mut self.overdue);
        if overdue {
            self.since = clock;
        }
        pods.filter(|(_, pod)| pod.grace_seconds != Some(0) && (overdue || pod.version <= self.absent_at))
            .map(|(key, pod)| writes::delete(writes::target(PODS, key), Preconditions::uid(&pod.uid), Some(0)))
            .map(|write| (write, Purpose::Remove))
            .collect()
    }
}

#[cfg(test)]
mod tests;
