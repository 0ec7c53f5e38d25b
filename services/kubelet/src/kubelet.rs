//! `muster kubelet`: its flags, its start and its two ways to stop.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use muster_control::Store;
use muster_objects::names::{check_label_value, check_qualified_name};
use muster_rpc::files::DirectoryLock;
use muster_rpc::process::stop_signal;
use muster_rpc::{ServiceFlags, StoreFlags};
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::{Agent, LocalProxy, Saved, StaticFlags, Supplier};
use crate::devices::Devices;
use crate::logs::{Changes, Rotation};
use crate::machine::capacity::{DEFAULT_MAX_PODS, Reservation};
use crate::machine::network::{self, PodRange};
use crate::machine::vitals::Vitals;
use crate::machine::{Gauge, Machine, system};
use crate::node::Node;
use crate::pod_flags::PodFlags;
use crate::pod_range::RangeKeeper;
use crate::registration::Disowned;
use crate::runtime::cri::{self, Cri, RegistryMirror, check_cri};
use crate::runtime::process::Processes;
use crate::runtime::{Runtime, Wakes};
use crate::warden::{Policy, Warden};

/// Run one machine's pods, and report what the machine has
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    pods: PodFlags,
    #[command(flatten)]
    static_pods: StaticFlags,
    /// Folder for the pods' logs and volumes, and for a private containerd's images
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// What runs the pods
    #[arg(long, value_enum, default_value_t = RuntimeChoice::Auto)]
    runtime: RuntimeChoice,
    /// Socket of a running CRI runtime, such as unix:///run/containerd/containerd.sock [default: start a private containerd]
    #[arg(long, value_name = "SOCKET", value_parser = socket_path)]
    container_runtime_endpoint: Option<PathBuf>,
    /// Image archive to import at start, as `docker save` or `ctr images export` writes it; may be repeated
    #[arg(long, value_name = "FILE")]
    image_archive: Vec<PathBuf>,
    /// Folder whose image archives are imported, at start and whenever one appears
    #[arg(long, value_name = "DIR")]
    image_dir: Option<PathBuf>,
    /// Server to try before a registry, such as docker.io=https://mirror.example:5000; may be repeated
    #[arg(long, value_name = "REGISTRY=URL", conflicts_with = "container_runtime_endpoint")]
    registry_mirror: Vec<RegistryMirror>,
    /// Addresses of this node's pods [default: the Node's spec.podCIDR, from the node controller]
    #[arg(long, value_name = "CIDR")]
    pod_cidr: Option<PodRange>,
    /// File from which pods get the node's name servers and search paths [default: /etc/resolv.conf]
    #[arg(long, value_name = "FILE")]
    resolv_conf: Option<PathBuf>,
    /// Resources kept for the operating system, such as cpu=500m,memory=1Gi,ephemeral-storage=10Gi
    #[arg(long, value_name = "RESOURCE=QUANTITY,...")]
    system_reserved: Option<Reservation>,
    /// Resources kept for the kubelet and the runtime, in the same form
    #[arg(long, value_name = "RESOURCE=QUANTITY,...")]
    kube_reserved: Option<Reservation>,
    #[command(flatten)]
    eviction: Policy,
    #[command(flatten)]
    log_rotation: Rotation,
    /// Folder for kubelet.sock and the device plugins' sockets. Most plugins expect /var/lib/kubelet/device-plugins
    /// [default: DIR/device-plugins]
    #[arg(long, value_name = "DIR")]
    device_plugin_dir: Option<PathBuf>,
    /// The most pods that may run here
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_PODS, value_parser = clap::value_parser!(u32).range(1..))]
    max_pods: u32,
    /// The node's InternalIP [default: that of the default route's interface, or 127.0.0.1 with the process runtime]
    #[arg(long, value_name = "IP")]
    node_ip: Option<IpAddr>,
    /// Labels to put on the Node at start
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = label)]
    node_labels: Vec<(String, String)>,
    /// Port of this node's proxy, which says when a deleted pod gets no more connections [default: stop pods at once]
    #[arg(long, value_name = "N")]
    proxy_port: Option<u16>,
    /// The Node comes from `muster join`: never create it
    #[arg(long)]
    joined: bool,
}

