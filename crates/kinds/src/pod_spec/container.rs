//! Validation of a pod's containers and init containers.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use muster_objects::names;

use super::volumes::{self, Volumes};
use super::{chosen, container_lists, environment, network, probes, resources, security};
use crate::field::{Field, list_of, text_of};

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
