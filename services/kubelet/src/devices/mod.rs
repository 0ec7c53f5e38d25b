//! Device plugins: they register over Kubernetes' protocol, list their devices, and say how a container gets them.

mod book;
mod plugin;
mod socket;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Container;
use muster_foreign_proto::device_plugin::registration_server::{Registration, RegistrationServer};
use muster_foreign_proto::device_plugin::{Device, Empty, RegisterRequest};
use muster_objects::names::check_qualified_name;
use muster_proto::v1::PluginDevice;
use tokio::task::AbortHandle;
use tonic::{Request, Response, Status};

use self::book::{Book, Want};
use self::plugin::Plugin;
use self::socket::{Folder, KUBELET_SOCKET};
use crate::machine::Machine;
use crate::pod::spec;
use crate::runtime::{Grant, Uid};
use crate::support::{blocking, if_present, lock};

const VERSION: &str = "v1beta1";
/// As in Kubernetes, the devices of a plugin that has gone stay in the capacity for this long, as unhealthy ones.
const ABSENCE: Duration = Duration::from_secs(300);
/// Each is a line of the Node's status.
const MAX_RESOURCES: usize = 64;

pub struct Devices {
    machine: Arc<Machine>,
    folder: Folder,
    book: Mutex<Book>,
    /// By resource.
    links: Mutex<HashMap<String, Link>>,
    /// Locked while it is written, so that an older book never replaces a newer one.
    file: tokio::sync::Mutex<PathBuf>,
}

struct Link {
    /// Set while it is connected.
    plugin: Option<Plugin>,
    task: AbortHandle,
}

