//! Hands a volume's files to a pod's `fsGroup`. Other pods may be changing the volume meanwhile, so every step goes
//! through an open file, and no link is followed.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, chmod, chownat, fstat, open, openat};
use rustix::io::Errno;

use super::sub_path::pinned;

/// Each level holds two descriptors.
const MAX_DEPTH: usize = 256;
const FILE_BITS: u32 = 0o660;
/// With the setgid bit, new files belong to the group too.
const FOLDER_BITS: u32 = 0o2770;

#[derive(Clone, Copy)]
pub struct Ownership {
    pub group: u32,
    /// `fsGroupChangePolicy: OnRootMismatch`.
    pub trusts_root: bool,
}

impl Ownership {
    pub fn apply(self, volume: &Path) -> Result<()> {
        let root = open(volume, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let found = fstat(&root)?;
        let is_done = self.trusts_root && found.st_gid == self.group && found.st_mode & FOLDER_BITS == FOLDER_BITS;
        if is_done { Ok(()) } else { self.hand_over(&root, 0) }
    }

    /// A folder comes after its content, so a root that is right shows that the work was finished.
    fn hand_over(self, file: &OwnedFd, depth: usize) -> Result<()> {
        let found = fstat(file)?;
        let bits = match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory => FOLDER_BITS,
            FileType::Symlink => 0,
            _ => FILE_BITS,
        };
        if bits == FOLDER_BITS {
            ensure!(depth < MAX_DEPTH, "its folders are more than {MAX_DEPTH} deep");
            for entry in std::fs::read_dir(pinned(file))? {
                match openat(file, entry?.file_name(), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
                {
                    Err(Errno::NOENT) => {}
                    child => self.hand_over(&child?, depth + 1)?,
                }
            }
        }
        if found.st_gid != self.group {
            chownat(file, "", None, Some(Gid::from_raw(self.group)), AtFlags::EMPTY_PATH)?;
        }
        if found.st_mode & bits != bits {
            // Read again, since a new group takes a program's setuid and setgid bits away.
            chmod(pinned(file), Mode::from_raw_mode(fstat(file)?.st_mode | bits))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn the_group_may_write_everything_but_what_links_lead_to() {
        let folder = folder_with(&[("volume/a/file", ""), ("outside", "")]);
        let at = |name| folder.path().join(name);
        let close = |name| fs::set_permissions(at(name), Permissions::from_mode(0o700)).unwrap();
        let mode = |name| fs::metadata(at(name)).unwrap().mode() & 0o7777;
        symlink("../outside", at("volume/link")).unwrap();
        ["volume/a/file", "volume/a", "outside"].into_iter().for_each(close);
        let apply = |trusts_root| {
            Ownership { group: rustix::process::getegid().as_raw(), trusts_root }.apply(&at("volume")).unwrap();
            ["volume/a/file", "volume/a", "outside"].map(mode)
        };
        assert_eq!(apply(true), [0o760, 0o2770, 0o700]);
        close("volume/a/file");
        assert_eq!([apply(true)[0], apply(false)[0]], [0o700, 0o760]);
    }
}
