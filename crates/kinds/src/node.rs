//! Nodes.

use std::collections::BTreeSet;

use jiff::Timestamp;
use muster_objects::network::Span;
use muster_objects::{names, well_known};
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::pod_spec::{TAINT_EFFECTS, check_amount};
use crate::table::{self, NONE, UNKNOWN};
use crate::{Column, Kind, SelectableField, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::NODES,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Node",
    plural: "nodes",
    singular: "node",
    short_names: &["no"],
    namespaced: false,
    has_status: true,
    selectable_fields: &[SelectableField {
        name: "spec.unschedulable",
        path: &["spec", "unschedulable"],
        absent: "false",
    }],
    columns: &[
        Column::NAME,
        Column::text("Status", "Whether the node is ready, and open to new pods."),
        Column::text("Roles", "The roles that its labels give it."),
        Column::AGE,
        Column::text("Version", "The version of its kubelet."),
        Column::text("Internal-IP", "Its address inside the cluster.").wide(),
        Column::text("External-IP", "Its address outside the cluster.").wide(),
        Column::text("OS-Image", "Its operating system.").wide(),
        Column::text("Kernel-Version", "The version of its kernel.").wide(),
        Column::text("Container-Runtime", "What runs its pods.").wide(),
    ],
    rules: &Nodes,
    ..Kind::PLAIN
};

struct Nodes;

impl Rules for Nodes {
    fn fill_defaults(&self, node: &mut Value, _: Option<&Value>) {
        // The single range is the older field, so it wins when a client that knows no other has changed it.
        let spec = node.map_at("spec");
        if !spec["podCIDR"].is_blank() && spec["podCIDR"] != spec["podCIDRs"][0] {
            spec.set("podCIDRs", json!([spec["podCIDR"]]));
        }
        spec.fill("podCIDR", spec["podCIDRs"][0].clone());
    }

    /// A node may register with a status, but only a probe makes it Ready.
    fn initial_status(&self, node: &Value) -> Option<Value> {
        let mut status = node.get("status").cloned().unwrap_or_else(|| json!({}));
        let others = status["conditions"].items().iter().filter(|each| each["type"] != "Ready");
        let others: Vec<_> = others.cloned().collect();
        status.set("conditions", Some(others).filter(|others| !others.is_empty()));
        status.fill("allocatable", status["capacity"].clone());
        Some(status)
    }

    fn validate(&self, node: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&node["spec"], root.child("spec"));
        // Taints are in the spec, but this is where Kubernetes reports them.
        check_taints(spec["taints"].items(), &root.child("metadata.taints"));
        check_pod_ranges(spec["podCIDRs"].items(), &at.child("podCIDRs"));
        let Some(old) = old else { return self.check_status(&node["status"], &root.child("status")) };
        for name in ["podCIDRs", "providerID"] {
            if !old["spec"][name].is_blank() && old["spec"][name] != spec[name] {
                at.child(name).forbidden("cannot change once it is set");
            }
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        for list in ["capacity", "allocatable"] {
            for (resource, amount) in status[list].entries() {
                check_amount(resource, amount.text(), &at.child(list).child(resource));
            }
        }
        let mut seen = BTreeSet::new();
        for (address, at) in at.child("addresses").each(status["addresses"].items()) {
            if !seen.insert((address["type"].text(), address["address"].text())) {
                at.duplicate(address);
            }
        }
    }

    fn warnings(&self, node: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::NODE, "", node, old)
    }

    fn cells(&self, node: &Value, now: Timestamp) -> Vec<Value> {
        let (status, system) = (&node["status"], &node["status"]["nodeInfo"]);
        let readiness = match status["conditions"].items().iter().find(|condition| condition["type"] == "Ready") {
            Some(ready) if ready["status"] == "True" => "Ready",
            Some(_) => "NotReady",
            None => "Unknown",
        };
        let cordon = if node["spec"]["unschedulable"] == true { ",SchedulingDisabled" } else { "" };
        let address = |kind: &str| {
            let entry = status["addresses"].items().iter().find(|entry| entry["type"] == kind);
            table::text_or(entry.map_or("", |entry| entry["address"].text()), NONE)
        };
        vec![
            table::name(node),
            [readiness, cordon].concat().into(),
            table::text_or(&roles(&node["metadata"]["labels"]), NONE),
            table::age(node, now),
            system["kubeletVersion"].text().into(),
            address("InternalIP"),
            address("ExternalIP"),
            table::text_or(system["osImage"].text(), UNKNOWN),
            table::text_or(system["kernelVersion"].text(), UNKNOWN),
            table::text_or(system["containerRuntimeVersion"].text(), UNKNOWN),
        ]
    }
}

fn check_taints(taints: &[Value], at: &Field) {
    let mut seen = BTreeSet::new();
    for (taint, at) in at.each(taints) {
        let (key, effect) = (taint["key"].text(), taint["effect"].text());
        at.child("key").spelled(key, names::check_qualified_name);
        at.child("value").spelled(taint["value"].text(), names::check_label_value);
        if at.child("effect").present(effect) {
            at.child("effect").one_of(effect, TAINT_EFFECTS);
        }
        if !seen.insert((key, effect)) {
            at.duplicate(taint);
        }
    }
}

fn check_pod_ranges(ranges: &[Value], at: &Field) {
    let mut families = BTreeSet::new();
    for (range, entry) in at.each(ranges) {
        match Span::parse(range.text()) {
            None => entry.invalid(range, "must be an address range, such as 10.1.0.0/24"),
            Some(span) if !families.insert(span.first.is_ipv4()) => {
                at.invalid(ranges, "may hold one range of each family")
            }
            Some(_) => {}
        }
    }
}

fn roles(labels: &Value) -> String {
    let by_key = labels.entries().filter_map(|(key, _)| key.strip_prefix("node-role.kubernetes.io/"));
    let roles: BTreeSet<_> = by_key.chain(labels["kubernetes.io/role"].as_str()).filter(|it| !it.is_empty()).collect();
    Vec::from_iter(roles).join(",")
}
