//! What a kubelet may read because one of its pods names it, or because it keeps the volume's folder.

use std::sync::Arc;

use muster_objects::Key;
use muster_objects::storage::LOCAL_PATH_PROVISIONER;
use muster_objects::well_known::{CONFIG_MAPS, PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES, PODS, SECRETS};
use serde_json::Value;

use super::{Access, READ, find};
use crate::record::{Record, items, text};
use crate::state::State;

pub fn is_needed_on(node: &str, access: &Access, state: &State) -> bool {
    if !READ.contains(&access.verb) || !access.subresource.is_empty() || access.name.is_empty() {
        return false;
    }
    let is_named = |resource, namespace: &str, name: &str| {
        let pods = state.on_node(PODS, node).filter(|pod| *pod.key.namespace == *namespace);
        // An ephemeral volume's claim has a name that the pod does not spell out.
        let mut likely = pods.filter(|pod| pod.mentions(name) || name.starts_with(&*pod.key.name));
        likely.any(|pod| names(pod, resource, name))
    };
    match access.resource {
        CONFIG_MAPS | SECRETS | PERSISTENT_VOLUME_CLAIMS => is_named(access.resource, access.namespace, access.name),
        PERSISTENT_VOLUMES => {
            let volume = find(state, PERSISTENT_VOLUMES, &Key::cluster_wide(access.name));
            // A kubelet removes a volume's folder on hearing that it is gone. A watch would show the next of that name.
            let Some(volume) = volume else { return access.verb == "get" };
            volume.parse().is_ok_and(|volume| {
                let claim = &volume["spec"]["claimRef"];
                is_kept_on(node, &volume["spec"])
                    || is_named(PERSISTENT_VOLUME_CLAIMS, text(&claim["namespace"]), text(&claim["name"]))
            })
        }
        _ => false,
    }
}

/// Whether it is a local-path volume whose folder that node keeps.
fn is_kept_on(node: &str, spec: &Value) -> bool {
    let names_node = |it: &Value| it["key"] == "metadata.name" && it["operator"] == "In" && it["values"][0] == node;
    let mut terms = items(&spec["nodeAffinity"]["required"]["nodeSelectorTerms"]).iter();
    spec["csi"]["driver"] == LOCAL_PATH_PROVISIONER
        && terms.any(|term| items(&term["matchFields"]).iter().any(names_node))
}

fn names(pod: &Arc<Record>, resource: &str, name: &str) -> bool {
    let Ok(object) = pod.parse() else { return false };
    let spec = &object["spec"];
    let volumes = || items(&spec["volumes"]).iter();
    let is_in_environment = |whole: &str, key: &str| {
        let lists = ["containers", "initContainers", "ephemeralContainers"];
        let mut containers = lists.into_iter().flat_map(|list| items(&spec[list]));
        containers.any(|container| {
            items(&container["envFrom"]).iter().any(|source| source[whole]["name"] == name)
                || items(&container["env"]).iter().any(|variable| variable["valueFrom"][key]["name"] == name)
        })
    };
    let is_mounted = |source: &str, field: &str| {
        let projects =
            |volume: &Value| items(&volume["projected"]["sources"]).iter().any(|it| it[source]["name"] == name);
        volumes().any(|volume| volume[source][field] == name || projects(volume))
    };
    match resource {
        CONFIG_MAPS => is_mounted("configMap", "name") || is_in_environment("configMapRef", "configMapKeyRef"),
        SECRETS => {
            is_mounted("secret", "secretName")
                || is_in_environment("secretRef", "secretKeyRef")
                || items(&spec["imagePullSecrets"]).iter().any(|secret| secret["name"] == name)
        }
        _ => volumes().any(|volume| {
            volume["persistentVolumeClaim"]["claimName"] == name
                || (volume["ephemeral"].is_object() && format!("{}-{}", pod.key.name, text(&volume["name"])) == name)
        }),
    }
}
