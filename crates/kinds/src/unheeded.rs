//! The fields that are stored but not acted on, and the warnings that say so.

use muster_objects::network::MACHINE_PORTS;
use muster_objects::storage::{LOCAL_PATH_PROVISIONER, NO_PROVISIONER};
use serde_json::Value;

use crate::field::{self, Field};
use crate::json::Read;

/// Enough to be noticed. Each warning is a header of the reply, and headers are bounded.
const MAX_WARNINGS: usize = 16;

#[derive(Debug)]
pub struct UnheededField {
    pub kind: &'static str,
    /// Such as `spec.containers[*].lifecycle`. `containers` stands for `initContainers` too.
    pub path: &'static str,
    /// What happens instead.
    pub consequence: &'static str,
    /// Whether a value of the field asks for anything. A default does not.
    asks: fn(&Value) -> bool,
}

/// Every field that draws a warning. A pod's fields draw it in a template too.
pub fn unheeded_fields() -> impl Iterator<Item = &'static UnheededField> {
    POD.iter()
        .chain(NODE)
        .chain(SERVICE)
        .chain(ENDPOINTS)
        .chain(ENDPOINT_SLICE)
        .chain(PERSISTENT_VOLUME)
        .chain(CLAIM)
        .chain(STORAGE_CLASS)
}

const fn pod(path: &'static str, consequence: &'static str) -> UnheededField {
    UnheededField { kind: "Pod", path, consequence, asks: |value| !value.is_blank() && *value != false }
}

const fn of(kind: &'static str, path: &'static str, consequence: &'static str) -> UnheededField {
    UnheededField { kind, ..pod(path, consequence) }
}

fn is_ipv6(address: &Value) -> bool {
    address.text().contains(':')
}

impl UnheededField {
    const fn when(self, asks: fn(&Value) -> bool) -> Self {
        Self { asks, ..self }
    }
}

const ANNOTATIONS: &str = "metadata.annotations";
const NO_IPV6: &str = "the cluster's network has only IPv4";
const NO_SCTP: &str = "only TCP and UDP are proxied";
const NO_TOPOLOGY: &str = "traffic is spread over endpoints without regard to zones";
const NO_SUCH_VOLUME: &str = "only emptyDir, hostPath, configMap, secret, downwardAPI, projected and claim volumes are supported, so the pod will not start";
const VOLUME_TYPES: &[&str] =
    &["emptyDir", "hostPath", "configMap", "secret", "downwardAPI", "projected", "persistentVolumeClaim", "ephemeral"];

pub(crate) const POD: &[UnheededField] = &[
    // Those that stop a pod come first, so that the limit on warnings never hides them.
    pod("spec.volumes[*]", NO_SUCH_VOLUME).when(|volume| VOLUME_TYPES.iter().all(|kind| volume[kind].is_null())),
    pod("spec.containers[*].volumeDevices", "block volumes are not supported, so the pod will not start"),
    pod("spec.runtimeClassName", "there are no runtime classes, so the pod will not start"),
    pod("spec.hostUsers", "user namespaces are not supported, so the pod will not start").when(|users| *users == false),
    pod("spec.os.name", "only Linux is supported, so the pod will not start").when(|name| name != "linux"),
    pod("spec.resourceClaims", "resource claims are not allocated, so the pod will not start"),
    pod("spec.resources.limits", "only containers can have limits, so the pod will not start"),
    pod("spec.securityContext.supplementalGroupsPolicy", "Strict is not supported, so the pod will not start")
        .when(|policy| policy == "Strict"),
    pod("spec.volumes[*].emptyDir.medium", "only disk and Memory are supported, so the pod will not start")
        .when(|medium| medium != "Memory"),
    pod("spec.containers[*].volumeMounts[*].recursiveReadOnly", "Enabled is not supported, so the pod will not start")
        .when(|mode| mode == "Enabled"),
    pod("spec.containers[*].lifecycle.stopSignal", "the image's stop signal is used"),
    pod("spec.containers[*].resizePolicy", "running containers are not resized"),
    pod("spec.resources.requests", "only the containers' own requests count"),
];

pub(crate) const NODE: &[UnheededField] = &[
    of("Node", "spec.podCIDRs[*]", NO_IPV6).when(is_ipv6),
    of("Node", "spec.configSource", "a kubelet is configured by its flags alone"),
];

pub(crate) const SERVICE: &[UnheededField] = &[
    of("Service", "spec.ports[*].protocol", NO_SCTP).when(|protocol| protocol == "SCTP"),
    of("Service", "spec.externalIPs[*]", NO_IPV6).when(is_ipv6),
    of("Service", "spec.loadBalancerSourceRanges[*]", NO_IPV6).when(is_ipv6),
    of("Service", "spec.loadBalancerIP", "a LoadBalancer is served on the nodes' addresses"),
    of("Service", "spec", "a LoadBalancer is not served on port 22, 4789, 6443 to 6447, 10249 or 10250, which the machines need; its node port works").when(|spec| {
        let is_the_machines = |port: &Value| MACHINE_PORTS.iter().any(|own| port["port"] == *own);
        spec["type"] == "LoadBalancer" && spec["ports"].items().iter().any(is_the_machines)
    }),
    of("Service", "spec.healthCheckNodePort", "the port is reserved, but nothing answers on it"),
    of("Service", "spec.trafficDistribution", NO_TOPOLOGY),
    of("Service", ANNOTATIONS, "topology-mode and topology-aware-hints set no hints").when(|annotations| {
        let modes = ["service.kubernetes.io/topology-mode", "service.kubernetes.io/topology-aware-hints"];
        modes.iter().any(|mode| annotations[mode].text().eq_ignore_ascii_case("auto"))
    }),
];

