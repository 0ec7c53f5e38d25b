//! Gives each Node a pod range, and each joining machine its Node. It does no I/O.

use std::collections::{BTreeSet, HashMap};

use muster_control::{Cache, Change, Outcome, Severity, Subject, writes};
use muster_objects::network::Ipv4Net;
use muster_objects::well_known::{CLAIM_ANNOTATION, NODES, PROVIDER_ANNOTATION, SIMULATED_ANNOTATION};
use muster_objects::{ApiError, Condition, Key, Labels, Reason};
use muster_proto::v1::{Preconditions, Target, Write};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::pool::Pool;
use crate::fleet::{Event, Name};
use crate::sources::Voice;

const NETWORK_UNAVAILABLE: &str = "NetworkUnavailable";
const NO_RANGE: &str = "CIDRNotAvailable";

/// What matters here of a Node.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Stored")]
pub struct Holder {
    pub uid: Box<str>,
    pub range: Option<Ipv4Net>,
    pub wants_range: bool,
    pub shows_exhaustion: bool,
    pub claim: Option<Box<str>>,
    /// Its version, if it was registered for a machine that has neither joined nor ever answered.
    pub vacant_at: Option<Box<str>>,
}

/// A machine with a good token that wants a name.
pub struct Application {
    pub name: Name,
    pub claim: String,
    /// Those of its Node.
    pub metadata: Value,
    pub status: Value,
    pub verdict: oneshot::Sender<Result<(), ApiError>>,
}

enum Purpose {
    Admit,
    HandOver,
    Complain(Event),
}

pub struct Planner {
    pool: Pool,
    /// Ranges in writes that the mirror may not show yet.
    promised: HashMap<Name, Ipv4Net>,
    /// Nodes that found the pool empty.
    waiting: BTreeSet<Name>,
    applications: HashMap<Name, Vec<Application>>,
    sent: HashMap<Name, Purpose>,
}

impl Planner {
    pub fn new(pool: Pool) -> Self {
        let (promised, waiting, applications, sent) = Default::default();
        Self { pool, promised, waiting, applications, sent }
    }

    pub fn changed(&mut self, Change { key, old, new }: Change<Holder>) -> Name {
        old.and_then(|node| node.range).into_iter().for_each(|range| self.pool.release(range));
        new.and_then(|node| node.range).into_iter().for_each(|range| self.pool.hold(range));
        key.name
    }

    pub fn apply(&mut self, application: Application) -> Name {
        // While the store is away nothing is planned, and machines that have given up would pile up.
        self.applications.retain(|_, queue| {
            queue.retain(|each| !each.verdict.is_closed());
            !queue.is_empty()
        });
        let name = application.name.clone();
        self.applications.entry(name.clone()).or_default().push(application);
        name
    }

    /// The nodes that wait for a range, once there is one.
    pub fn wake(&mut self) -> Option<Vec<Name>> {
        (self.pool.has_room() && !self.waiting.is_empty())
            .then(|| std::mem::take(&mut self.waiting).into_iter().collect())
    }

    /// `nodes` must show the outcome of the previous plan for this name.
    pub fn plan(&mut self, name: &Name, nodes: &Cache<Holder>) -> Vec<Write> {
        self.promised.remove(name).into_iter().for_each(|range| self.pool.release(range));
        self.waiting.remove(name);
        let Some(node) = nodes.get(&Key::cluster_wide(name)) else { return Vec::from_iter(self.admit(name)) };
        if let Some(write) = self.hand_over(name, node) {
            return vec![write];
        }
        self.answer(name, |application| {
            let why = format!(
                "the name {name} is taken: choose another with --name, or delete that Node if its machine is gone"
            );
            let is_repeat = node.claim.as_deref() == Some(&application.claim);
            if is_repeat { Ok(()) } else { Err(ApiError::new(Reason::AlreadyExists, why)) }
        });
        Vec::from_iter(self.equip(name, node))
    }

    pub fn applied(&mut self, name: &Name, outcomes: &[Outcome]) -> Option<Event> {
        match (self.sent.remove(name)?, &outcomes.first()?.result) {
            (Purpose::Complain(event), Ok(_)) => return Some(event),
            (Purpose::Admit | Purpose::HandOver, Err(error)) if error.reason == Reason::NotLeader => {
                self.answer(name, |_| Err(ApiError::unavailable(&error.message)));
            }
            // If the Node exists, whoever made it, the next plan sees it and answers.
            (Purpose::Admit, Err(error)) if error.reason != Reason::AlreadyExists => {
                self.answer(name, |_| Err(error.clone()));
            }
            (Purpose::HandOver, Err(error)) if !matches!(error.reason, Reason::Conflict | Reason::NotFound) => {
                self.answer(name, |_| Err(error.clone()));
            }
            _ => {}
        }
        None
    }

