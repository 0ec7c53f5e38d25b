//! Replaces all of a volume's files in one step, in the layout that programs know from Kubernetes:
//!
//! ```text
//! ..2026_01_01_12_00_00.123456789/colour
//! ..data -> ..2026_01_01_12_00_00.123456789
//! colour -> ..data/colour
//! ```
//!
//! Containers get these volumes read-only, so nothing in them can have been planted.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::pod::projection::Files;
use crate::support::{if_present, names_in};

const DATA: &str = "..data";
const NEXT_DATA: &str = "..data_tmp";

pub fn is_written(volume: &Path) -> bool {
    volume.join(DATA).exists()
}

/// Changes nothing if the volume holds just these files, and finishes a write that was cut short.
pub fn write(volume: &Path, files: &Files, group: Option<u32>) -> Result<()> {
    if !holds(&volume.join(DATA), files) {
        let name = Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S.%N").to_string();
        if let Err(error) = fill(&volume.join(&name), files, group) {
            // On a full disk, each try would otherwise leave less room.
            let _ = fs::remove_dir_all(volume.join(&name));
            return Err(error);
        }
        if_present(fs::remove_file(volume.join(NEXT_DATA)))?;
        symlink(&name, volume.join(NEXT_DATA))?;
        fs::rename(volume.join(NEXT_DATA), volume.join(DATA))?;
    }
    let visible: BTreeSet<_> = files.keys().filter_map(|path| path.iter().next()?.to_str()).collect();
    for name in &visible {
        // Whatever else has the name is the point of another mount, which hides the file anyway.
        match symlink(Path::new(DATA).join(name), volume.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            other => other.with_context(|| format!("cannot link {name:?}"))?,
        }
    }
    let current = fs::read_link(volume.join(DATA))?;
    for name in names_in(volume)?.iter().filter(|name| *name != DATA && Path::new(name) != current) {
        let path = volume.join(name);
        if name.starts_with("..") || (path.is_symlink() && !visible.contains(name.as_str())) {
            let removed = if path.is_symlink() { fs::remove_file(&path) } else { fs::remove_dir_all(&path) };
            removed.with_context(|| format!("cannot remove {name:?}"))?;
        }
    }
    Ok(())
}

fn holds(folder: &Path, files: &Files) -> bool {
    count_files(folder).is_ok_and(|count| count == files.len())
        && files.iter().all(|(path, file)| {
            let path = folder.join(path);
            fs::metadata(&path).is_ok_and(|found| found.mode() & 0o777 == file.mode)
                && fs::read(&path).is_ok_and(|content| content == file.content)
        })
}

fn count_files(folder: &Path) -> io::Result<usize> {
    let count = |entry: fs::DirEntry| if entry.file_type()?.is_dir() { count_files(&entry.path()) } else { Ok(1) };
    fs::read_dir(folder)?.map(|entry| count(entry?)).sum()
}

fn fill(folder: &Path, files: &Files, group: Option<u32>) -> Result<()> {
    let own = |path: &Path, owner, mode| {
        chown(path, owner, group)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    let parents: BTreeSet<_> = files.keys().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect();
    for parent in parents {
        let path = folder.join(parent);
        let made = fs::create_dir(&path).and_then(|()| own(&path, None, if group.is_some() { 0o2755 } else { 0o755 }));
        made.with_context(|| format!("cannot create the folder {parent:?}"))?;
    }
    files.iter().try_for_each(|(name, file)| {
        let path = folder.join(name);
        let written = fs::write(&path, &file.content).and_then(|()| own(&path, file.owner, file.mode));
        written.with_context(|| format!("cannot write {name:?}"))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::pod::projection::File;
    use crate::testing::folder_with;

    fn files(all: &[(&str, &str)]) -> Files {
        let file = |content: &str| File { content: content.into(), mode: 0o640, owner: None };
        all.iter().map(|(path, content)| (path.into(), file(content))).collect()
    }

    fn visible(volume: &Path) -> Vec<String> {
        let mut names = names_in(volume).unwrap();
        names.sort();
        assert_eq!(names.iter().filter(|name| name.starts_with("..")).count(), 2, "{names:?}");
        names.split_off(2)
    }

    #[test]
    fn an_update_adds_and_removes_files_and_an_equal_one_does_nothing() {
        let volume = folder_with(&[("..2020_left_over/x", ""), ("mount-point/x", "")]);
        let (volume, first) = (volume.path(), files(&[("a/b/c", "1"), ("old", "2")]));
        write(volume, &first, None).unwrap();
        let before = fs::read_link(volume.join(DATA)).unwrap();
        write(volume, &first, None).unwrap();
        assert_eq!(fs::read_link(volume.join(DATA)).unwrap(), before);
        assert_eq!(visible(volume), ["a", "mount-point", "old"]);

        write(volume, &files(&[("a/b/c", "1")]), None).unwrap();
        assert_eq!(visible(volume), ["a", "mount-point"]);
        assert!(write(volume, &files(&[("a", "file"), ("a/b", "below a file")]), None).is_err());
        assert_eq!(visible(volume), ["a", "mount-point"]);
        assert_eq!(fs::read_to_string(volume.join("a/b/c")).unwrap(), "1");
        assert_eq!(fs::metadata(volume.join("a/b/c")).unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn a_reader_never_sees_half_an_update() {
        let (volume, is_done) = (folder_with(&[]), AtomicBool::new(false));
        let update = |n: u32| {
            let text = n.to_string().repeat(2000);
            write(volume.path(), &files(&[("a", &text), ("b", &text)]), None).unwrap()
        };
        update(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    let version = volume.path().join(fs::read_link(volume.path().join(DATA)).unwrap());
                    // A version that has been replaced is removed.
                    if let [Ok(a), Ok(b)] = ["a", "b"].map(|name| fs::read(version.join(name))) {
                        assert!(a == b && a.len() >= 2000);
                    }
                }
            });
            (1..100).for_each(update);
            is_done.store(true, Ordering::Relaxed);
        });
    }
}
