//! The cluster's Services with their slices, indexed for the rules and for DNS.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use muster_control::{Cache, Change, Feed, Store, Update};
use muster_objects::Key;
use muster_objects::well_known::{ENDPOINT_SLICES, SERVICES};
use muster_proto::v1::Collection;
use tokio::sync::watch;

use crate::views::{Endpoint, PodId, Service, Slice};

#[derive(Default)]
pub struct Catalog {
    pub services: Cache<Service>,
    pub slices: Cache<Slice>,
    /// Differs after each change, and after each list.
    pub revision: u64,
    /// The latest revision by which new connections are routed.
    pub served: watch::Sender<u64>,
    /// Pairs of a Service and the name of one of its slices.
    membership: BTreeSet<(Key, Arc<str>)>,
    /// Cluster IPs with their Services, and endpoints' addresses with their slices.
    cluster_ips: BTreeSet<(Ipv4Addr, Key)>,
    endpoints: BTreeSet<(Ipv4Addr, Key)>,
    /// Services that changed since [`take_changed`] was last called.
    changed: BTreeSet<Key>,
}

impl Catalog {
    /// Until then an absent Service or endpoint means nothing.
    pub fn is_complete(&self) -> bool {
        self.services.version().is_some() && self.slices.version().is_some()
    }

    pub fn slices_of<'a>(&'a self, service: &'a Key) -> impl Iterator<Item = &'a Slice> {
        let members = self.membership.range((service.clone(), "".into())..).take_while(move |(of, _)| of == service);
        let keys = members.map(|(_, name)| Key { namespace: service.namespace.clone(), name: name.clone() });
        keys.filter_map(|key| self.slices.get(&key).map(|slice| &**slice))
    }

    pub fn services_at(&self, cluster_ip: Ipv4Addr) -> impl Iterator<Item = &Key> {
        keys_at(&self.cluster_ips, cluster_ip)
    }

    /// The Services that have an endpoint at this address.
    pub fn services_behind(&self, address: Ipv4Addr) -> BTreeSet<Key> {
        keys_at(&self.endpoints, address).filter_map(|key| owner(key, self.slices.get(key)?)).collect()
    }

    /// One pod's entries in every slice.
    pub fn endpoints_of(&self, address: Ipv4Addr, pod: PodId) -> impl Iterator<Item = &Endpoint> {
        let slices = keys_at(&self.endpoints, address).filter_map(|key| self.slices.get(key));
        slices.flat_map(|slice| &slice.endpoints).filter(move |each| each.address == address && each.pod == pod)
    }

    pub fn update_services(&mut self, update: Update<Service>) {
        for Change { key, old, new } in apply(&mut self.services, update, &mut self.revision) {
            if let Some(address) = old.and_then(|service| service.cluster_ip) {
                self.cluster_ips.remove(&(address, key.clone()));
            }
            self.cluster_ips.extend(new.and_then(|service| Some((service.cluster_ip?, key.clone()))));
            self.changed.insert(key);
        }
    }

    pub fn update_slices(&mut self, update: Update<Slice>) {
        for Change { key, old, new } in apply(&mut self.slices, update, &mut self.revision) {
            if let Some(slice) = old
                && let Some(service) = owner(&key, &slice)
            {
                self.membership.remove(&(service.clone(), key.name.clone()));
                for endpoint in &slice.endpoints {
                    self.endpoints.remove(&(endpoint.address, key.clone()));
                }
                self.changed.insert(service);
            }
            if let Some(slice) = new
                && let Some(service) = owner(&key, &slice)
            {
                self.membership.insert((service.clone(), key.name.clone()));
                self.endpoints.extend(slice.endpoints.iter().map(|endpoint| (endpoint.address, key.clone())));
                self.changed.insert(service);
            }
        }
    }
}

/// Gives the changes that show in the views.
fn apply<V: PartialEq>(cache: &mut Cache<V>, update: Update<V>, revision: &mut u64) -> Vec<Change<V>> {
    let is_list = matches!(update, Update::Listed { .. });
    let mut changes = cache.apply(update);
    changes.retain(|change| change.old != change.new);
    *revision = revision.wrapping_add((is_list || !changes.is_empty()).into());
    changes
}

fn owner(key: &Key, slice: &Slice) -> Option<Key> {
    Some(Key { namespace: key.namespace.clone(), name: slice.service.as_deref()?.into() })
}

fn keys_at(index: &BTreeSet<(Ipv4Addr, Key)>, address: Ipv4Addr) -> impl Iterator<Item = &Key> {
    index.range((address, Key::new("", ""))..).take_while(move |(at, _)| *at == address).map(|(_, key)| key)
}

/// For the one reader that serves Services. It wakes nobody.
pub fn take_changed(catalog: &watch::Sender<Catalog>) -> BTreeSet<Key> {
    let mut changed = BTreeSet::new();
    catalog.send_if_modified(|catalog| {
        changed = std::mem::take(&mut catalog.changed);
        false
    });
    changed
}

/// Keeps the catalog current, for ever.
pub async fn follow(store: &Store, catalog: &watch::Sender<Catalog>) -> anyhow::Result<()> {
    let mut services = Feed::new(store, Collection::all(SERVICES), |object| Service::read(&object.json));
    let mut slices = Feed::new(store, Collection::all(ENDPOINT_SLICES), |object| Slice::read(&object.json));
    loop {
        tokio::select! {
            update = services.next() => catalog.send_modify(|catalog| catalog.update_services(update)),
            update = slices.next() => catalog.send_modify(|catalog| catalog.update_slices(update)),
        }
    }
}

#[cfg(test)]
impl Catalog {
    /// Sets or removes a Service in the namespace `shop`.
    pub fn set_service(&mut self, name: &str, object: Option<serde_json::Value>) {
        let view = object.map(|object| Service::read(object.to_string().as_bytes()).unwrap());
        self.update_services(Update::Changed { changes: vec![(Key::new("shop", name), view)], version: 1 });
    }

    /// Sets a Service's one slice, which leads its unnamed or `http` port to 8080 and its `dns` port to 5353.
    pub fn set_endpoints(&mut self, service: &str, endpoints: serde_json::Value) {
        let slice = serde_json::json!({
            "metadata": {"labels": {"kubernetes.io/service-name": service}}, "addressType": "IPv4", "endpoints": endpoints,
            "ports": [{"port": 8080}, {"name": "http", "port": 8080}, {"name": "dns", "protocol": "UDP", "port": 5353}],
        });
        let change =
            (Key::new("shop", &format!("{service}-1")), Some(Slice::read(slice.to_string().as_bytes()).unwrap()));
        self.update_slices(Update::Changed { changes: vec![change], version: 1 });
    }
}
