//! What a node has, and what reservations leave of it for pods.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::str::FromStr;

use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, MEMORY, PODS};
use muster_objects::{Quantity, Resources};

use super::cgroup;
use super::thresholds::{Signal, Thresholds};

/// As in Kubernetes.
pub const DEFAULT_MAX_PODS: u32 = 110;
/// What every node must report.
const REQUIRED: [&str; 4] = [CPU, MEMORY, PODS, EPHEMERAL_STORAGE];

/// Thousandths for CPU, and whole units for the rest. One that is not known is absent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Amounts(BTreeMap<&'static str, i64>);

impl Amounts {
    /// Keeps those that are above zero.
    pub fn of(amounts: impl IntoIterator<Item = (&'static str, Option<i64>)>) -> Self {
        Self(
            amounts
                .into_iter()
                .filter_map(|(name, amount)| Some((name, amount.filter(|amount| *amount > 0)?)))
                .collect(),
        )
    }

    pub fn missing(&self) -> Vec<&'static str> {
        REQUIRED.into_iter().filter(|name| !self.0.contains_key(name)).collect()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).map_or(0, |amount| amount.unsigned_abs())
    }

    /// What hard eviction thresholds keep from the pods of a node with this capacity.
    pub fn margins(&self, thresholds: &Thresholds) -> Reservation {
        let margins = [(MEMORY, Signal::Memory), (EPHEMERAL_STORAGE, Signal::NodeBytes)].into_iter().filter_map(
            |(name, signal)| {
                // In whole kibibytes, so that what is left still reads as a size.
                Some((name, (thresholds.get(&signal)?.of(self.get(name)) & !1023).try_into().unwrap_or(i64::MAX)))
            },
        );
        Reservation(margins.collect())
    }

    pub fn exhausted(&self) -> Vec<&'static str> {
        self.0.iter().filter(|(_, amount)| **amount == 0).map(|(name, _)| *name).collect()
    }

    /// Takes a newer measurement, but never forgets an amount because one reading failed.
    pub fn update(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }

    /// What is left after a reservation, and zero where that is more than there is.
    pub fn less(&self, reserved: &Reservation) -> Self {
        let left = |name, amount: i64| amount.saturating_sub(reserved.0.get(name).copied().unwrap_or(0)).max(0);
        Self(self.0.iter().map(|(name, amount)| (*name, left(name, *amount))).collect())
    }

    pub fn as_quantities(&self) -> BTreeMap<String, String> {
        let quantity = |name, amount| match name {
            CPU => Quantity::from_millis(amount),
            PODS => Quantity::from_units(amount),
            _ => Quantity::from_bytes(amount),
        };
        self.0.iter().map(|(name, amount)| (name.to_string(), quantity(*name, *amount).to_string())).collect()
    }

    pub fn as_resources(&self) -> Resources {
        let mut resources = Resources::default();
        self.0.iter().for_each(|(name, amount)| resources.set(name, (*amount).into()));
        resources
    }
}

/// Amounts kept from pods, as in `cpu=500m,memory=1Gi`.
#[derive(Clone, Debug, Default)]
pub struct Reservation(BTreeMap<&'static str, i64>);

impl FromStr for Reservation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut amounts = BTreeMap::new();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (name, amount) = pair.split_once('=').ok_or_else(|| format!("{pair:?} must be RESOURCE=QUANTITY"))?;
            let known = [CPU, MEMORY, EPHEMERAL_STORAGE].into_iter().find(|known| *known == name);
            let name = known.ok_or_else(|| format!("{name:?} must be cpu, memory or ephemeral-storage"))?;
            let amount: Quantity = amount.parse().map_err(|error| format!("{name} {error}"))?;
            if amount.is_negative() {
                return Err(format!("{name} must not be negative"));
            }
            if amounts.insert(name, if name == CPU { amount.millis() } else { amount.units() }).is_some() {
                return Err(format!("{name} is given twice"));
            }
        }
        Ok(Self(amounts))
    }
}

/// What a kubelet with default flags would report here, as quantities.
pub fn default_capacity(data_dir: &Path) -> BTreeMap<String, String> {
    measure(Path::new("/"), data_dir, DEFAULT_MAX_PODS).as_quantities()
}

/// The lesser of the machine's and this process's cgroup's. `root` is `/` outside tests.
pub fn measure(root: &Path, data_dir: &Path, max_pods: u32) -> Amounts {
    let limits = cgroup::limits(root);
    let lesser = |machine: Option<i64>, limit: Option<i64>| machine.map(|amount| amount.min(limit.unwrap_or(amount)));
    // The affinity mask already leaves out what a cpuset forbids.
    let cpu_millis = rustix::thread::sched_getaffinity(None).ok().map(|cpus| i64::from(cpus.count()) * 1000);
    let disk = rustix::fs::statvfs(data_dir).ok();
    Amounts::of([
        (CPU, lesser(cpu_millis, limits.cpu_millis)),
        (MEMORY, lesser(total_memory(root), limits.memory)),
        (PODS, Some(max_pods.into())),
        (EPHEMERAL_STORAGE, disk.and_then(|disk| disk.f_blocks.checked_mul(disk.f_frsize)?.try_into().ok())),
    ])
}

fn total_memory(root: &Path) -> Option<i64> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.split_whitespace().next()?;
    kibibytes.parse::<i64>().ok()?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn a_cgroup_lowers_capacity_but_never_raises_it() {
        let root = folder_with(&[
            ("proc/meminfo", "MemTotal:    2048 kB\n"),
            ("proc/self/cgroup", "0::/\n"),
            ("proc/self/mountinfo", "1 1 0:1 / /cg rw - cgroup2 cgroup2 rw\n"),
            ("cg/cpu.max", "25000 100000\n"),
            ("cg/memory.max", "999999999\n"),
        ]);
        let capacity = measure(root.path(), root.path(), 7).as_quantities();
        assert_eq!([&capacity[CPU], &capacity[MEMORY], &capacity[PODS]], ["250m", "2Mi", "7"]);
    }

    #[test]
    fn what_cannot_be_measured_is_absent_and_not_zero() {
        let root = folder_with(&[("proc/meminfo", "MemTotal: 0 kB\n")]);
        assert_eq!(measure(root.path(), &root.path().join("absent"), 7).missing(), [MEMORY, EPHEMERAL_STORAGE]);
    }

    #[test]
    fn a_reservation_above_capacity_leaves_zero() {
        let capacity = Amounts::of([(CPU, Some(2000)), (MEMORY, Some(1 << 30))]);
        let left = capacity.less(&"cpu=500m, memory=2Gi".parse().unwrap()).as_quantities();
        assert_eq!([&left[CPU], &left[MEMORY]], ["1500m", "0"]);
    }

    #[test]
    fn a_bad_reservation_names_its_fault() {
        let faults = [
            ("cpu", "RESOURCE=QUANTITY"),
            ("gpu=1", "gpu"),
            ("cpu=-1", "negative"),
            ("cpu=x", "quantity"),
            ("cpu=1,cpu=2", "twice"),
        ];
        for (text, fault) in faults {
            assert!(text.parse::<Reservation>().unwrap_err().contains(fault), "{text}");
        }
    }
}
