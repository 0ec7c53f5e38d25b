//! Readings of a pod's object that hide its optional fields.

use std::sync::LazyLock;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, EphemeralContainer, Pod, PodSpec, PodStatus};
use muster_objects::Quantity;
use muster_objects::resources::{CPU, MEMORY};

/// Even a forced deletion gives SIGTERM this long before SIGKILL, as Kubernetes does.
pub const MIN_GRACE: Duration = Duration::from_secs(2);
const DEFAULT_GRACE_SECONDS: i64 = 30;
/// Ten years: longer than anyone waits, and short enough for any timer.
const MAX_GRACE_SECONDS: i64 = 10 * 365 * 86_400;
const MAX_HOSTNAME_BYTES: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Init,
    /// An init container that keeps running beside the main ones.
    Sidecar,
    Main,
    /// Added to a pod that exists, for debugging. It runs once, and decides nothing.
    Ephemeral,
}

/// Reads a pod. Its ephemeral containers are repeated at the end of `containers`, as what they are but for one field.
pub fn parse(json: &[u8]) -> serde_json::Result<Pod> {
    let mut pod: Pod = serde_json::from_slice(json)?;
    if let Some(spec) = &mut pod.spec {
        for ephemeral in spec.ephemeral_containers.iter().flatten() {
            spec.containers.push(serde_json::from_value(serde_json::to_value(ephemeral)?)?);
        }
    }
    Ok(pod)
}

pub trait PodExt {
    fn spec(&self) -> &PodSpec;
    fn stored_status(&self) -> &PodStatus;
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;

    /// In the order in which they start.
    fn containers(&self) -> impl Iterator<Item = (Role, &Container)> {
        let role = |each: &Container| {
            if each.restart_policy.as_deref() == Some("Always") { Role::Sidecar } else { Role::Init }
        };
        let init = self.spec().init_containers.iter().flatten().map(move |each| (role(each), each));
        let role = |each: &Container| if self.ephemeral(&each.name).is_some() { Role::Ephemeral } else { Role::Main };
        init.chain(self.spec().containers.iter().map(move |each| (role(each), each)))
    }

    fn ephemeral(&self, name: &str) -> Option<&EphemeralContainer> {
        self.spec().ephemeral_containers.iter().flatten().find(|each| each.name == name)
    }

    fn on_host_network(&self) -> bool {
        self.spec().host_network == Some(true)
    }

    fn fs_group(&self) -> Option<u32> {
        self.spec().security_context.as_ref()?.fs_group?.try_into().ok()
    }

    fn hostname(&self) -> &str {
        let name = self.spec().hostname.as_deref().filter(|name| !name.is_empty()).unwrap_or(self.name());
        name[..name.floor_char_boundary(MAX_HOSTNAME_BYTES)].trim_end_matches(['-', '.'])
    }

    fn qos_class(&self) -> &'static str {
        let each_resource = self
            .containers()
            .filter(|(role, _)| *role != Role::Ephemeral)
            .flat_map(|(_, each)| [CPU, MEMORY].map(|name| (request(each, name), limit(each, name))));
        let amounts: Vec<_> = each_resource.collect();
        if amounts.iter().all(|(request, limit)| request.is_none() && limit.is_none()) {
            "BestEffort"
        } else if amounts.iter().all(|(request, limit)| limit.is_some() && request == limit) {
            "Guaranteed"
        } else {
            "Burstable"
        }
    }
}

impl PodExt for Pod {
    fn spec(&self) -> &PodSpec {
        static EMPTY: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
        self.spec.as_ref().unwrap_or(&EMPTY)
    }

    fn stored_status(&self) -> &PodStatus {
        static EMPTY: LazyLock<PodStatus> = LazyLock::new(PodStatus::default);
        self.status.as_ref().unwrap_or(&EMPTY)
    }

    fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }
}

/// How long a container gets between SIGTERM and SIGKILL.
pub fn grace(pod: &Pod) -> Duration {
    grace_of(grace_seconds(pod))
}

pub fn grace_seconds(pod: &Pod) -> Option<i64> {
    pod.metadata.deletion_grace_period_seconds.or(pod.spec().termination_grace_period_seconds)
}

pub fn grace_of(seconds: Option<i64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(DEFAULT_GRACE_SECONDS).clamp(0, MAX_GRACE_SECONDS).unsigned_abs())
        .max(MIN_GRACE)
}

/// Those of containers of every role.
pub fn container_statuses(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    let lists = [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses];
    lists.into_iter().flatten().flatten()
}

pub fn image_of(container: &Container) -> &str {
    container.image.as_deref().unwrap_or_default()
}

/// Unset if it is absent or zero.
pub fn request(container: &Container, resource: &str) -> Option<Quantity> {
    positive(&container.resources.as_ref()?.requests.as_ref()?.get(resource)?.0)
}

/// Unset if it is absent or zero.
pub fn limit(container: &Container, resource: &str) -> Option<Quantity> {
    positive(&container.resources.as_ref()?.limits.as_ref()?.get(resource)?.0)
}

pub fn positive(quantity: &str) -> Option<Quantity> {
    quantity.parse().ok().filter(|amount: &Quantity| amount.millis() > 0)
}
