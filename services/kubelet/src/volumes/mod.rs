//! Makes pods' volumes ready on the node, keeps their files current, and removes them. Each step is safe to repeat.

mod atomic;
mod claim;
mod host_path;
mod local_path;
mod mounts;
mod own_folder;
mod ownership;
mod sub_path;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Error, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Container, Pod, Volume};
use muster_control::Store;

use self::claim::Backing;
use self::local_path::LocalPaths;
use self::own_folder::Medium;
use self::ownership::Ownership;
use crate::pod::environment::Surroundings;
use crate::pod::projection::{self, Files, Projection};
use crate::pod::spec::PodExt;
use crate::runtime::{Fault, PodFolders, Uid};
use crate::supplies::need::{Need, claim_name, mounted_volumes};
use crate::support::{blocking, lock};

pub const FAILED_MOUNT: &str = "FailedMount";
/// In a pod's folder.
const OWN_VOLUMES: &str = "volumes";
const SUB_PATHS: &str = "subpaths";

pub struct Volumes {
    folders: PodFolders,
    local_paths: Arc<LocalPaths>,
    /// By pod and volume. A new kubelet finds it all out again.
    ready: Mutex<HashMap<Uid, HashMap<String, Ready>>>,
}

#[derive(Clone)]
struct Ready {
    path: PathBuf,
    is_read_only: bool,
    /// Of the files that the kubelet wrote there, if it did.
    digest: Option<u64>,
}

impl Ready {
    fn writable(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), is_read_only: false, digest: None }
    }
}

impl Volumes {
    pub fn open(data_dir: &Path, store: Store) -> Result<Self> {
        let local_paths = LocalPaths::open(data_dir, store)?;
        Ok(Self { folders: PodFolders::new(data_dir), local_paths, ready: Mutex::default() })
    }

    /// Sets up those volumes of one container, or of all, that are not ready yet. A node that `is_cut_off` leaves out
    /// the tokens that it cannot get.
    pub async fn set_up(
        &self,
        uid: &Uid,
        around: &Surroundings<'_>,
        user: Option<&Container>,
        is_cut_off: bool,
    ) -> Result<(), Fault> {
        for volume in mounted_volumes(around.pod) {
            let is_used = user.is_none_or(|user| user.volume_mounts.iter().flatten().any(|it| it.name == volume.name));
            if is_used && self.find(uid, &volume.name).is_none() {
                let ready = self.prepare(uid, volume, around, is_cut_off).await;
                self.note(uid, volume, ready.map_err(|error| fault(volume, error))?);
            }
        }
        Ok(())
    }