pub(crate) const ENDPOINTS: &[UnheededField] = &[
    of("Endpoints", "subsets[*].addresses[*].ip", NO_IPV6).when(is_ipv6),
    of("Endpoints", "subsets[*].ports[*].protocol", NO_SCTP).when(|protocol| protocol == "SCTP"),
];

pub(crate) const ENDPOINT_SLICE: &[UnheededField] = &[
    of("EndpointSlice", "addressType", "only IPv4 endpoints get traffic").when(|family| family != "IPv4"),
    of("EndpointSlice", "ports[*].protocol", NO_SCTP).when(|protocol| protocol == "SCTP"),
    of("EndpointSlice", "endpoints[*].hints", NO_TOPOLOGY),
];

const NO_BLOCKS: &str = "block volumes are not supported, so pods that use it will not start";
const NO_OPTIONS: &str = "volumes are folders, which take no mount options";
const NO_ATTRIBUTES: &str = "there are no classes of volume attributes";
const NO_COPIES: &str = "volumes are not filled from a source, so none is provisioned";

pub(crate) const PERSISTENT_VOLUME: &[UnheededField] = &[
    of(
        "PersistentVolume",
        "spec",
        "only hostPath, local and local-path volumes can be mounted, so pods that use it will not start",
    )
    .when(|spec| !crate::storage::volume::is_mountable(spec)),
    of("PersistentVolume", "spec.volumeMode", NO_BLOCKS).when(|mode| mode == "Block"),
    of("PersistentVolume", "spec.mountOptions", NO_OPTIONS),
    of("PersistentVolume", "spec.persistentVolumeReclaimPolicy", "Recycle is not supported, so the data is kept")
        .when(|policy| policy == "Recycle"),
    of("PersistentVolume", "spec.volumeAttributesClassName", NO_ATTRIBUTES),
];

pub(crate) const CLAIM: &[UnheededField] = &[
    of("PersistentVolumeClaim", "spec.volumeMode", NO_BLOCKS).when(|mode| mode == "Block"),
    of("PersistentVolumeClaim", "spec.dataSource", NO_COPIES),
    of("PersistentVolumeClaim", "spec.dataSourceRef", NO_COPIES),
    of("PersistentVolumeClaim", "spec.resources.limits", "a volume's size is not limited"),
    of("PersistentVolumeClaim", "spec.volumeAttributesClassName", NO_ATTRIBUTES),
];

pub(crate) const STORAGE_CLASS: &[UnheededField] = &[
    of(
        "StorageClass",
        "provisioner",
        "only local-path.muster.io is built in, so claims wait for volumes that others make",
    )
    .when(|name| name != LOCAL_PATH_PROVISIONER && name != NO_PROVISIONER),
    of("StorageClass", "parameters", "the local-path provisioner takes no parameters"),
    of("StorageClass", "mountOptions", NO_OPTIONS),
];

/// The warnings for an object, or for the template at `prefix`. A write that asks for nothing new draws none.
pub(crate) fn warnings(table: &[UnheededField], prefix: &str, object: &Value, old: Option<&Value>) -> Vec<String> {
    let mut warnings = Vec::new();
    let asks_the_same = |old: &Value| {
        let mut parts = object.entries().filter(|(name, _)| !["metadata", "status"].contains(&name.as_str()));
        let reads_annotations = table.iter().any(|entry| entry.path == ANNOTATIONS);
        parts.all(|(name, part)| old[name] == *part)
            && (!reads_annotations || old["metadata"]["annotations"] == object["metadata"]["annotations"])
    };
    if old.is_some_and(asks_the_same) {
        return warnings;
    }
    field::at_root(prefix, |root| {
        for entry in table {
            visit(object, entry.path, root, &mut |value, at| {
                if warnings.len() < MAX_WARNINGS && (entry.asks)(value) {
                    warnings.push(format!("{at}: stored but not acted on: {}", entry.consequence));
                }
            });
        }
    });
    warnings
}

/// Calls `found` with each value that `path` leads to.
fn visit(value: &Value, path: &str, at: &Field, found: &mut dyn FnMut(&Value, &Field)) {
    if path.is_empty() {
        return found(value, at);
    }
    let (step, rest) = path.split_once('.').unwrap_or((path, ""));
    if let Some(list) = step.strip_suffix("[*]") {
        for list in [list].into_iter().chain((list == "containers").then_some("initContainers")) {
            for (item, at) in at.child(list).each(value[list].items()) {
                visit(item, rest, &at, found);
            }
        }
    } else if let Some(child) = value.get(step) {
        visit(child, rest, &at.child(step), found);
    }
}
