//! The defaults and validation of a pod's spec, in a pod or in a template.

mod container;
mod defaults;
mod environment;
mod network;
mod placement;
mod probes;
mod resources;
mod security;
mod volumes;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use muster_objects::names;
use serde_json::Value;

pub use self::defaults::{fill_defaults, round_amounts};
pub use self::network::{PORTS, check_ip, check_port_name};
pub use self::placement::TAINT_EFFECTS;
pub use self::placement::check_node_term;
pub use self::resources::{check_amount, check_resource_name};
pub use self::volumes::{HOST_PATH_TYPES, check_no_way_up};
use crate::field::{Field, list_of};
use crate::json::Read;
use crate::metadata;

pub const CONTAINER_LISTS: [&str; 2] = ["containers", "initContainers"];
pub const EPHEMERAL_CONTAINERS: &str = "ephemeralContainers";
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// Each of [`CONTAINER_LISTS`] with its containers.
pub fn container_lists(spec: &PodSpec) -> [(&'static str, &[Container]); 2] {
    [("containers", &spec.containers), ("initContainers", list_of(&spec.init_containers))]
}

pub fn validate_template(template: &Value, at: &Field) {
    // Kubernetes leaves `metadata` out of these paths.
    if let Some(meta) = at.child("metadata").decode::<ObjectMeta>(&template["metadata"]) {
        metadata::check_labels(&meta.labels, &at.child("labels"));
        metadata::check_annotations(&meta.annotations, &at.child("annotations"));
        metadata::check_finalizers(list_of(&meta.finalizers), None, &at.child("metadata.finalizers"));
        check_annotations(&template["metadata"]["annotations"], &at.child("annotations"));
    }
    validate(&template["spec"], &at.child("spec"));
    forbid_ephemeral_containers(&template["spec"], &at.child("spec"));
}

/// The annotations that mean something on a pod.
pub fn check_annotations(annotations: &Value, at: &Field) {
    if let Some(cost) = annotations[DELETION_COST].as_str()
        && !cost.parse::<i32>().is_ok_and(|number| number.to_string() == cost)
    {
        at.key(DELETION_COST).invalid(cost, "must be a 32-bit integer");
    }
}

/// Validates a spec that has its defaults, and returns its typed form for further checks.
pub fn validate(value: &Value, at: &Field) -> Option<PodSpec> {
    let spec: PodSpec = at.decode(value)?;
    let volumes = volumes::check_volumes(list_of(&spec.volumes), &value["volumes"], &at.child("volumes"));
    container::check_all(&spec, &volumes, at);
    network::check_pod(&spec, at);
    placement::check(&spec, at);
    resources::check_pod(&spec, at);
    security::check_pod(&spec, at);
    at.child("restartPolicy").one_of_if_set(&spec.restart_policy, &["Always", "OnFailure", "Never"]);
    at.child("activeDeadlineSeconds").within(spec.active_deadline_seconds, 1..=i32::MAX.into());
    at.child("serviceAccountName").spelled_if_set(&spec.service_account_name, names::check_dns_subdomain);
    at.child("runtimeClassName").spelled_if_set(&spec.runtime_class_name, names::check_dns_subdomain);
    for (gate, at) in at.child("readinessGates").each(list_of(&spec.readiness_gates)) {
        at.child("conditionType").spelled(&gate.condition_type, names::check_qualified_name);
    }
    if let Some(os) = &spec.os
        && at.child("os.name").present(&os.name)
    {
        at.child("os").one_of(&os.name, &["linux", "windows"]);
    }
    container::check_ephemeral(&spec, &value[EPHEMERAL_CONTAINERS], &volumes, &at.child(EPHEMERAL_CONTAINERS));
    Some(spec)
}

/// For a new pod, or a template.
pub fn forbid_ephemeral_containers(spec: &Value, at: &Field) {
    if !spec[EPHEMERAL_CONTAINERS].is_blank() {
        at.child(EPHEMERAL_CONTAINERS).forbidden("they can only be added to a pod that exists, as kubectl debug does");
    }
}

/// The alternatives of a union that are given, by name.
fn chosen<const N: usize>(alternatives: [(&'static str, bool); N]) -> impl Iterator<Item = &'static str> {
    alternatives.into_iter().filter_map(|(name, given)| given.then_some(name))
}
