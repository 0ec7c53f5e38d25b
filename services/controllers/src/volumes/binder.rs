//! Connects the planner for claims to the store.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use muster_control::{Change, Controller, Index, Mirror, Outcome, Plan, Store, writes};
use muster_objects::placement::NodeTraits;
use muster_objects::storage::{
    BIND_COMPLETED_ANNOTATION, CLAIM_PROTECTION, LOCAL_PATH_PROVISIONER, PROVISIONED_BY_ANNOTATION,
    SELECTED_NODE_ANNOTATION,
};
use muster_objects::well_known::{NODES, PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES, PODS, STORAGE_CLASSES};
use muster_objects::{Key, Reason};
use muster_proto::v1::{Collection, Preconditions, Write};
use serde_json::{Value, json};

use super::binding::{Named, Step, Surroundings, decide};
use super::horizon::Horizon;
use super::view::{BOUND_BY_CONTROLLER, Claim, Class, STORAGE_PROVISIONER, User, Volume};
use super::{Notice, Notices, patch_as_seen, set_finalizer};

pub struct Binder {
    claims: Mirror<Claim>,
    volumes: Mirror<Volume>,
    classes: Mirror<Class>,
    nodes: Mirror<NodeTraits>,
    pods: Mirror<User>,
    pods_horizon: Horizon,
    unbound: BTreeSet<Key>,
    /// Claims, by the volume that they name.
    naming: Index<Box<str>>,
    /// Volumes, by the claim that they name.
    suitors: Index<Key>,
    /// Pods, by the claims that they use.
    users: Index<Key>,
    /// Volumes that a write is reserving, so that claims made together do not all go for the same one.
    promised: HashMap<Box<str>, Key>,
    /// What to tell once a claim's write has succeeded.
    pending: HashMap<Key, Notice>,
    notices: Notices,
}

impl Binder {
    pub fn new(store: &Store) -> Self {
        Self {
            claims: Mirror::new(store, Collection::all(PERSISTENT_VOLUME_CLAIMS)),
            volumes: Mirror::new(store, Collection::all(PERSISTENT_VOLUMES)),
            classes: Mirror::new(store, Collection::all(STORAGE_CLASSES)),
            nodes: Mirror::new(store, Collection::all(NODES)),
            pods: Mirror::new(store, Collection::all(PODS)),
            pods_horizon: Horizon::new(store, PODS),
            unbound: BTreeSet::new(),
            naming: Index::default(),
            suitors: Index::default(),
            users: Index::default(),
            promised: HashMap::new(),
            pending: HashMap::new(),
            notices: Notices::new(store, "PersistentVolumeClaim"),
        }
    }

    fn claim_changed(&mut self, change: Change<Claim>) -> Key {
        self.naming.follow(&change, |claim| Some(claim.spec.volume_name.clone()).filter(|name| !name.is_empty()));
        match &change.new {
            Some(claim) if claim.spec.volume_name.is_empty() => self.unbound.insert(change.key.clone()),
            _ => self.unbound.remove(&change.key),
        };
        if change.new.is_none() {
            self.notices.forget(&change.key);
        }
        change.key
    }

    fn volumes_changed(&mut self, changes: &[Change<Volume>]) -> Vec<Key> {
        let mut concerned = self.unbound_if(changes.iter().flat_map(|change| &change.new).any(|it| it.is_free()));
        for change in changes {
            self.suitors.follow(change, Volume::claim);
            self.promised.remove(&*change.key.name);
            concerned.extend(change.old.iter().chain(&change.new).filter_map(|volume| volume.claim()));
            concerned.extend(self.naming.get(&*change.key.name).cloned());
        }
        concerned
    }

    fn pods_changed(&mut self, changes: &[Change<User>]) -> Vec<Key> {
        let mut concerned = Vec::new();
        for Change { key, old, new } in changes.iter().filter(|change| change.old != change.new) {
            let claims = |pod: Option<&User>| {
                Vec::from_iter(pod.iter().flat_map(|pod| &pod.claims).map(|name| Key::new(&key.namespace, name)))
            };
            let (before, after) = (claims(old.as_deref()), claims(new.as_deref()));
            before.iter().for_each(|claim| self.users.remove(claim, key));
            after.iter().for_each(|claim| self.users.insert(claim.clone(), key.clone()));
            concerned.extend(before.into_iter().chain(after));
        }
        concerned
    }

    fn unbound_if(&self, may_help: bool) -> Vec<Key> {
        if may_help { self.unbound.iter().cloned().collect() } else { Vec::new() }
    }
}

impl Controller for Binder {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        let pods_version = self.pods.version();
        tokio::select! {
            // A class or a volume should be known before the claims that were made after it.
            biased;
            changes = self.classes.changed() => self.unbound_if(!changes.is_empty()),
            changes = self.volumes.changed() => self.volumes_changed(&changes),
            changes = self.nodes.changed() => self.unbound_if(changes.iter().any(|change| change.old != change.new)),
            changes = self.claims.changed() => changes.into_iter().map(|change| self.claim_changed(change)).collect(),
            changes = self.pods.changed() => self.pods_changed(&changes),
            woken = self.pods_horizon.woken(pods_version) => woken,
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [
            (PERSISTENT_VOLUME_CLAIMS, self.claims.version()),
            (PERSISTENT_VOLUMES, self.volumes.version()),
            (STORAGE_CLASSES, self.classes.version()),
            (NODES, self.nodes.version()),
            (PODS, self.pods.version()),
        ]
        .into_iter()
    }