/// What runs a node's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RuntimeChoice {
    /// cri where this machine allows it, and process otherwise
    Auto,
    /// Real containers, in containerd or another CRI runtime
    Cri,
    /// Each container's command as a plain process, with no isolation
    Process,
}

impl fmt::Display for RuntimeChoice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Auto => "auto",
            Self::Cri => "cri",
            Self::Process => "process",
        })
    }
}

fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = Path::new(text.strip_prefix("unix://").unwrap_or(text));
    if path.is_absolute() { Ok(path.into()) } else { Err("must be unix:///PATH or an absolute path") }
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("must be KEY=VALUE")?;
    check_qualified_name(key).map_err(|why| format!("the key {why}"))?;
    check_label_value(value).map_err(|why| format!("the value {why}"))?;
    Ok((key.into(), value.into()))
}

/// SIGTERM and SIGINT leave the pods running, for the next kubelet to adopt. SIGUSR1 stops them first.
pub async fn run(args: Args) -> Result<()> {
    muster_telemetry::recent::keep();
    let mut leave = std::pin::pin!(stop_signal()?);
    let mut shut_down = signal(SignalKind::user_defined1()).context("cannot handle SIGUSR1")?;
    let (credentials, server) = args.service.open()?;
    let identity = credentials.identity();
    let name = identity.node_name().with_context(|| format!("--credentials: {:?} is not a node", identity.user()))?;
    args.check_paths()?;
    args.eviction.check()?;
    let uses_cri = args.uses_cri()?;
    if let Some(flag) = args.pods.needing_containers().filter(|_| !uses_cri) {
        bail!("{flag} cannot be used with the process runtime");
    }
    let address = args.address(uses_cri)?;
    let store = Store::connect(&credentials, &args.store)?;
    let _lock = DirectoryLock::take(&args.data_dir)?;
    let data_dir = args.data_dir.canonicalize().with_context(|| format!("cannot find {}", args.data_dir.display()))?;

    let (wakes, log_changes) = (Wakes::default(), Changes::default());
    let runtime: Box<dyn Runtime> = if uses_cri {
        let socket = args.container_runtime_endpoint.as_deref();
        let settings = cri::Settings {
            node: name,
            cgroup_driver: args.pods.cgroup_driver,
            seccomp_default: args.pods.seccomp_default,
            data_dir: &data_dir,
            socket,
            image_archives: &args.image_archive,
            image_dir: args.image_dir.as_deref(),
            mirrors: &args.registry_mirror,
            rotation: args.log_rotation,
            resolv_conf: args.resolv_conf.as_deref().unwrap_or(Path::new("/etc/resolv.conf")),
        };
        tokio::select! {
            opened = Cri::open(settings, wakes.clone(), log_changes.clone()) => Box::new(opened?),
            () = &mut leave => return Ok(()),
        }
    } else {
        tracing::warn!(
            "the process runtime runs each container's command on this machine, with no image and no isolation"
        );
        Box::new(Processes::open(&data_dir, args.log_rotation, wakes.clone())?)
    };
    let supplier = Supplier::open(&data_dir, &store, &wakes, uses_cri).await?;
    let range = Some(RangeKeeper::new(&data_dir, args.pod_cidr));
    let saved = Some(Saved::new(&data_dir));
    let vitals = Arc::new(Vitals::new(Path::new("/"), &data_dir));
    let gauge = Gauge::Machine { vitals: vitals.clone(), max_pods: args.max_pods };
    let reservations = args.system_reserved.into_iter().chain(args.kube_reserved).collect();
    let machine =
        Machine::measure(name, address, system::describe(), gauge, reservations).evicting_at(args.eviction.hard());
    let agent = Agent::new(machine, runtime, store, saved);
    agent.supplier.get_or_init(|| supplier);
    agent.policy.get_or_init(|| args.pods.policy());
    let sockets = args.device_plugin_dir.clone().unwrap_or_else(|| data_dir.join("device-plugins"));
    match Devices::start(agent.machine.clone(), &data_dir, &sockets) {
        Ok(devices) => drop(agent.devices.set(devices)),
        // Some shared folders cannot hold a socket, and most nodes have no plugin.
        Err(error) if args.device_plugin_dir.is_none() => tracing::warn!("{error:#}"),
        Err(error) => return Err(error.context("--device-plugin-dir")),
    }
    agent.open_static_pods(args.static_pods, &data_dir).await?;
    let warden = Warden::start(agent.clone(), vitals, args.eviction).await?;
    if let Some(port) = args.proxy_port {
        let host = Some(server.address()?.ip()).filter(|host| !host.is_unspecified()).unwrap_or(address);
        agent.proxy.get_or_init(|| LocalProxy { address: (host, port).into(), credentials: credentials.clone() });
    }
    tracing::info!(node = name, runtime = agent.runtime.version(), address = %server.address()?, "serving");

    let node = Node {
        agent: agent.clone(),
        server,
        credentials: credentials.clone(),
        wakes,
        log_changes,
        labels: args.node_labels,
        range,
        is_joined: args.joined,
    };
    tokio::select! {
        biased;
        _ = shut_down.recv() => {}
        () = leave => {
            agent.save().await;
            return Ok(());
        }
        () = Box::pin(warden.run()) => {}
        ended = node.run(()) => {
            if ended.as_ref().is_err_and(|error| error.is::<Disowned>()) {
                agent.forget_saved().await;
                return ended.and(agent.shut_down().await);
            }
            // A node that fails leaves no containerd behind, unless pods depend on it.
            if agent.runtime.pods().await.is_ok_and(|pods| pods.is_empty()) {
                return ended.and(agent.runtime.shut_down().await);
            }
            return ended;
        }
    }
    agent.save().await;
    agent.shut_down().await.context("cannot stop every pod")
}

