//! The room that a pod's files take on the node.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;

use crate::runtime::{PodFolders, Usage};
use crate::support::{blocking, names_in};

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;
/// Further files with several names are counted once for each.
const MAX_REMEMBERED_LINKS: usize = 100_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub bytes: u64,
    pub inodes: u64,
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, size| Self {
            bytes: sum.bytes.saturating_add(size.bytes),
            inodes: sum.inodes.saturating_add(size.inodes),
        })
    }
}

type Sizes = BTreeMap<String, Size>;

#[derive(Debug, Default)]
pub struct Storage {
    /// By volume.
    pub on_disk: Sizes,
    pub in_memory: Sizes,
    /// By container.
    pub logs: Sizes,
    /// What each container has written over its image, or under `process` into its own working directory.
    pub layers: Sizes,
}

impl Storage {
    /// `runs` may be those of every pod.
    pub async fn measure(folders: &PodFolders, uid: &str, runs: &[Usage]) -> Result<Self> {
        let (folder, mut storage) = (folders.of(uid), Self::measure_memory(folders, uid).await?);
        let running = runs.iter().filter(|run| &*run.uid == uid && run.is_running);
        storage.layers.extend(running.map(|run| (run.container.clone(), run.writable_layer)));
        blocking(move || {
            for (part, sizes) in
                [("volumes", &mut storage.on_disk), ("logs", &mut storage.logs), ("work", &mut storage.layers)]
            {
                let names = names_in(&folder.join(part))?.into_iter();
                for name in names.filter(|name| part != "volumes" || !storage.in_memory.contains_key(name)) {
                    let size = size_of_tree(&folder.join(part).join(&name));
                    sizes.insert(name, size);
                }
            }
            Ok(storage)
        })
        .await
    }

    /// Only the volumes that are mounts of their own, which takes no walk.
    pub async fn measure_memory(folders: &PodFolders, uid: &str) -> Result<Self> {
        let volumes = folders.of(uid).join("volumes");
        blocking(move || {
            let device = |path: &Path| fs::symlink_metadata(path).ok().map(|found| found.dev());
            let mounted =
                names_in(&volumes)?.into_iter().filter(|name| device(&volumes.join(name)) != device(&volumes));
            let in_memory = mounted.filter_map(|name| {
                let found = rustix::fs::statvfs(volumes.join(&name)).ok()?;
                let bytes = found.f_blocks.saturating_sub(found.f_bfree).saturating_mul(found.f_frsize);
                Some((name, Size { bytes, inodes: found.f_files.saturating_sub(found.f_ffree) }))
            });
            Ok(Self { in_memory: in_memory.collect(), ..Self::default() })
        })
        .await
    }

    /// What is on the disk of the data directory, whatever disk the images are on.
    pub fn in_folder(&self) -> Size {
        self.on_disk.values().chain(self.logs.values()).copied().sum()
    }

    pub fn ephemeral(&self) -> Size {
        self.layers.values().copied().chain([self.in_folder()]).sum()
    }

    pub fn of_container(&self, name: &str) -> Size {
        self.logs.get(name).into_iter().chain(self.layers.get(name)).copied().sum()
    }
}

/// As `du -x` counts. What vanishes meanwhile is left out.
fn size_of_tree(top: &Path) -> Size {
    let Ok(own) = fs::symlink_metadata(top) else { return Size::default() };
    let (mut size, mut linked) = (Size { bytes: own.blocks() * BLOCK_BYTES, inodes: 1 }, HashSet::new());
    let mut open = Vec::from_iter(own.is_dir().then(|| fs::read_dir(top).ok()).flatten());
    while let Some(folder) = open.last_mut() {
        let Some(Ok(entry)) = folder.next() else {
            open.pop();
            continue;
        };
        let Some(found) = entry.metadata().ok().filter(|found| found.dev() == own.dev()) else { continue };
        if found.is_dir() {
            open.extend(fs::read_dir(entry.path()));
        } else if found.nlink() > 1 && linked.contains(&found.ino()) {
            continue;
        } else if found.nlink() > 1 && linked.len() < MAX_REMEMBERED_LINKS {
            linked.insert(found.ino());
        }
        size = [size, Size { bytes: found.blocks() * BLOCK_BYTES, inodes: 1 }].into_iter().sum();
    }
    size
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[tokio::test]
    async fn links_holes_and_other_folders_take_no_room() {
        let content: String = std::iter::repeat_with(fastrand::alphanumeric).take(1 << 20).collect();
        let files = ["pods/u/volumes/data/deep/file", "pods/u/subpaths/file", "outside/file"];
        let data_dir = folder_with(&files.map(|name| (name, content.as_str())));
        let volume = data_dir.path().join("pods/u/volumes/data");
        fs::hard_link(volume.join("deep/file"), volume.join("again")).unwrap();
        std::os::unix::fs::symlink(data_dir.path().join("outside"), volume.join("link")).unwrap();
        fs::File::create(volume.join("hole")).unwrap().set_len(1 << 30).unwrap();

        let size = Storage::measure(&PodFolders::new(data_dir.path()), "u", &[]).await.unwrap().ephemeral();
        assert!((1 << 19..3 << 19).contains(&size.bytes) && size.inodes == 5, "{size:?}");
    }
}
