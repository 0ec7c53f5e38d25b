//! Where containers' cgroups go, and the limits that they get, under cgroup v1 and v2 and with either driver.

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_foreign_proto::cri::{self, LinuxContainerResources, RuntimeConfigRequest, StatusRequest};
use muster_objects::resources::{CPU, MEMORY};

use super::client::{Client, call};
use crate::pod::spec::{self, PodExt};

/// The kernel's default period, and the least quota that it takes, in microseconds.
const CPU_PERIOD: i64 = 100_000;
const MIN_CPU_QUOTA: i64 = 1000;
/// Kubernetes' OOM scores: the kernel kills the highest first.
const GUARANTEED_SCORE: i64 = -997;
const BEST_EFFORT_SCORE: i64 = 1000;

/// Who makes the containers' cgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum CgroupDriver {
    Cgroupfs,
    Systemd,
}

impl fmt::Display for CgroupDriver {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if *self == Self::Systemd { "systemd" } else { "cgroupfs" })
    }
}

impl CgroupDriver {
    /// `root` is `/` outside tests.
    pub fn for_private(chosen: Option<Self>, root: &Path) -> Result<Self> {
        let has_systemd = root.join("run/systemd/system").is_dir();
        ensure!(
            chosen != Some(Self::Systemd) || has_systemd,
            "--cgroup-driver systemd: this machine does not run systemd"
        );
        Ok(chosen.unwrap_or(Self::Cgroupfs))
    }

