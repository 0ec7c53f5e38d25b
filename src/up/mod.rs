//! `muster up`: a whole cluster on one machine, as supervised child processes.

mod absent;
mod args;
mod welcome;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use muster_client::{Api, read_manifests};
use muster_rpc::Identity;
use muster_rpc::files::DirectoryLock;
use muster_telemetry::Logging;

pub use self::args::{Args, DEFAULT_DATA_DIR};
use crate::control_plane::{ANY_LOOPBACK_PORT, ControlPlane, Places, ca_dir};
use crate::node::{self, Runtime};
use crate::supervisor::{Child, Home, KUBELET, PROXY, Pods, Stop, Supervisor, listen};

pub async fn run(args: Args, logging: Logging) -> Result<()> {
    let stop = Stop::listen(Pods::Stop)?;
    // What can be refused is refused before anything starts.
    let manifests = if args.filename.is_empty() { Vec::new() } else { read_manifests(&args.filename)? };
    args.control_plane.ranges.check()?;
    args.control_plane.sources.check()?;
    args.images.check()?;
    let runtime = (args.nodes > 0).then(|| Runtime::settle(args.runtime)).transpose()?;
    let _lock = DirectoryLock::take(&args.data_dir)?;
    let home = Home::new(&args.data_dir, logging)?;
    let places = Places {
        api: SocketAddr::new(args.bind_address, args.port),
        store: ANY_LOOPBACK_PORT,
        node_controller: ANY_LOOPBACK_PORT,
        replication_controller: ANY_LOOPBACK_PORT,
        scheduler: ANY_LOOPBACK_PORT,
        joining: None,
        peers: Vec::new(),
    };
    let mut plane = ControlPlane::prepare(&home, &args.control_plane, &places)?;
    let nodes = nodes(&args, runtime.as_ref(), &home, &mut plane)?;

    let start = async |supervisor: &Supervisor| {
        plane.start(supervisor, &nodes).await?;
        let api = Api::from_kubeconfig(&plane.kubeconfig())?;
        absent::remove_nodes(&api, &args).await?;
        welcome::announce(&args, &plane, runtime.as_ref());
        supervisor.until_healthy(&nodes, &plane.issuer.admin_dir()).await?;
        supervisor.restart_from_now_on();
        welcome::show_progress(&api, &args, &manifests).await?;
        welcome::suggest(&args, nodes.first().map(|node| node.grpc), &manifests);
        Ok(())
    };
    tokio::select! {
        ended = Supervisor::run(&home, plane.roster(), stop, start) => ended,
        never = plane.keep_certificates_fresh() => never,
    }
}

fn nodes(args: &Args, runtime: Option<&Runtime>, home: &Home, plane: &mut ControlPlane) -> Result<Vec<Arc<Child>>> {
    let uplink = plane.uplink(args.control_plane.ranges.cluster_cidr, true);
    let child = |service, name: &str, identity| home.child(service, name, identity, listen(ANY_LOOPBACK_PORT)?);
    let mut children = Vec::new();
    for (number, runtime) in (1..=args.nodes).zip(runtime.into_iter().cycle()) {
        let name = format!("node-{number}");
        let mut pair = [child(KUBELET, &name, Identity::node(&name))?, child(PROXY, &name, Identity::proxy(&name))?];
        node::configure(&mut pair, runtime, &args.images, &uplink, &home.dir.join("nodes").join(&name))?;
        pair.iter_mut().try_for_each(|child| plane.issuer.equip(child, &[]))?;
        children.extend(pair);
    }
    if args.simulated_nodes > 0 {
        let mut simulated = child("simulated-nodes", "simulated-nodes", Identity::node("sim-1"))?;
        simulated.flag("--ca-dir", ca_dir(&home.dir));
        simulated.flag("--count", args.simulated_nodes.to_string());
        simulated.flag("--store", plane.store_address.to_string());
        children.push(simulated);
    }
    Ok(children.into_iter().map(Arc::new).collect())
}
