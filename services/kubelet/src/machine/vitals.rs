//! How much of the machine's memory, disks and process numbers is left. Its calls block.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use muster_proto::v1::{FileSystemStats, GetMachineSpecResponse};

use super::cgroup::Cgroups;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Level {
    pub capacity: u64,
    pub available: u64,
}

impl Level {
    pub fn after(used: u64, capacity: u64) -> Self {
        Self { capacity, available: capacity.saturating_sub(used) }
    }

    pub fn used(self) -> u64 {
        self.capacity.saturating_sub(self.available)
    }

    /// What holds under both limits.
    pub fn within(self, other: Self) -> Self {
        Self { capacity: self.capacity.min(other.capacity), available: self.available.min(other.available) }
    }
}

pub struct Vitals {
    /// `/` outside tests.
    root: PathBuf,
    pub data_dir: PathBuf,
    cgroups: Cgroups,
}

/// The number after a name at the start of a line, as the kernel's tables have it.
pub fn entry(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|first| *first == name).and_then(|_| words.next()?.parse().ok())
    })
}

pub fn nanoseconds_of(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000_000 / rustix::param::clock_ticks_per_second().max(1))
}

impl Vitals {
    pub fn new(root: &Path, data_dir: &Path) -> Self {
        Self { root: root.into(), data_dir: data_dir.into(), cgroups: Cgroups::of(root, "self") }
    }

    /// Cache that the kernel can drop counts as available.
    pub fn memory(&self) -> Option<Level> {
        let table = self.proc("meminfo");
        let bytes = |name| Some(entry(&table, name)?.saturating_mul(1024));
        let machine = Level { capacity: bytes("MemTotal:")?, available: bytes("MemAvailable:")? };
        Some(self.cgroups.memory_below(machine.capacity).fold(machine, Level::within))
    }

    /// Each thread takes a number.
    pub fn pids(&self) -> Option<Level> {
        let limits = ["sys/kernel/pid_max", "sys/kernel/threads-max"];
        let capacity = limits.into_iter().filter_map(|file| self.proc(file).trim().parse().ok()).min()?;
        let tasks = self.proc("loadavg").split_whitespace().nth(3)?.split_once('/')?.1.parse().ok()?;
        Some(self.cgroups.pids().fold(Level::after(tasks, capacity), Level::within))
    }

    /// The time that the node's CPUs have been busy.
    pub fn cpu_nanoseconds(&self) -> Option<u64> {
        self.cgroups.limited_cpu_nanoseconds().or_else(|| {
            let (table, own) = (self.proc("stat"), rustix::thread::sched_getaffinity(None).ok()?);
            let busy = |line: &str| {
                let (number, times) = line.strip_prefix("cpu")?.split_once(' ')?;
                number
                    .parse()
                    .ok()
                    .filter(|number| *number < rustix::thread::CpuSet::MAX_CPU && own.is_set(*number))?;
                // User, nice, system, and the two kinds of interrupt.
                let times = times.split_whitespace().enumerate().filter(|(column, _)| matches!(column, 0..=2 | 5 | 6));
                Some(times.filter_map(|(_, ticks)| ticks.parse::<u64>().ok()).sum::<u64>())
            };
            table.lines().filter_map(busy).reduce(u64::saturating_add).map(nanoseconds_of)
        })
    }

    /// That of the data directory, and then that of the images if it is another.
    pub fn file_systems(&self, images: Option<&Path>) -> Vec<FileSystemStats> {
        let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
        let images = images.filter(|images| device(images) != device(&self.data_dir));
        [self.data_dir.as_path()].into_iter().chain(images).map_while(file_system).collect()
    }

    pub fn hardware(&self) -> GetMachineSpecResponse {
        let (cpus, memory) = (self.proc("cpuinfo"), self.proc("meminfo"));
        let values =
            |name| cpus.lines().filter_map(|line| line.split_once(':')).filter(move |(key, _)| key.trim() == name);
        let bytes = |name| entry(&memory, name).unwrap_or(0).saturating_mul(1024);
        GetMachineSpecResponse {
            cpus: values("processor").count().try_into().unwrap_or(u32::MAX),
            cpu_model: values("model name").next().map(|(_, model)| model.trim().into()).unwrap_or_default(),
            memory_bytes: bytes("MemTotal:"),
            swap_bytes: bytes("SwapTotal:"),
            cgroup_version: self.cgroups.version(),
            ..GetMachineSpecResponse::default()
        }
    }