    /// That of a runtime which is given. containerd before 2.0 does not have the call, and shows its settings instead.
    pub async fn of(client: &Client, chosen: Option<Self>) -> Result<Self> {
        let told = match call(client.runtime().runtime_config(RuntimeConfigRequest {})).await {
            Ok(config) => config.linux.map(|linux| linux.cgroup_driver() == cri::CgroupDriver::Systemd),
            Err(_) => {
                let status = call(client.runtime().status(StatusRequest { verbose: true })).await.unwrap_or_default();
                status.info.get("config").map(|config| config.contains(r#""SystemdCgroup":true"#))
            }
        };
        Self::settle(told.map(|is_systemd| if is_systemd { Self::Systemd } else { Self::Cgroupfs }), chosen)
    }

    fn settle(told: Option<Self>, chosen: Option<Self>) -> Result<Self> {
        let driver = told.or(chosen).unwrap_or(Self::Cgroupfs);
        ensure!(chosen.is_none_or(|chosen| chosen == driver), "--cgroup-driver: the container runtime uses {driver}");
        Ok(driver)
    }

    /// A top-level cgroup, as the driver spells it.
    pub fn parent(self, name: &str) -> String {
        match self {
            Self::Cgroupfs => format!("/{name}"),
            Self::Systemd => format!("{name}.slice"),
        }
    }
}

pub struct Cgroups {
    /// Of all the node's sandboxes and containers.
    pub parent: String,
    is_v2: bool,
    /// The machine's, in bytes.
    memory: i64,
}

impl Cgroups {
    pub fn measure(parent: String) -> Self {
        let system = rustix::system::sysinfo();
        let memory = i128::from(system.totalram) * i128::from(system.mem_unit);
        Self::at(Path::new("/"), parent, memory.try_into().unwrap_or(i64::MAX))
    }

    fn at(root: &Path, parent: String, memory: i64) -> Self {
        Self { parent, is_v2: root.join("sys/fs/cgroup/cgroup.controllers").exists(), memory }
    }

    /// They are in the terms of v1, which the runtime turns into those of v2.
    pub fn resources(&self, pod: &Pod, container: &Container) -> LinuxContainerResources {
        let requested_millis = spec::request(container, CPU).map_or(0, |cpu| cpu.millis());
        let quota =
            spec::limit(container, CPU).map(|cpu| cpu.millis().saturating_mul(CPU_PERIOD / 1000).max(MIN_CPU_QUOTA));
        LinuxContainerResources {
            cpu_period: CPU_PERIOD,
            cpu_quota: quota.unwrap_or(0),
            // 1,024 shares are one CPU, within the kernel's bounds.
            cpu_shares: (requested_millis.saturating_mul(1024) / 1000).clamp(2, 262_144),
            memory_limit_in_bytes: spec::limit(container, MEMORY).map_or(0, |memory| memory.units()),
            oom_score_adj: self.oom_score(pod, container),
            // Only v2 can kill a whole container, instead of leaving it half alive.
            unified: self.is_v2.then(|| ("memory.oom.group".into(), "1".into())).into_iter().collect(),
            ..LinuxContainerResources::default()
        }
    }

    /// When the machine runs out of memory, those that asked for the least go first.
    fn oom_score(&self, pod: &Pod, container: &Container) -> i64 {
        let requested = spec::request(container, MEMORY).map_or(0, |memory| memory.units());
        match pod.qos_class() {
            _ if pod.spec().priority_class_name.as_deref() == Some("system-node-critical") => GUARANTEED_SCORE,
            "Guaranteed" => GUARANTEED_SCORE,
            "Burstable" => (1000 - requested.saturating_mul(1000) / self.memory.max(1))
                .clamp(1000 + GUARANTEED_SCORE, BEST_EFFORT_SCORE - 1),
            _ => BEST_EFFORT_SCORE,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::CgroupDriver::{Cgroupfs, Systemd};
    use super::*;
    use crate::testing::{folder_with, pod_with};

    const V1: &str = "sys/fs/cgroup/memory/memory.limit_in_bytes";
    const V2: &str = "sys/fs/cgroup/cgroup.controllers";

    fn translate(file: &str, amounts: Value) -> LinuxContainerResources {
        let pod = pod_with(json!({"containers": [{"name": "c", "resources": amounts}]}));
        Cgroups::at(folder_with(&[(file, "")]).path(), String::new(), 4 << 30)
            .resources(&pod, &pod.spec().containers[0])
    }

    #[test]
    fn requests_and_limits_become_shares_and_quotas_within_the_kernels_bounds() {
        let limits = |request, limit| {
            let found = translate(V1, json!({"requests": {"cpu": request}, "limits": {"cpu": limit, "memory": "1Mi"}}));
            (found.cpu_shares, found.cpu_quota, found.memory_limit_in_bytes)
        };
        assert_eq!(limits("500m", "2"), (512, 200_000, 1 << 20));
        assert_eq!(limits("1m", "1m"), (2, 1000, 1 << 20));
        assert_eq!(limits("9E", "9E"), (262_144, i64::MAX, 1 << 20));
    }

    #[test]
    fn the_qos_class_orders_oom_kills_which_under_v2_take_a_whole_container() {
        let all = json!({"cpu": "1", "memory": "1Gi"});
        let classes = [
            json!({}),
            json!({"requests": {"cpu": "1"}}),
            json!({"requests": all}),
            json!({"requests": all, "limits": all}),
        ];
        assert_eq!(classes.map(|amounts| translate(V1, amounts).oom_score_adj), [1000, 999, 750, -997]);
        assert!(translate(V1, json!({})).unified.is_empty());
        assert_eq!(translate(V2, json!({})).unified["memory.oom.group"], "1");
    }

    #[test]
    fn the_driver_must_suit_the_machine_and_the_runtime() {
        let (with, without) = (folder_with(&[("run/systemd/system/x", "")]), folder_with(&[]));
        assert_eq!(CgroupDriver::for_private(Some(Systemd), with.path()).unwrap().parent("muster"), "muster.slice");
        assert_eq!(CgroupDriver::for_private(None, with.path()).unwrap().parent("muster"), "/muster");
        assert!(CgroupDriver::for_private(Some(Systemd), without.path()).is_err());
        assert_eq!(CgroupDriver::settle(Some(Systemd), None).unwrap(), Systemd);
        assert_eq!(CgroupDriver::settle(None, Some(Systemd)).unwrap(), Systemd);
        assert!(CgroupDriver::settle(Some(Cgroupfs), Some(Systemd)).unwrap_err().to_string().contains("cgroupfs"));
    }
}
