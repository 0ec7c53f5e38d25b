//! `muster server`: a control plane that other machines join.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use muster_node_controller::join_token;
use muster_rpc::credentials::CA_FILE;
use muster_rpc::files::DirectoryLock;
use muster_telemetry::Logging;
use serde_json::json;

use crate::console::{answer, quoted, say};
use crate::control_plane::{ANY_LOOPBACK_PORT, ControlPlane, ControlPlaneFlags, Places, ca_dir};
use crate::join::{self, Applicant, NodeFlags};
use crate::machine;
use crate::supervisor::{Home, Pods, Stop, Supervisor};

pub const DEFAULT_DATA_DIR: &str = "/var/lib/muster/server";
const TOKEN_TTL: Duration = Duration::from_hours(24);
/// For the join of the server's own node, which waits only for an election.
const OWN_JOIN_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("of_node").multiple(true).requires("node").args(
    ["name", "node_ip", "runtime", "image_archive", "image_dir", "registry_mirror", "kubelet_port", "proxy_port"]
))]
pub struct Args {
    /// Folder for the objects, certificates, logs and kubeconfig
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Address under which nodes and clients reach this machine [default: that of the default route's interface]
    #[arg(long, value_name = "IP")]
    advertise_address: Option<Ipv4Addr>,
    /// Address to listen on, where that is not the advertised one
    #[arg(long, value_name = "IP")]
    bind_address: Option<Ipv4Addr>,
    #[command(flatten)]
    ports: PortFlags,
    /// With --servers: port of the scheduler, which the other servers ask why a pod waits
    #[arg(long, value_name = "N", default_value_t = 0, requires = "servers")]
    scheduler_port: u16,
    /// Advertised addresses of all the cluster's servers, which share --etcd, their ports and the folder pki/ca
    #[arg(long, value_name = "IP", value_delimiter = ',', requires = "etcd")]
    servers: Vec<Ipv4Addr>,
    /// With --servers: this is the first start of the first one, which makes pki/ca
    #[arg(long, requires = "servers")]
    new_cluster: bool,
    /// Print the join command without a token, for an output that is logged
    #[arg(long)]
    hide_token: bool,
    #[command(flatten)]
    control_plane: ControlPlaneFlags,
    /// Run a node on this machine too
    #[arg(long)]
    node: bool,
    #[command(flatten, next_help_heading = "With --node")]
    own_node: NodeFlags,
}

#[derive(Debug, clap::Args)]
pub struct PortFlags {
    /// Port of the Kubernetes API
    #[arg(long, value_name = "N", default_value_t = 6443)]
    port: u16,
    /// Port at which machines join
    #[arg(long, value_name = "N", default_value_t = join::DEFAULT_PORT)]
    join_port: u16,
    /// Port of the store
    #[arg(long, value_name = "N", default_value_t = 6445)]
    store_port: u16,
    /// Port of the node controller, at which nodes renew their certificates
    #[arg(long, value_name = "N", default_value_t = 6446)]
    node_controller_port: u16,
    /// Port of the replication controller
    #[arg(long, value_name = "N", default_value_t = 6447)]
    replication_controller_port: u16,
}

impl PortFlags {
    pub fn by_flag(&self) -> [(&'static str, u16); 5] {
        [
            ("--port", self.port),
            ("--join-port", self.join_port),
            ("--store-port", self.store_port),
            ("--node-controller-port", self.node_controller_port),
            ("--replication-controller-port", self.replication_controller_port),
        ]
    }
}

impl Args {
    /// The other servers, if this one can be among them.
    fn peers(&self, advertised: Ipv4Addr) -> Result<Vec<IpAddr>> {
        if self.servers.is_empty() {
            return Ok(Vec::new());
        }
        ensure!(self.servers.contains(&advertised), "--servers does not name this machine's address, {advertised}");
        let ports = [self.ports.port, self.ports.join_port, self.ports.store_port, self.ports.node_controller_port];
        ensure!(!ports.contains(&0), "--servers: every server needs the same ports, so none can be 0");
        let authority = ca_dir(&self.data_dir);
        // A second authority would make two clusters that distrust each other and fight over one etcd.
        ensure!(
            self.new_cluster || authority.join(CA_FILE).exists(),
            "--servers: copy the folder pki/ca from another server to {}, or give --new-cluster to the first one",
            authority.display()
        );
        let others: BTreeSet<_> = self.servers.iter().filter(|server| **server != advertised).collect();
        Ok(others.into_iter().map(|server| IpAddr::V4(*server)).collect())
    }
}

pub async fn run(args: Args, logging: Logging) -> Result<()> {
    let stop = Stop::listen(Pods::Stay)?;
    let ranges = &args.control_plane.ranges;
    ranges.check()?;
    args.control_plane.sources.check()?;
    let given = args.advertise_address.or(args.bind_address.filter(|address| !address.is_unspecified()));
    let advertised = given.map_or_else(machine::default_address, Ok)?;
    ensure!(!advertised.is_unspecified(), "--advertise-address: no machine can dial {advertised}");
    ranges.check_machine(advertised)?;
    let peers = args.peers(advertised)?;
    let runtime = args.node.then(|| args.own_node.check()).transpose()?;

    let _lock = DirectoryLock::take(&args.data_dir)?;
    let home = Home::new(&args.data_dir, logging)?;
    let bound = args.bind_address.unwrap_or(advertised);
    let at = |port| SocketAddr::from((bound, port));
    let places = Places {
        api: at(args.ports.port),
        store: at(args.ports.store_port),
        node_controller: at(args.ports.node_controller_port),
        replication_controller: at(args.ports.replication_controller_port),
        scheduler: if peers.is_empty() { ANY_LOOPBACK_PORT } else { at(args.scheduler_port) },
        joining: Some((at(args.ports.join_port), advertised.into())),
        peers,
    };
    let own_address = args.own_node.node_ip.unwrap_or(if bound.is_unspecified() { advertised } else { bound });
    let applicant = match runtime {
        Some(runtime) => Some(Applicant::prepare(&args.own_node, runtime, home.dir.join("node"), own_address).await?),
        None => None,
    };
    let plane = ControlPlane::prepare(&home, &args.control_plane, &places)?;
    let join_addresses = plane.join_addresses();

    let start = async |supervisor: &Supervisor| {
        plane.start(supervisor, &[]).await?;
        let token = join_token(&ca_dir(&home.dir), TOKEN_TTL)?;
        if let Some(applicant) = applicant {
            // At every start, since its Node may have been deleted.
            applicant.join(&join_addresses.join(","), &token.parse()?, OWN_JOIN_PATIENCE).await?;
            let uplink = plane.uplink(ranges.cluster_cidr, advertised.is_loopback());
            applicant.start(&home, supervisor, &uplink).await?;
        }
        supervisor.restart_from_now_on();
        announce(&args, &plane, &token);
        Ok(())
    };
    tokio::select! {
        ended = Supervisor::run(&home, plane.roster(), stop, start) => ended,
        never = plane.keep_certificates_fresh() => never,
    }
}

fn announce(args: &Args, plane: &ControlPlane, token: &str) {
    let join_urls = plane.join_addresses().join(",https://");
    let elsewhere = args.data_dir != Path::new(DEFAULT_DATA_DIR);
    let place = if elsewhere { format!(" --data-dir {}", quoted(&args.data_dir)) } else { String::new() };
    let facts = json!({
        "url": plane.api_url(), "kubeconfig": plane.kubeconfig().to_string_lossy(),
        "join": format!("https://{join_urls}"), "token": (!args.hide_token).then_some(token),
    });
    let token = if args.hide_token { "TOKEN" } else { token };
    let message = format!(
        "Muster serves the Kubernetes API at {}. Try:\n  kubectl --kubeconfig {} get nodes\n\n\
         To add a machine, run this on it as root:\n  muster join https://{join_urls} --token {token}\n\n\
         A token lasts a day. `muster token{place}` makes one.",
        plane.api_url(),
        quoted(&plane.kubeconfig()),
    );
    say("started", &message, facts);
}

#[derive(Debug, clap::Args)]
pub struct TokenArgs {
    /// The server's folder
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Folder that holds the cluster's ca.crt and ca.key [default: pki/ca in the server's folder]
    #[arg(long, value_name = "DIR", conflicts_with = "data_dir")]
    ca_dir: Option<PathBuf>,
    /// How long the token can be used, for any number of machines
    #[arg(long, value_name = "DURATION", default_value_t = TOKEN_TTL.into())]
    ttl: humantime::Duration,
}

/// `muster token`
pub fn print_token(args: TokenArgs) -> Result<()> {
    let token = join_token(&args.ca_dir.unwrap_or_else(|| ca_dir(&args.data_dir)), *args.ttl)?;
    answer(&token, json!({"token": token, "ttlSeconds": args.ttl.as_secs()}))
}
