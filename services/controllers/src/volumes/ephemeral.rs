//! Makes the claim of each `ephemeral` volume. The pod owns it, so it goes with the pod.

use jiff::Timestamp;
use muster_control::{Change, Controller, Index, Mirror, Outcome, Plan, Store, writes};
use muster_objects::well_known::{PERSISTENT_VOLUME_CLAIMS, PODS};
use muster_objects::{Key, Meta, Reason};
use muster_proto::v1::{Collection, Write};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::view::ephemeral_claim_name;
use super::{Notice, Notices};

/// The claims that a pod should have.
#[derive(PartialEq, Deserialize)]
#[serde(from = "StoredPod")]
struct Wishes {
    pod_uid: Box<str>,
    claims: Box<[(String, Value)]>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPod {
    metadata: PodMetadata,
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMetadata {
    name: Box<str>,
    uid: Box<str>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodSpec {
    volumes: Vec<PodVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodVolume {
    name: Box<str>,
    ephemeral: Option<Value>,
}

impl From<StoredPod> for Wishes {
    fn from(StoredPod { metadata: pod, spec }: StoredPod) -> Self {
        let claim_of = |volume: &PodVolume| {
            let template = &volume.ephemeral.as_ref()?["volumeClaimTemplate"];
            let name = ephemeral_claim_name(&pod.name, &volume.name);
            let owner = json!({
                "apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid,
                "controller": true, "blockOwnerDeletion": true,
            });
            let metadata = json!({
                "name": name, "ownerReferences": [owner],
                "labels": template["metadata"]["labels"], "annotations": template["metadata"]["annotations"],
            });
            Some((name, json!({"metadata": metadata, "spec": template["spec"]})))
        };
        let claims = spec.volumes.iter().filter(|_| pod.deletion_timestamp.is_none()).filter_map(claim_of).collect();
        Self { pod_uid: pod.uid, claims }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owned {
    metadata: Meta,
}

pub struct EphemeralClaims {
    /// Only those that are Pending, as a pod is until it has its volumes. Nothing here writes to pods.
    pods: Mirror<Wishes>,
    claims: Mirror<Owned>,
    /// Pods, by the claims that they should have.
    wishing: Index<Key>,
    notices: Notices,
}

impl EphemeralClaims {
    pub fn new(store: &Store) -> Self {
        let (field_selector, containing) = ("status.phase=Pending".into(), r#""ephemeral":{"#.into());
        let pending = Collection { field_selector, containing, ..Collection::all(PODS) };
        Self {
            pods: Mirror::new(store, pending),
            claims: Mirror::new(store, Collection::all(PERSISTENT_VOLUME_CLAIMS)),
            wishing: Index::default(),
            notices: Notices::new(store, "Pod"),
        }
    }

    fn pod_changed(&mut self, Change { key, old, new }: Change<Wishes>) -> Option<Key> {
        let claim = |(name, _): &(String, Value)| Key::new(&key.namespace, name);
        old.iter().flat_map(|old| &old.claims).for_each(|it| self.wishing.remove(&claim(it), &key));
        new.iter().flat_map(|new| &new.claims).for_each(|it| self.wishing.insert(claim(it), key.clone()));
        if new.is_none() {
            self.notices.forget(&key);
        }
        new.is_some_and(|new| !new.claims.is_empty()).then_some(key)
    }
}

impl Controller for EphemeralClaims {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        tokio::select! {
            // A pod's deletion should be known before that of its claims.
            biased;
            changes = self.pods.changed() => changes.into_iter().filter_map(|it| self.pod_changed(it)).collect(),
            changes = self.claims.changed() => changes.iter().flat_map(|it| self.wishing.get(&it.key)).cloned().collect(),
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(PERSISTENT_VOLUME_CLAIMS, self.claims.version())].into_iter()
    }

    fn plan(&mut self, key: &Key, _: Timestamp) -> Plan {
        let mut plan = Plan::default();
        let Some(wishes) = self.pods.get(key) else { return plan };
        for (name, claim) in &wishes.claims {
            match self.claims.get(&Key::new(&key.namespace, name)).map(|claim| claim.metadata.controller()) {
                None => plan.writes.push(writes::create(PERSISTENT_VOLUME_CLAIMS, &key.namespace, claim)),
                Some(Some(owner)) if owner.uid == wishes.pod_uid => {}
                Some(_) => {
                    let message = format!("the claim {name:?} of an ephemeral volume was not made for this pod");
                    self.notices.tell(key, &wishes.pod_uid, Notice::warning("FailedBinding", message));
                }
            }
        }
        plan
    }

    fn applied(&mut self, key: &Key, _: &[Write], outcomes: &[Outcome]) {
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.result.as_ref().err());
        let refusal = errors.find(|error| !matches!(error.reason, Reason::AlreadyExists | Reason::NotLeader));
        if let Some((error, wishes)) = refusal.zip(self.pods.get(key)) {
            let message = format!("cannot make the claim of an ephemeral volume: {}", error.message);
            self.notices.tell(key, &wishes.pod_uid, Notice::warning("FailedBinding", message));
        }
    }
}
