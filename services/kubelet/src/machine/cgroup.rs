//! The limits that the kubelet's own cgroup and its ancestors set, under cgroup v1, v2 or both.

use std::fs;
use std::path::{Path, PathBuf};

use super::mounts::{self, Mount};

/// The tightest limits above this process. `None` is no limit.
#[derive(Debug, Default, PartialEq)]
pub struct Limits {
    pub cpu_millis: Option<i64>,
    pub memory: Option<i64>,
}

/// `root` is `/` outside tests.
pub fn limits(root: &Path) -> Limits {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mounts = mounts::read(root).unwrap_or_default();
    let folders = |controller| folders(root, &memberships, &mounts, controller).into_iter();
    Limits {
        cpu_millis: folders("cpu").filter_map(|folder| cpu_limit(&folder)).min(),
        memory: folders("memory").filter_map(|folder| memory_limit(&folder)).min(),
    }
}

/// This process's cgroup and its visible ancestors, in each hierarchy that may hold the controller.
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
