//! A StatefulSet's claims. Their retention is carried out by giving them owners: the collector then deletes them.

use muster_control::{Cache, writes};
use muster_objects::well_known::PERSISTENT_VOLUME_CLAIMS;
use muster_objects::{Key, Meta, OwnerReference};
use serde::Deserialize;
use serde_json::json;

use super::{Fate, Spec};
use crate::workloads::blueprint::Blueprint;
use crate::workloads::kind::Member;
use crate::workloads::pod::Pod;
use crate::workloads::steps::{Creation, Steps};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub metadata: Meta,
}

pub struct Claims<'a> {
    pub all: &'a Cache<Claim>,
    /// Those that the set controls.
    pub owned: Vec<Member<'a, Claim>>,
}

fn name(template: &Blueprint, pod: &str) -> String {
    format!("{}-{pod}", template.metadata.name)
}

/// Each claim takes the place of the template's volume of its name.
pub fn mount(spec: &Spec, pod_name: &str, pod: &mut Blueprint) {
    pod.edit_list("volumes", |volumes| {
        for template in spec.volume_claim_templates.iter().rev() {
            let (volume, claim) = (&template.metadata.name, name(template, pod_name));
            volumes.retain(|own| own["name"] != **volume);
            volumes.insert(0, json!({"name": volume, "persistentVolumeClaim": {"claimName": claim}}));
        }
    });
}

impl Claims<'_> {
    /// Makes the claims that the pod of this name lacks. Says whether a new pod could use them now.
    pub fn provide(&self, spec: &Spec, pod: &str, steps: &mut Steps<'_>) -> bool {
        let mut are_usable = true;
        for template in &spec.volume_claim_templates {
            let name = name(template, pod);
            match self.all.get(&Key::new(&steps.key.namespace, &name)).map(|claim| &claim.metadata) {
                Some(claim) if !claim.is_deleting() && !belongs_to_pod(claim, pod) => continue,
                Some(_) => steps.obstructed(format!("Pod {pod} waits for its old claim {name} to be deleted")),
                None if steps.has_room() => create(spec, template, name, steps),
                None => {}
            }
            are_usable = false;
        }
        are_usable
    }

    /// Gives a pod's claims the owner that the policy asks for. Says whether they had it already.
    pub fn settle(&self, spec: &Spec, (key, pod): Member<'_, Pod>, is_wanted: bool, steps: &mut Steps<'_>) -> bool {
        let mut are_settled = true;
        for template in &spec.volume_claim_templates {
            let at = Key::new(&key.namespace, &name(template, &key.name));
            let Some(claim) = self.all.get(&at).map(|claim| &claim.metadata).filter(|it| !it.is_deleting()) else {
                continue;
            };
            let owner = claim.controller().map(|owner| &owner.uid);
            let goes_with_pod = !is_wanted && spec.retention.when_scaled == Fate::Delete;
            let by_set = (spec.retention.when_deleted == Fate::Delete).then_some(&steps.meta.uid);
            let wanted = if goes_with_pod { Some(&pod.meta.uid) } else { by_set };
            let is_foreign = owner.is_some_and(|uid| *uid != steps.meta.uid && *uid != pod.meta.uid);
            if owner == wanted || is_foreign {
                continue;
            }
            are_settled = false;
            match owner {
                _ if goes_with_pod => hand_to_pod(&at, claim, (key, pod), steps),
                Some(_) => steps.release(PERSISTENT_VOLUME_CLAIMS, &at, claim),
                None => steps.adopt(PERSISTENT_VOLUME_CLAIMS, &at, claim),
            }
        }
        are_settled
    }

    /// A policy that was changed to `Retain` also spares the claims of pods that were scaled away before.
    pub fn retain_podless(&self, spec: &Spec, has_pod: impl Fn(u32) -> bool, steps: &mut Steps<'_>) {
        let is_podless = |key: &Key| super::identity(&key.name).is_some_and(|(_, ordinal)| !has_pod(ordinal));
        if spec.retention.when_deleted == Fate::Retain {
            for (key, claim) in self.owned.iter().filter(|(key, _)| is_podless(key)) {
                steps.release(PERSISTENT_VOLUME_CLAIMS, key, &claim.metadata);
            }
        }
    }
}

fn belongs_to_pod(claim: &Meta, pod: &str) -> bool {
    claim.controller().is_some_and(|owner| &*owner.kind == "Pod" && &*owner.name == pod)
}

fn create(spec: &Spec, template: &Blueprint, name: String, steps: &mut Steps<'_>) {
    let (mut claim, told) = (template.clone(), format!("Created claim: {name}"));
    claim.metadata.name = name;
    spec.selector.match_labels.iter().for_each(|(label, value)| claim.label(label, value));
    claim.metadata.owner_references.extend((spec.retention.when_deleted == Fate::Delete).then(|| steps.reference()));
    steps.create(PERSISTENT_VOLUME_CLAIMS, &claim, Creation::default(), Some(told));
}

/// By a patch, since the store lets no pod adopt once it is being deleted.
fn hand_to_pod(at: &Key, claim: &Meta, (key, pod): Member<'_, Pod>, steps: &mut Steps<'_>) {
    let (name, uid) = ((*key.name).into(), pod.meta.uid.clone());
    let new = OwnerReference { api_version: "v1".into(), kind: "Pod".into(), name, uid, ..steps.reference() };
    let owners = Vec::from_iter(claim.owner_references.iter().filter(|owner| !owner.controller).chain([&new]));
    let patch = json!({"metadata": {"resourceVersion": claim.resource_version.to_string(), "ownerReferences": owners}});
    steps.write(writes::merge_patch(writes::target(PERSISTENT_VOLUME_CLAIMS, at), &patch), None);
}
