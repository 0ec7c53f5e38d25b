//! The defaults that a pod and a template both get.

use muster_objects::Quantity;
use serde_json::Value;

use super::{CONTAINER_LISTS, EPHEMERAL_CONTAINERS};
use crate::json::{Edit, Read};

const TERMINATION_LOG: &str = "/dev/termination-log";
const FILE_MODE: i32 = 0o644;

pub fn fill_defaults(spec: &mut Value) {
    spec.fill("dnsPolicy", "ClusterFirst");
    spec.fill("restartPolicy", "Always");
    spec.fill("schedulerName", "default-scheduler");
    spec.fill("terminationGracePeriodSeconds", 30);
    spec.map_at("securityContext");
    // The second is an older name for the first.
    spec.fill("serviceAccountName", spec["serviceAccount"].clone());
    spec.set("serviceAccount", spec["serviceAccountName"].clone());
    round_amounts(spec.get_mut("overhead"));
    if let Some(resources) = spec.get_mut("resources") {
        round_requirements(resources);
    }
    for list in CONTAINER_LISTS.into_iter().chain([EPHEMERAL_CONTAINERS]) {
        spec.items_at(list).for_each(fill_container);
    }
    spec.items_at("volumes").for_each(fill_volume);
}

fn fill_container(container: &mut Value) {
    container.fill("imagePullPolicy", pull_policy(container["image"].text()));
    container.fill("terminationMessagePath", TERMINATION_LOG);
    container.fill("terminationMessagePolicy", "File");
    round_requirements(container.map_at("resources"));
    container.items_at("ports").for_each(|port| port.fill("protocol", "TCP"));
    container.items_at("env").filter_map(|variable| variable.get_mut("valueFrom")).for_each(fill_reference);
    for name in ["livenessProbe", "readinessProbe", "startupProbe"] {
        container.get_mut(name).into_iter().for_each(fill_probe);
    }
    if let Some(hooks) = container.get_mut("lifecycle").and_then(Value::as_object_mut) {
        hooks.values_mut().for_each(fill_action);
    }
}

/// An image that names no version can change under its name, so it is pulled at every start.
fn pull_policy(image: &str) -> &'static str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    // A colon before the last slash belongs to the registry's port.
    let tag = name.rsplit_once(':').map(|(_, tag)| tag).filter(|tag| !tag.contains('/'));
    match tag {
        Some("latest") => "Always",
        None if digest.is_empty() && !name.is_empty() => "Always",
        _ => "IfNotPresent",
    }
}

fn round_requirements(resources: &mut Value) {
    round_amounts(resources.get_mut("limits"));
    round_amounts(resources.get_mut("requests"));
}

pub fn round_amounts(amounts: Option<&mut Value>) {
    for amount in amounts.and_then(Value::as_object_mut).into_iter().flat_map(|amounts| amounts.values_mut()) {
        if let Ok(exact) = amount.text().parse::<Quantity>()
            && exact.rounded_to_millis() != exact
        {
            *amount = exact.rounded_to_millis().to_string().into();
        }
    }
}

/// A reference to one of the pod's own fields or resources.
fn fill_reference(source: &mut Value) {
    if let Some(field) = source.get_mut("fieldRef") {
        field.fill("apiVersion", "v1");
    }
    if let Some(resource) = source.get_mut("resourceFieldRef") {
        resource.fill("divisor", "0");
    }
}

fn fill_probe(probe: &mut Value) {
    for (name, default) in
        [("timeoutSeconds", 1), ("periodSeconds", 10), ("successThreshold", 1), ("failureThreshold", 3)]
    {
        if probe[name].integer() == 0 {
            probe.set(name, default);
        }
    }
    fill_action(probe);
}

fn fill_action(action: &mut Value) {
    if let Some(http) = action.get_mut("httpGet") {
        http.fill("path", "/");
        http.fill("scheme", "HTTP");
    }
    if let Some(grpc) = action.get_mut("grpc") {
        grpc.fill("service", "");
    }
}

fn fill_volume(volume: &mut Value) {
    if volume.entries().all(|(key, _)| key == "name") {
        volume.map_at("emptyDir");
    }
    for (kind, source) in volume.as_object_mut().into_iter().flatten() {
        match kind.as_str() {
            "hostPath" => source.fill("type", ""),
            "configMap" | "secret" => source.fill("defaultMode", FILE_MODE),
            "downwardAPI" => {
                source.fill("defaultMode", FILE_MODE);
                source.items_at("items").for_each(fill_reference);
            }
            "projected" => {
                source.fill("defaultMode", FILE_MODE);
                source.items_at("sources").for_each(fill_projection);
            }
            "ephemeral" => {
                if let Some(claim) = source.get_mut("volumeClaimTemplate") {
                    claim.map_at("spec").fill("volumeMode", "Filesystem");
                }
            }
            _ => {}
        }
    }
}

fn fill_projection(source: &mut Value) {
    if let Some(files) = source.get_mut("downwardAPI") {
        files.items_at("items").for_each(fill_reference);
    }
    if let Some(token) = source.get_mut("serviceAccountToken") {
        token.fill("expirationSeconds", 3600);
    }
}
