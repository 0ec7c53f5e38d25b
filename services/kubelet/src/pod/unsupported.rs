//! Finds the fields of a pod that would be unsafe or misleading to ignore, so that the pod waits instead.

use k8s_openapi::api::core::v1::{Container, Pod};
use serde::Serialize;

use super::spec::PodExt;

const EPHEMERAL: &str = "ephemeralContainers";
const VOLUME_FIELDS: &[&str] = &[
    "name",
    "emptyDir",
    "hostPath",
    "configMap",
    "secret",
    "downwardAPI",
    "projected",
    "persistentVolumeClaim",
    "ephemeral",
];

/// The paths of the offending fields.
#[derive(Default)]
pub struct Findings(pub Vec<String>);

impl Findings {
    pub fn check(&mut self, is_used: bool, path: impl std::fmt::Display) {
        if is_used {
            self.0.push(path.to_string());
        }
    }

    /// Finds each field of `value` that is set and not among `known`. New fields are thus refused until they are built.
    pub fn all_but(&mut self, value: &impl Serialize, known: &[&str], path: impl std::fmt::Display) {
        let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(value) else { return };
        for name in fields.keys().filter(|name| !known.contains(&name.as_str())) {
            self.0.push(format!("{path}.{name}"));
        }
    }
}

/// Each container with its path, such as `containers[web]`.
pub fn containers(pod: &Pod) -> impl Iterator<Item = (String, &Container)> {
    let init = pod.spec().init_containers.iter().flatten().map(|each| (format!("initContainers[{}]", each.name), each));
    let list = |each: &Container| if pod.ephemeral(&each.name).is_some() { EPHEMERAL } else { "containers" };
    init.chain(pod.spec().containers.iter().map(move |each| (format!("{}[{}]", list(each), each.name), each)))
}

/// Whether a finding stops just this ephemeral container or, for `None`, the whole pod.
pub fn concerns(finding: &str, ephemeral: Option<&str>) -> bool {
    let rest = finding.strip_prefix(EPHEMERAL).and_then(|rest| rest.strip_prefix('['));
    rest.and_then(|rest| rest.split(']').next()) == ephemeral
}

pub fn is_filled<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

pub fn is_set(text: &Option<String>) -> bool {
    text.as_ref().is_some_and(|text| !text.is_empty())
}

/// What no runtime here can do.
pub fn anywhere(pod: &Pod) -> Findings {
    let (spec, mut found) = (pod.spec(), Findings::default());
    found.check(is_set(&spec.runtime_class_name), "runtimeClassName");
    found.check(spec.host_users == Some(false), "hostUsers");
    found.check(spec.os.as_ref().is_some_and(|os| os.name != "linux"), "os.name");
    found.check(is_filled(&spec.resource_claims), "resourceClaims");
    found.check(
        spec.resources.iter().flat_map(|resources| &resources.limits).any(|limits| !limits.is_empty()),
        "resources.limits",
    );
    for volume in spec.volumes.iter().flatten() {
        let path = format!("volumes[{}]", volume.name);
        found.all_but(volume, VOLUME_FIELDS, &path);
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            let known = ["configMap", "secret", "downwardAPI", "serviceAccountToken"];
            found.all_but(source, &known, format_args!("{path}.projected.sources"));
        }
        let medium = volume.empty_dir.as_ref().and_then(|empty| empty.medium.as_deref());
        found.check(!matches!(medium, None | Some("" | "Memory")), format_args!("{path}.emptyDir.medium"));
    }
    for (key, profile) in pod.metadata.annotations.iter().flatten() {
        let is_apparmor = key.starts_with("container.apparmor.security.beta.kubernetes.io/");
        found.check(is_apparmor && profile != "unconfined", format_args!("metadata.annotations[{key}]"));
    }
    for (path, container) in containers(pod) {
        found.check(is_filled(&container.volume_devices), format_args!("{path}.volumeDevices"));
        found.check(is_filled(&container.restart_policy_rules), format_args!("{path}.restartPolicyRules"));
        for variable in container.env.iter().flatten() {
            let known = ["fieldRef", "resourceFieldRef", "configMapKeyRef", "secretKeyRef"];
            found.all_but(&variable.value_from, &known, format_args!("{path}.env[{}].valueFrom", variable.name));
        }
        for mount in container.volume_mounts.iter().flatten() {
            let path = format!("{path}.volumeMounts[{}]", mount.name);
            found.check(
                mount.recursive_read_only.as_deref() == Some("Enabled"),
                format_args!("{path}.recursiveReadOnly"),
            );
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn each_field_that_cannot_be_honoured_is_named() {
        let pod = pod_with(json!({
            "hostUsers": false,
            "volumes": [{"name": "fine", "emptyDir": {}}, {"name": "keys", "nfs": {}}],
            "containers": [{
                "name": "web",
                "env": [{"name": "A", "value": "a"}, {"name": "B", "valueFrom": {"fileKeyRef": {}}}],
                "volumeMounts": [{"name": "fine", "mountPath": "/x", "recursiveReadOnly": "Enabled"}],
            }],
        }));
        let named = [
            "hostUsers",
            "volumes[keys].nfs",
            "containers[web].env[B].valueFrom.fileKeyRef",
            "containers[web].volumeMounts[fine].recursiveReadOnly",
        ];
        assert_eq!(anywhere(&pod).0, named);
    }
}
