//! The control plane's processes on one machine, and the port, credentials, folder and flags of each.

mod flags;
mod issuer;

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use muster_objects::network::{CLUSTER_DOMAIN, Ipv4Net, first_address};
use muster_rpc::Service;

pub use self::flags::ControlPlaneFlags;
pub use self::issuer::{Issuer, ca_dir};
use crate::node::Uplink;
use crate::supervisor::{Child, Home, Roster, Supervisor, dialled, listen};

pub const ANY_LOOPBACK_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Where the services listen. Those not named here serve only health, on loopback.
pub struct Places {
    pub api: SocketAddr,
    pub store: SocketAddr,
    pub node_controller: SocketAddr,
    pub replication_controller: SocketAddr,
    pub scheduler: SocketAddr,
    /// The join port, and the address under which other machines know this one.
    pub joining: Option<(SocketAddr, IpAddr)>,
    /// The cluster's other servers, which listen on the same ports.
    pub peers: Vec<IpAddr>,
}

pub struct ControlPlane {
    dir: PathBuf,
    pub issuer: Issuer,
    /// These four are as clients and nodes dial them.
    pub api: SocketAddr,
    pub store_address: SocketAddr,
    renewal_address: SocketAddr,
    join_address: Option<SocketAddr>,
    peers: Vec<IpAddr>,
    store: Arc<Child>,
    others: Vec<Arc<Child>>,
    is_serving: Cell<bool>,
}

impl ControlPlane {
    /// Takes every port, and issues fresh certificates from the cluster's authority.
    pub fn prepare(home: &Home, flags: &ControlPlaneFlags, places: &Places) -> Result<Self> {
        let advertised = places.joining.map(|(_, advertised)| advertised);
        let public = |own: SocketAddr| SocketAddr::new(advertised.unwrap_or(dialled(own).ip()), own.port());
        let api_port = listen(places.api)?;
        let join_port = places.joining.map(|(address, _)| listen(address)).transpose()?;
        let api = public(api_port.local_addr()?);
        let join_address = join_port.as_ref().map(TcpListener::local_addr).transpose()?.map(public);

        let child = |service: Service, at| home.child(service.name(), service.name(), service.identity(), listen(at)?);
        let mut store = child(Service::Store, places.store)?;
        let mut gateway = child(Service::Gateway, ANY_LOOPBACK_PORT)?;
        let mut node_controller = child(Service::NodeController, places.node_controller)?;
        let mut replication = child(Service::ReplicationController, places.replication_controller)?;
        let mut controllers = child(Service::Controllers, ANY_LOOPBACK_PORT)?;
        let mut scheduler = child(Service::Scheduler, places.scheduler)?;
        let (store_address, renewal_address) = (public(store.grpc), public(node_controller.grpc));

        let listed = |own| on_every_server(own, &places.peers).join(",");

        configure_store(&mut store, home, flags);
        if !places.peers.is_empty() {
            store.flag("--advertise-address", store_address.to_string());
            scheduler.flag("--advertise-address", public(scheduler.grpc).to_string());
        }
        gateway.also_listen("--https-listen", api_port)?;
        configure_node_controller(&mut node_controller, home, flags);
        replication.flag("--pod-eviction-timeout", flags.pod_eviction_timeout.to_string());
        if let Some(join_port) = join_port {
            node_controller.also_listen("--join-listen", join_port)?;
            node_controller.flag("--advertise-store", listed(store_address));
            node_controller.flag("--advertise-renewal", listed(renewal_address));
        }
        controllers.flag("--event-ttl", flags.event_ttl.to_string());
        controllers.flag("--resource-quota-sync-period", flags.resource_quota_sync_period.to_string());
        // Only the leader writes this, so pods are sent to a machine that is alive.
        if advertised.is_some_and(|address| !address.is_loopback()) {
            controllers.flag("--advertise-api", api.to_string());
        }

        let mut issuer = Issuer::open(&home.dir, flags.lifetime)?;
        store.flag("--encryption-key-file", muster_store::provide_encryption_key(&ca_dir(&home.dir))?);
        let mut own = vec![api.ip().to_string(), dialled(places.api).ip().to_string()];
        own.dedup();
        own.retain(|address| *address != ANY_LOOPBACK_PORT.ip().to_string());
        issuer.equip(
            &mut gateway,
            &[own.clone(), api_names(flags.ranges.service_cluster_ip_range), flags.tls_san.clone()].concat(),
        )?;
        for service in [&mut store, &mut node_controller, &mut replication, &mut controllers, &mut scheduler] {
            issuer.equip(service, &own)?;
        }

        let renewer = node_controller.grpc.to_string();
        store.flag("--renew-from", &renewer);
        let others = [gateway, node_controller, replication, controllers, scheduler].map(|mut service| {
            service.flag("--store", listed(store.grpc));
            service.flag("--renew-from", &renewer);
            Arc::new(service)
        });
        Ok(Self {
            dir: home.dir.clone(),
            issuer,
            api,
            store_address,
            renewal_address,
            join_address,
            peers: places.peers.clone(),
            store: Arc::new(store),
            others: others.into(),
            is_serving: Cell::new(false),
        })
    }

