//! Real containers, through the Container Runtime Interface: in a runtime that is given, or in a private containerd.

mod cgroups;
mod client;
mod config;
mod containerd;
mod devices;
mod extras;
mod health;
mod host;
mod image_dir;
mod image_store;
mod import;
mod inside;
mod mirrors;
mod nested;
mod observer;
mod security;
mod usage;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use muster_foreign_proto::cri::{
    CreateContainerRequest, DnsConfig, PodSandboxConfig, RemoveContainerRequest, RemovePodSandboxRequest,
    RunPodSandboxRequest, StartContainerRequest, StopContainerRequest, StopPodSandboxRequest,
};
use tokio::task::AbortHandle;

pub use self::cgroups::CgroupDriver;
use self::cgroups::Cgroups;
use self::client::{CALL_TIMEOUT, Client, call, call_if_present};
use self::config::{HOSTS_FILE, Translator, UID_LABEL};
use self::containerd::Containerd;
pub use self::containerd::overlay_works;
use self::health::Health;
pub use self::host::{check_cgroups, check_cri, check_privileges, check_programs, cni_folder};
use self::image_dir::ImageDir;
use self::image_store::PulledImages;
use self::import::Importer;
pub use self::mirrors::RegistryMirror;
use self::observer::Observer;
use self::security::Seccomp;
use super::exits::Exits;
use super::folders::PodFolders;
use super::{Executed, Fault, Images, Launch, NO_POD_RANGE, Observed, Runtime, Streams, Uid, Wakes};
use super::{ImageStore, Meter};
use crate::logs::{Changes, Rotation};
use crate::machine::mounts;
use crate::machine::network::PodRange;
use crate::pod::names::{self, Resolver};
use crate::pod::spec::PodExt;
use crate::support::{blocking, if_present, lock};

pub struct Settings<'a> {
    pub node: &'a str,
    pub data_dir: &'a Path,
    /// Unset for a private containerd.
    pub socket: Option<&'a Path>,
    pub image_archives: &'a [PathBuf],
    pub image_dir: Option<&'a Path>,
    pub mirrors: &'a [RegistryMirror],
    pub resolv_conf: &'a Path,
    pub cgroup_driver: Option<CgroupDriver>,
    pub seccomp_default: bool,
    pub rotation: Rotation,
}

