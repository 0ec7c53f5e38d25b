//! The volume with its account's token that nearly every pod is given without asking.

use k8s_openapi::api::core::v1::Pod;
use muster_objects::pod::TOKEN_VOLUME_PREFIX;

/// The pod without that volume and its mounts, so that it can start where they cannot be honoured.
pub fn left_out(mut pod: Pod) -> Pod {
    let Some(spec) = &mut pod.spec else { return pod };
    let Some(volumes) = &mut spec.volumes else { return pod };
    for token in volumes.extract_if(.., |it| it.name.starts_with(TOKEN_VOLUME_PREFIX) && it.projected.is_some()) {
        let containers = spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten());
        for mounts in containers.filter_map(|container| container.volume_mounts.as_mut()) {
            mounts.retain(|mount| mount.name != token.name);
        }
    }
    pod
}