    pub fn api_url(&self) -> String {
        format!("https://{}", self.api)
    }

    /// Every server's `IP:PORT` for joining, this one's first.
    pub fn join_addresses(&self) -> Vec<String> {
        self.join_address.map(|own| on_every_server(own, &self.peers)).unwrap_or_default()
    }

    /// What a node on this machine must know.
    pub fn uplink(&self, cluster_cidr: Ipv4Net, is_api_relayed: bool) -> Uplink {
        Uplink {
            store_addresses: on_every_server(self.store_address, &self.peers),
            renewal_address: on_every_server(self.renewal_address, &self.peers).join(","),
            cluster_cidr,
            relayed_api: is_api_relayed.then_some(self.api),
        }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    pub fn roster(&self) -> Roster {
        Roster::new(&self.dir, &self.issuer.admin_dir())
    }

    /// Returns once the services answer and the kubeconfig is written. `nodes` start beside them.
    pub async fn start(&self, supervisor: &Supervisor, nodes: &[Arc<Child>]) -> Result<()> {
        let (store, admin) = (std::slice::from_ref(&self.store), self.issuer.admin_dir());
        for child in nodes.iter().chain(store) {
            child.wait_for_earlier_run().await?;
        }
        // The store goes first, so that one that cannot start leaves no nodes to clean up.
        supervisor.start(store)?;
        supervisor.until_healthy(store, &admin).await?;
        supervisor.start(&self.others)?;
        supervisor.start(nodes)?;
        supervisor.until_healthy(&self.others, &admin).await?;
        self.is_serving.set(true);
        self.publish()
    }

    /// Keeps the administrator's files and the kubeconfig valid, for ever.
    pub async fn keep_certificates_fresh<T>(&self) -> T {
        self.issuer.keep_fresh(|| self.publish()).await
    }

    fn publish(&self) -> Result<()> {
        // Scripts take the kubeconfig as the sign that the API answers.
        if !self.is_serving.get() {
            return Ok(());
        }
        let urls: Vec<_> = on_every_server(self.api, &self.peers).iter().map(|api| format!("https://{api}")).collect();
        self.issuer.write_kubeconfig(&self.kubeconfig(), &urls)
    }
}

fn on_every_server(own: SocketAddr, peers: &[IpAddr]) -> Vec<String> {
    let others = peers.iter().map(|peer| SocketAddr::new(*peer, own.port()));
    [own].into_iter().chain(others).map(|address| address.to_string()).collect()
}

/// Those under which pods know the API.
pub fn api_names(service_range: Ipv4Net) -> Vec<String> {
    let short = ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from);
    let address = first_address(service_range).to_string();
    [&short[..], &[format!("kubernetes.default.svc.{CLUSTER_DOMAIN}"), address]].concat()
}

fn configure_store(store: &mut Child, home: &Home, flags: &ControlPlaneFlags) {
    let etcd = &flags.etcd;
    if etcd.etcd.is_empty() {
        store.keep_data_in(home.dir.join("store"));
    }
    for url in &etcd.etcd {
        store.flag("--etcd", url.to_string());
    }
    let files = [
        ("--etcd-cafile", &etcd.etcd_cafile),
        ("--etcd-certfile", &etcd.etcd_certfile),
        ("--etcd-keyfile", &etcd.etcd_keyfile),
        ("--audit-log-path", &flags.audit_log_path),
    ];
    for (flag, file) in files {
        file.iter().for_each(|file| store.flag(flag, file));
    }
    store.flag("--service-cluster-ip-range", flags.ranges.service_cluster_ip_range.to_string());
    store.flag("--pod-eviction-timeout", flags.pod_eviction_timeout.to_string());
    let ports = &flags.service_node_port_range;
    store.flag("--service-node-port-range", format!("{}-{}", ports.start(), ports.end()));
}

fn configure_node_controller(controller: &mut Child, home: &Home, flags: &ControlPlaneFlags) {
    let lifetime = humantime::format_duration(flags.lifetime.certificate_lifetime);
    controller.flag("--pod-eviction-timeout", flags.pod_eviction_timeout.to_string());
    controller.flag("--cluster-cidr", flags.ranges.cluster_cidr.to_string());
    controller.flag("--node-cidr-mask-size", flags.ranges.node_cidr_mask_size.to_string());
    controller.flag("--service-cluster-ip-range", flags.ranges.service_cluster_ip_range.to_string());
    flags.sources.to_args().into_iter().for_each(|(flag, value)| controller.flag(flag, value));
    controller.flag("--ca-dir", ca_dir(&home.dir));
    controller.flag("--certificate-lifetime", lifetime.to_string());
}
