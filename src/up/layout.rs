//! Which processes a cluster has, and the port, credentials, folder and flags of each.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_rpc::credentials::Pems;
use muster_rpc::files::{DirectoryLock, create_private_dir};
use muster_rpc::{Authority, Identity, Service};
use tokio::time::{Instant, sleep};
use tracing::level_filters::LevelFilter;

use super::Args;
use super::child::{Child, KUBELET, NODE_STOP_PATIENCE};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const LOCK_RETRY: Duration = Duration::from_millis(50);

pub struct Layout {
    /// Absolute, as the paths in `cluster.json` must be.
    pub dir: PathBuf,
    pub api_url: String,
    pub admin: Pems,
    pub store: Arc<Child>,
    /// Without the store.
    pub control_plane: Vec<Arc<Child>>,
    pub nodes: Vec<Arc<Child>>,
}

impl Layout {
    /// Takes every port, and issues fresh certificates from the cluster's authority.
    pub fn prepare(args: &Args, log_level: LevelFilter) -> Result<Self> {
        let api = listen(SocketAddr::new(args.bind_address, args.port))?;
        let api_address = api.local_addr()?;
        let dir = std::path::absolute(&args.data_dir)?;
        create_private_dir(&dir.join("logs"))?;
        let builder = Builder { authority: Authority::load_or_create(&dir.join("pki/ca"))?, dir: &dir, log_level };
        let admin = builder.authority.issue(&Identity::administrator(), &[])?;
        admin.save(&admin_dir(&dir))?;

        let store = builder.store(args)?;
        let (mut control_plane, mut nodes) = (vec![builder.gateway(args, api)?], builder.nodes(args)?);
        let mut node_controller = builder.service(Service::NodeController, &[])?;
        node_controller.flag("--pod-eviction-timeout", args.pod_eviction_timeout.to_string());
        control_plane.push(node_controller);
        for service in [Service::ReplicationController, Service::Controllers, Service::Scheduler] {
            control_plane.push(builder.service(service, &[])?);
        }
        for child in control_plane.iter_mut().chain(&mut nodes) {
            child.flag("--store", store.grpc.to_string());
        }

        let api_host = if api_address.ip().is_unspecified() { LOOPBACK } else { api_address.ip() };
        let api_url = format!("https://{}", SocketAddr::new(api_host, api_address.port()));
        let shared = |children: Vec<Child>| children.into_iter().map(Arc::new).collect();
        Ok(Self {
            dir,
            api_url,
            admin,
            store: Arc::new(store),
            control_plane: shared(control_plane),
            nodes: shared(nodes),
        })
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    pub fn log_dir(&self) -> PathBuf {
        self.dir.join("logs")
    }

    /// Holds an administrator's credentials.
    pub fn admin_dir(&self) -> PathBuf {
        admin_dir(&self.dir)
    }

    /// The children of an `up` that was killed take a moment to stop and release their folders.
    pub async fn wait_for_earlier_run(&self) -> Result<()> {
        let give_up = Instant::now() + NODE_STOP_PATIENCE;
        for folder in self.nodes.iter().chain([&self.store]).filter_map(|child| child.data_dir.as_deref()) {
            while let Err(error) = DirectoryLock::take(folder) {
                if Instant::now() >= give_up || !folder.join("lock").exists() {
                    return Err(error);
                }
                sleep(LOCK_RETRY).await;
            }
        }
        Ok(())
    }
}

fn admin_dir(dir: &Path) -> PathBuf {
    dir.join("pki/admin")
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    Ok(muster_rpc::listen(address)?.into_std()?)
}

struct Builder<'a> {
    dir: &'a Path,
    authority: Authority,
    log_level: LevelFilter,
}

impl Builder<'_> {
    fn store(&self, args: &Args) -> Result<Child> {
        let (mut store, etcd) = (self.service(Service::Store, &[])?, &args.etcd);
        if etcd.etcd.is_empty() {
            store.keep_data_in(self.dir.join("store"));
        }
        for url in &etcd.etcd {
            store.flag("--etcd", url.to_string());
        }
        let files = [
            ("--etcd-cafile", &etcd.etcd_cafile),
            ("--etcd-certfile", &etcd.etcd_certfile),
            ("--etcd-keyfile", &etcd.etcd_keyfile),
        ];
        for (flag, file) in files {
            file.iter().for_each(|file| store.flag(flag, file));
        }
        Ok(store)
    }

    fn gateway(&self, args: &Args, api: TcpListener) -> Result<Child> {
        let own = Some(args.bind_address).filter(|address| !address.is_unspecified() && *address != LOOPBACK);
        let hosts: Vec<_> = args.tls_san.iter().cloned().chain(own.map(|address| address.to_string())).collect();
        let mut gateway = self.service(Service::Gateway, &hosts)?;
        gateway.flag("--https-listen", api.local_addr()?.to_string());
        gateway.listeners.push(api);
        Ok(gateway)
    }

    fn nodes(&self, args: &Args) -> Result<Vec<Child>> {
        let mut nodes = Vec::new();
        for number in 1..=args.nodes {
            let name = format!("node-{number}");
            let mut kubelet = self.with_credentials(self.child(KUBELET, &name, Identity::node(&name))?, &[])?;
            kubelet.keep_data_in(self.dir.join("nodes").join(&name));
            kubelet.flag("--runtime", args.runtime.to_string());
            kubelet.flag("--pod-cidr", format!("10.244.{number}.0/24"));
            for archive in &args.image_archive {
                kubelet.flag("--image-archive", std::path::absolute(archive)?);
            }
            nodes.push(kubelet);
        }
        if args.simulated_nodes > 0 {
            let mut simulated = self.child("simulated-nodes", "simulated-nodes", Identity::node("sim-1"))?;
            simulated.flag("--ca-dir", self.dir.join("pki/ca"));
            simulated.flag("--count", args.simulated_nodes.to_string());
            nodes.push(simulated);
        }
        Ok(nodes)
    }

    fn service(&self, service: Service, hosts: &[String]) -> Result<Child> {
        self.with_credentials(self.child(service.name(), service.name(), service.identity())?, hosts)
    }

    fn with_credentials(&self, mut child: Child, hosts: &[String]) -> Result<Child> {
        let hosts = [hosts, &[LOOPBACK.to_string(), "localhost".into()]].concat();
        let issued = self.authority.issue(&child.identity, &hosts);
        let folder = self.dir.join("pki").join(&child.name);
        issued.with_context(|| format!("cannot issue a certificate for {hosts:?}"))?.save(&folder)?;
        child.flag("--credentials", folder);
        Ok(child)
    }

    fn child(&self, service: &'static str, name: &str, identity: Identity) -> Result<Child> {
        let listener = listen(SocketAddr::new(LOOPBACK, 0))?;
        let (grpc, log) = (listener.local_addr()?, self.dir.join("logs").join(format!("{name}.log")));
        let mut child = Child {
            service,
            name: name.into(),
            identity,
            grpc,
            listeners: vec![listener],
            log,
            data_dir: None,
            args: Vec::new(),
        };
        child.flag("--listen", grpc.to_string());
        child.flag("--log-level", self.log_level.to_string());
        Ok(child)
    }
}

impl Child {
    fn flag(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.args.extend([OsString::from(name), value.as_ref().into()]);
    }

    fn keep_data_in(&mut self, folder: PathBuf) {
        self.flag("--data-dir", &folder);
        self.data_dir = Some(folder);
    }
}
