//! The limits that a process's cgroup and its ancestors set, and what is used of them, under cgroup v1, v2 or both.

use std::fs;
use std::path::{Path, PathBuf};

use super::mounts::{self, Mount};
use super::vitals::{Level, entry};

/// The tightest limits above this process. `None` is no limit.
#[derive(Debug, Default, PartialEq)]
pub struct Limits {
    pub cpu_millis: Option<i64>,
    pub memory: Option<i64>,
}

/// `root` is `/` outside tests.
pub fn limits(root: &Path) -> Limits {
    let Cgroups { cpu, memory, .. } = Cgroups::of(root, "self");
    Limits {
        cpu_millis: cpu.iter().filter_map(|folder| cpu_limit(folder)).min(),
        memory: memory.iter().filter_map(|folder| memory_limit(folder)).min(),
    }
}

/// Of this process's memory controller. Zero if there is none.
pub fn cgroup_version() -> u32 {
    Cgroups::of(Path::new("/"), "self").version()
}

/// The folders of a process's cgroup and of its ancestors, the nearest first, for each controller.
pub struct Cgroups {
    cpu: Vec<PathBuf>,
    cpu_time: Vec<PathBuf>,
    memory: Vec<PathBuf>,
    pids: Vec<PathBuf>,
}

impl Cgroups {
    /// `process` is its name under `/proc`.
    pub fn of(root: &Path, process: &str) -> Self {
        let memberships = fs::read_to_string(root.join(format!("proc/{process}/cgroup"))).unwrap_or_default();
        let mounts = mounts::read(root).unwrap_or_default();
        let [cpu, cpu_time, memory, pids] =
            ["cpu", "cpuacct", "memory", "pids"].map(|controller| folders(root, &memberships, &mounts, controller));
        Self { cpu, cpu_time, memory, pids }
    }

    /// Of the memory controller. Zero if there is none.
    pub fn version(&self) -> u32 {
        let has = |file| self.memory.iter().any(|folder| folder.join(file).exists());
        if has("memory.limit_in_bytes") { 1 } else { 2 * u32::from(has("memory.stat")) }
    }

    /// Of each that has a limit below `machine` bytes. File cache counts as available, and a tmpfs does not.
    pub fn memory_below(&self, machine: u64) -> impl Iterator<Item = Level> {
        self.memory.iter().filter_map(move |folder| {
            let limit = memory_limit(folder).map(i64::unsigned_abs).filter(|limit| *limit < machine)?;
            let (charged, caches) = match count(folder, "memory.current") {
                Some(charged) => (charged, &["active_file", "inactive_file", "slab_reclaimable"][..]),
                None => (count(folder, "memory.usage_in_bytes")?, &["total_active_file", "total_inactive_file"][..]),
            };
            let table = fs::read_to_string(folder.join("memory.stat")).ok()?;
            let cache = caches.iter().filter_map(|name| entry(&table, name)).sum();
            Some(Level::after(charged.saturating_sub(cache), limit))
        })
    }

    /// Of each that has a limit.
    pub fn pids(&self) -> impl Iterator<Item = Level> {
        let level = |folder: &PathBuf| {
            count(folder, "pids.max").and_then(|limit| Some(Level::after(count(folder, "pids.current")?, limit)))
        };
        self.pids.iter().filter_map(level)
    }

    /// The processes and threads in the one whose name holds a container's ID.
    pub fn tasks_of(&self, container: &str) -> Option<u64> {
        let is_its =
            |folder: &&PathBuf| folder.file_name().is_some_and(|name| name.to_string_lossy().contains(container));
        self.pids.iter().filter(is_its).find_map(|folder| count(folder, "pids.current"))
    }

    /// The CPU time of the one with the tightest quota, if any has one.
    pub fn limited_cpu_nanoseconds(&self) -> Option<u64> {
        let limited = self.cpu.iter().zip(&self.cpu_time).filter_map(|(cpu, time)| Some((cpu_limit(cpu)?, time)));
        let (_, folder) = limited.min()?;
        count(folder, "cpuacct.usage").or_else(|| {
            Some(entry(&fs::read_to_string(folder.join("cpu.stat")).ok()?, "usage_usec")?.saturating_mul(1000))
        })
    }
}

fn count(folder: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

/// A process's cgroup and its visible ancestors, in each hierarchy that may hold the controller.
fn folders(root: &Path, memberships: &str, mounts: &[Mount], controller: &str) -> Vec<PathBuf> {
    let names_it = |list: &str| list.split(',').any(|each| each == controller);
    let mut found = Vec::new();
    for (controllers, path) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        let holds_it = |mount: &&Mount| match mount.kind.as_str() {
            "cgroup2" => controllers.is_empty(),
            "cgroup" => names_it(controllers) && names_it(&mount.options),
            _ => false,
        };
        for mount in mounts.iter().filter(holds_it) {
            // In a container only a subtree is mounted.
            let Ok(inside) = Path::new(path).strip_prefix(&mount.root) else { continue };
            let top = root.join(mount.point.strip_prefix("/").unwrap_or(&mount.point));
            found.extend(inside.ancestors().map(|ancestor| top.join(ancestor)));
        }
    }
    found
}

fn cpu_limit(folder: &Path) -> Option<i64> {
    let (quota, period) = match fs::read_to_string(folder.join("cpu.max")) {
        Ok(both) => both.split_once(' ').and_then(|(quota, period)| positive(quota).zip(positive(period)))?,
        Err(_) => (number(folder, "cpu.cfs_quota_us")?, number(folder, "cpu.cfs_period_us")?),
    };
    Some((quota.saturating_mul(1000) / period).max(1))
}

fn memory_limit(folder: &Path) -> Option<i64> {
    number(folder, "memory.max").or_else(|| number(folder, "memory.limit_in_bytes"))
}

fn number(folder: &Path, file: &str) -> Option<i64> {
    positive(&fs::read_to_string(folder.join(file)).ok()?)
}

/// "max" and -1 both mean no limit.
fn positive(text: &str) -> Option<i64> {
    text.trim().parse().ok().filter(|number| *number > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn under_v2_the_tightest_ancestor_counts() {
        let root = folder_with(&[
            ("proc/self/cgroup", "0::/a/b\n"),
            ("proc/self/mountinfo", "1 1 0:1 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"),
            ("cg/a/cpu.max", "150000 100000\n"),
            ("cg/a/memory.max", "4096\n"),
            ("cg/a/b/cpu.max", "max 100000\n"),
            ("cg/a/b/memory.max", "8192\n"),
        ]);
        assert_eq!(limits(root.path()), Limits { cpu_millis: Some(1500), memory: Some(4096) });
    }

    #[test]
    fn under_v1_a_container_sees_its_own_cgroup_as_the_mount() {
        let root = folder_with(&[
            ("proc/self/cgroup", "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n1:cpuset:/\n"),
            (
                "proc/self/mountinfo",
                "1 1 0:1 /docker/x /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                 2 1 0:2 /docker/x /cg/memory rw - cgroup cgroup rw,memory\n",
            ),
            ("cg/cpu/cpu.cfs_quota_us", "-1\n"),
            ("cg/cpu/cpu.cfs_period_us", "100000\n"),
            ("cg/memory/memory.limit_in_bytes", "1048576\n"),
        ]);
        assert_eq!(limits(root.path()), Limits { cpu_millis: None, memory: Some(1 << 20) });
    }
}
