//! PersistentVolumes.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeSelector;
use muster_objects::storage::{LOCAL_PATH_PROVISIONER, VOLUME_PROTECTION};
use muster_objects::{names, well_known};
use serde_json::{Value, json};

use super::{check_shared, check_size, modes_cell, or_unset, phase_cell};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::pod_spec::{HOST_PATH_TYPES, check_no_way_up, check_node_term, round_amounts};
use crate::{Column, Kind, table, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::PERSISTENT_VOLUMES,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "PersistentVolume",
    plural: "persistentvolumes",
    singular: "persistentvolume",
    short_names: &["pv"],
    namespaced: false,
    has_status: true,
    columns: &[
        Column::NAME,
        super::CAPACITY,
        super::MODES,
        Column::text("Reclaim Policy", "What becomes of the volume when its claim is deleted."),
        super::STATUS,
        Column::text("Claim", "The claim that the volume is bound to or kept for."),
        super::CLASS,
        super::ATTRIBUTES,
        Column::text("Reason", "Why the volume has failed."),
        Column::AGE,
        super::VOLUME_MODE,
    ],
    rules: &Volumes,
    ..Kind::PLAIN
};

/// Every other field of a spec is a source.
const SETTINGS: [&str; 9] = [
    "accessModes",
    "capacity",
    "claimRef",
    "mountOptions",
    "nodeAffinity",
    "persistentVolumeReclaimPolicy",
    "storageClassName",
    "volumeAttributesClassName",
    "volumeMode",
];

fn sources(spec: &Value) -> impl Iterator<Item = (&String, &Value)> {
    spec.entries().filter(|(name, _)| !SETTINGS.contains(&name.as_str()))
}

/// Whether a kubelet can mount a volume with this spec.
pub fn is_mountable(spec: &Value) -> bool {
    !spec["hostPath"].is_null() || !spec["local"].is_null() || spec["csi"]["driver"] == LOCAL_PATH_PROVISIONER
}

struct Volumes;

impl Rules for Volumes {
    fn fill_defaults(&self, volume: &mut Value, old: Option<&Value>) {
        super::protect(volume, old, VOLUME_PROTECTION);
        let spec = volume.map_at("spec");
        spec.fill("persistentVolumeReclaimPolicy", "Retain");
        spec.fill("volumeMode", "Filesystem");
        round_amounts(spec.get_mut("capacity"));
        if let Some(source) = spec.get_mut("hostPath") {
            source.fill("type", "");
        }
    }

    fn initial_status(&self, volume: &Value) -> Option<Value> {
        let mut status = json!({"phase": "Pending"});
        status.set("lastPhaseTransitionTime", volume["metadata"]["creationTimestamp"].clone());
        Some(status)
    }

    fn validate(&self, volume: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&volume["spec"], root.child("spec"));
        check_shared(spec, &at);
        check_capacity(&spec["capacity"], &at.child("capacity"));
        let policy = spec["persistentVolumeReclaimPolicy"].text();
        at.child("persistentVolumeReclaimPolicy").one_of(policy, &["Delete", "Recycle", "Retain"]);
        check_source(spec, &at);
        if !spec["nodeAffinity"].is_null() {
            check_affinity(&spec["nodeAffinity"]["required"], &at.child("nodeAffinity.required"));
        }
        let Some(old) = old.map(|old| &old["spec"]) else { return };
        if !sources(spec).eq(sources(old)) {
            at.child("persistentvolumesource").forbidden("a volume's source is immutable after creation");
        }
        for name in ["volumeMode", "nodeAffinity"] {
            if !old[name].is_null() && old[name] != spec[name] {
                root.child(name).invalid(&spec[name], "field is immutable");
            }
        }
    }

    fn warnings(&self, volume: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::PERSISTENT_VOLUME, "", volume, old)
    }

    fn cells(&self, volume: &Value, now: Timestamp) -> Vec<Value> {
        let spec = &volume["spec"];
        let claim = spec.get("claimRef").map(|it| format!("{}/{}", it["namespace"].text(), it["name"].text()));
        vec![
            table::name(volume),
            spec["capacity"]["storage"].text().into(),
            modes_cell(&spec["accessModes"]),
            spec["persistentVolumeReclaimPolicy"].text().into(),
            phase_cell(volume),
            claim.unwrap_or_default().into(),
            spec["storageClassName"].text().into(),
            or_unset(&spec["volumeAttributesClassName"]),
            volume["status"]["reason"].text().into(),
            table::age(volume, now),
            or_unset(&spec["volumeMode"]),
        ]
    }
}

fn check_capacity(capacity: &Value, at: &Field) {
    if capacity.is_blank() {
        at.required("");
    }
    if !capacity.entries().map(|(name, _)| name).eq(["storage"]) {
        at.unsupported(&capacity.to_string(), &["storage"]);
    }
    capacity.entries().for_each(|(name, amount)| check_size(amount, &at.key(name)));
}

fn check_source(spec: &Value, at: &Field) {
    let mut names = Vec::from_iter(sources(spec).map(|(name, _)| name));
    if names.is_empty() {
        at.required("give a source, such as local or hostPath");
    }
    names.sort_by_key(|name| *name != "hostPath");
    names.iter().skip(1).for_each(|surplus| at.child(surplus).forbidden("a volume can have only one source"));
    for name in ["hostPath", "local"].into_iter().filter(|name| !spec[name].is_null()) {
        at.child(name).child("path").present_and_spelled(spec[name]["path"].text(), check_no_way_up);
    }
    if !spec["hostPath"]["type"].is_blank() {
        at.child("hostPath.type").one_of(spec["hostPath"]["type"].text(), HOST_PATH_TYPES);
    }
    let is_local_path = spec["csi"]["driver"] == LOCAL_PATH_PROVISIONER;
    if is_local_path {
        // It becomes the name of a folder.
        at.child("csi.volumeHandle").present_and_spelled(spec["csi"]["volumeHandle"].text(), names::check_dns_label);
    }
    if (is_local_path || !spec["local"].is_null()) && spec["nodeAffinity"].is_null() {
        at.child("nodeAffinity").required("a local volume needs node affinity");
    }
    for (name, parts) in [("csi", ["driver", "volumeHandle"]), ("nfs", ["server", "path"])] {
        for part in parts.into_iter().filter(|_| !spec[name].is_null() && !is_local_path) {
            at.child(name).child(part).present(spec[name][part].text());
        }
    }
}

fn check_affinity(required: &Value, at: &Field) {
    if required.is_null() {
        return at.required("give the nodes that the volume is on");
    }
    let Some(selector) = at.decode::<NodeSelector>(required) else { return };
    let at = at.child("nodeSelectorTerms");
    if selector.node_selector_terms.is_empty() {
        at.required("give at least one term");
    }
    at.each(&selector.node_selector_terms).for_each(|(term, at)| check_node_term(term, &at));
}
