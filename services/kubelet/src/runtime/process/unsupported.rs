//! What a plain process cannot be given: mounts, limits, isolation and another identity.

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use muster_objects::resources::{CPU, MEMORY};
use rustix::process::{getegid, geteuid};

use crate::pod::spec::{self, PodExt};
use crate::pod::unsupported::{self, Findings, is_filled, is_set};

pub fn fields(pod: &Pod) -> Vec<String> {
    let mut found = unsupported::anywhere(pod);
    found.check(is_set(&pod.spec().hostname), "hostname");
    found.check(pod.spec().set_hostname_as_fqdn == Some(true), "setHostnameAsFQDN");
    found.check(is_filled(&pod.spec().host_aliases), "hostAliases");
    found.all_but(&pod.spec().dns_config, &[], "dnsConfig");
    let known = ["runAsUser", "runAsGroup", "runAsNonRoot", "windowsOptions"];
    found.all_but(&pod.spec().security_context, &known, "securityContext");
    for (path, container) in unsupported::containers(pod) {
        found.check(!is_filled(&container.command), format_args!("{path} without a command"));
        found.check(container.tty == Some(true), format_args!("{path}.tty"));
        let message_path = container.termination_message_path.as_deref();
        found.check(
            message_path.is_some_and(|path| path != "/dev/termination-log"),
            format_args!("{path}.terminationMessagePath"),
        );
        for resource in [CPU, MEMORY] {
            found.check(spec::limit(container, resource).is_some(), format_args!("{path}.resources.limits.{resource}"));
        }
        let has_host_port =
            container.ports.iter().flatten().any(|port| port.host_port.is_some_and(|number| number > 0));
        found.check(has_host_port && !pod.on_host_network(), format_args!("{path}.ports.hostPort"));
        for mount in container.volume_mounts.iter().flatten() {
            found.check(!is_in_place(pod, mount), format_args!("{path}.volumeMounts[{}]", mount.name));
        }
        check_security(&mut found, pod, container, &format!("{path}.securityContext"));
    }
    found.0
}

/// A host path that is mounted onto itself needs no mount.
fn is_in_place(pod: &Pod, mount: &VolumeMount) -> bool {
    let volume = pod.spec().volumes.iter().flatten().find(|volume| volume.name == mount.name);
    let source = volume.and_then(|volume| volume.host_path.as_ref());
    let is_whole = !is_set(&mount.sub_path) && !is_set(&mount.sub_path_expr);
    source.is_some_and(|source| source.path == mount.mount_path) && is_whole && mount.read_only != Some(true)
}

fn check_security(found: &mut Findings, pod: &Pod, container: &Container, path: &str) {
    let shared = pod.spec().security_context.clone().unwrap_or_default();
    let own = container.security_context.clone().unwrap_or_default();
    let known = [
        "runAsUser",
        "runAsGroup",
        "runAsNonRoot",
        "allowPrivilegeEscalation",
        "privileged",
        "readOnlyRootFilesystem",
        "windowsOptions",
    ];
    found.all_but(&own, &known, path);
    let differs = |wanted: Option<i64>, actual: u32| wanted.is_some_and(|wanted| wanted != i64::from(actual));
    let is_root = geteuid().is_root();
    found.check(differs(own.run_as_user.or(shared.run_as_user), geteuid().as_raw()), format_args!("{path}.runAsUser"));
    found.check(
        differs(own.run_as_group.or(shared.run_as_group), getegid().as_raw()),
        format_args!("{path}.runAsGroup"),
    );
    found.check(
        own.run_as_non_root.or(shared.run_as_non_root) == Some(true) && is_root,
        format_args!("{path}.runAsNonRoot"),
    );
    found.check(own.privileged == Some(true) && !is_root, format_args!("{path}.privileged"));
    found.check(own.read_only_root_filesystem == Some(true), format_args!("{path}.readOnlyRootFilesystem"));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn only_what_a_plain_process_lacks_is_refused() {
        let pod = pod_with(json!({
            "securityContext": {"runAsUser": geteuid().as_raw(), "fsGroup": 5},
            "volumes": [{"name": "host", "hostPath": {"path": "/srv"}}, {"name": "scratch", "emptyDir": {}}],
            "containers": [{
                "name": "a",
                "resources": {"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}},
                "volumeMounts": [{"name": "host", "mountPath": "/srv"}, {"name": "scratch", "mountPath": "/data"}],
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        }));
        let named = [
            "securityContext.fsGroup",
            "containers[a] without a command",
            "containers[a].resources.limits.memory",
            "containers[a].volumeMounts[scratch]",
            "containers[a].securityContext.capabilities",
        ];
        assert_eq!(fields(&pod), named);
    }
}
