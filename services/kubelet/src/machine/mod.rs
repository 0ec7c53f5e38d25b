//! A node's facts: measured before the first answer, and afterwards served from memory.

pub mod bridge;
pub mod capacity;
mod cgroup;
pub mod mounts;
pub mod network;
pub mod system;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_objects::Resources;
use muster_proto::v1::{GetNodeInfoResponse, NodeAddress, SystemInfo};
use tokio::time::Instant;

use self::capacity::{Amounts, Reservation};
use crate::support::{digest, lock};

/// A disk can be resized and a cgroup's limits changed. Nothing announces either, and neither is urgent.
const CAPACITY_LIFETIME: Duration = Duration::from_secs(30);

/// Where a node's capacity comes from.
pub enum Gauge {
    Machine { data_dir: PathBuf, max_pods: u32 },
    Fixed(Amounts),
}

impl Gauge {
    fn read(&self) -> Amounts {
        match self {
            Self::Machine { data_dir, max_pods } => capacity::measure(Path::new("/"), data_dir, *max_pods),
            Self::Fixed(amounts) => amounts.clone(),
        }
    }
}

pub struct Machine {
    pub name: String,
    pub address: IpAddr,
    gauge: Gauge,
    reservations: Vec<Reservation>,
    known: Mutex<Known>,
}

struct Known {
    system: SystemInfo,
    capacity: Amounts,
    measured: Instant,
    /// Zero until it is worked out for the present facts.
    digest: u64,
}

impl Machine {
    pub fn measure(
        name: &str,
        address: IpAddr,
        system: SystemInfo,
        gauge: Gauge,
        reservations: Vec<Reservation>,
    ) -> Self {
        let known = Known { system, capacity: gauge.read(), measured: Instant::now(), digest: 0 };
        Self { name: name.into(), address, gauge, reservations, known: known.into() }
    }

    pub fn info(&self) -> GetNodeInfoResponse {
        let mut known = lock(&self.known);
        let address = |kind: &str, address| NodeAddress { r#type: kind.into(), address };
        let mut info = GetNodeInfoResponse {
            name: self.name.clone(),
            capacity: known.capacity.as_quantities(),
            allocatable: self.less_reservations(&known.capacity).as_quantities(),
            addresses: vec![address("InternalIP", self.address.to_string()), address("Hostname", self.name.clone())],
            system_info: Some(known.system.clone()),
            info_digest: 0,
            conditions: Vec::new(),
        };
        known.digest = digest(&prost::Message::encode_to_vec(&info));
        info.info_digest = known.digest;
        info
    }

    pub fn digest(&self) -> u64 {
        let known = lock(&self.known).digest;
        if known == 0 { self.info().info_digest } else { known }
    }

    pub fn allocatable(&self) -> Resources {
        self.less_reservations(&lock(&self.known).capacity).as_resources()
    }

    pub fn problem(&self) -> Option<String> {
        let missing = lock(&self.known).capacity.missing();
        (!missing.is_empty()).then(|| format!("Missing node capacity for resources: {}", missing.join(", ")))
    }

    /// The labels that say what the node is.
    pub fn labels(&self) -> BTreeMap<String, String> {
        // A node's name may be longer than a label's value.
        let hostname = self.name[..self.name.floor_char_boundary(63)].trim_end_matches(['-', '.']);
        let labels = [
            ("kubernetes.io/hostname", hostname),
            ("kubernetes.io/os", "linux"),
            ("kubernetes.io/arch", system::architecture()),
            ("beta.kubernetes.io/os", "linux"),
            ("beta.kubernetes.io/arch", system::architecture()),
        ];
        labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }

    pub fn set_runtime_version(&self, version: &str) {
        let mut known = lock(&self.known);
        if known.system.container_runtime_version != version {
            (known.system.container_runtime_version, known.digest) = (version.into(), 0);
        }
    }

    /// Measures capacity again in the background if the last reading is old, so that a hung disk delays no answer.
    pub fn refresh(self: &Arc<Self>) {
        let mut known = lock(&self.known);
        if matches!(self.gauge, Gauge::Machine { .. }) && known.measured.elapsed() >= CAPACITY_LIFETIME {
            known.measured = Instant::now();
            let machine = self.clone();
            tokio::task::spawn_blocking(move || {
                let reading = machine.gauge.read();
                let mut known = lock(&machine.known);
                known.capacity.update(reading);
                known.digest = 0;
            });
        }
    }

    fn less_reservations(&self, capacity: &Amounts) -> Amounts {
        self.reservations.iter().fold(capacity.clone(), |left, reserved| left.less(reserved))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine() -> Machine {
        let gauge = Gauge::Fixed(Amounts::of([("cpu", Some(4000)), ("pods", Some(3))]));
        let reservations = vec!["cpu=1".parse().unwrap(), "cpu=500m".parse().unwrap()];
        Machine::measure("a", [127, 0, 0, 1].into(), system::basics(), gauge, reservations)
    }

    #[test]
    fn reservations_add_up_and_missing_capacity_is_a_problem() {
        assert_eq!(machine().info().allocatable["cpu"], "2500m");
        assert_eq!(machine().problem().unwrap(), "Missing node capacity for resources: memory, ephemeral-storage");
    }

    #[test]
    fn the_digest_survives_a_restart_and_follows_a_change() {
        let changed = machine();
        assert_eq!(changed.digest(), machine().info().info_digest);
        changed.set_runtime_version("containerd://2");
        assert_ne!(changed.digest(), machine().digest());
    }
}
