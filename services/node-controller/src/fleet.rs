//! Every node with its pods and its kubelet's last words, and the plan for each. It does no I/O.

mod eviction;
mod member;
mod missing;
mod taints;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use muster_control::{Cache, Change, Index, Outcome, Severity, Subject};
use muster_proto::v1::{GetNodeInfoResponse, ProbeResponse, Write};

use self::member::Member;
use self::missing::Missing;
use crate::liveness::{Liveness, Marks, Question, Round, Testimony, Timing};
use crate::status;
use crate::views::{Node, Pod};

pub type Name = Arc<str>;

pub struct Event {
    pub subject: Subject,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

/// What follows from a write that succeeds.
enum Sequel {
    Nothing,
    Tell(Event),
    /// The pod with this UID is marked.
    Marked(Box<str>),
}

type Step = (Write, Sequel);

pub struct Fleet {
    liveness: Liveness,
    members: BTreeMap<Name, Member>,
    missing: BTreeMap<Name, Missing>,
    pods_by_node: Index<Box<str>>,
    sent: HashMap<Name, Vec<Sequel>>,
}

impl Fleet {
    pub fn new(timing: Timing) -> Self {
        let (members, missing, pods_by_node, sent) = Default::default();
        Self { liveness: Liveness::new(timing), members, missing, pods_by_node, sent }
    }

    pub fn timing(&self) -> Timing {
        self.liveness.timing()
    }

    /// Takes a change that was current at the store's `version`. The node then needs a plan.
    pub fn node_changed(&mut self, Change { key, new, .. }: Change<Node>, version: u64) {
        let name = key.name;
        let Some(node) = new else {
            self.members.remove(&name);
            self.liveness.remove(&name);
            self.missing.insert(name, Missing::new(self.liveness.clock(), version));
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
                self.liveness.add(name.clone(), node.kubelet.is_some(), status::has_never_answered(&node));
                self.members.insert(name, Member::new(node));
            }
        }
    }

    /// Gives the pod's node if that needs a plan, which a healthy node seldom does.
    pub fn pod_changed(&mut self, change: &Change<Pod>) -> Option<Name> {
        self.pods_by_node.follow(change, |pod| pod.node.clone());
        let pod = change.new.as_ref()?;
        let name = pod.node.as_deref()?;
        let needs_plan = match self.members.get(name) {
            Some(member) => {
                pod.is_marked || self.liveness.marks(name) == Marks::Set || member.node.evicting_taints().count() > 0
            }
            None => {
                self.missing.entry(name.into()).or_insert(Missing::new(self.liveness.clock(), 0)).was_seen_deleted()
            }
        };
        needs_plan.then(|| name.into())
    }

    /// Says whether the node needs a plan.
    pub fn probed(&mut self, name: &str, answer: &ProbeResponse) -> bool {
        let Some(member) = self.members.get_mut(name) else { return false };
        member.probed(answer) | self.liveness.heard(name)
    }

    /// The node then needs a plan.
    pub fn described(&mut self, name: &str, info: GetNodeInfoResponse) {
        if let Some(member) = self.members.get_mut(name) {
            member.described(info);
        }
    }

    /// Says whether the node that was asked about needs a plan.
    pub fn witnessed(&mut self, question: &Question, testimony: Testimony) -> bool {
        self.liveness.witnessed(question, testimony)
    }

    /// For when this process finds that it was paused, before it acts on anything that it learnt earlier.
    pub fn start_afresh(&mut self) {
        self.liveness.start_afresh();
    }

    /// See [`Liveness::round`].
    pub fn round(&mut self, afresh: bool) -> Round {
        let mut round = self.liveness.round(afresh);
        let due = self.members.iter().filter(|(_, member)| member.has_eviction_due(&self.liveness));
        round.concerned.extend(due.map(|(name, _)| name.clone()));
        self.missing.retain(|name, missing| {
            let has_pods = self.pods_by_node.get(&**name).next().is_some();
            round.concerned.extend((missing.falls_due(&self.liveness) && has_pods).then(|| name.clone()));
            has_pods || !missing.has_waited(self.liveness.clock())
        });
        round
    }

    pub fn plan(&mut self, name: &Name, pods: &Cache<Pod>, now: Timestamp) -> Vec<Write> {
        let pods: Vec<_> = self.pods_by_node.get(&**name).filter_map(|key| Some((key, &**pods.get(key)?))).collect();
        let steps = match (self.members.get_mut(name), self.missing.get_mut(name)) {
            (Some(member), _) => member.plan(name, &pods, &self.liveness, now),
            (None, Some(missing)) => missing.remove_pods(&pods, self.liveness.clock()),
            (None, None) => Vec::new(),
        };
        let (writes, sequels): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        if !sequels.is_empty() {
            self.sent.insert(name.clone(), sequels);
        }
        writes
    }

    pub fn applied(&mut self, name: &str, outcomes: &[Outcome]) -> Vec<Event> {
        let mut events = Vec::new();
        let sequels = self.sent.remove(name).into_iter().flatten().zip(outcomes);
        for (sequel, _) in sequels.filter(|(_, outcome)| outcome.result.is_ok()) {
            match (sequel, self.members.get_mut(name)) {
                (Sequel::Tell(event), _) => events.push(event),
                (Sequel::Marked(uid), Some(member)) => member.note_marked(uid),
                _ => {}
            }
        }
        events
    }
}