impl Args {
    fn check_paths(&self) -> Result<()> {
        let archives = self.image_archive.iter().map(|file| ("--image-archive", file));
        for (flag, file) in archives.chain(self.resolv_conf.iter().map(|file| ("--resolv-conf", file))) {
            std::fs::File::open(file).with_context(|| format!("{flag}: cannot read {}", file.display()))?;
        }
        self.image_dir.iter().try_for_each(|folder| {
            std::fs::create_dir_all(folder).with_context(|| format!("--image-dir: cannot create {}", folder.display()))
        })
    }

    fn uses_cri(&self) -> Result<bool> {
        Ok(match (self.runtime, &self.container_runtime_endpoint) {
            (RuntimeChoice::Process, Some(_)) => {
                bail!("--container-runtime-endpoint cannot be used with --runtime process")
            }
            (RuntimeChoice::Process, None) => false,
            (RuntimeChoice::Cri, _) | (RuntimeChoice::Auto, Some(_)) => true,
            (RuntimeChoice::Auto, None) => {
                check_cri().inspect_err(|why| tracing::warn!("not using containers: {why}")).is_ok()
            }
        })
    }

    fn address(&self, uses_cri: bool) -> Result<IpAddr> {
        match self.node_ip {
            Some(given) => {
                let is_own = given.is_loopback() || network::addresses()?.iter().any(|(_, own)| *own == given);
                ensure!(is_own, "--node-ip: {given} is not an address of this machine");
                Ok(given)
            }
            None if uses_cri => network::default_node_ip(),
            None => Ok(Ipv4Addr::LOCALHOST.into()),
        }
    }
}
