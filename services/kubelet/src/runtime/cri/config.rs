//! Translates a pod into the configurations of its sandbox and containers. It does no I/O.

use std::collections::HashMap;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use muster_foreign_proto::cri::{
    ContainerConfig, ContainerMetadata, KeyValue, LinuxContainerConfig, LinuxContainerResources, LinuxPodSandboxConfig,
    Mount, MountPropagation, PodSandboxConfig, PodSandboxMetadata, PortMapping, Protocol,
};
use muster_objects::resources::{CPU, MEMORY};

use super::client::image_spec;
use super::security;
use crate::pod::names;
use crate::pod::spec::{self, PodExt};
use crate::runtime::folders::PodFolders;
use crate::runtime::{Fault, Launch, volumes};

/// Keeps kubelets that share a runtime away from each other's pods.
pub const NODE_LABEL: &str = "muster.io/node";
pub const UID_LABEL: &str = "io.kubernetes.pod.uid";
pub const IMAGE_ANNOTATION: &str = "muster.io/image";
pub const STREAK_ANNOTATION: &str = "muster.io/streak";
pub const HOSTS_FILE: &str = "hosts";
/// The kernel's default period, and the least quota that it takes, in microseconds.
const CPU_PERIOD: i64 = 100_000;
const MIN_CPU_QUOTA: i64 = 1000;

pub struct Translator {
    pub node: String,
    pub folders: PodFolders,
    pub cgroup_parent: String,
    pub seccomp_dir: PathBuf,
}

impl Translator {
    pub fn sandbox(&self, uid: &str, pod: &Pod, attempt: u32) -> PodSandboxConfig {
        let sysctls = pod.spec().security_context.iter().flat_map(|context| context.sysctls.iter().flatten());
        PodSandboxConfig {
            metadata: Some(PodSandboxMetadata {
                name: pod.name().into(),
                uid: uid.into(),
                namespace: pod.namespace().into(),
                attempt,
            }),
            hostname: names::kernel_hostname(pod).unwrap_or_default(),
            log_directory: self.folders.logs(uid).display().to_string(),
            port_mappings: port_mappings(pod),
            labels: self.labels(uid, pod),
            linux: Some(LinuxPodSandboxConfig {
                cgroup_parent: self.cgroup_parent.clone(),
                security_context: Some(security::for_sandbox(pod)),
                sysctls: sysctls.map(|sysctl| (sysctl.name.replace('/', "."), sysctl.value.clone())).collect(),
                ..LinuxPodSandboxConfig::default()
            }),
            ..PodSandboxConfig::default()
        }
    }

    pub fn container(&self, uid: &str, launch: Launch) -> Result<ContainerConfig, Fault> {
        let Launch { pod, container, .. } = launch;
        let mut labels = self.labels(uid, pod);
        labels.insert("io.kubernetes.container.name".into(), container.name.clone());
        let annotations =
            [(IMAGE_ANNOTATION, spec::image_of(container).into()), (STREAK_ANNOTATION, launch.streak.to_string())];
        Ok(ContainerConfig {
            metadata: Some(ContainerMetadata { name: container.name.clone(), attempt: launch.attempt }),
            image: image_spec(&launch.image.id),
            command: launch.command,
            args: launch.args,
            working_dir: container.working_dir.clone().unwrap_or_default(),
            envs: launch.env.into_iter().map(|(key, value)| KeyValue { key, value }).collect(),
            mounts: self.mounts(uid, pod, container)?,
            labels,
            annotations: annotations.into_iter().map(|(key, value)| (key.into(), value)).collect(),
            log_path: PodFolders::log_name(&container.name, launch.attempt),
            stdin: container.stdin == Some(true),
            stdin_once: container.stdin_once == Some(true),
            tty: container.tty == Some(true),
            linux: Some(LinuxContainerConfig {
                resources: Some(resources(pod, container)),
                security_context: Some(security::for_container(pod, container, &launch.image, &self.seccomp_dir)?),
            }),
            ..ContainerConfig::default()
        })
    }