    fn proc(&self, file: &str) -> String {
        fs::read_to_string(self.root.join("proc").join(file)).unwrap_or_default()
    }
}

fn file_system(path: &Path) -> Option<FileSystemStats> {
    let found = rustix::fs::statvfs(path).ok()?;
    Some(FileSystemStats {
        path: path.display().to_string(),
        capacity_bytes: found.f_blocks.saturating_mul(found.f_frsize),
        available_bytes: found.f_bavail.saturating_mul(found.f_frsize),
        inodes: found.f_files,
        inodes_free: found.f_favail,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    const MACHINE: [(&str, &str); 5] = [
        ("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 900 kB\nSwapTotal: 2 kB\n"),
        ("proc/loadavg", "0.1 0.2 0.3 2/300 999\n"),
        ("proc/sys/kernel/pid_max", "1000\n"),
        ("proc/sys/kernel/threads-max", "2000\n"),
        ("proc/cpuinfo", "processor\t: 0\nmodel name\t: Abacus\n\nprocessor\t: 1\nmodel name\t: Abacus\n"),
    ];

    fn read(cgroups: &[(&str, &str)]) -> (Level, Level, Option<u64>, u32) {
        let root = folder_with(&[&MACHINE[..], cgroups].concat());
        let vitals = Vitals::new(root.path(), root.path());
        let hardware = vitals.hardware();
        assert_eq!((hardware.cpus, &*hardware.cpu_model, hardware.swap_bytes), (2, "Abacus", 2048));
        (vitals.memory().unwrap(), vitals.pids().unwrap(), vitals.cpu_nanoseconds(), hardware.cgroup_version)
    }

    #[test]
    fn a_machine_whose_memory_is_full_of_cache_has_it_available() {
        assert_eq!(read(&[]), (Level::after(102_400, 1_024_000), Level::after(300, 1000), None, 0));
    }

    #[test]
    fn under_v2_a_full_cgroup_has_its_cache_available_but_not_its_tmpfs() {
        let found = read(&[
            ("proc/self/cgroup", "0::/node/init\n"),
            ("proc/self/mountinfo", "1 1 0:1 / /cg rw - cgroup2 cgroup2 rw\n"),
            ("cg/node/memory.max", "10000\n"),
            ("cg/node/memory.current", "10000\n"),
            (
                "cg/node/memory.stat",
                "file 8000\nshmem 1000\ninactive_file 3000\nactive_file 4000\nslab_reclaimable 500\n",
            ),
            ("cg/node/pids.max", "50\n"),
            ("cg/node/pids.current", "45\n"),
            ("cg/node/cpu.max", "50000 100000\n"),
            ("cg/node/cpu.stat", "usage_usec 7\n"),
            ("cg/node/init/memory.max", "max\n"),
            ("cg/node/init/pids.max", "max\n"),
        ]);
        assert_eq!(found, (Level::after(2500, 10_000), Level::after(45, 50), Some(7000), 2));
    }

    #[test]
    fn under_v1_the_cache_of_child_cgroups_counts_too() {
        let found = read(&[
            ("proc/self/cgroup", "4:memory:/node\n3:cpuacct:/node\n2:cpu:/node\n"),
            (
                "proc/self/mountinfo",
                "1 1 0:1 / /m rw - cgroup cgroup rw,memory\n\
                 2 1 0:2 / /a rw - cgroup cgroup rw,cpuacct\n\
                 3 1 0:3 / /c rw - cgroup cgroup rw,cpu\n",
            ),
            ("m/memory.limit_in_bytes", "9223372036854771712\n"),
            ("m/node/memory.limit_in_bytes", "10000\n"),
            ("m/node/memory.usage_in_bytes", "9000\n"),
            (
                "m/node/memory.stat",
                "inactive_file 1\nactive_file 1\ntotal_inactive_file 3000\ntotal_active_file 4000\n",
            ),
            ("c/node/cpu.cfs_quota_us", "50000\n"),
            ("c/node/cpu.cfs_period_us", "100000\n"),
            ("a/node/cpuacct.usage", "7\n"),
        ]);
        assert_eq!(found, (Level::after(2000, 10_000), Level::after(300, 1000), Some(7), 1));
    }
}
