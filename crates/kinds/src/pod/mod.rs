//! Pods. What they share with pod templates is in `pod_spec`.

mod defaults;
mod ephemeral;
mod mirror;
mod row;
mod update;

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::Value;

pub use self::defaults::tolerate_trouble;
pub use self::ephemeral::take_ephemeral_containers;
pub use self::mirror::is_mirror;
use crate::field::{Field, list_of, text_of};
use crate::json::Read;
use crate::kind::Rules;
use crate::pod_spec::{self, check_ip};
use crate::{Kind, SelectableField, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::PODS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Pod",
    plural: "pods",
    singular: "pod",
    short_names: &["po"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_generation: true,
    extra_subresources: &["log", "binding", "ephemeralcontainers", "eviction"],
    selectable_fields: &[
        SelectableField { name: "spec.hostNetwork", path: &["spec", "hostNetwork"], absent: "false" },
        SelectableField::text("spec.nodeName", &["spec", "nodeName"]),
        SelectableField::text("spec.restartPolicy", &["spec", "restartPolicy"]),
        SelectableField::text("spec.schedulerName", &["spec", "schedulerName"]),
        SelectableField::text("spec.serviceAccountName", &["spec", "serviceAccountName"]),
        SelectableField::text("status.nominatedNodeName", &["status", "nominatedNodeName"]),
        SelectableField::text("status.phase", &["status", "phase"]),
        SelectableField::text("status.podIP", &["status", "podIP"]),
    ],
    columns: row::COLUMNS,
    rules: &Pods,
    ..Kind::PLAIN
};

/// Some 68 years: as good as for ever, and safe to add to any time.
const MAX_GRACE_SECONDS: i64 = i32::MAX as i64;

struct Pods;

impl Rules for Pods {
    fn fill_defaults(&self, pod: &mut Value, old: Option<&Value>) {
        defaults::fill(pod, old);
    }

    fn initial_status(&self, pod: &Value) -> Option<Value> {
        Some(defaults::initial_status(&pod["spec"]))
    }

    fn validate(&self, pod: &Value, old: Option<&Value>, root: &Field) {
        pod_spec::check_annotations(&pod["metadata"]["annotations"], &root.child("metadata.annotations"));
        mirror::validate(pod, old, root);
        // The spec passed when it was stored, so a change of labels or owners need not pay for it again.
        if old.is_some_and(|old| old["spec"] == pod["spec"]) {
            return;
        }
        let at = root.child("spec");
        let Some(spec) = pod_spec::validate(&pod["spec"], &at) else { return };
        for (name, containers) in pod_spec::container_lists(&spec) {
            for (container, at) in at.child(name).each(containers) {
                let image = text_of(&container.image);
                if image.trim() != image {
                    at.child("image").invalid(image, "must not start or end with white space");
                }
            }
        }
        if let Some(old) = old {
            return update::validate(&pod["spec"], &old["spec"], &at);
        }
        pod_spec::forbid_ephemeral_containers(&pod["spec"], &at);
        if !text_of(&spec.node_name).is_empty() && !list_of(&spec.scheduling_gates).is_empty() {
            at.child("nodeName").forbidden("cannot be set while the pod has scheduling gates");
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        if !status["phase"].is_blank() {
            at.child("phase").one_of(status["phase"].text(), &["Pending", "Running", "Succeeded", "Failed", "Unknown"]);
        }
        for (condition, at) in at.child("conditions").each(status["conditions"].items()) {
            at.child("type").spelled(condition["type"].text(), names::check_qualified_name);
        }
        for (first, list) in [("podIP", "podIPs"), ("hostIP", "hostIPs")] {
            if !status[first].is_blank() {
                at.child(first).spelled(status[first].text(), check_ip);
            }
            for (entry, at) in at.child(list).each(status[list].items()) {
                at.spelled(entry["ip"].text(), check_ip);
            }
        }
    }

    fn warnings(&self, pod: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::POD, "", pod, old)
    }

    fn grace_period(&self, pod: &Value, requested: Option<i64>) -> i64 {
        if pod["spec"]["nodeName"].is_blank() || is_finished(pod) {
            return 0;
        }
        match requested.unwrap_or_else(|| pod["spec"]["terminationGracePeriodSeconds"].integer()) {
            // Only an explicit 0 may remove a pod whose containers could still be running.
            ..0 => 1,
            seconds => seconds.min(MAX_GRACE_SECONDS),
        }
    }

    fn cells(&self, pod: &Value, now: Timestamp) -> Vec<Value> {
        row::cells(pod, now)
    }
}

fn is_finished(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].text(), "Succeeded" | "Failed")
}
