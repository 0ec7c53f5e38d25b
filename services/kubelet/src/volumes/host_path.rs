//! A path on the node, created or checked as its type says.

use std::fs::{self, File};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::HostPathVolumeSource;

pub fn prepare(source: &HostPathVolumeSource) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn a_host_path_is_created_or_checked_as_its_type_says() {
        let folder = folder_with(&[("file", "kept")]);
        let prepare = |name, kind: &str| {
            super::prepare(&HostPathVolumeSource {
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
