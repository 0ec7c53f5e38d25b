//! Starts the proxy's parts once its node is known, and again when the node's place changes.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;

use anyhow::{Context, Result};
use muster_control::{Checkpoint, Store};
use muster_objects::network::{Ipv4Net, first_address};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::catalog::{self, Catalog};
use crate::drain::Peers;
use crate::relay::{MAX_CONNECTIONS, accept_each, splice};
use crate::rules::{self, Rules};
use crate::topology::{self, Place, Topology};
use crate::trouble::{Alarm, persist};
use crate::{Mode, dns, routes, userspace};

pub struct Proxy {
    pub node: String,
    pub mode: Mode,
    pub cluster: Ipv4Net,
    pub api_address: Option<String>,
    pub resolv_conf: PathBuf,
    pub alarm: Alarm,
    pub checkpoint: Option<Checkpoint>,
    pub catalog: watch::Sender<Catalog>,
    pub topology: watch::Sender<Option<Topology>>,
    pub peers: watch::Sender<Peers>,
}

impl Proxy {
    /// Runs for ever.
    pub async fn run(&self, store: &Store) -> Result<()> {
        tokio::select! {
            ended = catalog::follow(store, &self.catalog) => ended,
            ended = topology::follow(store, &self.node, &self.topology, &self.peers) => ended,
            ended = self.serve() => ended,
            ended = self.keep_saved() => ended,
        }
    }

    /// Removes what [`Self::run`] put in the kernel.
    pub async fn clean_up(&self) -> Result<()> {
        if self.mode == Mode::Userspace {
            return Ok(());
        }
        let range = self.topology.borrow().as_ref().and_then(|topology| topology.place.range);
        rules::remove(&self.node, self.cluster).await.and(routes::remove(self.cluster, range).await)
    }

    async fn serve(&self) -> Result<()> {
        match self.mode {
            Mode::Userspace => {
                self.for_each(Place::clone, async |place| userspace::serve(place, &self.catalog).await).await
            }
            Mode::Nftables => self.for_each(|place| place.range, async |range| self.serve_range(*range).await).await,
        }
    }

    /// Runs `work` for some aspect of the node's place, and afresh whenever that changes.
    async fn for_each<T: PartialEq>(
        &self,
        aspect: impl Fn(&Place) -> T,
        work: impl AsyncFn(&T) -> Result<()>,
    ) -> Result<()> {
        let read = |topology: &Option<Topology>| topology.as_ref().map(|topology| aspect(&topology.place));
        let (mut news, mut current) = (self.topology.subscribe(), None);
        loop {
            let change = async { news.wait_for(|topology| read(topology) != current).await.map(|it| read(&it)) };
            current = match &current {
                None => change.await?,
                Some(value) => tokio::select! {
                    ended = work(value) => return ended,
                    next = change => next?,
                },
            };
        }
    }

    async fn serve_range(&self, range: Option<Ipv4Net>) -> Result<()> {
        let Some(range) = range else {
            tracing::info!("waiting for this node to be given a pod range");
            return std::future::pending().await;
        };
        tracing::info!(%range, "serving this node's pods");
        let gateway = first_address(range);
        routes::claim(gateway).await?;
        let (listener, api_relay) = self.open_api_relay(gateway).await?.unzip();
        let keep_rules = self.for_each(Place::clone, async |place| {
            let Self { catalog, alarm, .. } = self;
            Rules { node: &self.node, cluster: self.cluster, range, place, api_relay, catalog, alarm }.keep().await
        });
        tokio::select! {
            ended = keep_rules => ended,
            ended = routes::keep(self.cluster, range, self.topology.subscribe(), &self.alarm) => ended,
            ended = self.serve_dns(SocketAddr::new(gateway.into(), dns::PORT)) => ended,
            () = self.relay_api(listener) => Ok(()),
        }
    }

    async fn open_api_relay(&self, gateway: Ipv4Addr) -> Result<Option<(TcpListener, SocketAddrV4)>> {
        if self.api_address.is_none() {
            return Ok(None);
        }
        let listener = TcpListener::bind((gateway, 0)).await.with_context(|| format!("cannot listen on {gateway}"))?;
        let address = SocketAddrV4::new(gateway, listener.local_addr()?.port());
        Ok(Some((listener, address)))
    }

    async fn relay_api(&self, listener: Option<TcpListener>) {
        match listener.zip(self.api_address.as_ref()) {
            Some((listener, api)) => accept_each(&listener, MAX_CONNECTIONS, |it, _| splice(it, [api.clone()])).await,
            None => std::future::pending().await,
        }
    }

    async fn serve_dns(&self, address: SocketAddr) -> Result<()> {
        let sockets = persist(|| dns::bind(address)).await;
        // Questions wait in the kernel meanwhile, since a wrong "no such name" would be believed.
        self.catalog.subscribe().wait_for(Catalog::is_complete).await?;
        dns::Server::new(self.catalog.subscribe(), self.cluster, self.resolv_conf.clone(), address)
            .serve(sockets)
            .await;
        Ok(())
    }
}
