//! Keeps each Service's Endpoints, EndpointSlices and load balancer status.
//!
//! ```text
//! feeds --> world (views, who selects whom) --> wanted --> packing --> plan (writes)
//! ```

mod packing;
mod plan;
mod selection;
#[cfg(test)]
mod tests;
mod view;
mod wanted;
mod world;

use std::net::SocketAddrV4;

use jiff::Timestamp;
use muster_control::{Controller, Feed, Plan, Store, Update};
use muster_objects::Key;
use muster_objects::well_known::{ENDPOINT_SLICES, ENDPOINTS, NODES, PODS, SERVICES};
use muster_proto::v1::Collection;
use serde::de::DeserializeOwned;

use self::view::{Endpoints, Node, Pod, Service, Slice};
use self::world::World;

pub struct EndpointsController {
    store: Store,
    world: World,
    services: Feed<Service>,
    endpoints: Feed<Endpoints>,
    slices: Feed<Slice>,
    /// Opened by the first Service with a selector. Until then, pods cost nothing here.
    pods: Option<Feed<Pod>>,
    /// Opened by the first LoadBalancer.
    nodes: Option<Feed<Node>>,
}

impl EndpointsController {
    pub fn new(store: &Store, api: &[SocketAddrV4]) -> Self {
        Self {
            store: store.clone(),
            world: World::new(api),
            services: feed(store, SERVICES),
            endpoints: feed(store, ENDPOINTS),
            slices: feed(store, ENDPOINT_SLICES),
            pods: None,
            nodes: None,
        }
    }
}

fn feed<V: DeserializeOwned + Send + 'static>(store: &Store, resource: &str) -> Feed<V> {
    Feed::new(store, Collection::all(resource), |object| serde_json::from_slice(&object.json))
}

async fn next_if_open<V: Send + 'static>(feed: &mut Option<Feed<V>>) -> Update<V> {
    match feed {
        Some(feed) => feed.next().await,
        None => std::future::pending().await,
    }
}

impl Controller for EndpointsController {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        let keys = tokio::select! {
            update = self.services.next() => self.world.see_services(update),
            update = self.endpoints.next() => self.world.see_endpoints(update),
            update = self.slices.next() => self.world.see_slices(update),
            update = next_if_open(&mut self.pods) => self.world.see_pods(update),
            update = next_if_open(&mut self.nodes) => self.world.see_nodes(update),
        };
        if self.world.selection.is_in_use() {
            self.pods.get_or_insert_with(|| feed(&self.store, PODS));
        }
        if !self.world.balancers.is_empty() {
            self.nodes.get_or_insert_with(|| feed(&self.store, NODES));
        }
        keys
    }

    /// A feed that has just been opened holds up all plans until it has listed.
    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        let World { services, endpoints, slices, pods, nodes, .. } = &self.world;
        [(SERVICES, services.version()), (ENDPOINTS, endpoints.version()), (ENDPOINT_SLICES, slices.version())]
            .into_iter()
            .chain(self.pods.is_some().then(|| (PODS, pods.version())))
            .chain(self.nodes.is_some().then(|| (NODES, nodes.version())))
    }

    fn plan(&mut self, service: &Key, _: Timestamp) -> Plan {
        Plan { writes: plan::plan(&self.world, service), ..Plan::default() }
    }
}
