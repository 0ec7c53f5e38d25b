//! The plan for a node that exists: its taints, its status, and the marks on its pods.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use muster_control::{Severity, Subject, writes};
use muster_objects::well_known::{NODE_LOST_CONDITION, PODS};
use muster_objects::{Condition, Key};
use muster_proto::v1::{GetNodeInfoResponse, Preconditions, ProbeResponse};
use serde_json::json;

use super::eviction::Evictions;
use super::taints::{self, Wanted};
use super::{Event, Sequel, Step};
use crate::liveness::{Liveness, Marks, Standing, Verdict};
use crate::status;
use crate::views::{Facts, Node, Pod, READY};

pub struct Member {
    pub node: Arc<Node>,
    /// From the last probe: readiness, and the digest of the facts.
    report: Option<(Condition, u64)>,
    facts: Option<(Facts, u64)>,
    /// Pods are made unready once for each loss. A kubelet that still reaches the store would undo it again and again.
    marked: HashSet<Box<str>>,
    evictions: Evictions,
}

impl Member {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, report: None, facts: None, marked: HashSet::new(), evictions: Evictions::default() }
    }

    /// Says whether the answer is news.
    pub fn probed(&mut self, answer: &ProbeResponse) -> bool {
        self.marked = HashSet::new();
        let report = Some((status::readiness(answer), answer.info_digest));
        let is_news = self.report != report;
        self.report = report;
        is_news
    }

    pub fn described(&mut self, info: GetNodeInfoResponse) {
        let digest = info.info_digest;
        self.facts = Some((status::facts(info), digest));
    }

    pub fn note_marked(&mut self, uid: Box<str>) {
        self.marked.insert(uid);
    }

    pub fn has_eviction_due(&self, liveness: &Liveness) -> bool {
        self.evictions.is_due(liveness)
    }

    pub fn plan(&mut self, name: &str, pods: &[(&Key, &Pod)], liveness: &Liveness, now: Timestamp) -> Vec<Step> {
        let (standing, marks) = (liveness.standing(name), liveness.marks(name));
        if standing == Standing::Silent(Verdict::Reachable) {
            self.marked = HashSet::new();
        }
        // The taints go first, since they hold only for the version of the node that they were planned from.
        let mut steps = Vec::from_iter(self.taints(name, standing, marks, now));
        steps.extend(self.status(name, standing, now));
        steps.extend(self.evictions.plan(name, &self.node, pods, liveness));
        steps.extend(pods.iter().filter_map(|(key, pod)| self.mark(key, pod, marks)));
        steps
    }

    fn taints(&self, name: &str, standing: Standing, marks: Marks, now: Timestamp) -> Option<Step> {
        let unreachable = (marks != Marks::Keep).then_some(marks == Marks::Set);
        let not_ready = match standing {
            Standing::Answering => self.report.as_ref().map(|(ready, _)| !ready.is_true()),
            Standing::Silent(Verdict::Lost) => Some(false),
            Standing::Silent(_) | Standing::Awaited => None,
        };
        let facts = self.facts.as_ref().filter(|_| standing == Standing::Answering);
        let conditions = facts.map_or(&[][..], |(facts, _)| &facts.conditions);
        let write = taints::update(name, &self.node, Wanted { unreachable, not_ready, conditions }, now)?;
        let sequel = match (self.node.is_tainted_unreachable(), marks) {
            (false, Marks::Set) => self.tell(
                name,
                Severity::Warning,
                "NodeLost",
                "Other nodes cannot reach it either, so its pods are lost",
            ),
            (true, Marks::Clear) => self.tell(name, Severity::Normal, "NodeBack", "Its pods are no longer lost"),
            _ => Sequel::Nothing,
        };
        Some((write, sequel))
    }

    fn status(&self, name: &str, standing: Standing, now: Timestamp) -> Option<Step> {
        let stored = self.node.ready.as_ref();
        let (ready, facts) = match standing {
            Standing::Awaited => return None,
            Standing::Answering => {
                let (ready, digest) = self.report.as_ref()?;
                let facts = self.facts.as_ref().filter(|(_, of_facts)| of_facts == digest).map(|(facts, _)| facts);
                // A node opens to pods only together with the capacity that they are fitted against.
                (Some(ready.clone()).filter(|ready| facts.is_some() || !ready.is_true()), facts)
            }
            // The last verdict stands until there is a new one, but a brake that has lifted is no verdict.
            Standing::Silent(Verdict::Pending)
                if stored.and_then(status::verdict_in).is_some_and(|last| last != Verdict::Braked) =>
            {
                return None;
            }
            Standing::Silent(verdict) => (Some(status::silence(&self.node, verdict)), None),
        };
        let write = status::update(name, &self.node, ready.as_ref(), facts, now)?;
        let sequel = match ready {
            Some(ready) if stored.is_none_or(|stored| stored.status != ready.status) => match ready.is_true() {
                true => self.tell(name, Severity::Normal, "NodeReady", &ready.message),
                false => self.tell(name, Severity::Warning, "NodeNotReady", &ready.message),
            },
            Some(ready) if !matches!(standing, Standing::Answering | Standing::Silent(Verdict::Lost)) => {
                self.tell(name, Severity::Warning, "NodeSilent", &ready.message)
            }
            _ => Sequel::Nothing,
        };
        Some((write, sequel))
    }

    fn mark(&self, key: &Key, pod: &Pod, marks: Marks) -> Option<Step> {
        let write = |fields, removed| {
            writes::set_status(writes::target(PODS, key), Preconditions::uid(&pod.uid), &fields, removed)
        };
        match marks {
            Marks::Set if !pod.is_finished && (!pod.is_marked || (pod.ready && !self.marked.contains(&pod.uid))) => {
                let conditions = [
                    Condition::new(READY, "False", "NodeNotReady", "Its node is lost"),
                    Condition::new(NODE_LOST_CONDITION, "True", "NodeUnreachable", "Other nodes cannot reach its node"),
                ];
                Some((write(json!({"conditions": conditions}), &[]), Sequel::Marked(pod.uid.clone())))
            }
            // One that is being deleted has given up its quota, which may be full again by now.
            Marks::Clear if pod.is_marked && pod.grace_seconds.is_none() => {
                Some((write(json!({}), &[NODE_LOST_CONDITION]), Sequel::Nothing))
            }
            _ => None,
        }
    }

    fn tell(&self, name: &str, severity: Severity, reason: &'static str, message: &str) -> Sequel {
        let subject = Subject::new("Node", &Key::cluster_wide(name), &self.node.uid);
        Sequel::Tell(Event { subject, severity, reason, message: message.into() })
    }
}
