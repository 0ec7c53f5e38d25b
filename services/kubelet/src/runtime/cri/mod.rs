//! Real containers, through the Container Runtime Interface: in a runtime that is given, or in a private containerd.

mod client;
mod config;
mod containerd;
mod health;
mod host;
mod import;
mod observer;
mod security;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use muster_foreign_proto::cri::{
    CgroupDriver, CreateContainerRequest, RemoveContainerRequest, RemovePodSandboxRequest, RunPodSandboxRequest,
    RuntimeConfigRequest, StartContainerRequest, StatusRequest, StopContainerRequest, StopPodSandboxRequest,
};
use tokio::task::AbortHandle;

use self::client::{CALL_TIMEOUT, Client, call, call_if_present};
use self::config::{HOSTS_FILE, Translator, UID_LABEL};
use self::containerd::Containerd;
use self::health::Health;
pub use self::host::check_cri;
use self::import::Importer;
use self::observer::Observer;
use super::exits::Exits;
use super::folders::PodFolders;
use super::{Fault, Images, Launch, Observed, Runtime, Uid, Wakes, volumes};
use crate::logs::Changes;
use crate::machine::mounts;
use crate::machine::network::PodRange;
use crate::support::{blocking, lock};

pub struct Settings<'a> {
    pub node: &'a str,
    pub data_dir: &'a Path,
    /// Unset for a private containerd.
    pub socket: Option<&'a Path>,
    pub pod_range: PodRange,
    pub image_archives: &'a [PathBuf],
}

pub struct Cri {
    client: Client,
    translator: Translator,
    observer: Observer,
    health: Arc<Mutex<Health>>,
    /// With the task that keeps it alive.
    private: Option<(Containerd, AbortHandle)>,
}

impl Cri {
    /// Returns once the runtime answers and holds the node's own images.
    pub async fn open(settings: Settings<'_>, wakes: Wakes, log_changes: Changes) -> Result<Self> {
        let Some(socket) = settings.socket else { return Self::open_private(settings, wakes, log_changes).await };
        Self::attach(Client::new(socket), None, &settings, wakes, log_changes).await
    }

    async fn open_private(settings: Settings<'_>, wakes: Wakes, log_changes: Changes) -> Result<Self> {
        check_cri().map_err(|why| anyhow!("cannot use the cri runtime: {why}"))?;
        let (data_dir, range) = (settings.data_dir.to_owned(), settings.pod_range);
        let containerd = blocking(move || Containerd::prepare(&data_dir, range)).await?;
        let process = containerd.ensure_running().await?;
        match Self::attach(Client::new(&containerd.socket()), Some(&containerd), &settings, wakes, log_changes).await {
            Ok(cri) => {
                let keeper = tokio::spawn(health::keep_alive(containerd.clone(), process)).abort_handle();
                Ok(Self { private: Some((containerd, keeper)), ..cri })
            }
            Err(error) => {
                // A start that fails leaves no containerd behind, unless pods depend on it.
                if PodFolders::new(settings.data_dir).list().await?.is_empty() {
                    containerd.shut_down().await?;
                }
                Err(error)
            }
        }
    }

    async fn attach(
        client: Client,
        private: Option<&Containerd>,
        settings: &Settings<'_>,
        wakes: Wakes,
        log_changes: Changes,
    ) -> Result<Self> {
        let version = health::first_answer(&client).await?;
        let importer = Importer { client: &client, private };
        let (archives, builtin) =
            tokio::join!(importer.archives(settings.image_archives), importer.builtin(settings.data_dir));
        archives?;
        match builtin.context("cannot import the built-in image") {
            // A runtime that is given has a sandbox image of its own.
            Err(error) if private.is_none() => tracing::warn!("{error:#}"),
            other => other?,
        }
        let translator = Translator {
            node: settings.node.into(),
            folders: PodFolders::new(settings.data_dir),
            cgroup_parent: match private {
                Some(containerd) => containerd.cgroup(),
                None if uses_systemd_cgroups(&client).await => "muster.slice".into(),
                None => "/muster".into(),
            },
            seccomp_dir: settings.data_dir.join("seccomp"),
        };
        let id_prefix = format!("{}://", version.split("://").next().unwrap_or_default());
        let problem = health::check(&client).await.err().map(|error| format!("{error:#}"));
        let health = Arc::new(Mutex::new(Health { version, problem }));
        tokio::spawn(health::monitor(client.clone(), health.clone(), wakes.clone()));
        let observer = Observer {
            client: client.clone(),
            node: settings.node.into(),
            id_prefix,
            exits: Exits::new(wakes),
            log_changes,
        };
        Ok(Self { client, translator, observer, health, private: None })
    }

    fn bare(&self, id: &str) -> String {
        id.trim_start_matches(&self.observer.id_prefix).into()
    }

    async fn prepare_files(&self, uid: &Uid, launch: &Launch<'_>) -> Result<()> {
        let (folders, uid, container) = (self.translator.folders.clone(), uid.clone(), launch.container.name.clone());
        let (attempt, hosts) = (launch.attempt, config::hosts(launch.pod, launch.sandbox.address.as_deref()));
        blocking(move || {
            folders.prepare_log(&uid, &container, attempt)?;
            let file = folders.of(&uid).join(HOSTS_FILE);
            // Running containers have this very file mounted, and may have added to it.
            if !fs::read_to_string(&file).is_ok_and(|content| content.starts_with(&hosts)) {
                fs::write(&file, hosts)?;
                fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            }
            Ok(())
        })
        .await
    }
}

