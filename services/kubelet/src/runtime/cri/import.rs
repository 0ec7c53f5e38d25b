//! Puts the built-in image and the user's archives into containerd. CRI has no call for that, so `ctr` does it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use muster_foreign_proto::cri::{ListImagesRequest, RemoveImageRequest};
use tokio::time::{sleep, timeout};

use super::client::{Client, call, image_spec};
use super::containerd::Containerd;
use super::host;
use crate::builtin::image::{self, BuiltinImage, REPOSITORY, STABLE_NAME};
use crate::runtime::Images;
use crate::support::blocking;

/// Enough to unpack gigabytes on a slow disk.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// CRI hears of an import a moment after `ctr` returns.
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
const LISTING_PATIENCE: Duration = Duration::from_secs(2);
const LISTING_POLL: Duration = Duration::from_millis(10);

pub struct Importer<'a> {
    pub client: &'a Client,
    pub private: Option<&'a Containerd>,
}

impl Importer<'_> {
    /// A private containerd is spared the archives that it has had before.
    pub async fn archives(&self, archives: &[PathBuf]) -> Result<()> {
        let record = self.private.map(|private| private.beside_images("imported"));
        let before = record.as_ref().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let mut now = String::new();
        for archive in archives {
            let stamp = image::stamp(archive)?;
            if !before.split_inclusive('\n').any(|line| line == stamp) {
                self.import(archive).await.with_context(|| format!("cannot import {}", archive.display()))?;
            }
            now += &stamp;
        }
        record.filter(|_| now != before).map_or(Ok(()), |file| muster_rpc::files::replace(&file, now.as_bytes()))
    }

    /// Imports the built-in image unless this build's is there.
    pub async fn builtin(&self, data_dir: &Path) -> Result<()> {
        let image = blocking(BuiltinImage::survey).await?;
        let name = image.name.clone();
        if self.is_current(&name).await? {
            return Ok(());
        }
        let archive = data_dir.join("builtin.tar");
        let to = archive.clone();
        blocking(move || image.write_archive(&to).with_context(|| format!("cannot write {}", to.display()))).await?;
        let imported = self.import(&archive).await;
        fs::remove_file(archive)?;
        imported?;
        let listed = async {
            while !self.is_current(&name).await? {
                sleep(LISTING_POLL).await;
            }
            anyhow::Ok(())
        };
        timeout(LISTING_TIMEOUT, listed).await.context("the runtime does not list it")??;
        if self.private.is_some() { self.remove_other_builds().await } else { Ok(()) }
    }

    async fn is_current(&self, name: &str) -> Result<bool> {
        let (own, stable) = (self.client.find(name).await?, self.client.find(STABLE_NAME).await?);
        Ok(own.zip(stable).is_some_and(|(own, stable)| own.id == stable.id))
    }

    /// Containers that run from them keep their files.
    async fn remove_other_builds(&self) -> Result<()> {
        for image in call(self.client.images().list_images(ListImagesRequest::default())).await?.images {
            let is_other_build =
                |tag: &String| tag != STABLE_NAME && tag.rsplit_once(':').is_some_and(|(name, _)| name == REPOSITORY);
            if !image.repo_tags.is_empty() && image.repo_tags.iter().all(is_other_build) {
                call(self.client.images().remove_image(RemoveImageRequest { image: image_spec(&image.id) })).await?;
            }
        }
        Ok(())
    }

    /// Returns once CRI, too, lists the archive's images.
    pub async fn import(&self, archive: &Path) -> Result<()> {
        let mut ctr = tokio::process::Command::new(host::program("ctr").map_err(|why| anyhow!(why))?);
        ctr.arg("--address").arg(&self.client.socket).args(["--namespace", "k8s.io", "images", "import"]);
        ctr.args(self.private.iter().flat_map(|private| ["--snapshotter", private.snapshotter]));
        ctr.arg("-").stdin(File::open(archive)?).kill_on_drop(true);
        let done = timeout(IMPORT_TIMEOUT, ctr.output()).await.context("ctr did not finish in time")??;
        ensure!(
            done.status.success(),
            "{}",
            String::from_utf8_lossy(&done.stderr).lines().last().unwrap_or("ctr failed")
        );
        let printed = String::from_utf8_lossy(&done.stdout);
        let listed = async {
            for name in printed.lines().filter_map(|line| line.strip_prefix("unpacking ")?.split(' ').next()) {
                while let Ok(None) = self.client.find(name).await {
                    sleep(LISTING_POLL).await;
                }
            }
        };
        // An image whose name CRI does not take is never listed.
        let _ = timeout(LISTING_PATIENCE, listed).await;
        Ok(())
    }
}