impl Devices {
    /// Serves registrations from now on.
    pub fn start(machine: Arc<Machine>, data_dir: &Path, sockets: &Path) -> Result<Arc<Self>> {
        let file = data_dir.join("devices.json");
        let saved = if_present(std::fs::read(&file)).with_context(|| format!("cannot read {}", file.display()))?;
        let book = saved.map_or_else(|| Ok(Book::default()), |saved| serde_json::from_slice(&saved));
        let book = book.inspect_err(|error| tracing::warn!(?file, %error, "forgetting which pods have which devices"));
        let (folder, listener) = Folder::open(sockets)
            .with_context(|| format!("cannot listen for device plugins in {}", sockets.display()))?;
        let (book, links) = (book.unwrap_or_default().into(), Mutex::default());
        let devices = Arc::new(Self { machine, folder, book, links, file: file.into() });
        devices.publish();
        let service = RegistrationServer::new(Registrar(devices.clone()));
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, socket::connections(listener)));
        Ok(devices)
    }

    pub fn list(&self) -> Vec<PluginDevice> {
        let book = lock(&self.book);
        let all = book.resources.iter().flat_map(|(resource, stock)| {
            stock.devices.iter().map(|(id, healthy)| PluginDevice {
                resource: resource.clone(),
                id: id.clone(),
                healthy: *healthy,
            })
        });
        all.collect()
    }

    /// The devices for a container's next run. A resource that no plugin has ever offered is the scheduler's to count.
    pub async fn allocate(
        &self,
        uid: &Uid,
        container: &Container,
        ends_first: bool,
        may_run: impl Fn(&Uid) -> bool,
    ) -> Result<Grant> {
        let (mut grant, resources) = (Grant::default(), Vec::from_iter(lock(&self.book).resources.keys().cloned()));
        for resource in resources {
            let Some(count) = spec::limit(container, &resource) else { continue };
            lock(&self.book).keep(&may_run);
            let (uid, container, count) = (uid.clone(), container.name.clone(), count.units().try_into()?);
            grant.extend(self.obtain(&Want { uid, container, resource, count, ends_first }).await?);
        }
        Ok(grant)
    }

    /// No lock is held during a call, so a slow plugin delays only the pods that wait for it.
    async fn obtain(&self, want: &Want) -> Result<Grant> {
        let choice = lock(&self.book).choice(want)?;
        let plugin = lock(&self.links).get(&want.resource).and_then(|link| link.plugin.clone());
        let mut plugin = plugin.with_context(|| format!("the device plugin of {} is away", want.resource))?;
        let assigned = lock(&self.book).assigned(want);
        let (ids, grant) = match assigned {
            Some(assigned) => assigned,
            None => {
                let preferred = plugin.preferred(choice, want.count).await?;
                let ids = lock(&self.book).assign(want, &preferred)?;
                let grant = plugin.allocate(&ids).await;
                lock(&self.book).settle(want, grant.as_ref().ok().cloned());
                (ids, grant?)
            }
        };
        self.save().await?;
        plugin.prepare(ids).await.map(|()| grant)
    }

    async fn save(&self) -> Result<()> {
        let turn = self.file.lock().await;
        let (file, content) = (turn.clone(), serde_json::to_vec(&*lock(&self.book))?);
        blocking(move || muster_rpc::files::replace(&file, &content)).await
    }

    /// A newer registration of a resource replaces the older one.
    fn register(
        self: &Arc<Self>,
        RegisterRequest { version, endpoint, resource_name, .. }: RegisterRequest,
    ) -> Result<()> {
        ensure!(version == VERSION, "the version {version:?} is not supported: use {VERSION}");
        let is_extended = resource_name.contains('/') && !resource_name.contains("kubernetes.io/");
        ensure!(
            is_extended && !resource_name.starts_with("requests.") && check_qualified_name(&resource_name).is_ok(),
            "the resource name {resource_name:?} must be DOMAIN/NAME, outside kubernetes.io"
        );
        let is_file_name = !endpoint.contains('/') && !["", ".", "..", KUBELET_SOCKET].contains(&endpoint.as_str());
        ensure!(is_file_name, "the endpoint {endpoint:?} must be the name of a socket beside {KUBELET_SOCKET}");
        {
            let resources = &mut lock(&self.book).resources;
            let has_room = resources.len() < MAX_RESOURCES || resources.contains_key(&resource_name);
            ensure!(has_room, "the node has {MAX_RESOURCES} resources from device plugins already");
            resources.entry(resource_name.clone()).or_default();
        }
        let task = tokio::spawn(self.clone().follow(resource_name.clone(), endpoint)).abort_handle();
        lock(&self.links).insert(resource_name, Link { plugin: None, task }).inspect(|older| older.task.abort());
        Ok(())
    }

    async fn follow(self: Arc<Self>, resource: String, endpoint: String) {
        let connect = |plugin| lock(&self.links).get_mut(&resource).map(|link| link.plugin = plugin);
        let following = async {
            let (plugin, mut lists) = Plugin::connect(self.folder.socket(&endpoint)).await?;
            tracing::info!(resource, "a device plugin has registered");
            connect(Some(plugin));
            while let Some(list) = lists.message().await? {
                let devices = list.devices.into_iter().map(|Device { id, health }| (id, health == "Healthy"));
                self.restock(&resource, |stock| stock.devices = devices.collect());
            }
            anyhow::Ok(())
        };
        let error = following.await.err().map(|error| format!("{error:#}"));
        tracing::warn!(resource, error, "a device plugin has gone");
        connect(None);
        self.restock(&resource, |stock| stock.devices.values_mut().for_each(|is_healthy| *is_healthy = false));
        tokio::time::sleep(ABSENCE).await;
        self.restock(&resource, |stock| stock.devices.clear());
    }

    fn restock(&self, resource: &str, change: impl FnOnce(&mut book::Stock)) {
        lock(&self.book).resources.get_mut(resource).map(change);
        self.publish();
    }

    fn publish(&self) {
        let book = lock(&self.book);
        let counts = book.resources.iter().map(|(resource, stock)| {
            (resource.clone(), (stock.devices.len(), stock.devices.values().filter(|is_healthy| **is_healthy).count()))
        });
        self.machine.set_devices(counts.collect());
    }
}

struct Registrar(Arc<Devices>);

#[tonic::async_trait]
impl Registration for Registrar {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        self.0.register(request.into_inner()).map_err(|error| Status::invalid_argument(error.to_string()))?;
        self.0.save().await.map_err(|error| Status::internal(format!("{error:#}")))?;
        Ok(Response::new(Empty {}))
    }
}
