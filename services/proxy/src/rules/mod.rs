//! Keeps the node's nftables table in step with the Services.

mod check;
mod firewall;
mod flows;
mod plan;
mod table;

use std::io;
use std::net::SocketAddrV4;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Context, Result};
use muster_objects::network::Ipv4Net;
use nix::libc::{NFNL_SUBSYS_NFTABLES, NFNLGRP_NFTABLES, NFPROTO_IPV4, NFT_MSG_GETTABLE};
use nix::sys::socket::SockProtocol;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use self::check::check_nftables;
use self::flows::Suspects;
use self::plan::Planner;
use self::table::{Name, Networks};
use crate::catalog::{self, Catalog};
use crate::frontends::{Frontends, Viewpoint};
use crate::netlink::{Body, Notices, Socket};
use crate::program;
use crate::topology::Place;
use crate::trouble::{Alarm, Trouble};

const BRIDGE_FILTERING: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";
/// What fits in an abstract socket's name.
const MAX_LOCK_NAME_BYTES: usize = 107;
const NFTA_TABLE_NAME: u16 = 1;

pub struct Rules<'a> {
    pub node: &'a str,
    pub cluster: Ipv4Net,
    pub range: Ipv4Net,
    pub place: &'a Place,
    pub api_relay: Option<SocketAddrV4>,
    pub catalog: &'a watch::Sender<Catalog>,
    pub alarm: &'a Alarm,
}

impl Rules<'_> {
    /// Replaces the table, then changes it bit by bit, for ever. After any failure it replaces it again.
    pub async fn keep(&self) -> Result<()> {
        // Rules that an earlier proxy left go on working until all is known.
        self.catalog.subscribe().wait_for(Catalog::is_complete).await?;
        let (name, mut trouble) = (Name::of(self.node, self.cluster), Trouble::default());
        loop {
            if let Err(error) = self.sync(&name, &mut trouble).await {
                trouble.pause(error.context("the Service rules are out of date")).await;
            }
        }
    }

    async fn sync(&self, name: &Name, trouble: &mut Trouble) -> Result<()> {
        firewall::open(name, self.cluster, self.alarm).await;
        let notices = Notices::subscribe(SockProtocol::NetlinkNetFilter, 1 << (NFNLGRP_NFTABLES - 1))
            .context("cannot watch nftables")?;
        let bridge_is_filtered = tokio::fs::read(BRIDGE_FILTERING).await.is_ok_and(|value| value.starts_with(b"1"));
        let networks = Networks {
            cluster: self.cluster,
            own: self.range,
            siblings: &self.place.sibling_ranges,
            bridge_is_filtered,
        };
        // The kernel does not route what comes from a loopback address to a pod.
        let addresses = self.place.addresses.iter().copied().filter(|address| !address.is_loopback()).collect();
        let viewpoint = Viewpoint { node: Some(self.node.into()), addresses, api_relay: self.api_relay };
        let (mut frontends, mut planner) = (Frontends::new(viewpoint), Planner::new(name.clone()));

        let mut news = self.catalog.subscribe();
        let mut changed = catalog::take_changed(self.catalog);
        changed.extend(self.catalog.borrow().services.iter().map(|(key, _)| key.clone()));
        let mut script = table::empty(name, &networks);
        loop {
            let changes = frontends.update(&self.catalog.borrow(), &std::mem::take(&mut changed));
            let revision = self.catalog.borrow().revision;
            script += &planner.plan(&changes);
            if !script.is_empty() {
                apply(&std::mem::take(&mut script)).await?;
                tracing::debug!(frontends = changes.len(), "changed the rules");
                trouble.end();
            }
            self.catalog.borrow().served.send_replace(revision);
            if let Some(suspects) = Suspects::among(&changes)
                && let Err(error) = spawn_blocking(move || suspects.clear()).await?
            {
                tracing::warn!(%error, "cannot clear stale UDP flows, which needs CONFIG_NF_CT_NETLINK");
            }
            drop(changes);
            tokio::select! {
                news = news.changed() => news?,
                notice = notices.next() => {
                    notice.and_then(|()| find(name)).context("another program removed the table, so it is made anew")?;
                }
            }
            changed = catalog::take_changed(self.catalog);
        }
    }
}

/// Keeps a second cluster on this machine from taking over the node's table, for as long as the result lives. Like the
/// table, an abstract socket belongs to the network namespace.
pub fn lock(node: &str, cluster: Ipv4Net) -> Result<UnixDatagram> {
    let name: Vec<_> = Name::of(node, cluster).as_str().bytes().take(MAX_LOCK_NAME_BYTES).collect();
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?).with_context(|| {
        format!("another proxy on this machine serves a node {node:?} in {cluster}: stop it, or change --cluster-cidr")
    })
}

/// Removes all that [`Rules::keep`] made.
pub async fn remove(node: &str, cluster: Ipv4Net) -> Result<()> {
    let name = Name::of(node, cluster);
    firewall::close(&name, cluster).await;
    apply(&name.deletion()).await.context("cannot remove the Service rules")
}

/// The whole script takes effect at once, or none of it.
async fn apply(script: &str) -> Result<()> {
    program::run("nft", &["-f", "-"], script).await.map(drop)
}

/// Reloading a firewall often flushes every table. The kernel answers this without waiting for any lock.
fn find(name: &Name) -> io::Result<()> {
    let table = Body::new(&[&[NFPROTO_IPV4 as u8, 0, 0, 0]]).with(NFTA_TABLE_NAME, format!("{}\0", name.as_str()));
    let get = (NFNL_SUBSYS_NFTABLES << 8 | NFT_MSG_GETTABLE) as u16;
    Socket::open(SockProtocol::NetlinkNetFilter)?.request(get, 0, &table)
}
