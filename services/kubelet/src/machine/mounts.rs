//! The mount table, and removing folders that may have mounts inside.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, unmount};

pub struct Mount {
    /// The part of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub options: String,
}

/// `root` is `/` outside tests.
pub fn read(root: &Path) -> io::Result<Vec<Mount>> {
    let table = fs::read(root.join("proc/self/mountinfo"))?;
    Ok(table.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ');
    let (root, point) = (unescape(fields.nth(3)?), unescape(fields.next()?));
    let mut rest = fields.skip_while(|field| *field != b"-").map(|field| String::from_utf8_lossy(field).into_owned());
    Some(Mount { root, point, kind: rest.nth(1)?, options: rest.nth(1)? })
}

/// The kernel writes spaces and the like as `\040`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let escape = rest.split_at_checked(3).filter(|_| first == b'\\');
        let escape =
            escape.and_then(|(code, rest)| Some((u8::from_str_radix(str::from_utf8(code).ok()?, 8).ok()?, rest)));
        let (byte, rest) = escape.unwrap_or((first, rest));
        path.push(byte);
        field = rest;
    }
    OsString::from_vec(path).into()
}

/// Detaches everything that is mounted at or below a canonical path.
pub fn unmount_below(folder: &Path) -> Result<()> {
    let mounts = read(Path::new("/")).context("reading the mount table")?;
    for mount in mounts.iter().rev().filter(|mount| mount.point.starts_with(folder)) {
        match unmount(&mount.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            // It went with another.
            Ok(()) | Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOENT) => {}
            Err(error) => return Err(error).with_context(|| format!("unmounting {:?}", mount.point)),
        }
    }
    Ok(())
}

/// Removes a folder if it exists. Mounts inside go first, so that nothing is deleted through them.
pub fn remove_folder(folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    unmount_below(folder)?;
    fs::remove_dir_all(folder).with_context(|| format!("removing {folder:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_optional_fields_are_understood() {
        let mount = parse(br"36 35 98:0 /sub /my\040disk rw master:1 shared:2 - ext4 /dev/root rw,discard").unwrap();
        assert_eq!((mount.root.to_str(), mount.point.to_str()), (Some("/sub"), Some("/my disk")));
        assert_eq!((&*mount.kind, &*mount.options), ("ext4", "rw,discard"));
    }
}