/// containerd before 2.0 does not have the call, and shows its settings instead.
async fn uses_systemd_cgroups(client: &Client) -> bool {
    match call(client.runtime().runtime_config(RuntimeConfigRequest {})).await {
        Ok(config) => config.linux.is_some_and(|linux| linux.cgroup_driver() == CgroupDriver::Systemd),
        Err(_) => {
            let status = call(client.runtime().status(StatusRequest { verbose: true })).await.unwrap_or_default();
            status.info.get("config").is_some_and(|config| config.contains(r#""SystemdCgroup":true"#))
        }
    }
}

#[tonic::async_trait]
impl Runtime for Cri {
    fn version(&self) -> String {
        lock(&self.health).version.clone()
    }

    fn problem(&self) -> Option<String> {
        lock(&self.health).problem.clone()
    }

    fn unsupported(&self, pod: &Pod) -> Vec<String> {
        security::unsupported_fields(pod)
    }

    async fn pods(&self) -> Result<Vec<Uid>> {
        let mut pods = self.translator.folders.list().await?;
        let sandboxes = self.observer.sandboxes(None).await?;
        pods.extend(
            sandboxes.iter().filter_map(|sandbox| sandbox.labels.get(UID_LABEL)).map(|uid| Uid::from(uid.as_str())),
        );
        pods.sort();
        pods.dedup();
        Ok(pods)
    }

    async fn observe(&self, uid: &Uid, _: Option<&Pod>) -> Result<Observed> {
        self.observer.observe(uid).await
    }

    async fn start_sandbox(&self, uid: &Uid, pod: &Pod, attempt: u32) -> Result<(), Fault> {
        volumes::prepare_all(pod, self.translator.folders.of(uid)).await?;
        let request = RunPodSandboxRequest {
            config: Some(self.translator.sandbox(uid, pod, attempt)),
            runtime_handler: String::new(),
        };
        let start = async {
            tokio::fs::create_dir_all(self.translator.folders.logs(uid)).await?;
            call(self.client.runtime().run_pod_sandbox(request)).await
        };
        start.await.map(drop).map_err(|error| Fault::new(Fault::SANDBOX, error.context("Failed to create pod sandbox")))
    }

    async fn stop_sandbox(&self, _: &Uid, id: &str) -> Result<()> {
        call_if_present(
            CALL_TIMEOUT,
            self.client.runtime().stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: id.into() }),
        )
        .await
        .map(drop)
    }

    async fn remove_sandbox(&self, _: &Uid, id: &str) -> Result<()> {
        let request = RemovePodSandboxRequest { pod_sandbox_id: id.into() };
        call_if_present(CALL_TIMEOUT, self.client.runtime().remove_pod_sandbox(request)).await.map(drop)
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(&self.client)
    }

    async fn start(&self, uid: &Uid, launch: Launch<'_>) -> Result<(), Fault> {
        let not_created = |error| Fault::new("CreateContainerError", error);
        self.prepare_files(uid, &launch).await.map_err(not_created)?;
        let request = CreateContainerRequest {
            pod_sandbox_id: launch.sandbox.id.clone(),
            sandbox_config: Some(self.translator.sandbox(uid, launch.pod, launch.sandbox.attempt)),
            config: Some(self.translator.container(uid, launch)?),
        };
        let container_id =
            call(self.client.runtime().create_container(request)).await.map_err(not_created)?.container_id;
        let started = call(self.client.runtime().start_container(StartContainerRequest { container_id })).await;
        started.map(drop).map_err(|error| Fault::new("RunContainerError", error))
    }

    async fn stop(&self, _: &Uid, id: &str, grace: Duration) -> Result<()> {
        // CRI counts whole seconds, and takes zero to mean no SIGTERM at all.
        let request =
            StopContainerRequest { container_id: self.bare(id), timeout: (grace.as_secs_f64().round() as i64).max(1) };
        call_if_present(grace + CALL_TIMEOUT, self.client.runtime().stop_container(request)).await.map(drop)
    }

    async fn ended(&self, id: &str) {
        self.observer.exits.ended(id).await;
    }

    async fn remove(&self, _: &Uid, id: &str) -> Result<()> {
        call_if_present(
            CALL_TIMEOUT,
            self.client.runtime().remove_container(RemoveContainerRequest { container_id: self.bare(id) }),
        )
        .await
        .map(drop)
    }

    fn log_file(&self, uid: &Uid, container: &str, attempt: u32) -> Option<PathBuf> {
        Some(self.translator.folders.log_file(uid, container, attempt))
    }

    async fn forget(&self, uid: &Uid) -> Result<()> {
        self.translator.folders.remove(uid).await
    }

    async fn shut_down(&self) -> Result<()> {
        let pods = self.translator.folders.root().to_owned();
        let unmounted = blocking(move || mounts::unmount_below(&pods)).await;
        if let Some((containerd, keeper)) = &self.private {
            keeper.abort();
            containerd.shut_down().await?;
        }
        unmounted
    }
}
