//! Which images may be removed: only those that this kubelet has pulled, since any other may be the only copy.
//!
//! Each has an empty file in `DIR/pulled`, named for its ID, whose time is that of its last pull.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use muster_foreign_proto::cri::{
    Image, ImageFsInfoRequest, ListContainersRequest, ListImagesRequest, RemoveImageRequest,
};

use super::client::{Client, call, image_spec};
use crate::runtime::{ImageStore, Images};
use crate::support::{blocking, if_present, names_in};

pub struct PulledImages {
    client: Client,
    notes: PathBuf,
    folder: Option<PathBuf>,
}

impl PulledImages {
    pub async fn open(client: &Client, data_dir: &Path) -> Self {
        let disks = call(client.images().image_fs_info(ImageFsInfoRequest {})).await.unwrap_or_default();
        let folder = disks.image_filesystems.into_iter().find_map(|disk| Some(disk.fs_id?.mountpoint.into()));
        Self { client: client.clone(), notes: data_dir.join("pulled"), folder }
    }
}

fn note_name(id: &str) -> String {
    id.replace(|each: char| !each.is_ascii_alphanumeric(), "-")
}

/// An archive may have given a pulled image another name, under which no registry has it.
fn can_be_pulled_again(image: &Image) -> bool {
    let has_digest = |repository| image.repo_digests.iter().any(|digest| digest.split('@').next() == Some(repository));
    !image.pinned && image.repo_tags.iter().all(|tag| tag.rsplit_once(':').is_some_and(|(name, _)| has_digest(name)))
}

#[tonic::async_trait]
impl ImageStore for PulledImages {
    fn folder(&self) -> Option<PathBuf> {
        self.folder.clone()
    }

    async fn note_pulled(&self, name: &str) -> Result<()> {
        let Some(image) = self.client.find(name).await? else { return Ok(()) };
        let notes = self.notes.clone();
        blocking(move || {
            fs::create_dir_all(&notes)?;
            Ok(File::create(notes.join(note_name(&image.id)))?.set_modified(SystemTime::now())?)
        })
        .await
    }

    async fn unused(&self, wanted: &[String]) -> Result<Vec<String>> {
        let folder = self.notes.clone();
        let notes = blocking(move || {
            let mut names = names_in(&folder)?;
            names.sort_by_cached_key(|name| fs::metadata(folder.join(name)).and_then(|found| found.modified()).ok());
            Ok(names)
        });
        let notes = notes.await?;
        if notes.is_empty() {
            return Ok(Vec::new());
        }
        let mut needed = HashSet::new();
        for name in wanted {
            // A name that the runtime cannot read names no image.
            needed.extend(self.client.find(name).await.ok().flatten().map(|image| image.id));
        }
        // Those of other kubelets on this runtime count too.
        for each in call(self.client.runtime().list_containers(ListContainersRequest::default())).await?.containers {
            needed.extend([each.image_ref, each.image_id].into_iter().chain(each.image.map(|spec| spec.image)));
        }
        let mut images = call(self.client.images().list_images(ListImagesRequest::default())).await?.images;
        let is_needed = |image: &Image| image.repo_digests.iter().chain([&image.id]).any(|name| needed.contains(name));
        images.retain(|image| can_be_pulled_again(image) && !is_needed(image));
        let noted = notes.iter().filter_map(|note| images.iter().find(|image| note_name(&image.id) == *note));
        Ok(noted.map(|image| image.id.clone()).collect())
    }

    async fn remove(&self, id: &str) -> Result<()> {
        call(self.client.images().remove_image(RemoveImageRequest { image: image_spec(id) })).await?;
        Ok(if_present(tokio::fs::remove_file(self.notes.join(note_name(id))).await).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_an_archive_or_a_pin_keeps_a_pulled_image() {
        let image = |tags: &[&str], pinned| Image {
            repo_tags: tags.iter().map(|tag| (*tag).into()).collect(),
            repo_digests: vec!["localhost:5000/app@sha256:12".into()],
            pinned,
            ..Image::default()
        };
        assert!(can_be_pulled_again(&image(&["localhost:5000/app:1"], false)));
        assert!(!can_be_pulled_again(&image(&["localhost:5000/app:1"], true)));
        assert!(!can_be_pulled_again(&image(&["localhost:5000/app:1", "localhost/mine:1"], false)));
    }
}