    fn plan(&mut self, key: &Key, _: Timestamp) -> Plan {
        let Some(claim) = self.claims.get(key) else { return Plan::default() };
        let around = Surroundings {
            volumes: &self.volumes,
            classes: &self.classes,
            nodes: &self.nodes,
            suitors: self.suitors.get(key).filter_map(|it| Some((&*it.name, &**self.volumes.get(it)?))).collect(),
            users: self.users.get(key).filter_map(|pod| Some((pod, &**self.pods.get(pod)?))).collect(),
            is_promised: &|name| self.promised.get(name).is_some_and(|other| other != key),
        };
        let (step, meta) = (decide(key, claim, &around), claim.meta());
        let (write, mut reserved) = (write_for(key, claim, &step), None);
        match step {
            // A pod that was placed before the deletion may be yet to arrive.
            Step::Unprotect if !self.pods_horizon.covers(self.pods.version(), meta.resource_version, key) => {
                return Plan::default();
            }
            Step::Wait(notice) => self.notices.tell(key, &meta.uid, notice),
            Step::Reserve((name, _)) => reserved = Some(Box::from(name)),
            Step::Provision { node, .. } => {
                let message = format!("made volume {} on node {node}", volume_name(claim));
                self.pending.insert(key.clone(), Notice::normal("ProvisioningSucceeded", message));
            }
            Step::Deselect(notice) | Step::Report(_, Some(notice)) => drop(self.pending.insert(key.clone(), notice)),
            _ => {}
        }
        self.promised.extend(reserved.map(|name| (name, key.clone())));
        Plan { writes: Vec::from_iter(write), again_after: None }
    }

    fn applied(&mut self, key: &Key, _: &[Write], outcomes: &[Outcome]) {
        let mut notice = self.pending.remove(key);
        if let Some(error) = outcomes.iter().find_map(|outcome| outcome.result.as_ref().err()) {
            self.promised.retain(|_, claim| claim != key);
            let is_race = matches!(error.reason, Reason::Conflict | Reason::NotFound | Reason::NotLeader);
            notice = (!is_race).then(|| Notice::warning("FailedBinding", &*error.message));
        }
        if let Some((notice, claim)) = notice.zip(self.claims.get(key)) {
            self.notices.tell(key, &claim.meta().uid, notice);
        }
    }
}

fn volume_name(claim: &Claim) -> String {
    format!("pvc-{}", claim.meta().uid)
}

fn write_for(key: &Key, claim: &Claim, step: &Step<'_>) -> Option<Write> {
    let meta = claim.meta();
    let edit = |patch| patch_as_seen(PERSISTENT_VOLUME_CLAIMS, key, meta, patch);
    let annotate = |name: &str, value: Option<&str>| edit(json!({"metadata": {"annotations": {name: value}}}));
    let edit_volume = |(name, volume): Named<'_>, patch| {
        patch_as_seen(PERSISTENT_VOLUMES, &Key::cluster_wide(name), volume.meta(), patch)
    };
    Some(match step {
        Step::Rest | Step::Wait(_) => return None,
        Step::Protect => set_finalizer(PERSISTENT_VOLUME_CLAIMS, key, meta, CLAIM_PROTECTION, true),
        Step::Unprotect => set_finalizer(PERSISTENT_VOLUME_CLAIMS, key, meta, CLAIM_PROTECTION, false),
        Step::TakeClass(name) => edit(json!({"spec": {"storageClassName": name}})),
        Step::Reserve(named @ (_, volume)) => {
            let mut patch = json!({"spec": {"claimRef": reference(key, claim)}});
            if volume.spec.claim_ref.is_none() {
                patch["metadata"]["annotations"][BOUND_BY_CONTROLLER] = "yes".into();
            }
            edit_volume(*named, patch)
        }
        Step::Provision { class, node } => {
            writes::create(PERSISTENT_VOLUMES, "", &local_volume(key, claim, class, node))
        }
        Step::AskProvisioner(name) => annotate(STORAGE_PROVISIONER, Some(name)),
        Step::Deselect(_) => annotate(SELECTED_NODE_ANNOTATION, None),
        Step::Complete(name) => {
            let mut marks = json!({BIND_COMPLETED_ANNOTATION: "yes"});
            if claim.spec.volume_name.is_empty() {
                marks[BOUND_BY_CONTROLLER] = "yes".into();
            }
            edit(json!({"metadata": {"annotations": marks}, "spec": {"volumeName": name}}))
        }
        Step::Grow(named) => edit_volume(*named, json!({"spec": {"capacity": claim.spec.resources.requests}})),
        Step::Report(status, _) => {
            let target = writes::target(PERSISTENT_VOLUME_CLAIMS, key);
            writes::set_status(target, Preconditions::uid(&meta.uid), status, &[])
        }
    })
}

fn reference(key: &Key, claim: &Claim) -> Value {
    json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "namespace": &*key.namespace, "name": &*key.name, "uid": claim.meta().uid,
    })
}

fn local_volume(key: &Key, claim: &Claim, class: &Class, node: &str) -> Value {
    let (name, on_node) = (volume_name(claim), json!({"key": "metadata.name", "operator": "In", "values": [node]}));
    json!({
        "metadata": {"name": name, "annotations": {PROVISIONED_BY_ANNOTATION: LOCAL_PATH_PROVISIONER}},
        "spec": {
            "storageClassName": claim.class(),
            "accessModes": claim.spec.access_modes,
            "capacity": claim.spec.resources.requests,
            "claimRef": reference(key, claim),
            "persistentVolumeReclaimPolicy": class.reclaim_policy,
            "csi": {"driver": LOCAL_PATH_PROVISIONER, "volumeHandle": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchFields": [on_node]}]}},
        },
    })
}
