//! Mounts part of a volume. The pod's other containers may be changing the volume meanwhile, so the part is opened
//! once, with the kernel holding the search inside the volume, and the runtime is given a mount of that very file.

use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use muster_rpc::files;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fchmod, fstat, mkdirat, open, openat, openat2};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::support::{if_present, names_in};

/// The kernel gives up a search whenever anything on the machine is renamed or mounted during it.
const SEARCHES: usize = 64;

/// A name for an open file that leads to it wherever it has moved.
pub fn pinned(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Makes `point` show that part of the volume. Folders that are missing are made.
pub fn mount(volume: &Path, part: &Path, point: &Path) -> Result<()> {
    let found = open_below(volume, part).map_err(|error| match error {
        Errno::XDEV => anyhow!("{part:?} leads out of the volume"),
        Errno::NOSYS => anyhow!("subPath needs Linux 5.6"),
        other => anyhow!("cannot open {part:?}: {other}"),
    })?;
    remove(point)?;
    files::create_private_dir(point.parent().unwrap_or(point))?;
    if FileType::from_raw_mode(fstat(&found)?.st_mode).is_dir() {
        fs::create_dir(point)
    } else {
        File::create_new(point).map(drop)
    }?;
    mount_bind(pinned(&found), point).with_context(|| format!("cannot mount {part:?}"))
}

/// Makes `point` an empty folder.
pub fn leave_empty(point: &Path) -> Result<()> {
    remove(point)?;
    files::create_private_dir(point)?;
    Ok(fs::set_permissions(point, Permissions::from_mode(0o755))?)
}

/// Removes every point in a folder, and never what a point shows.
pub fn remove_all(points: &Path) -> Result<()> {
    names_in(points)?.iter().try_for_each(|name| remove(&points.join(name)))
}

fn remove(point: &Path) -> Result<()> {
    while unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
    let removed = if point.is_dir() { fs::remove_dir(point) } else { fs::remove_file(point) };
    if_present(removed).map(drop).with_context(|| format!("cannot remove {point:?}"))
}

fn open_below(volume: &Path, part: &Path) -> Result<OwnedFd, Errno> {
    let root = open(volume, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let search = |path: &Path| {
        let rules = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let mut tries =
            (0..SEARCHES).map(|_| openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), rules));
        tries.find(|found| !matches!(found, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    };
    let (mode, mut so_far) = (Mode::from_raw_mode(fstat(&root)?.st_mode), PathBuf::from("."));
    let mut found = search(&so_far)?;
    for name in part {
        so_far.push(name);
        found = match search(&so_far) {
            Err(Errno::NOENT) => match mkdirat(&found, name, mode) {
                Ok(()) => {
                    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    let made = openat(&found, name, flags, Mode::empty())?;
                    // Whoever may write in the volume may write here, whatever the kubelet's umask.
                    fchmod(&made, mode)?;
                    made
                }
                Err(Errno::EXIST) => search(&so_far)?,
                Err(error) => return Err(error),
            },
            other => other?,
        };
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::fs::{CWD, RenameFlags, renameat_with};

    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn links_are_followed_only_inside_the_volume_and_missing_folders_are_made() {
        let folder = folder_with(&[("volume/real/file", "inside"), ("outside/file", "outside")]);
        let (volume, outside) = (folder.path().join("volume"), folder.path().join("outside"));
        fs::set_permissions(&volume, fs::Permissions::from_mode(0o777)).unwrap();
        let targets = [Path::new("real/../real"), Path::new("../outside"), &outside, Path::new("../outside/new")];
        for (name, target) in ["near", "up", "absolute", "dangling"].into_iter().zip(targets) {
            symlink(target, volume.join(name)).unwrap();
        }
        let open = |part: &str| open_below(&volume, Path::new(part));
        assert_eq!(fs::read_to_string(pinned(&open("near/file").unwrap())).unwrap(), "inside");
        open("near/a/b").unwrap();
        assert_eq!(fs::metadata(volume.join("real/a/b")).unwrap().mode() & 0o777, 0o777);
        for part in ["up", "up/file", "up/new", "absolute/file", "dangling", ".."] {
            assert_eq!(open(part).err(), Some(Errno::XDEV), "{part}");
        }
        assert_eq!(names_in(&outside).unwrap(), ["file"]);
    }

    #[test]
    fn a_folder_that_keeps_turning_into_a_link_never_leads_out() {
        let folder = folder_with(&[("volume/part/file", "inside"), ("outside/file", "outside")]);
        let (volume, is_done) = (folder.path().join("volume"), AtomicBool::new(false));
        symlink("../outside", volume.join("link")).unwrap();
        let seen = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    renameat_with(CWD, volume.join("part"), CWD, volume.join("link"), RenameFlags::EXCHANGE).unwrap();
                }
            });
            let read = |round: u32| {
                let _ = open_below(&volume, Path::new(&format!("part/new-{}", round % 50)));
                fs::read_to_string(pinned(&open_below(&volume, Path::new("part")).ok()?).join("file")).ok()
            };
            let seen: Vec<_> = (0..).filter_map(read).take(2000).collect();
            is_done.store(true, Ordering::Relaxed);
            seen
        });
        assert!(seen.iter().all(|content| content == "inside"));
        assert_eq!(names_in(&folder.path().join("outside")).unwrap(), ["file"]);
    }
}
