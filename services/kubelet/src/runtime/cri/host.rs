//! What this machine needs to run a containerd of the kubelet's own.

use std::path::{Path, PathBuf};

use rustix::thread::{CapabilitySet, capabilities};

const PROGRAMS: [&str; 4] = ["containerd", "ctr", "containerd-shim-runc-v2", "runc"];
/// Searched after `PATH`, from which a user's shell or `sudo` may leave them out.
const SYSTEM_FOLDERS: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Where the plugins' own releases, Debian and Fedora put them.
const CNI_FOLDERS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];
const CNI_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];

/// Says why real containers cannot run on this machine.
pub fn check_cri() -> Result<(), String> {
    check_privileges()
        .and_then(|()| check_cgroups())
        .and_then(|()| check_programs())
        .and_then(|()| cni_folder().map(drop))
}

pub fn check_privileges() -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("containers need root".into());
    }
    let held =
        capabilities(None).map_err(|error| format!("cannot read this process's capabilities: {error}"))?.effective;
    for (capability, name) in [(CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN"), (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN")]
    {
        if !held.contains(capability) {
            return Err(format!("containers need {name}, which this process lacks"));
        }
    }
    if rustix::fs::access("/proc/sys/net", rustix::fs::Access::EXISTS).is_err() || is_read_only("/proc/sys/net") {
        return Err("the pod network needs a writable /proc/sys".into());
    }
    Ok(())
}

pub fn check_cgroups() -> Result<(), String> {
    // Under cgroup v1 the top folder is often read-only while the hierarchies in it are not.
    if is_read_only("/sys/fs/cgroup/devices") && is_read_only("/sys/fs/cgroup") {
        return Err("containers need a writable /sys/fs/cgroup".into());
    }
    Ok(())
}

pub fn check_programs() -> Result<(), String> {
    PROGRAMS.into_iter().try_for_each(|name| program(name).map(drop))
}

fn is_read_only(path: &str) -> bool {
    rustix::fs::statvfs(path).ok().is_none_or(|found| found.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

pub fn search_path() -> Vec<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&own).filter(|folder| folder.is_absolute()).chain(SYSTEM_FOLDERS.map(PathBuf::from)).collect()
}

pub fn program(name: &str) -> Result<PathBuf, String> {
    let found = search_path().into_iter().map(|folder| folder.join(name)).find(|file| file.is_file());
    found.ok_or_else(|| format!("{name} is not installed"))
}

pub fn cni_folder() -> Result<&'static str, String> {
    let is_complete = |folder: &&str| CNI_PLUGINS.iter().all(|plugin| Path::new(folder).join(plugin).is_file());
    let missing =
        || format!("the CNI plugins ({}) are not in any of {}", CNI_PLUGINS.join(", "), CNI_FOLDERS.join(", "));
    CNI_FOLDERS.into_iter().find(is_complete).ok_or_else(missing)
}
