//! Adds what device plugins grant to a container's configuration.

use muster_foreign_proto::cri::{CdiDevice, ContainerConfig, Device, Mount};

use crate::runtime::Grant;

/// The pod's own mounts, and the kubelet's annotations, win.
pub fn granted(mut config: ContainerConfig, grant: Grant) -> ContainerConfig {
    for (container_path, (host_path, readonly)) in grant.mounts {
        if config.mounts.iter().all(|own| own.container_path != container_path) {
            config.mounts.push(Mount { container_path, host_path, readonly, ..Mount::default() });
        }
    }
    let devices = grant.devices.into_iter();
    config.devices.extend(devices.map(|(container_path, (host_path, permissions))| Device {
        container_path,
        host_path,
        permissions,
    }));
    config.cdi_devices.extend(grant.cdi_devices.into_iter().map(|name| CdiDevice { name }));
    for (key, value) in grant.annotations {
        config.annotations.entry(key).or_insert(value);
    }
    config
}
