//! What pods in containers need: rights, programs, and features of the kernel.

use std::path::Path;

use muster_kubelet::host;
use muster_proxy::{check_device, check_nftables};

use super::Check;
use super::disk::nearest_folder;

/// Each kind of device, whose module has the same name, and what it is for.
const DEVICES: [(&str, &str); 3] = [("bridge", "pods"), ("veth", "pods"), ("vxlan", "pods on nodes in other subnets")];

pub fn check(data_dir: &Path) -> Vec<Check> {
    let privileges = host::check_privileges();
    let as_root = "Run as root. In a container, add CAP_SYS_ADMIN and CAP_NET_ADMIN, and make /proc/sys writable.";
    let install = |packages| format!("On Debian or Ubuntu: apt-get install {packages}");
    let mut checks = vec![
        Check::of(
            "privileges",
            privileges.as_ref().map(|()| "root, with the capabilities that containers need"),
            as_root,
        ),
        cgroups(),
        Check::of(
            "containerd",
            host::check_programs().map(|()| "installed, with ctr and runc"),
            install("containerd runc"),
        ),
        Check::of(
            "CNI plugins",
            host::cni_folder().map(|folder| format!("in {folder}")),
            install("containernetworking-plugins"),
        ),
    ];
    if privileges.is_err() {
        let untried =
            Err::<&str, _>("nftables, network devices and overlayfs cannot be tried without those privileges");
        checks.push(Check::of("kernel", untried, "Run this again with them.").only_a_warning());
        return checks;
    }
    let newer =
        format!("{}. If the kernel lacks a feature, install its extra modules or a newer one.", install("nftables"));
    checks.push(Check::of("nftables", check_nftables().map(|()| "has all that Services need"), newer));
    for (kind, purpose) in DEVICES {
        let made =
            check_device(kind).map_err(|error| format!("cannot make this device, which {purpose} need: {error}"));
        let check = Check::of(
            kind,
            made.map(|()| "the kernel makes such devices"),
            format!("Load its module: modprobe {kind}"),
        );
        checks.push(if kind == "vxlan" { check.only_a_warning() } else { check });
    }
    checks.push(overlay(data_dir));
    checks
}

fn cgroups() -> Check {
    let version = host::check_cgroups().and_then(|()| match host::cgroup_version() {
        0 => Err("there is no memory controller, so no memory limit would hold".into()),
        version => Ok(format!("version {version}, with the memory controller")),
    });
    Check::of("cgroups", version, "Mount /sys/fs/cgroup for writing, and boot with cgroup_enable=memory.")
}

fn overlay(data_dir: &Path) -> Check {
    let probe = tempfile::Builder::new().prefix(".muster-doctor-").tempdir_in(nearest_folder(data_dir));
    let found = match probe.is_ok_and(|probe| host::overlay_works(&probe.path().join("probe"))) {
        true => Ok("works under the data folder"),
        false => Err("does not work under the data folder, so each container would get a copy of its image"),
    };
    Check::of("overlayfs", found, "Run modprobe overlay, or give a --data-dir on ext4 or XFS.").only_a_warning()
}
