//! The controller's picture of the cluster. Each update gives the Services that it concerns.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use muster_control::{Cache, Change, Index, Update};
use muster_objects::Key;
use muster_objects::well_known::SERVICE_NAME_LABEL;

use super::selection::Selection;
use super::view::{Backend, Endpoints, Node, Pod, Service, Slice};
use super::wanted::{MIRRORED, SELECTED, SLICE_MANAGER_LABEL};

/// Each node's change rewrites every LoadBalancer, and no client tries more addresses than this.
const MAX_INGRESS: usize = 100;

#[derive(Default)]
pub struct World {
    /// Where the Service `kubernetes` leads.
    pub api: BTreeSet<SocketAddrV4>,
    pub services: Cache<Service>,
    pub endpoints: Cache<Endpoints>,
    pub slices: Cache<Slice>,
    pub pods: Cache<Pod>,
    pub nodes: Cache<Node>,
    pub selection: Selection,
    /// The slices that this controller manages, by Service.
    pub own_slices: Index<Key>,
    pub balancers: BTreeSet<Key>,
    pub ingress: Vec<Ipv4Addr>,
}

impl World {
    pub fn new(api: &[SocketAddrV4]) -> Self {
        Self { api: api.iter().copied().collect(), ..Self::default() }
    }

    pub fn see_services(&mut self, update: Update<Service>) -> Vec<Key> {
        let changes = self.services.apply(update);
        for Change { key, old, new, .. } in &changes {
            if new.as_deref().is_some_and(Service::is_balanced_here) {
                self.balancers.insert(key.clone());
            } else {
                self.balancers.remove(key);
            }
            let [old, new] = [old, new].map(|service| service.as_deref().and_then(Service::selector));
            if old == new {
                continue;
            }
            if let Some(selector) = old {
                self.selection.remove_service(key, selector);
            }
            if let Some(selector) = new {
                self.selection.add_service(key, selector);
                for (pod, view) in self.pods.in_namespace(&key.namespace) {
                    if view.0.as_ref().is_some_and(|backend| backend.labels.includes(selector)) {
                        self.selection.join(key, pod);
                    }
                }
            }
        }
        changes.into_iter().map(|change| change.key).collect()
    }

    pub fn see_pods(&mut self, update: Update<Pod>) -> Vec<Key> {
        let mut concerned = Vec::new();
        for Change { key, old, new, .. } in self.pods.apply(update).into_iter().filter(|it| it.old != it.new) {
            let [left, joined] =
                [&old, &new].map(|pod| self.selecting(&key, pod.as_ref().and_then(|it| it.0.as_deref())));
            left.iter().for_each(|service| self.selection.leave(service, &key));
            joined.iter().for_each(|service| self.selection.join(service, &key));
            concerned.extend(left.into_iter().chain(joined));
        }
        concerned
    }

    fn selecting(&self, pod: &Key, backend: Option<&Backend>) -> Vec<Key> {
        let Some(Backend { labels, .. }) = backend else { return Vec::new() };
        let selects = |service: &&Key| {
            let selector = self.services.get(service).and_then(|service| service.selector());
            service.namespace == pod.namespace && selector.is_some_and(|selector| labels.includes(selector))
        };
        self.selection.candidates(pod, labels).filter(selects).cloned().collect()
    }

    pub fn see_endpoints(&mut self, update: Update<Endpoints>) -> Vec<Key> {
        self.endpoints.apply(update).into_iter().map(|change| change.key).collect()
    }

    pub fn see_slices(&mut self, update: Update<Slice>) -> Vec<Key> {
        let mut concerned = Vec::new();
        for change in self.slices.apply(update) {
            let service_of = |slice: &Slice| {
                let labels = &slice.metadata.labels;
                labels.get(SLICE_MANAGER_LABEL).filter(|manager| [SELECTED, MIRRORED].contains(manager))?;
                Some(Key::new(&change.key.namespace, labels.get(SERVICE_NAME_LABEL)?))
            };
            self.own_slices.follow(&change, service_of);
            concerned.extend([&change.old, &change.new].into_iter().flatten().filter_map(|slice| service_of(slice)));
        }
        concerned
    }

    pub fn see_nodes(&mut self, update: Update<Node>) -> Vec<Key> {
        if self.nodes.apply(update).iter().all(|change| change.old == change.new) {
            return Vec::new();
        }
        let addresses: BTreeSet<_> = self.nodes.iter().filter_map(|(_, node)| node.0).collect();
        let ingress: Vec<_> = addresses.into_iter().take(MAX_INGRESS).collect();
        if std::mem::replace(&mut self.ingress, ingress) == self.ingress {
            return Vec::new();
        }
        self.balancers.iter().cloned().collect()
    }
}