pub struct Cri {
    client: Client,
    translator: Translator,
    observer: Observer,
    pulled: PulledImages,
    health: Arc<Mutex<Health>>,
    range: Mutex<Option<PodRange>>,
    resolv_conf: PathBuf,
    wakes: Wakes,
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
        mirrors::configure(settings.data_dir, settings.mirrors).context("--registry-mirror")?;
        let data_dir = settings.data_dir.to_owned();
        let driver = CgroupDriver::for_private(settings.cgroup_driver, Path::new("/"))?;
        let containerd = blocking(move || Containerd::prepare(&data_dir, driver)).await?;
        nested::collect_shims_without_init()?;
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
        if let Some(folder) = settings.image_dir {
            tokio::spawn(ImageDir::open(folder, &client, private).await.context("--image-dir")?.follow(wakes.clone()));
        }
        let translator = Translator {
            node: settings.node.into(),
            folders: PodFolders::new(settings.data_dir),
            cgroups: Cgroups::measure(match private {
                Some(containerd) => containerd.cgroup(),
                None => CgroupDriver::of(&client, settings.cgroup_driver).await?.parent("muster"),
            }),
            seccomp: Seccomp { folder: settings.data_dir.join("seccomp"), is_default: settings.seccomp_default },
        };
        let id_prefix = format!("{}://", version.split("://").next().unwrap_or_default());
        let problem = health::check(&client).await.err().map(|error| format!("{error:#}"));
        let health = Arc::new(Mutex::new(Health { version, problem }));
        tokio::spawn(health::monitor(client.clone(), health.clone(), wakes.clone()));
        let observer = Observer {
            client: client.clone(),
            node: settings.node.into(),
            id_prefix,
            exits: Exits::new(wakes.clone()),
            log_changes,
            rotation: settings.rotation,
        };
        let pulled = PulledImages::open(&client, settings.data_dir).await;
        let resolv_conf = settings.resolv_conf.into();
        Ok(Self {
            client,
            translator,
            observer,
            pulled,
            health,
            range: Mutex::default(),
            resolv_conf,
            wakes,
            private: None,
        })
    }

    fn bare(&self, id: &str) -> String {
        id.trim_start_matches(&self.observer.id_prefix).into()
    }

    /// The node's own settings are read for each sandbox, since they follow the network that the machine is on.
    async fn sandbox_config(&self, uid: &Uid, pod: &Pod, attempt: u32) -> Result<PodSandboxConfig> {
        let range = lock(&self.range).context(NO_POD_RANGE)?;
        names::kernel_hostname(pod).map_err(|why| anyhow!(why))?;
        let of_node = if_present(tokio::fs::read(&self.resolv_conf).await);
        let of_node = of_node.with_context(|| format!("cannot read {}", self.resolv_conf.display()))?;
        let Resolver { servers, searches, options } =
            Resolver::parse(&String::from_utf8_lossy(&of_node.unwrap_or_default())).for_pod(pod, range.gateway());
        let dns_config = Some(DnsConfig { servers, searches, options });
        Ok(PodSandboxConfig { dns_config, ..self.translator.sandbox(uid, pod, attempt) })
    }

    async fn prepare_files(&self, uid: &Uid, launch: &Launch<'_>) -> Result<()> {
        let (folders, uid, container) = (self.translator.folders.clone(), uid.clone(), launch.container.name.clone());
        let of_node =
            if launch.pod.on_host_network() { if_present(tokio::fs::read("/etc/hosts").await)? } else { None };
        let (attempt, of_node) = (launch.attempt, of_node.unwrap_or_default());
        let hosts =
            names::hosts_file(launch.pod, launch.sandbox.address.as_deref(), &String::from_utf8_lossy(&of_node));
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

#[tonic::async_trait]
impl Runtime for Cri {
    fn version(&self) -> String {
        lock(&self.health).version.clone()
    }

    fn problem(&self) -> Option<String> {
        if lock(&self.range).is_none() { Some(NO_POD_RANGE.into()) } else { lock(&self.health).problem.clone() }
    }

    async fn use_pod_range(&self, range: PodRange) -> Result<()> {
        if let Some((containerd, _)) = &self.private {
            let containerd = containerd.clone();
            blocking(move || containerd.set_up_network(range)).await?;
            health::await_recovery(&self.client, &self.health).await;
        }
        *lock(&self.range) = Some(range);
        self.wakes.everything();
        Ok(())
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
        let mut seen = self.observer.observe(uid).await?;
        // A sandbox from an earlier range is cut off, and its address may now be another node's to give.
        if let Some(range) = lock(&self.range).filter(|_| self.private.is_some()) {
            for sandbox in &mut seen.sandboxes {
                let address = sandbox.address.as_ref().and_then(|address| address.parse().ok());
                sandbox.ready &= address.is_none_or(|address| range.contains(address));
            }
        }
        Ok(seen)
    }

    async fn start_sandbox(&self, uid: &Uid, pod: &Pod, attempt: u32) -> Result<(), Fault> {
        let start = async {
            let config = Some(self.sandbox_config(uid, pod, attempt).await?);
            let request = RunPodSandboxRequest { config, runtime_handler: String::new() };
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
        let extras = self.extras(uid, &launch).await.map_err(not_created)?;
        let grant = launch.devices.clone();
        let request = CreateContainerRequest {
            pod_sandbox_id: launch.sandbox.id.clone(),
            sandbox_config: Some(self.translator.sandbox(uid, launch.pod, launch.sandbox.attempt)),
            config: Some(devices::granted(extras.add_to(self.translator.container(uid, launch)?), grant)),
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

    async fn execute(&self, _: &Uid, id: &str, command: &[String], time: Duration) -> Result<Option<Executed>> {
        inside::execute(&self.client, self.bare(id), command, time).await
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn meter(&self) -> Option<&dyn Meter> {
        Some(&self.observer)
    }

    fn image_store(&self) -> Option<&dyn ImageStore> {
        Some(&self.pulled)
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
