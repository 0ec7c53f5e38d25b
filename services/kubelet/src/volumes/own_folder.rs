//! The folder of a volume that lives and dies with its pod, on disk or in memory.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Pod};
use muster_objects::Resources;
use muster_objects::resources::MEMORY;
use muster_rpc::files;
use rustix::mount::{MountFlags, mount};
use rustix::process::geteuid;

use crate::pod::spec::{self, PodExt, Role};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    Disk,
    /// Of at most this many bytes.
    Memory(i128),
    /// Memory that is kept out of swap, where the kernel can.
    Secret,
}

impl Medium {
    /// Memory is limited to the least of the volume's limit, the pod's and the node's.
    pub fn of(source: &EmptyDirVolumeSource, pod: &Pod, allocatable: &Resources) -> Self {
        if source.medium.as_deref() != Some("Memory") {
            return Self::Disk;
        }
        let own = source.size_limit.as_ref().and_then(|limit| spec::positive(&limit.0)).map(|it| it.units().into());
        let of_node = Some(allocatable.get(MEMORY)).filter(|bytes| *bytes > 0);
        Self::Memory([own, memory_limit(pod), of_node].into_iter().flatten().min().unwrap_or(0))
    }
}

/// Unset unless every container has a limit.
fn memory_limit(pod: &Pod) -> Option<i128> {
    let (mut together, mut peak) = (0, 0);
    for (role, container) in pod.containers().filter(|(role, _)| [Role::Init, Role::Sidecar, Role::Main].contains(role))
    {
        let with_it = together + i128::from(spec::limit(container, MEMORY)?.units());
        peak = peak.max(with_it);
        together = if role == Role::Init { together } else { with_it };
    }
    Some(peak)
}

/// It keeps what the folder already holds, and the owner and mode that its pod has given it.
pub fn prepare(folder: &Path, medium: Medium, group: Option<u32>) -> Result<()> {
    // The folder is open to every user of the pod, so its parent shuts out those of the node.
    files::create_private_dir(folder)?;
    if medium != Medium::Disk && fs::metadata(folder)?.dev() == fs::metadata(folder.join(".."))?.dev() {
        let tmpfs = |options: &str| -> Result<()> {
            Ok(mount("tmpfs", folder, "tmpfs", MountFlags::empty(), CString::new(options)?.as_c_str())?)
        };
        match medium {
            Medium::Memory(bytes @ 1..) => tmpfs(&format!("size={bytes}")),
            // Linux has the option from 6.4 on.
            Medium::Secret => tmpfs("noswap").or_else(|_| tmpfs("")),
            _ => tmpfs(""),
        }
        .context("cannot mount a tmpfs")?;
    }
    if !is_untouched(folder)? {
        return Ok(());
    }
    chown(folder, None, group)?;
    // With the setgid bit, new files belong to the pod's group too.
    Ok(fs::set_permissions(folder, Permissions::from_mode(if group.is_some() { 0o2777 } else { 0o777 }))?)
}

/// Whether it is as a new folder or a new tmpfs is.
fn is_untouched(folder: &Path) -> Result<bool> {
    let found = fs::metadata(folder)?;
    let has_first_mode = [0o700, 0o1777].contains(&(found.mode() & 0o1777));
    Ok(has_first_mode && found.uid() == geteuid().as_raw() && fs::read_dir(folder)?.next().is_none())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn a_mode_that_the_pod_has_set_outlasts_the_kubelet() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("volume");
        let prepared = || prepare(&folder, Medium::Disk, None).map(|()| fs::metadata(&folder).unwrap().mode() & 0o777);
        assert_eq!(prepared().unwrap(), 0o777);
        fs::write(folder.join("data"), "").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
        assert_eq!(prepared().unwrap(), 0o700);
    }

    #[test]
    fn memory_is_limited_by_the_volume_the_pod_and_the_node() {
        let size = |limit: Value, main: Value| {
            let limited = |memory: Value| json!({"name": "c", "resources": {"limits": memory}});
            let containers = [limited(json!({"memory": "30"})), limited(main)];
            let pod = pod_with(json!({"initContainers": [limited(json!({"memory": "50"}))], "containers": containers}));
            let source = serde_json::from_value(json!({"medium": "Memory", "sizeLimit": limit})).unwrap();
            Medium::of(&source, &pod, &serde_json::from_value(json!({"memory": "1000"})).unwrap())
        };
        assert_eq!(size(json!("20"), json!({"memory": "40"})), Medium::Memory(20));
        assert_eq!(size(Value::Null, json!({"memory": "40"})), Medium::Memory(70));
        assert_eq!(size(Value::Null, json!({"memory": "10"})), Medium::Memory(50));
        assert_eq!(size(json!("2k"), json!({})), Medium::Memory(1000));
    }
}
