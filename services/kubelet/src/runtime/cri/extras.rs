//! The parts of a container's configuration that take I/O: the file for its termination message, and its target.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use muster_foreign_proto::cri::{ContainerConfig, Mount};

use super::{Cri, security};
use crate::pod::spec::PodExt;
use crate::runtime::{Launch, PodFolders, State, Uid};
use crate::support::blocking;

pub struct Extras {
    message: Option<Mount>,
    /// The run whose processes an ephemeral container sees.
    target: Option<String>,
}

impl Cri {
    /// The run's log folder must exist.
    pub(super) async fn extras(&self, uid: &Uid, launch: &Launch<'_>) -> Result<Extras> {
        Ok(Extras { message: self.message_mount(uid, launch).await?, target: self.target(uid, launch).await? })
    }

    async fn message_mount(&self, uid: &Uid, launch: &Launch<'_>) -> Result<Option<Mount>> {
        let Some(path) = launch.container.termination_message_path.as_deref() else { return Ok(None) };
        let log = self.translator.folders.log_file(uid, &launch.container.name, launch.attempt);
        let file = PodFolders::message_file(&log);
        let (host_path, container_path) = (file.display().to_string(), format!("/{}", path.trim_start_matches('/')));
        // The container may be any user.
        let made = blocking(move || Ok(fs::File::create(file)?.set_permissions(Permissions::from_mode(0o666))?));
        made.await.context("cannot create the file for the termination message")?;
        Ok(Some(Mount { container_path, host_path, ..Mount::default() }))
    }

    async fn target(&self, uid: &Uid, launch: &Launch<'_>) -> Result<Option<String>> {
        let name = launch.pod.ephemeral(&launch.container.name).and_then(|own| own.target_container_name.as_deref());
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        let seen = self.observer.observe(uid).await?;
        let run = seen.runs.iter().find(|run| run.container == name && run.state == State::Running);
        Ok(Some(self.bare(&run.with_context(|| format!("the target container {name:?} is not running"))?.id)))
    }
}

impl Extras {
    pub fn add_to(self, mut config: ContainerConfig) -> ContainerConfig {
        let is_free = |own: &Mount| config.mounts.iter().all(|other| other.container_path != own.container_path);
        let message = self.message.filter(is_free);
        config.mounts.extend(message);
        if let Some(run) = self.target {
            security::share_processes(&mut config, run);
        }
        config
    }
}