    /// Brings the files of a pod that has started up to date. A volume whose sources are missing keeps what it has.
    pub async fn refresh(&self, uid: &Uid, around: &Surroundings<'_>) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for volume in mounted_volumes(around.pod) {
            let Some(projection) = projection::of(volume).filter(|it| is_current(it, around)) else { continue };
            let refreshed = async {
                let files = projection.files(around).map_err(Error::msg)?;
                if self.find(uid, &volume.name).and_then(|ready| ready.digest) != Some(digest(&files)) {
                    self.note(uid, volume, self.write(uid, volume, around.pod, files).await?);
                }
                Ok(())
            };
            outcome = outcome.and(refreshed.await.map_err(|error| fault(volume, error)));
        }
        outcome
    }

    /// For a pod of which nothing will run again. Its logs stay, and so does the data of claims and host paths.
    pub async fn tear_down(&self, uid: &Uid) -> Result<()> {
        lock(&self.ready).remove(uid);
        let folder = self.folders.of(uid);
        blocking(move || {
            sub_path::remove_all(&folder.join(SUB_PATHS))?;
            crate::machine::mounts::remove_folder(&folder.join(OWN_VOLUMES))
        })
        .await
    }

    fn find(&self, uid: &Uid, volume: &str) -> Option<Ready> {
        lock(&self.ready).get(uid)?.get(volume).cloned()
    }

    fn note(&self, uid: &Uid, volume: &Volume, ready: Ready) {
        lock(&self.ready).entry(uid.clone()).or_default().insert(volume.name.clone(), ready);
    }

    fn own_path(&self, uid: &Uid, volume: &Volume) -> PathBuf {
        self.folders.of(uid).join(OWN_VOLUMES).join(&volume.name)
    }

    async fn prepare(&self, uid: &Uid, volume: &Volume, around: &Surroundings<'_>, is_cut_off: bool) -> Result<Ready> {
        let pod = around.pod;
        if let Some(projection) = projection::of(volume) {
            self.project(uid, volume, projection, around, is_cut_off).await
        } else if let Some(name) = claim_name(pod, volume) {
            let backing = claim::backing(pod, &name, volume.ephemeral.is_some(), around.stock).map_err(Error::msg)?;
            let is_read_only = volume.persistent_volume_claim.as_ref().is_some_and(|it| it.read_only == Some(true));
            self.attach(backing, is_read_only, pod).await
        } else if let Some(source) = &volume.host_path {
            self.attach(Backing::HostPath(source.clone()), false, pod).await
        } else if let Some(source) = &volume.empty_dir {
            let (path, medium) = (self.own_path(uid, volume), Medium::of(source, pod, around.allocatable));
            let group = pod.fs_group();
            blocking(move || own_folder::prepare(&path, medium, group).map(|()| Ready::writable(path))).await
        } else {
            bail!("its type is not supported")
        }
    }

    async fn project(
        &self,
        uid: &Uid,
        volume: &Volume,
        projection: Projection<'_>,
        around: &Surroundings<'_>,
        is_cut_off: bool,
    ) -> Result<Ready> {
        let (path, files) = (self.own_path(uid, volume), projection.files(around));
        // A power cut may have left files on the disk empty, but memory is either whole or gone.
        let may_keep = files.is_err() || (!is_current(&projection, around) && volume.config_map.is_none());
        if may_keep && atomic::is_written(&path) {
            return Ok(Ready { path, is_read_only: true, digest: None });
        }
        let files = if files.is_err() && is_cut_off { projection.without_tokens().files(around) } else { files };
        self.write(uid, volume, around.pod, files.map_err(Error::msg)?).await
    }

    async fn write(&self, uid: &Uid, volume: &Volume, pod: &Pod, files: Files) -> Result<Ready> {
        let (path, group) = (self.own_path(uid, volume), pod.fs_group());
        let medium = if volume.config_map.is_some() { Medium::Disk } else { Medium::Secret };
        blocking(move || {
            own_folder::prepare(&path, medium, group)?;
            atomic::write(&path, &files, group)?;
            Ok(Ready { path, is_read_only: true, digest: Some(digest(&files)) })
        })
        .await
    }

    /// As in Kubernetes, `fsGroup` leaves host paths and read-only claims alone.
    async fn attach(&self, backing: Backing, is_read_only: bool, pod: &Pod) -> Result<Ready> {
        let (path, is_read_only) = match backing {
            Backing::HostPath(source) => {
                let ready = Ready { is_read_only, ..Ready::writable(&source.path) };
                return blocking(move || host_path::prepare(&source).map(|()| ready)).await;
            }
            Backing::Local { path } => (PathBuf::from(path), is_read_only),
            Backing::LocalPath { name, is_retained, is_read_only: is_so_itself } => {
                (self.local_paths.provide(&name, is_retained).await?, is_read_only || is_so_itself)
            }
        };
        let policy = pod.spec().security_context.as_ref().and_then(|it| it.fs_group_change_policy.as_deref());
        let ownership = pod.fs_group().map(|group| Ownership { group, trusts_root: policy == Some("OnRootMismatch") });
        blocking(move || {
            ensure!(path.is_dir(), "path {path:?} does not exist, or is not a directory");
            ownership.filter(|_| !is_read_only).map_or(Ok(()), |it| it.apply(&path)).context("cannot apply fsGroup")?;
            Ok(Ready { is_read_only, ..Ready::writable(path) })
        })
        .await
    }
}

/// What was saved on the disk may be older than what a volume holds.
fn is_current(projection: &Projection, around: &Surroundings) -> bool {
    projection.sources.iter().filter_map(|source| Need::of(around.pod, source)).all(|need| around.stock.is_heard(&need))
}

fn fault(volume: &Volume, error: Error) -> Fault {
    Fault::new(FAILED_MOUNT, format_args!("MountVolume.SetUp failed for volume {:?} : {error:#}", volume.name))
}

fn digest(files: &Files) -> u64 {
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    hasher.finish()
}
