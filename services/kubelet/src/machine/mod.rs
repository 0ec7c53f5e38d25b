//! A node's facts: measured before the first answer, and afterwards served from memory.

pub mod bridge;
pub mod capacity;
pub mod cgroup;
pub mod mounts;
pub mod network;
pub mod system;
pub mod thresholds;
pub mod vitals;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_objects::Resources;
use muster_objects::resources::{EPHEMERAL_STORAGE, MEMORY};
use muster_objects::well_known::OVER_RESERVED_CONDITION;
use muster_proto::v1::{GetNodeInfoResponse, NodeAddress, NodeCondition, SystemInfo};
use tokio::time::Instant;

use self::capacity::{Amounts, Reservation};
use self::thresholds::{Pressure, Thresholds};
use self::vitals::Vitals;
use crate::support::{digest, lock};

/// A disk can be resized and a cgroup's limits changed. Nothing announces either, and neither is urgent.
const CAPACITY_LIFETIME: Duration = Duration::from_secs(30);

/// Where a node's capacity comes from.
pub enum Gauge {
    Machine { vitals: Arc<Vitals>, max_pods: u32 },
    Fixed(Amounts),
}

impl Gauge {
    fn read(&self) -> Amounts {
        match self {
            Self::Machine { vitals, max_pods } => capacity::measure(Path::new("/"), &vitals.data_dir, *max_pods),
            Self::Fixed(amounts) => amounts.clone(),
        }
    }
}

pub struct Machine {
    pub name: String,
    pub address: IpAddr,
    gauge: Gauge,
    reservations: Vec<Reservation>,
    /// The hard ones, for eviction.
    thresholds: Thresholds,
    known: Mutex<Known>,
}

struct Known {
    system: SystemInfo,
    capacity: Amounts,
    measured: Instant,
    pressures: BTreeSet<Pressure>,
    /// By resource: how many there are, and how many of them are healthy.
    devices: BTreeMap<String, (usize, usize)>,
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
        let (pressures, devices, thresholds) = Default::default();
        let known = Known { system, capacity: gauge.read(), measured: Instant::now(), pressures, devices, digest: 0 };
        Self { name: name.into(), address, gauge, reservations, thresholds, known: known.into() }
    }

    pub fn evicting_at(self, thresholds: Thresholds) -> Self {
        Self { thresholds, ..self }
    }

    /// Unset on a simulated node.
    pub fn vitals(&self) -> Option<&Arc<Vitals>> {
        if let Gauge::Machine { vitals, .. } = &self.gauge { Some(vitals) } else { None }
    }

    pub fn info(&self) -> GetNodeInfoResponse {
        let mut known = lock(&self.known);
        let address = |kind: &str, address| NodeAddress { r#type: kind.into(), address };
        let allocatable = self.left_for_pods(&known.capacity);
        let pressures = Pressure::ALL.map(|pressure| pressure.condition(known.pressures.contains(&pressure)));
        let mut info = GetNodeInfoResponse {
            name: self.name.clone(),
            capacity: known.capacity.as_quantities(),
            allocatable: allocatable.as_quantities(),
            addresses: vec![address("InternalIP", self.address.to_string()), address("Hostname", self.name.clone())],
            system_info: Some(known.system.clone()),
            info_digest: 0,
            conditions: pressures.into_iter().chain(over_reserved(&known.capacity, &allocatable)).collect(),
        };
        for (resource, (all, healthy)) in &known.devices {
            info.capacity.insert(resource.clone(), all.to_string());
            info.allocatable.insert(resource.clone(), healthy.to_string());
        }
        known.digest = digest(&prost::Message::encode_to_vec(&info));
        info.info_digest = known.digest;
        info
    }

    pub fn digest(&self) -> u64 {
        let known = lock(&self.known).digest;
        if known == 0 { self.info().info_digest } else { known }
    }

    pub fn allocatable(&self) -> Resources {
        self.left_for_pods(&lock(&self.known).capacity).as_resources()
    }

    /// In thousandths for CPU.
    pub fn capacity_of(&self, resource: &str) -> u64 {
        lock(&self.known).capacity.get(resource)
    }

    /// Unset if none is reserved. So it is if none is allocatable, which no eviction would mend.
    pub fn unreserved_memory(&self) -> Option<u64> {
        let capacity = &lock(&self.known).capacity;
        let left = self.less_reservations(capacity).get(MEMORY);
        (left < capacity.get(MEMORY) && self.left_for_pods(capacity).get(MEMORY) > 0).then_some(left)
    }

    /// Takes a reading that was made anyway, so that a resize shows at once.
    pub fn set_disk_size(&self, bytes: u64) {
        let mut known = lock(&self.known);
        if known.capacity.get(EPHEMERAL_STORAGE) != bytes {
            known.capacity.update(Amounts::of([(EPHEMERAL_STORAGE, bytes.try_into().ok())]));
            known.digest = 0;
        }
    }

    pub fn set_pressures(&self, pressures: BTreeSet<Pressure>) {
        let mut known = lock(&self.known);
        (known.pressures, known.digest) = (pressures, 0);
    }

    pub fn set_devices(&self, devices: BTreeMap<String, (usize, usize)>) {
        let mut known = lock(&self.known);
        (known.devices, known.digest) = (devices, 0);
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

    fn left_for_pods(&self, capacity: &Amounts) -> Amounts {
        self.less_reservations(capacity).less(&capacity.margins(&self.thresholds))
    }
}

fn over_reserved(capacity: &Amounts, allocatable: &Amounts) -> Option<NodeCondition> {
    let capacity = capacity.as_quantities();
    let exhausted = allocatable.exhausted().into_iter();
    let exhausted: Vec<_> = exhausted.filter_map(|name| Some(format!("{name} ({})", capacity.get(name)?))).collect();
    (!exhausted.is_empty()).then(|| NodeCondition {
        r#type: OVER_RESERVED_CONDITION.into(),
        holds: true,
        reason: "NothingAllocatable".into(),
        message: format!(
            "--system-reserved, --kube-reserved and --eviction-hard leave nothing for pods of the node's {}",
            exhausted.join(", ")
        ),
    })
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
    fn thresholds_are_kept_from_pods_too_and_too_large_a_reservation_is_a_condition() {
        let reserving = |reserved: &str| {
            let gauge = Gauge::Fixed(Amounts::of([("memory", Some(4 << 30)), ("ephemeral-storage", Some(1 << 40))]));
            let machine =
                Machine::measure("a", [127, 0, 0, 1].into(), system::basics(), gauge, vec![reserved.parse().unwrap()]);
            machine.evicting_at(thresholds::defaults()).info()
        };
        let sane = reserving("memory=1Gi");
        assert_eq!([&sane.allocatable["memory"], &sane.allocatable["ephemeral-storage"]], ["2972Mi", "1023Gi"]);
        assert!(sane.conditions.iter().all(|condition| !condition.holds));
        let greedy = reserving("memory=5Gi");
        assert_eq!(greedy.allocatable["memory"], "0");
        assert!(greedy.conditions.iter().any(|it| it.holds && it.message.ends_with("the node's memory (4Gi)")));
    }

    #[test]
    fn the_digest_survives_a_restart_and_follows_a_change() {
        let changed = machine();
        assert_eq!(changed.digest(), machine().info().info_digest);
        changed.set_runtime_version("containerd://2");
        assert_ne!(changed.digest(), machine().digest());
    }
}
