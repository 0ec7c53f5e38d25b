//! The machine's software and identifiers, none of which changes without a reboot.

use std::fs;

use muster_objects::well_known::KUBERNETES_VERSION;
use muster_proto::v1::SystemInfo;

/// What holds for a simulated node too.
pub fn basics() -> SystemInfo {
    SystemInfo {
        kubelet_version: KUBERNETES_VERSION.into(),
        operating_system: "linux".into(),
        architecture: architecture().into(),
        ..SystemInfo::default()
    }
}

pub fn describe() -> SystemInfo {
    let first_of = |files: &[&str]| files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    SystemInfo {
        machine_id: first_of(&["/etc/machine-id", "/var/lib/dbus/machine-id"]).trim().into(),
        system_uuid: first_of(&["/sys/class/dmi/id/product_uuid"]).trim().into(),
        boot_id: first_of(&["/proc/sys/kernel/random/boot_id"]).trim().into(),
        kernel_version: rustix::system::uname().release().to_string_lossy().into_owned(),
        os_image: pretty_name(&first_of(&["/etc/os-release", "/usr/lib/os-release"])).into(),
        ..basics()
    }
}

/// In Go's spelling, which Kubernetes and images use.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

fn pretty_name(os_release: &str) -> &str {
    let name = os_release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    name.map_or("Linux", |name| name.trim().trim_matches(['"', '\'']))
}
