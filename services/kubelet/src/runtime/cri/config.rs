//! Translates a pod into the configurations of its sandbox and containers. It does no I/O.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Container, Pod, VolumeMount};
use muster_foreign_proto::cri::{
    ContainerConfig, ContainerMetadata, KeyValue, LinuxContainerConfig, LinuxPodSandboxConfig, Mount, MountPropagation,
    PodSandboxConfig, PodSandboxMetadata, PortMapping, Protocol,
};

use super::cgroups::Cgroups;
use super::client::image_spec;
use super::security::{self, Seccomp};
use crate::pod::spec::{self, PodExt};
use crate::pod::{names, sysctls};
use crate::runtime::folders::PodFolders;
use crate::runtime::{Fault, Launch, MountSource};

/// Keeps kubelets that share a runtime away from each other's pods.
pub const NODE_LABEL: &str = "muster.io/node";
pub const UID_LABEL: &str = "io.kubernetes.pod.uid";
pub const IMAGE_ANNOTATION: &str = "muster.io/image";
pub const STREAK_ANNOTATION: &str = "muster.io/streak";
pub const HOSTS_FILE: &str = "hosts";

pub struct Translator {
    pub node: String,
    pub folders: PodFolders,
    pub cgroups: Cgroups,
    pub seccomp: Seccomp,
}

impl Translator {
    pub fn sandbox(&self, uid: &str, pod: &Pod, attempt: u32) -> PodSandboxConfig {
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
                cgroup_parent: self.cgroups.parent.clone(),
                security_context: Some(security::for_sandbox(pod)),
                sysctls: sysctls::of(pod).collect(),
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
            mounts: self.mounts(uid, pod, container, &launch.mounts),
            labels,
            annotations: annotations.into_iter().map(|(key, value)| (key.into(), value)).collect(),
            log_path: PodFolders::log_name(&container.name, launch.attempt),
            stdin: container.stdin == Some(true),
            stdin_once: container.stdin_once == Some(true),
            tty: container.tty == Some(true),
            linux: Some(LinuxContainerConfig {
                resources: Some(self.cgroups.resources(pod, container)),
                security_context: Some(security::for_container(pod, container, &launch.image, &self.seccomp)?),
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

    fn mounts(&self, uid: &str, pod: &Pod, container: &Container, sources: &[MountSource]) -> Vec<Mount> {
        let folder = self.folders.of(uid);
        let translate = |(mount, source): (&VolumeMount, &MountSource)| {
            let propagation = match mount.mount_propagation.as_deref() {
                Some("HostToContainer") => MountPropagation::PropagationHostToContainer,
                Some("Bidirectional") => MountPropagation::PropagationBidirectional,
                _ => MountPropagation::PropagationPrivate,
            };
            Mount {
                container_path: format!("/{}", mount.mount_path.trim_start_matches('/')),
                host_path: source.path.display().to_string(),
                readonly: source.is_read_only,
                propagation: propagation.into(),
                ..Mount::default()
            }
        };
        let mut mounts: Vec<_> = container.volume_mounts.iter().flatten().zip(sources).map(translate).collect();
        if names::has_own_hosts_file(pod) && mounts.iter().all(|mount| mount.container_path != "/etc/hosts") {
            let readonly =
                container.security_context.as_ref().is_some_and(|own| own.read_only_root_filesystem == Some(true));
            let host_path = folder.join(HOSTS_FILE).display().to_string();
            mounts.push(Mount { container_path: "/etc/hosts".into(), host_path, readonly, ..Mount::default() });
        }
        mounts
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
