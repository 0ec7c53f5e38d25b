//! Facts about pods on which several services must agree.

use std::borrow::Borrow;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::Resources;
use crate::network::check_endpoint_address;

/// Starts the name of the volume in which the store gives a pod its account's token.
pub const TOKEN_VOLUME_PREFIX: &str = "kube-api-access-";
/// Marks the mirror of a static pod, and holds the UID under which its node runs that pod.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// On a static pod and its mirror: `file` or `http`.
pub const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

impl Phase {
    /// A finished pod never runs again, takes no room on its node and counts for no controller.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// The address under which a Service may list a pod, or why there is none.
pub fn endpoint_address(phase: Phase, pod_ip: &str) -> Result<Ipv4Addr, &'static str> {
    if phase.is_finished() {
        return Err("it has finished");
    }
    let address: Ipv4Addr = pod_ip.parse().map_err(|_| "it has no IPv4 address yet")?;
    // The store would refuse any other, and with it the rest of the Service's endpoints.
    check_endpoint_address(address.into()).map(|()| address).map_err(|_| "no Service may lead to its address")
}

/// What a container asks for: a slim view of an entry of `containers` or `initContainers`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerDemand {
    resources: Requirements,
    restart_policy: Option<Box<str>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Requirements {
    requests: Resources,
}

/// The room that a pod takes on its node, one `pods` included.
pub fn requests(
    containers: &[ContainerDemand],
    init_containers: &[ContainerDemand],
    overhead: &Resources,
) -> Resources {
    let init = init_containers.iter().map(|it| (&it.resources.requests, it.restart_policy.as_deref()));
    let mut room = peak(containers.iter().map(|it| &it.resources.requests), init);
    room.add(overhead);
    room.pods = 1;
    room
}

/// The most that ever runs at once. Each init container comes with its restart policy.
///
/// Init containers run one at a time, each beside the sidecars before it. Sidecars then stay beside the main containers.
pub(crate) fn peak<'a, R: Borrow<Resources>>(
    containers: impl Iterator<Item = R>,
    init_containers: impl Iterator<Item = (R, Option<&'a str>)>,
) -> Resources {
    let (mut running, mut peak) = (Resources::default(), Resources::default());
    for (amounts, restart_policy) in init_containers {
        running.add(amounts.borrow());
        peak.raise_to(&running);
        if restart_policy != Some("Always") {
            running.subtract(amounts.borrow());
        }
    }
    containers.for_each(|amounts| running.add(amounts.borrow()));
    peak.raise_to(&running);
    peak
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pod_takes_the_most_that_ever_runs_at_once() {
        let main: Vec<_> = from_value(json!([{"resources": {"requests": {"cpu": "1", "memory": "100"}}}, {}])).unwrap();
        let init: Vec<_> = from_value(json!([
            {"restartPolicy": "Always", "resources": {"requests": {"cpu": "100m", "memory": "10"}}},
            {"resources": {"requests": {"cpu": "2", "memory": "5"}}},
        ]))
        .unwrap();
        let total = requests(&main, &init, &Resources::default());
        assert_eq!((total.cpu_millis, total.memory, total.pods), (2100, 110, 1));
    }
}
