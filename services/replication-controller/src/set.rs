//! A set: a wanted number of pods from one template, whatever kind of object asks for them.

use std::collections::BTreeMap;

use muster_control::writes;
use muster_objects::slot::SlotMarks;
use muster_objects::well_known::{
    COVER_ANNOTATION, COVERS_ANNOTATION, PODS, REPLICA_SETS, REPLICATION_CONTROLLERS, SLOT_ANNOTATION,
};
use muster_objects::workload::REPLACES_ANNOTATION;
use muster_objects::{Condition, Key, LabelSelector, Labels, Meta, OwnerReference, names};
use muster_proto::v1::{Owner, Preconditions, Write};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use crate::plan::Member;

pub const REPLICA_FAILURE: &str = "ReplicaFailure";

/// The names of a kind of set.
#[derive(Debug)]
pub struct Kind {
    pub resource: &'static str,
    pub api_version: &'static str,
    pub kind: &'static str,
}

pub const REPLICATION_CONTROLLER: Kind =
    Kind { resource: REPLICATION_CONTROLLERS, api_version: "v1", kind: "ReplicationController" };
pub const REPLICA_SET: Kind = Kind { resource: REPLICA_SETS, api_version: "apps/v1", kind: "ReplicaSet" };

#[derive(Debug, Default, Deserialize)]
#[serde(from = "Stored")]
pub struct Set {
    pub metadata: Meta,
    pub refuses_cover: bool,
    pub rebalances: bool,
    /// Whether its status has `terminatingReplicas`, which a Deployment that recreates waits on.
    pub counts_terminating: bool,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    kind: Box<str>,
    metadata: Annotated,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotated {
    annotations: Marks,
    #[serde(flatten)]
    rest: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Marks {
    #[serde(rename = "muster.io/rebalance")]
    rebalance: String,
    #[serde(flatten)]
    slot: SlotMarks,
}

impl From<Stored> for Set {
    fn from(Stored { kind, metadata, spec, status }: Stored) -> Self {
        Self {
            metadata: metadata.rest,
            refuses_cover: metadata.annotations.slot.refuses_cover(),
            rebalances: metadata.annotations.rebalance.eq_ignore_ascii_case("true"),
            counts_terminating: *kind == *REPLICA_SET.kind,
            spec,
            status,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub replicas: usize,
    pub min_ready_seconds: i64,
    #[serde(deserialize_with = "either_selector")]
    pub selector: LabelSelector,
    pub template: Template,
}

/// A ReplicationController's selector is a plain map of labels.
fn either_selector<'de, D: Deserializer<'de>>(deserializer: D) -> Result<LabelSelector, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Either {
        Plain(Labels),
        Full(LabelSelector),
    }
    Ok(match Either::deserialize(deserializer)? {
        Either::Plain(labels) => labels.into(),
        Either::Full(selector) => selector,
    })
}

/// What only passes through to the pods stays raw, so that no field is dropped.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Template {
    pub metadata: TemplateMeta,
    pub spec: Option<Box<RawValue>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TemplateMeta {
    pub labels: Labels,
    annotations: Labels,
    finalizers: Option<Box<RawValue>>,
}

impl TemplateMeta {
    pub fn refuses_cover(&self) -> bool {
        SlotMarks { cover: self.annotations.get(COVER_ANNOTATION).map(Into::into), ..SlotMarks::default() }
            .refuses_cover()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub replicas: usize,
    pub fully_labeled_replicas: usize,
    pub ready_replicas: usize,
    pub available_replicas: usize,
    /// Pods that are being deleted and may still run. Only a ReplicaSet reports them.
    pub terminating_replicas: usize,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

impl Set {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.spec.selector.matches(labels)
    }

    /// About how many bytes each of its pods takes.
    pub fn template_bytes(&self) -> usize {
        let Template { metadata, spec } = &self.spec.template;
        let raw = [spec, &metadata.finalizers].into_iter().flatten().map(|raw| raw.get().len());
        raw.chain(metadata.annotations.iter().map(|(name, value)| name.len() + value.len())).sum()
    }
}

impl Status {
    pub fn failure(&self) -> Option<&Condition> {
        Condition::find(&self.conditions, REPLICA_FAILURE)
    }

    pub fn says_the_same(&self, other: &Self) -> bool {
        let counts = |it: &Self| {
            (it.replicas, it.fully_labeled_replicas, it.ready_replicas, it.available_replicas, it.observed_generation)
        };
        counts(self) == counts(other)
            && self.terminating_replicas == other.terminating_replicas
            && match (self.failure(), other.failure()) {
                (Some(one), Some(other)) => one.says_the_same(other),
                (one, other) => one == other,
            }
    }
}

/// Makes one set's writes.
pub struct Writer<'a> {
    pub kind: &'static Kind,
    pub key: &'a Key,
    pub set: &'a Set,
}

#[derive(Serialize)]
struct NewPod<'a> {
    metadata: NewMeta<'a>,
    spec: Option<&'a RawValue>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NewMeta<'a> {
    name: &'a str,
    generate_name: String,
    owner_references: [OwnerReference; 1],
    labels: &'a Labels,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: BTreeMap<&'a str, &'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finalizers: Option<&'a RawValue>,
}

impl Writer<'_> {
    /// The start of its pods' names. The longest names leave no room for a dash.
    pub fn pod_prefix(&self) -> String {
        let fits = names::check_dns_subdomain(&format!("{}a", self.key.name)).is_ok();
        format!("{}{}", self.key.name, if fits { "-" } else { "" })
    }

    /// A new replica, or the spare of a lost pod.
    pub fn create(&self, name: &str, lost: Option<Member<'_>>) -> Write {
        match lost {
            Some((key, pod)) => self.marked(name, &[(COVERS_ANNOTATION, &key.name), (SLOT_ANNOTATION, pod.slot())]),
            None => self.marked(name, &[]),
        }
    }

    /// A pod that is to take over from one on another node.
    pub fn replace(&self, name: &str, (_, old): Member<'_>) -> Write {
        self.marked(name, &[(REPLACES_ANNOTATION, &old.uid)])
    }

    fn marked(&self, name: &str, marks: &[(&str, &str)]) -> Write {
        let template = &self.set.spec.template;
        let owner = OwnerReference {
            api_version: self.kind.api_version.into(),
            kind: self.kind.kind.into(),
            name: (*self.key.name).into(),
            uid: self.set.metadata.uid.clone(),
            controller: true,
            block_owner_deletion: true,
        };
        // Others believe these from this controller, so a template must not be able to set them.
        let mut annotations: BTreeMap<_, _> = template.metadata.annotations.iter().collect();
        annotations.retain(|name, _| ![COVERS_ANNOTATION, SLOT_ANNOTATION, REPLACES_ANNOTATION].contains(name));
        annotations.extend(marks.iter().copied());
        let metadata = NewMeta {
            name,
            generate_name: self.pod_prefix(),
            owner_references: [owner],
            labels: &template.metadata.labels,
            annotations,
            finalizers: template.metadata.finalizers.as_deref(),
        };
        writes::create(PODS, &self.key.namespace, &NewPod { metadata, spec: template.spec.as_deref() })
    }

    pub fn as_owner(&self) -> Owner {
        let (name, uid) = (self.key.name.to_string(), self.set.metadata.uid.to_string());
        Owner { resource: self.kind.resource.into(), name, uid }
    }

    pub fn set_status(&self, status: &Status) -> Write {
        let unless_zero = |count: usize| (count > 0).then_some(count);
        let mut fields = json!({
            "replicas": status.replicas,
            "fullyLabeledReplicas": unless_zero(status.fully_labeled_replicas),
            "readyReplicas": unless_zero(status.ready_replicas),
            "availableReplicas": unless_zero(status.available_replicas),
            "observedGeneration": status.observed_generation,
        });
        if self.set.counts_terminating {
            fields["terminatingReplicas"] = unless_zero(status.terminating_replicas).into();
        }
        let mut removed: &[&str] = &[];
        match status.failure() {
            Some(failure) => fields["conditions"] = json!([failure]),
            None => removed = &[REPLICA_FAILURE],
        }
        let target = writes::target(self.kind.resource, self.key);
        writes::set_status(target, Preconditions::uid(&self.set.metadata.uid), &fields, removed)
    }
}

/// Makes a spare an ordinary pod.
pub fn promote((key, spare): Member<'_>) -> Write {
    let patch = json!({"metadata": {"uid": spare.uid, "annotations": {COVERS_ANNOTATION: null}}});
    writes::merge_patch(writes::target(PODS, key), &patch)
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::write::Operation;
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_pod_gets_every_field_of_the_template_but_not_its_name_or_a_slot() {
        let template = json!({
            "metadata": {"name": "x", "labels": {"a": "b"}, "annotations": {"c": "d"}, "finalizers": ["e/f"]},
            "spec": {"fromTheFuture": [1]},
        });
        let mut set = json!({"metadata": {"uid": "u"}, "spec": {"template": template}});
        for forged in [COVERS_ANNOTATION, SLOT_ANNOTATION] {
            set["spec"]["template"]["metadata"]["annotations"][forged] = "x".into();
        }
        let set = set.to_string();
        let (set, key) = (serde_json::from_str(&set).unwrap(), Key::new("n", "web"));
        let write = Writer { kind: &REPLICATION_CONTROLLER, key: &key, set: &set }.create("web-1", None);
        let Some(Operation::Create(create)) = write.operation else { panic!("no create") };
        let pod: Value = serde_json::from_slice(&create.json).unwrap();
        assert_eq!(pod["spec"], template["spec"]);
        for field in ["labels", "annotations", "finalizers"] {
            assert_eq!(pod["metadata"][field], template["metadata"][field]);
        }
        assert_eq!([&pod["metadata"]["name"], &pod["metadata"]["generateName"]], ["web-1", "web-"]);
        assert_eq!(pod["metadata"]["ownerReferences"][0]["uid"], "u");
    }
}
