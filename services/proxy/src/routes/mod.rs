//! Keeps a route to every other node's pods.

pub mod kernel;
mod plan;

use std::net::Ipv4Addr;

use anyhow::{Context, Result, anyhow};
use muster_objects::network::{Ipv4Net, first_address};
use nix::libc::{EOPNOTSUPP, RTMGRP_IPV4_IFADDR, RTMGRP_IPV4_ROUTE, RTMGRP_LINK};
use nix::sys::socket::SockProtocol;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use self::kernel::{Hop, Kernel, Link, VXLAN_PORT};
use self::plan::{Mac, Path, Plan, mac_of};
use crate::netlink::Notices;
use crate::topology::Topology;
use crate::trouble::{Alarm, Trouble};

pub const TUNNEL: &str = "muster-vxlan";

/// Makes the pods' gateway an address of this machine, even while it has no pod and so no bridge.
pub async fn claim(gateway: Ipv4Addr) -> Result<()> {
    let claimed = spawn_blocking(move || Kernel::open()?.claim(gateway)).await?;
    claimed.with_context(|| format!("cannot make {gateway} a local address"))
}

/// Runs for ever. It also looks again when the machine's interfaces, addresses or routes change, since an interface that goes
/// down takes its routes with it.
pub async fn keep(
    cluster: Ipv4Net,
    own: Ipv4Net,
    mut topology: watch::Receiver<Option<Topology>>,
    alarm: &Alarm,
) -> Result<()> {
    let notices =
        Notices::subscribe(SockProtocol::NetlinkRoute, (RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE) as u32)
            .context("cannot watch the machine's routes")?;
    let (mut applied, mut trouble) = (Plan::default(), Trouble::default());
    let mut prunes = true;
    loop {
        let now = topology.borrow_and_update().clone().context("this node is unknown")?;
        let known = applied.problems.clone();
        let outcome;
        (outcome, applied) = spawn_blocking(move || (sync(cluster, own, &now, &mut applied, prunes), applied)).await?;
        applied.problems.difference(&known).for_each(|problem| alarm.raise(problem.clone()));
        if let Err(error) = outcome {
            trouble.pause(error).await;
            continue;
        }
        trouble.end();
        prunes = tokio::select! {
            biased;
            news = topology.changed() => news.map(|()| true)?,
            notice = notices.next() => notice.map(|()| false).context("cannot watch the machine's routes")?,
        };
    }
}

/// It writes only what differs, so the notices that it causes come to an end. One bad route holds up no other.
///
/// A mere notice removes nothing, or two clusters on one machine would undo each other's routes without end.
fn sync(cluster: Ipv4Net, own: Ipv4Net, topology: &Topology, applied: &mut Plan, prunes: bool) -> Result<()> {
    let (links, attachments) = kernel::machine().context("cannot list this machine's interfaces")?;
    let plan = plan::plan(cluster, own, topology, &attachments);
    let prunes = prunes || plan.paths != applied.paths;
    applied.problems = plan.problems;

    let mut kernel = Kernel::open().context("cannot open a netlink socket")?;
    let gateway = first_address(own);
    let (mut outcome, mut tunnel) = (Ok(()), None);
    if plan.paths.values().any(|path| matches!(path, Path::Tunnel { .. })) {
        outcome = open_tunnel(&mut kernel, links.get(TUNNEL), plan.mac).map(|index| tunnel = Some(index));
    } else if prunes && links.contains_key(TUNNEL) {
        outcome = kernel.delete_tunnel().context("cannot remove the VXLAN device");
    }

    let present = kernel.routes(cluster).context("cannot list the routes")?;
    for (range, hop) in present.iter().filter(|(range, _)| prunes && !plan.paths.contains_key(range)) {
        let mut deleted = kernel.delete_route(*range);
        if Some(hop.interface) == tunnel {
            deleted = deleted.and(kernel.delete_far_end(*hop, mac_of(*range)));
        }
        outcome = outcome.and(deleted.with_context(|| format!("cannot remove the route to {range}")));
    }
    let before = std::mem::take(&mut applied.paths);
    for (range, path) in plan.paths {
        let hop = match &path {
            Path::Direct { node, interface } => {
                links.get(interface).map(|it| Hop { gateway: *node, interface: it.index })
            }
            // No machine has this address. It only picks the neighbour entry.
            Path::Tunnel { .. } => tunnel.map(|interface| Hop { gateway: range.network(), interface }),
        };
        let Some(hop) = hop else { continue };
        let set = match &path {
            _ if present.get(&range) == Some(&hop) && before.get(&range) == Some(&path) => Ok(()),
            Path::Direct { .. } => kernel.set_route(range, hop, None),
            Path::Tunnel { node, mac } => {
                kernel.set_far_end(hop, *mac, *node).and_then(|()| kernel.set_route(range, hop, Some(gateway)))
            }
        };
        applied.paths.extend(set.is_ok().then_some((range, path)));
        outcome = outcome.and(set.with_context(|| format!("cannot add the route to {range}")));
    }
    outcome
}

fn open_tunnel(kernel: &mut Kernel, present: Option<&Link>, mac: Mac) -> Result<u32> {
    match present {
        Some(link) if link.is_up && link.mac == Some(mac) => return Ok(link.index),
        Some(_) => kernel.delete_tunnel().context("cannot replace the VXLAN device")?,
        None => {}
    }
    kernel.create_tunnel(mac).map_err(|error| match error.raw_os_error() {
        Some(EOPNOTSUPP) => anyhow!("nodes on other segments need VXLAN (CONFIG_VXLAN), which this kernel lacks"),
        _ => anyhow!(error).context(format!("cannot make the VXLAN device {TUNNEL} on UDP port {VXLAN_PORT}")),
    })
}

/// Removes all that [`claim`] and [`keep`] made.
pub async fn remove(cluster: Ipv4Net, own: Option<Ipv4Net>) -> Result<()> {
    let removal = spawn_blocking(move || {
        let mut kernel = Kernel::open()?;
        kernel.delete_tunnel()?;
        kernel.routes(cluster)?.into_keys().try_for_each(|range| kernel.delete_route(range))?;
        own.map_or(Ok(()), |own| kernel.release(first_address(own)))
    });
    removal.await?.context("cannot remove the pod routes")
}