    /// The Node is made with its range, so a machine for which there is none leaves nothing behind.
    fn admit(&mut self, name: &Name) -> Option<Write> {
        let first = self.first_applicant(name)?;
        let mut node = json!({"apiVersion": "v1", "kind": "Node", "metadata": first.metadata, "status": first.status});
        node["spec"] = spec(self.range_for_applicants(name)?);
        self.sent.insert(name.clone(), Purpose::Admit);
        Some(writes::create(NODES, "", &node))
    }

    /// Ties a vacant Node to the first machine that asks for it. The next plan sees the claim, and answers.
    fn hand_over(&mut self, name: &Name, node: &Holder) -> Option<Write> {
        let (version, annotations) = (node.vacant_at.as_ref()?, &self.first_applicant(name)?.metadata["annotations"]);
        let mut patch = json!({"metadata": {"uid": node.uid, "resourceVersion": version, "annotations": annotations}});
        if node.wants_range {
            patch["spec"] = spec(self.range_for_applicants(name)?);
        }
        self.sent.insert(name.clone(), Purpose::HandOver);
        Some(writes::merge_patch(Target::new(NODES, "", name), &patch))
    }

    fn first_applicant(&self, name: &str) -> Option<&Application> {
        self.applications.get(name)?.iter().find(|each| !each.verdict.is_closed())
    }

    /// If there is none, they are turned away.
    fn range_for_applicants(&mut self, name: &Name) -> Option<Ipv4Net> {
        let Some(range) = self.pool.take() else {
            let why = format!("{}. Delete a Node, or give the server a wider --cluster-cidr", self.pool.why_full());
            self.answer(name, |_| Err(ApiError::new(Reason::Conflict, &why)));
            return None;
        };
        self.promised.insert(name.clone(), range);
        Some(range)
    }

    fn equip(&mut self, name: &Name, node: &Holder) -> Option<Write> {
        let (target, same_node) = (Target::new(NODES, "", name), Preconditions::uid(&node.uid));
        if !node.wants_range {
            let recant = || writes::set_status(target, same_node, &json!({}), &[NETWORK_UNAVAILABLE]);
            return node.shows_exhaustion.then(recant);
        }
        if let Some(range) = self.pool.take() {
            self.promised.insert(name.clone(), range);
            return Some(writes::merge_patch(target, &json!({"metadata": {"uid": node.uid}, "spec": spec(range)})));
        }
        self.waiting.insert(name.clone());
        if node.shows_exhaustion {
            return None;
        }
        let message = format!("The node has no addresses for pods, since {}", self.pool.why_full());
        let fields = json!({"conditions": [Condition::new(NETWORK_UNAVAILABLE, "True", NO_RANGE, &message)]});
        let subject = Subject::new("Node", &Key::cluster_wide(name), &node.uid);
        let event = Event { subject, severity: Severity::Warning, reason: NO_RANGE, message };
        self.sent.insert(name.clone(), Purpose::Complain(event));
        Some(writes::set_status(target, same_node, &fields, &[]))
    }

    fn answer(&mut self, name: &str, verdict: impl Fn(&Application) -> Result<(), ApiError>) {
        for application in self.applications.remove(name).into_iter().flatten() {
            let verdict = verdict(&application);
            // A machine that has stopped listening asks again.
            let _ = application.verdict.send(verdict);
        }
    }
}

fn spec(range: Ipv4Net) -> Value {
    json!({"podCIDR": range, "podCIDRs": [range]})
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: Box<str>,
    resource_version: Box<str>,
    annotations: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    ranges: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

impl From<Stored> for Holder {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        let has = |annotation| metadata.annotations.get(annotation).is_some();
        let is_vacant =
            has(PROVIDER_ANNOTATION) && !has(CLAIM_ANNOTATION) && Voice::of(&status.conditions) == Voice::NeverHeard;
        Self {
            vacant_at: is_vacant.then_some(metadata.resource_version),
            uid: metadata.uid,
            range: spec.ranges.iter().find_map(|range| range.parse().ok()),
            wants_range: spec.ranges.is_empty() && metadata.annotations.get(SIMULATED_ANNOTATION) != Some("true"),
            shows_exhaustion: Condition::find(&status.conditions, NETWORK_UNAVAILABLE)
                .is_some_and(|condition| condition.reason == NO_RANGE),
            claim: metadata.annotations.get(CLAIM_ANNOTATION).map(Into::into),
        }
    }
}
