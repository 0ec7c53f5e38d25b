//! Serves node ports and load balancer ports on loopback, without root.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_objects::network::Ipv4Net;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::catalog::{self, Catalog};
use crate::frontends::{Change, Frontend, Frontends, Kind, Route, Viewpoint};
use crate::relay::{MAX_CONNECTIONS, accept_each, splice};
use crate::topology::Place;
use crate::trouble::persist;
use crate::views::Protocol;

/// As long as the kernel keeps a UDP flow.
const FLOW_IDLE: Duration = Duration::from_secs(120);
const MAX_DATAGRAM_BYTES: usize = 65_536;
/// Datagrams that may wait for one flow's socket. Further ones are dropped.
const FLOW_BACKLOG: usize = 32;

type Current = watch::Receiver<Arc<Route>>;

/// Runs for ever. A machine has one loopback, so of the nodes that share it the eldest serves for all.
pub async fn serve(place: &Place, catalog: &watch::Sender<Catalog>) -> Result<()> {
    let mut news = catalog.subscribe();
    news.wait_for(Catalog::is_complete).await?;
    let address = place.addresses.iter().copied().find(Ipv4Addr::is_loopback).unwrap_or(Ipv4Addr::LOCALHOST);
    let mut frontends = Frontends::new(Viewpoint { node: None, addresses: vec![address], api_relay: None });
    let (mut ports, mut listeners) = (BTreeMap::<Frontend, watch::Sender<Arc<Route>>>::new(), JoinSet::new());
    let mut changed = catalog::take_changed(catalog);
    changed.extend(catalog.borrow().services.iter().map(|(key, _)| key.clone()));
    loop {
        let changes = frontends.update(&catalog.borrow(), changed.iter().filter(|_| place.is_eldest));
        for Change { frontend, new, .. } in changes {
            let is_here = *frontend.address.ip() == address;
            // With no endpoint the port is closed, which is the promptest refusal.
            let route = new.filter(|route| is_here && route.kind != Kind::ClusterIp && !route.backends.is_empty());
            match (route, ports.get(&frontend)) {
                (Some(route), Some(port)) => drop(port.send_replace(route)),
                (Some(route), None) => {
                    let (port, current) = watch::channel(route);
                    ports.insert(frontend, port);
                    listeners.spawn(listen(frontend, current));
                }
                (None, _) => drop(ports.remove(&frontend)),
            }
        }
        let revision = catalog.borrow().revision;
        catalog.borrow().served.send_replace(revision);
        news.changed().await?;
        while listeners.try_join_next().is_some() {}
        changed = catalog::take_changed(catalog);
    }
}

/// Runs until the route's sender is dropped.
async fn listen(Frontend { address, protocol }: Frontend, route: Current) {
    let failure = || format!("cannot serve {:?} on {protocol} {address}", route.borrow().service.to_string());
    let serve = async {
        if protocol == Protocol::Udp {
            let socket = persist(|| async { UdpSocket::bind(address).await.with_context(failure) }).await;
            carry_datagrams(Arc::new(socket), &route).await;
        } else {
            let listener = persist(|| async { TcpListener::bind(address).await.with_context(failure) }).await;
            accept_each(&listener, MAX_CONNECTIONS, |stream, client| {
                splice(stream, choices(&route.borrow(), client.ip()))
            })
            .await;
        }
    };
    let mut end = route.clone();
    tokio::select! {
        () = serve => {}
        _ = end.wait_for(|_| false) => {}
    }
}

/// The back ends in the order in which this client tries them.
fn choices(route: &Route, client: IpAddr) -> Vec<SocketAddrV4> {
    let holds_client = |range: &Ipv4Net| matches!(client, IpAddr::V4(client) if range.contains(&client));
    if route.sources.as_ref().is_some_and(|ranges| !ranges.iter().any(holds_client)) {
        return Vec::new();
    }
    let mut backends = route.backends.to_vec();
    if route.affinity_seconds.is_some() {
        backends.sort_by_cached_key(|backend| {
            let mut hasher = DefaultHasher::new();
            (client, backend).hash(&mut hasher);
            hasher.finish()
        });
    } else {
        fastrand::shuffle(&mut backends);
    }
    backends
}

async fn carry_datagrams(socket: Arc<UdpSocket>, route: &Current) {
    let mut flows = HashMap::<SocketAddr, (SocketAddrV4, mpsc::Sender<Vec<u8>>)>::new();
    let (mut tasks, mut buffer) = (JoinSet::new(), vec![0; MAX_DATAGRAM_BYTES]);
    loop {
        let (length, client) = tokio::select! {
            Ok(received) = socket.recv_from(&mut buffer) => received,
            Some(Ok(client)) = tasks.join_next() => {
                if flows.get(&client).is_some_and(|(_, flow)| flow.is_closed()) {
                    flows.remove(&client);
                }
                continue;
            }
            else => continue,
        };
        let route = route.borrow().clone();
        if flows.get(&client).is_none_or(|(backend, flow)| flow.is_closed() || !route.backends.contains(backend)) {
            let Some(&backend) = choices(&route, client.ip()).first() else { continue };
            // A client that asks each question from a new port would otherwise lock all others out.
            if flows.len() >= MAX_CONNECTIONS
                && let Some(&evicted) = flows.keys().next()
            {
                flows.remove(&evicted);
            }
            let (flow, datagrams) = mpsc::channel(FLOW_BACKLOG);
            flows.insert(client, (backend, flow));
            let socket = socket.clone();
            tasks.spawn(async move {
                carry_flow(&socket, client, backend, datagrams).await;
                client
            });
        }
        if let Some((_, flow)) = flows.get(&client) {
            let _ = flow.try_send(buffer[..length].to_vec());
        }
    }
}

/// Ends when the flow is idle, dropped or refused.
async fn carry_flow(
    front: &UdpSocket,
    client: SocketAddr,
    backend: SocketAddrV4,
    mut datagrams: mpsc::Receiver<Vec<u8>>,
) -> Option<()> {
    let back = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.ok()?;
    back.connect(backend).await.ok()?;
    loop {
        tokio::select! {
            datagram = timeout(FLOW_IDLE, datagrams.recv()) => {
                back.send(&datagram.ok()??).await.ok()?;
            }
            _ = back.readable() => {
                let mut reply = Vec::with_capacity(MAX_DATAGRAM_BYTES);
                if back.try_recv_buf(&mut reply).is_ok() {
                    front.send_to(&reply, client).await.ok()?;
                }
            }
        }
    }
}