    /// All but the first are what `crictl` and other tools expect.
    fn labels(&self, uid: &str, pod: &Pod) -> HashMap<String, String> {
        let labels = [
            (NODE_LABEL, &*self.node),
            (UID_LABEL, uid),
            ("io.kubernetes.pod.name", pod.name()),
            ("io.kubernetes.pod.namespace", pod.namespace()),
        ];
        labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }

    fn mounts(&self, uid: &str, pod: &Pod, container: &Container) -> Result<Vec<Mount>, Fault> {
        let folder = self.folders.of(uid);
        let translate = |mount: &VolumeMount| {
            let volume = pod.spec().volumes.iter().flatten().find(|volume| volume.name == mount.name);
            let volume = volume
                .ok_or_else(|| Fault::new(Fault::CONFIG, format_args!("the pod has no volume {:?}", mount.name)))?;
            let propagation = match mount.mount_propagation.as_deref() {
                Some("HostToContainer") => MountPropagation::PropagationHostToContainer,
                Some("Bidirectional") => MountPropagation::PropagationBidirectional,
                _ => MountPropagation::PropagationPrivate,
            };
            Ok(Mount {
                container_path: format!("/{}", mount.mount_path.trim_start_matches('/')),
                host_path: volumes::source(&folder, volume).display().to_string(),
                readonly: mount.read_only == Some(true),
                propagation: propagation.into(),
                ..Mount::default()
            })
        };
        let mut mounts = container.volume_mounts.iter().flatten().map(translate).collect::<Result<Vec<_>, _>>()?;
        if names::has_own_hosts_file(pod) && mounts.iter().all(|mount| mount.container_path != "/etc/hosts") {
            let readonly =
                container.security_context.as_ref().is_some_and(|own| own.read_only_root_filesystem == Some(true));
            let host_path = folder.join(HOSTS_FILE).display().to_string();
            mounts.push(Mount { container_path: "/etc/hosts".into(), host_path, readonly, ..Mount::default() });
        }
        Ok(mounts)
    }
}

fn port_mappings(pod: &Pod) -> Vec<PortMapping> {
    let ports = pod.containers().flat_map(|(_, container)| container.ports.iter().flatten());
    let mappings = ports.filter_map(|port| {
        Some(PortMapping {
            protocol: port.protocol.as_deref().and_then(Protocol::from_str_name).unwrap_or(Protocol::Tcp).into(),
            container_port: port.container_port,
            host_port: port.host_port.filter(|number| *number > 0)?,
            host_ip: port.host_ip.clone().unwrap_or_default(),
        })
    });
    mappings.collect()
}

fn resources(pod: &Pod, container: &Container) -> LinuxContainerResources {
    let requested_millis = spec::request(container, CPU).map_or(0, |cpu| cpu.millis());
    let quota =
        spec::limit(container, CPU).map(|cpu| cpu.millis().saturating_mul(CPU_PERIOD / 1000).max(MIN_CPU_QUOTA));
    LinuxContainerResources {
        cpu_period: CPU_PERIOD,
        cpu_quota: quota.unwrap_or(0),
        // 1,024 shares are one CPU, within the kernel's bounds.
        cpu_shares: (requested_millis.saturating_mul(1024) / 1000).clamp(2, 262_144),
        memory_limit_in_bytes: spec::limit(container, MEMORY).map_or(0, |memory| memory.units()),
        // When the machine runs out of memory, pods that asked for none go first.
        oom_score_adj: match pod.qos_class() {
            "Guaranteed" => -997,
            "Burstable" => 900,
            _ => 1000,
        },
        ..LinuxContainerResources::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn requests_and_limits_become_shares_and_quotas_within_the_kernels_bounds() {
        let translate = |request, limit| {
            let amounts = json!({"requests": {"cpu": request}, "limits": {"cpu": limit, "memory": "1Mi"}});
            let pod = pod_with(json!({"containers": [{"name": "c", "resources": amounts}]}));
            let found = resources(&pod, &pod.spec().containers[0]);
            (found.cpu_shares, found.cpu_quota, found.memory_limit_in_bytes)
        };
        assert_eq!(translate("500m", "2"), (512, 200_000, 1 << 20));
        assert_eq!(translate("1m", "1m"), (2, 1000, 1 << 20));
        assert_eq!(translate("9E", "9E"), (262_144, i64::MAX, 1 << 20));
    }
}
