//! Validation of a pod's containers, of every kind.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use muster_objects::names;
use serde_json::Value;

use super::volumes::{self, Volumes};
use super::{chosen, container_lists, environment, network, probes, resources, security};
use crate::field::{Field, list_of, text_of};
use crate::json::Read;

/// An ephemeral container gets no room, serves nothing and is never restarted.
const NOT_EPHEMERAL: [&str; 9] = [
    "lifecycle",
    "livenessProbe",
    "ports",
    "readinessProbe",
    "resizePolicy",
    "resources",
    "restartPolicy",
    "restartPolicyRules",
    "startupProbe",
];

pub fn check_all(spec: &PodSpec, volumes: &Volumes, at: &Field) {
    if spec.containers.is_empty() {
        at.child("containers").required("a pod needs at least one container");
    }
    let mut taken = BTreeSet::new();
    for (list, containers) in container_lists(spec) {
        for (container, at) in at.child(list).each(containers) {
            if !taken.insert(&container.name) {
                at.child("name").duplicate(&container.name);
            }
            check(container, volumes, &at);
            if check_role(container, list == "initContainers", &at) {
                probes::check(container, spec.termination_grace_period_seconds.unwrap_or_default(), &at);
            }
        }
    }
}

pub fn check_ephemeral(spec: &PodSpec, list: &Value, volumes: &Volumes, at: &Field) {
    let is_lasting = |name: &str| container_lists(spec).iter().flat_map(|list| list.1).any(|each| each.name == name);
    let mut taken = BTreeSet::new();
    for (value, at) in at.each(list.items()) {
        let Some(container) = at.decode::<Container>(value) else { continue };
        check(&container, volumes, &at);
        let (name, target) = (value["name"].text(), value["targetContainerName"].text());
        if is_lasting(name) || !taken.insert(name) {
            at.child("name").duplicate(name);
        }
        if !target.is_empty() && !is_lasting(target) {
            at.child("targetContainerName").not_found(target);
        }
        let forbid = |fields: &[&str], value: &Value, at: &Field| {
            for field in fields.iter().filter(|field| !value[field].is_blank()) {
                at.child(field).forbidden("cannot be set for an Ephemeral Container");
            }
        };
        forbid(&NOT_EPHEMERAL, value, &at);
        for (mount, at) in at.child("volumeMounts").each(value["volumeMounts"].items()) {
            forbid(&["subPath", "subPathExpr"], mount, &at);
        }
        if value["securityContext"]["procMount"] == "Unmasked" && spec.host_users != Some(false) {
            at.child("securityContext.procMount").invalid("Unmasked", "needs hostUsers: false");
        }
    }
}

fn check(container: &Container, volumes: &Volumes, at: &Field) {
    at.child("name").present_and_spelled(&container.name, names::check_dns_label);
    at.child("image").present(text_of(&container.image));
    at.child("imagePullPolicy").one_of_if_set(&container.image_pull_policy, &["Always", "IfNotPresent", "Never"]);
    at.child("terminationMessagePolicy")
        .one_of_if_set(&container.termination_message_policy, &["File", "FallbackToLogsOnError"]);
    network::check_ports(list_of(&container.ports), &at.child("ports"));
    environment::check(container, at);
    volumes::check_mounts(container, volumes, at);
    resources::check_container(container, at);
    if let Some(context) = &container.security_context {
        security::check_container(context, &at.child("securityContext"));
    }
}

/// Checks what depends on whether a container runs once or stays. Returns whether it stays.
fn check_role(container: &Container, is_init: bool, at: &Field) -> bool {
    if !list_of(&container.restart_policy_rules).is_empty() {
        at.child("restartPolicyRules").forbidden("restart rules are not supported");
    }
    match (is_init, container.restart_policy.as_deref()) {
        (false, None) => {}
        (false, Some(_)) => at.child("restartPolicy").forbidden("only an init container can have its own policy"),
        (true, Some(policy)) => at.child("restartPolicy").one_of(policy, &["Always"]),
        (true, None) => {
            for name in chosen([
                ("lifecycle", container.lifecycle.is_some()),
                ("livenessProbe", container.liveness_probe.is_some()),
                ("readinessProbe", container.readiness_probe.is_some()),
                ("startupProbe", container.startup_probe.is_some()),
            ]) {
                at.child(name).forbidden("an init container needs restartPolicy: Always for this");
            }
            return false;
        }
    }
    true
}
