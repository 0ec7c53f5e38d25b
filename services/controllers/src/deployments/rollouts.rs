//! Every Deployment with its ReplicaSets: which a change concerns, and what came of a plan. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use muster_control::{Cache, Index, Outcome, Plan, Severity, Subject, Update};
use muster_objects::{Key, Reason};

use super::family::Family;
use super::plan::{self, Meaning};
use super::status::NOT_CREATED;
use super::view::{Deployment, ReplicaSet};

/// Its subject, severity, reason and message.
pub type Event = (Subject, Severity, &'static str, String);

#[derive(Default)]
pub struct Rollouts {
    pub deployments: Cache<Deployment>,
    pub sets: Cache<ReplicaSet>,
    /// Sets, by their controller's UID.
    owned: Index<Box<str>>,
    /// Adoptable sets, by namespace.
    strays: Index<Arc<str>>,
    /// Why a Deployment's current set could not be made.
    refusals: BTreeMap<Key, String>,
    sent: HashMap<Key, Vec<Meaning>>,
}

fn is_stray(set: &ReplicaSet) -> bool {
    set.meta().controller().is_none() && !set.meta().is_deleting()
}

impl Rollouts {
    /// Gives the Deployments that need a plan, as does [`Self::sets_changed`].
    pub fn deployments_changed(&mut self, update: Update<Deployment>) -> Vec<Key> {
        let changes = self.deployments.apply(update);
        for change in &changes {
            let [old, new] = [&change.old, &change.new].map(|it| it.as_ref().map(|it| &it.metadata.meta));
            if old.map(|meta| (&meta.uid, meta.generation)) != new.map(|meta| (&meta.uid, meta.generation)) {
                self.refusals.remove(&change.key);
            }
        }
        changes.into_iter().map(|change| change.key).collect()
    }

    pub fn sets_changed(&mut self, update: Update<ReplicaSet>) -> Vec<Key> {
        let mut concerned = Vec::new();
        for change in self.sets.apply(update) {
            let namespace = &change.key.namespace;
            self.owned.follow(&change, |set| set.meta().controller().map(|owner| owner.uid.clone()));
            self.strays.follow(&change, |set| is_stray(set).then(|| namespace.clone()));
            for set in change.old.iter().chain(&change.new) {
                if let Some(owner) = set.meta().controller() {
                    concerned.push(Key::new(namespace, &owner.name));
                } else {
                    let all = self.deployments.in_namespace(namespace);
                    let selecting = all.filter(|(_, it)| it.spec.selector.matches(&set.meta().labels));
                    concerned.extend(selecting.map(|(key, _)| key.clone()));
                }
            }
        }
        concerned.dedup();
        concerned
    }

    /// The Deployments that a change to a namespace's quota may help.
    pub fn refused_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = Key> {
        let keys = self.refusals.range(Key::new(namespace, "")..).map(|(key, _)| key);
        keys.take_while(move |key| *key.namespace == *namespace).cloned()
    }

    pub fn plan(&mut self, key: &Key, now: Timestamp) -> Plan {
        let Some(deployment) = self.deployments.get(key) else { return Plan::default() };
        let meta = &deployment.metadata.meta;
        let member = |set| self.sets.get(set).filter(|_| set.namespace == key.namespace).map(|view| (set, &**view));
        let family = Family::new(key, deployment, self.owned.get(&meta.uid).filter_map(member).collect());
        let writes = plan::change_owners(&family, self.strays.get(&key.namespace).filter_map(member));
        if !writes.is_empty() && !meta.is_deleting() {
            return Plan { writes, again_after: None };
        }
        let refusal = self.refusals.get(key).map(String::as_str);
        let steps = plan::plan(&family, |set| self.sets.get(set).is_some(), refusal, now);
        let (meanings, writes): (Vec<_>, _) = steps.writes.into_iter().unzip();
        if !meanings.is_empty() {
            self.sent.insert(key.clone(), meanings);
        }
        Plan { writes, again_after: steps.again_after }
    }

    pub fn applied(&mut self, key: &Key, outcomes: &[Outcome]) -> Vec<Event> {
        let (Some(sent), Some(deployment)) = (self.sent.remove(key), self.deployments.get(key)) else {
            return Vec::new();
        };
        let subject =
            Subject { api_version: "apps/v1", ..Subject::new("Deployment", key, &deployment.metadata.meta.uid) };
        let mut events = Vec::new();
        for (Meaning { creates, scaling }, outcome) in sent.into_iter().zip(outcomes) {
            match &outcome.result {
                Ok(_) => {
                    if creates {
                        self.refusals.remove(key);
                    }
                    events.extend(
                        scaling.map(|message| (subject.clone(), Severity::Normal, "ScalingReplicaSet", message)),
                    );
                }
                Err(error) if creates && !matches!(error.reason, Reason::AlreadyExists | Reason::NotLeader) => {
                    self.refusals.insert(key.clone(), error.message.clone());
                    events.push((subject.clone(), Severity::Warning, NOT_CREATED, error.message.clone()));
                }
                Err(_) => {}
            }
        }
        events
    }
}
