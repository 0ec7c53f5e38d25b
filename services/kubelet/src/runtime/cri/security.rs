//! Translates security contexts into CRI's terms, and names those that cannot be honoured.

use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::{Container, Pod, PodSecurityContext, SeccompProfile};
use muster_foreign_proto::cri::security_profile::ProfileType;
use muster_foreign_proto::cri::{
    Capability, ContainerConfig, Int64Value, LinuxContainerSecurityContext, LinuxSandboxSecurityContext, NamespaceMode,
    NamespaceOption, SecurityProfile,
};

use crate::pod::spec::PodExt;
use crate::pod::unsupported;
use crate::runtime::{Fault, Image};

/// What shows or changes the host's kernel. A CRI runtime hides only what it is told to.
const MASKED_PATHS: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

#[derive(Default)]
pub struct Seccomp {
    /// Holds the `Localhost` profiles.
    pub folder: PathBuf,
    /// A container that names no profile gets the runtime's.
    pub is_default: bool,
}

/// A runtime may ignore these without a word.
pub fn unsupported_fields(pod: &Pod) -> Vec<String> {
    let (mut found, shared) = (unsupported::anywhere(pod), shared(pod));
    let escapes = |profile: &Option<SeccompProfile>| {
        let file = profile.as_ref().and_then(|profile| profile.localhost_profile.as_deref()).unwrap_or_default();
        Path::new(file).components().any(|part| !matches!(part, Component::Normal(_)))
    };
    found.all_but(&shared.se_linux_options, &[], "securityContext.seLinuxOptions");
    found.check(
        shared.supplemental_groups_policy.as_deref() == Some("Strict"),
        "securityContext.supplementalGroupsPolicy",
    );
    found.check(escapes(&shared.seccomp_profile), "securityContext.seccompProfile.localhostProfile");
    for (path, container) in unsupported::containers(pod) {
        let Some(own) = &container.security_context else { continue };
        found.all_but(&own.se_linux_options, &[], format_args!("{path}.securityContext.seLinuxOptions"));
        found.check(own.proc_mount.as_deref() == Some("Unmasked"), format_args!("{path}.securityContext.procMount"));
        found.check(
            escapes(&own.seccomp_profile),
            format_args!("{path}.securityContext.seccompProfile.localhostProfile"),
        );
    }
    found.0
}

fn shared(pod: &Pod) -> PodSecurityContext {
    pod.spec().security_context.clone().unwrap_or_default()
}

pub fn for_sandbox(pod: &Pod) -> LinuxSandboxSecurityContext {
    let shared = shared(pod);
    let is_privileged =
        |container: &Container| container.security_context.as_ref().is_some_and(|own| own.privileged == Some(true));
    LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(pod)),
        run_as_user: shared.run_as_user.map(number),
        run_as_group: shared.run_as_user.and(shared.run_as_group).map(number),
        readonly_rootfs: true,
        supplemental_groups: groups(&shared),
        privileged: pod.containers().any(|(_, container)| is_privileged(container)),
        seccomp: Some(profile("RuntimeDefault", String::new())),
        ..LinuxSandboxSecurityContext::default()
    }
}

