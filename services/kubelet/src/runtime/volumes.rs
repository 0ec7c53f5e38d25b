//! Makes a pod's volumes ready on the node. Each step is safe to repeat, and keeps what a volume already holds.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, HostPathVolumeSource, Pod, Volume};
use rustix::mount::{MountFlags, mount};

use super::Fault;
use crate::pod::spec::{self, PodExt};
use crate::support::blocking;

/// Where a volume is on the node.
pub fn source(pod_folder: &Path, volume: &Volume) -> PathBuf {
    volume
        .host_path
        .as_ref()
        .map_or_else(|| pod_folder.join("volumes").join(&volume.name), |host| PathBuf::from(&host.path))
}

pub async fn prepare_host_paths(pod: &Pod) -> Result<(), Fault> {
    for_each(pod, |volume| volume.host_path.as_ref().map_or(Ok(()), host_path)).await
}

pub async fn prepare_all(pod: &Pod, pod_folder: PathBuf) -> Result<(), Fault> {
    let group = pod.spec().security_context.as_ref().and_then(|context| context.fs_group);
    for_each(pod, move |volume| match &volume.host_path {
        Some(source) => host_path(source),
        None => empty_dir(&source(&pod_folder, volume), &volume.empty_dir.clone().unwrap_or_default(), group),
    })
    .await
}

async fn for_each(pod: &Pod, prepare: impl Fn(&Volume) -> Result<()> + Send + 'static) -> Result<(), Fault> {
    let Some(volumes) = pod.spec().volumes.clone() else { return Ok(()) };
    let each = move |volume: &Volume| {
        prepare(volume).with_context(|| format!("MountVolume.SetUp failed for volume {:?}", volume.name))
    };
    blocking(move || volumes.iter().try_for_each(each)).await.map_err(|error| Fault::new("FailedMount", error))
}

fn host_path(source: &HostPathVolumeSource) -> Result<()> {
    let (path, kind) = (Path::new(&source.path), source.type_.as_deref().unwrap_or_default());
    let created = match kind {
        "" => return Ok(()),
        "DirectoryOrCreate" if !path.exists() => fs::create_dir_all(path),
        "FileOrCreate" if !path.exists() => File::create_new(path).map(drop),
        _ => Ok(()),
    };
    created.with_context(|| format!("cannot create {path:?}"))?;
    let (is_right, wanted): (fn(&fs::FileType) -> bool, _) = match kind {
        "Directory" | "DirectoryOrCreate" => (fs::FileType::is_dir, "directory"),
        "File" | "FileOrCreate" => (fs::FileType::is_file, "file"),
        "Socket" => (FileTypeExt::is_socket, "socket file"),
        "CharDevice" => (FileTypeExt::is_char_device, "character device"),
        "BlockDevice" => (FileTypeExt::is_block_device, "block device"),
        other => bail!("{other:?} is not a type of host path"),
    };
    ensure!(
        fs::metadata(path).is_ok_and(|found| is_right(&found.file_type())),
        "hostPath type check failed: {path:?} is not a {wanted}"
    );
    Ok(())
}

fn empty_dir(folder: &Path, source: &EmptyDirVolumeSource, group: Option<i64>) -> Result<()> {
    fs::create_dir_all(folder)?;
    if source.medium.as_deref() == Some("Memory")
        && fs::metadata(folder)?.dev() == fs::metadata(folder.join(".."))?.dev()
    {
        let size = source.size_limit.as_ref().and_then(|limit| spec::positive(&limit.0));
        let options = std::ffi::CString::new(size.map(|size| format!("size={}", size.units())).unwrap_or_default())?;
        mount("tmpfs", folder, "tmpfs", MountFlags::empty(), options.as_c_str()).context("cannot mount a tmpfs")?;
    }
    chown(folder, None, group.map(u32::try_from).transpose()?)?;
    // With the setgid bit, new files belong to the pod's group too.
    Ok(fs::set_permissions(folder, Permissions::from_mode(if group.is_some() { 0o2777 } else { 0o777 }))?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn a_host_path_is_created_or_checked_as_its_type_says() {
        let folder = folder_with(&[("file", "kept")]);
        let prepare = |name, kind: &str| {
            host_path(&HostPathVolumeSource {
                path: folder.path().join(name).display().to_string(),
                type_: Some(kind.into()),
            })
        };
        assert!(prepare("a/b", "Directory").unwrap_err().to_string().contains("is not a directory"));
        prepare("a/b", "DirectoryOrCreate").unwrap();
        prepare("a/b", "Directory").unwrap();
        prepare("file", "FileOrCreate").unwrap();
        assert!(prepare("file", "DirectoryOrCreate").is_err());
        assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "kept");
    }
}
