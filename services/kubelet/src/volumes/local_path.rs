//! The folders of local-path volumes, `volumes/NAME/data`. Each lasts as long as the PersistentVolume of its name.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use muster_control::{Feed, Store, Update};
use muster_objects::Reason;
use muster_objects::well_known::PERSISTENT_VOLUMES;
use muster_proto::v1::{Subresource, Target};
use muster_rpc::files;
use tokio::time::sleep;

use crate::machine::mounts;
use crate::supplies::by_name;
use crate::supplies::views::Volume;
use crate::support::{blocking, if_present, lock, names_in};

const DATA: &str = "data";
/// Beside the data, while the volume's reclaim policy is not `Delete`. It must outlast the object.
const RETAIN_MARK: &str = "retain";
/// Beside the data, since the volume was found missing without its deletion having been seen.
const MISSING_MARK: &str = "missing";
/// How long such a folder is kept. The store may be an empty or an older one, which a restore will put right.
const MISSING_KEPT: Duration = Duration::from_secs(7 * 24 * 3600);
const MISSING_PAUSE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct LocalPaths {
    root: PathBuf,
    store: Store,
    followed: Mutex<HashSet<String>>,
    /// Two pods of one claim may start together.
    making: Mutex<()>,
}

impl LocalPaths {
    /// Follows the volumes of the folders that are there, since some may have been deleted meanwhile.
    pub fn open(data_dir: &Path, store: Store) -> Result<Arc<Self>> {
        let root = data_dir.join("volumes");
        let names = names_in(&root).with_context(|| format!("cannot list {}", root.display()))?;
        let paths = Arc::new(Self { root, store, followed: Mutex::default(), making: Mutex::default() });
        names.iter().filter(|name| paths.root.join(name).join(DATA).is_dir()).for_each(|name| paths.follow(name));
        Ok(paths)
    }

    /// Gives the volume's folder. It appears in one step, open to every user, and its mode is then the pods' to change.
    pub async fn provide(self: &Arc<Self>, name: &str, is_retained: bool) -> Result<PathBuf> {
        let (paths, folder) = (self.clone(), self.root.join(name));
        let made = blocking(move || {
            let (_turn, data, new) = (lock(&paths.making), folder.join(DATA), folder.join("new"));
            if !data.try_exists()? {
                files::create_private_dir(&new)?;
                mark(&folder, is_retained)?;
                fs::set_permissions(&new, Permissions::from_mode(0o777))?;
                fs::rename(&new, &data)?;
            }
            Ok(data)
        });
        made.await.inspect(|_| self.follow(name))
    }

    fn follow(self: &Arc<Self>, name: &str) {
        if lock(&self.followed).insert(name.into()) {
            let (paths, name) = (self.clone(), name.to_owned());
            tokio::spawn(async move {
                while let Err(error) = paths.reclaim(&name).await {
                    tracing::warn!(volume = name, error = format!("{error:#}"), "cannot look after a volume's folder");
                    sleep(RETRY_PAUSE).await;
                }
                lock(&paths.followed).remove(&name);
            });
        }
    }

    /// Waits until the volume is gone, and then removes its folder unless that is to be retained.
    async fn reclaim(&self, name: &str) -> Result<()> {
        let collection = by_name(PERSISTENT_VOLUMES, "", name);
        let follow = || Feed::<Volume>::new(&self.store, collection.clone(), |it| serde_json::from_slice(&it.json));
        let mut feed = follow();
        loop {
            let update = feed.next().await;
            let is_witnessed = matches!(update, Update::Changed { .. });
            let (latest, may_be_gone) = match update {
                Update::Listed { objects, .. } => {
                    let volume = objects.into_values().next();
                    (volume.as_ref().map(Volume::is_retained), volume.is_none())
                }
                Update::Changed { changes, .. } => (
                    changes.iter().rev().find_map(|(_, volume)| volume.as_ref()).map(Volume::is_retained),
                    changes.last().is_some_and(|(_, volume)| volume.is_none()),
                ),
                // A watch on a volume that is gone is refused.
                Update::Interrupted(error) => (None, error.reason == Reason::Forbidden),
            };
            let folder = self.root.join(name);
            if let Some(is_retained) = latest {
                let folder = folder.clone();
                blocking(move || mark(&folder, is_retained)).await?;
            }
            if !may_be_gone {
                continue;
            }
            // Only the store's own word that there is no such volume may cost anyone their data.
            match self.store.get(Target::new(PERSISTENT_VOLUMES, "", name), Subresource::Unspecified).await {
                Ok(_) => {}
                Err(error) if error.reason == Reason::NotFound => {
                    if blocking(move || remove_if_due(&folder, is_witnessed)).await? {
                        return Ok(());
                    }
                    sleep(MISSING_PAUSE).await;
                    feed = follow();
                }
                // It is another node's by now.
                Err(error) if error.reason == Reason::Forbidden => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// For a volume that exists.
fn mark(folder: &Path, is_retained: bool) -> Result<()> {
    if_present(fs::remove_file(folder.join(MISSING_MARK)))?;
    let file = folder.join(RETAIN_MARK);
    match (is_retained, file.exists()) {
        (true, false) => files::replace_durably(&file, b""),
        (false, true) => files::remove(&file),
        _ => Ok(()),
    }
}

/// For a volume that does not exist. Says whether its folder's fate is settled.
fn remove_if_due(folder: &Path, is_witnessed: bool) -> Result<bool> {
    if folder.join(RETAIN_MARK).try_exists()? {
        tracing::info!(?folder, "keeping the folder of a deleted volume, whose reclaim policy was Retain");
        return Ok(true);
    }
    if !is_witnessed && folder.try_exists()? {
        let Some(noted) = if_present(fs::metadata(folder.join(MISSING_MARK)))? else {
            tracing::warn!(?folder, "the store has no volume for this folder, which will be removed in seven days");
            return files::replace_durably(&folder.join(MISSING_MARK), b"").map(|()| false);
        };
        if !noted.modified()?.elapsed().is_ok_and(|age| age >= MISSING_KEPT) {
            return Ok(false);
        }
    }
    tracing::info!(?folder, "removing the folder of a deleted volume");
    mounts::remove_folder(folder).map(|()| true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn a_folder_goes_unless_its_last_policy_was_to_retain_it() {
        let root = folder_with(&[("pv/data/note", "")]);
        let folder = root.path().join("pv");
        for is_retained in [true, false] {
            mark(&folder, is_retained).and_then(|()| remove_if_due(&folder, true)).unwrap();
            assert_eq!([folder.exists(), folder.join("data/note").exists()], [is_retained; 2]);
        }
    }

    #[test]
    fn a_folder_whose_volume_is_merely_missing_goes_only_after_an_unbroken_wait() {
        let root = folder_with(&[("pv/data/note", "")]);
        let folder = root.path().join("pv");
        let goes = || remove_if_due(&folder, false).unwrap() || !folder.join("data/note").exists();
        let wait = || {
            let long_ago = std::time::SystemTime::now() - MISSING_KEPT;
            fs::File::open(folder.join(MISSING_MARK)).unwrap().set_modified(long_ago).unwrap();
        };
        assert!(!goes() && !goes());
        wait();
        mark(&folder, false).unwrap();
        assert!(!goes());
        wait();
        assert!(goes() && !folder.exists());
    }
}