/// A container's own settings win over its pod's, and those over its image's.
pub fn for_container(
    pod: &Pod,
    container: &Container,
    image: &Image,
    seccomp: &Seccomp,
) -> Result<LinuxContainerSecurityContext, Fault> {
    let (shared, own) = (shared(pod), container.security_context.clone().unwrap_or_default());
    let uid = own.run_as_user.or(shared.run_as_user).or(image.uid).or(image.user_name.is_empty().then_some(0));
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true) && uid.is_none_or(|uid| uid == 0) {
        let why = match uid {
            Some(_) => "would run as root".into(),
            None => format!("its image names the user {:?}, who may be root", image.user_name),
        };
        return Err(Fault::new(Fault::CONFIG, format_args!("container has runAsNonRoot and {why}")));
    }
    let chosen = own.seccomp_profile.or(shared.seccomp_profile.clone()).map(|chosen| {
        let file = chosen.localhost_profile.map(|file| seccomp.folder.join(file).display().to_string());
        profile(&chosen.type_, file.unwrap_or_default())
    });
    let default = if seccomp.is_default { "RuntimeDefault" } else { "Unconfined" };
    let apparmor = own.app_armor_profile.or(shared.app_armor_profile.clone());
    Ok(LinuxContainerSecurityContext {
        capabilities: own.capabilities.map(|changes| Capability {
            add_capabilities: changes.add.unwrap_or_default(),
            drop_capabilities: changes.drop.unwrap_or_default(),
            ..Capability::default()
        }),
        privileged: own.privileged == Some(true),
        namespace_options: Some(namespaces(pod)),
        run_as_user: uid.map(number),
        run_as_username: if uid.is_none() { image.user_name.clone() } else { String::new() },
        run_as_group: own.run_as_group.or(shared.run_as_group).map(number),
        readonly_rootfs: own.read_only_root_filesystem == Some(true),
        supplemental_groups: groups(&shared),
        no_new_privs: own.allow_privilege_escalation == Some(false),
        masked_paths: MASKED_PATHS.map(Into::into).into(),
        readonly_paths: READ_ONLY_PATHS.map(Into::into).into(),
        seccomp: chosen.or_else(|| Some(profile(default, String::new()))),
        apparmor: apparmor.map(|apparmor| profile(&apparmor.type_, apparmor.localhost_profile.unwrap_or_default())),
        ..LinuxContainerSecurityContext::default()
    })
}

/// Lets an ephemeral container see the processes of a run.
pub fn share_processes(config: &mut ContainerConfig, run: String) {
    let context = config.linux.as_mut().and_then(|linux| linux.security_context.as_mut());
    if let Some(namespaces) = context.and_then(|context| context.namespace_options.as_mut()) {
        (namespaces.pid, namespaces.target_id) = (NamespaceMode::Target.into(), run);
    }
}

fn namespaces(pod: &Pod) -> NamespaceOption {
    let spec = pod.spec();
    let hosts_or =
        |is_hosts: Option<bool>, other| i32::from(if is_hosts == Some(true) { NamespaceMode::Node } else { other });
    let processes =
        if spec.share_process_namespace == Some(true) { NamespaceMode::Pod } else { NamespaceMode::Container };
    NamespaceOption {
        network: hosts_or(spec.host_network, NamespaceMode::Pod),
        pid: hosts_or(spec.host_pid, processes),
        ipc: hosts_or(spec.host_ipc, NamespaceMode::Pod),
        ..NamespaceOption::default()
    }
}

fn groups(shared: &PodSecurityContext) -> Vec<i64> {
    shared.fs_group.iter().chain(shared.supplemental_groups.iter().flatten()).copied().collect()
}

fn number(value: i64) -> Int64Value {
    Int64Value { value }
}

fn profile(kind: &str, localhost_ref: String) -> SecurityProfile {
    SecurityProfile {
        profile_type: ProfileType::from_str_name(kind).unwrap_or(ProfileType::RuntimeDefault).into(),
        localhost_ref,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn run_as_non_root_needs_a_user_that_is_known_not_to_be_root() {
        let user = |run_as_user: Option<i64>, uid, name: &str| {
            let containers = json!([{"name": "c", "securityContext": {"runAsUser": run_as_user}}]);
            let pod = pod_with(json!({"securityContext": {"runAsNonRoot": true}, "containers": containers}));
            let image = Image { uid, user_name: name.into(), ..Image::default() };
            for_container(&pod, &pod.spec().containers[0], &image, &Seccomp::default())
                .ok()
                .map(|context| context.run_as_user.unwrap().value)
        };
        assert_eq!([user(None, None, ""), user(None, None, "web"), user(Some(0), Some(5), "")], [None; 3]);
        assert_eq!([user(None, Some(5), ""), user(Some(7), None, "root")], [Some(5), Some(7)]);
    }
}
