//! Decides where each address and port of a Service leads from this node. It does no I/O.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use jiff::Timestamp;
use muster_objects::Key;
use muster_objects::network::{Ipv4Net, MACHINE_PORTS};
use muster_objects::well_known::DEFAULT_NAMESPACE;

use crate::catalog::Catalog;
use crate::views::{Endpoint, Port, Protocol};

/// What a client dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub address: SocketAddrV4,
    pub protocol: Protocol,
}

/// Of two Services that want one frontend, the earlier kind has it, and then the older Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    NodePort,
    Balancer,
    ExternalIp,
}

/// Sorted, with no repeats.
pub type Backends = Arc<[SocketAddrV4]>;

#[derive(Debug, PartialEq)]
pub struct Route {
    pub kind: Kind,
    pub service: Key,
    pub backends: Backends,
    /// Those for clients outside the cluster, under `externalTrafficPolicy: Local`.
    pub outside: Option<Backends>,
    pub affinity_seconds: Option<u32>,
    /// Who may connect, if not everybody.
    pub sources: Option<Box<[Ipv4Net]>>,
}

#[derive(Debug)]
pub struct Change {
    pub frontend: Frontend,
    pub old: Option<Arc<Route>>,
    pub new: Option<Arc<Route>>,
}

/// What the routes depend on, apart from the catalog.
pub struct Viewpoint {
    /// The node whose endpoints are local. With none, all are.
    pub node: Option<String>,
    /// Where node ports are served.
    pub addresses: Vec<Ipv4Addr>,
    /// Stands in for the endpoints of the Service `kubernetes`.
    pub api_relay: Option<SocketAddrV4>,
}

type Claim = (Timestamp, Arc<Route>);

pub struct Frontends {
    viewpoint: Viewpoint,
    /// The winner comes first.
    claims: BTreeMap<Frontend, Vec<Claim>>,
    by_service: BTreeMap<Key, Vec<Frontend>>,
}

impl Frontends {
    pub fn new(viewpoint: Viewpoint) -> Self {
        Self { viewpoint, claims: BTreeMap::new(), by_service: BTreeMap::new() }
    }

    /// Looks at these Services again, and says which frontends now lead elsewhere.
    pub fn update<'a>(&mut self, catalog: &Catalog, services: impl IntoIterator<Item = &'a Key>) -> Vec<Change> {
        let mut before = BTreeMap::new();
        for key in services {
            for frontend in self.by_service.remove(key).unwrap_or_default() {
                before.entry(frontend).or_insert_with(|| self.route(frontend));
                self.claims.entry(frontend).or_default().retain(|(_, route)| route.service != *key);
            }
            for (frontend, claim) in self.viewpoint.claims(catalog, key) {
                before.entry(frontend).or_insert_with(|| self.route(frontend));
                self.by_service.entry(key.clone()).or_default().push(frontend);
                let claims = self.claims.entry(frontend).or_default();
                claims.reserve_exact(1);
                claims.push(claim);
                claims.sort_by_key(|(created, route)| (route.kind, *created, route.service.clone()));
            }
        }
        let changes = before.into_iter().filter_map(|(frontend, old)| {
            let new = self.route(frontend);
            if new.is_none() {
                self.claims.remove(&frontend);
            }
            (old != new).then_some(Change { frontend, old, new })
        });
        changes.collect()
    }

    fn route(&self, frontend: Frontend) -> Option<Arc<Route>> {
        Some(self.claims.get(&frontend)?.first()?.1.clone())
    }
}

impl Viewpoint {
    fn claims(&self, catalog: &Catalog, key: &Key) -> Vec<(Frontend, Claim)> {
        let mut claims = Vec::new();
        let Some(service) = catalog.services.get(key).filter(|service| !service.has_other_proxy) else { return claims };
        let Some(cluster_ip) = service.cluster_ip else { return claims };
        for port in service.ports.iter().filter(|port| matches!(port.protocol, Protocol::Tcp | Protocol::Udp)) {
            let (all, local) = (self.backends(catalog, key, port, false), || self.backends(catalog, key, port, true));
            let internal = if service.is_internally_local { local() } else { all.clone() };
            let outside = service.is_externally_local.then(local);
            let balancer_ips = if MACHINE_PORTS.contains(&port.port) { &[] } else { &service.balancer_ips[..] };
            let wanted = [
                (Kind::ClusterIp, &[cluster_ip][..], port.port),
                (Kind::NodePort, &self.addresses, port.node_port),
                (Kind::Balancer, balancer_ips, port.port),
                (Kind::ExternalIp, &service.external_ips, port.port),
            ];
            for (kind, addresses, number) in wanted.into_iter().filter(|(.., number)| *number != 0) {
                let route = Arc::new(Route {
                    kind,
                    service: key.clone(),
                    backends: if kind == Kind::ClusterIp { internal.clone() } else { all.clone() },
                    outside: outside.clone().filter(|_| kind != Kind::ClusterIp),
                    affinity_seconds: service.affinity_seconds,
                    sources: service.source_ranges.clone().filter(|_| kind == Kind::Balancer),
                });
                claims.extend(addresses.iter().map(|address| {
                    let frontend = Frontend { address: SocketAddrV4::new(*address, number), protocol: port.protocol };
                    (frontend, (service.created, route.clone()))
                }));
            }
        }
        claims
    }

    /// The ready endpoints or, failing those, the ones that still serve while they terminate.
    fn backends(&self, catalog: &Catalog, key: &Key, port: &Port, only_local: bool) -> Backends {
        if let Some(relay) = self.api_relay
            && (&*key.namespace, &*key.name, port.protocol) == (DEFAULT_NAMESPACE, "kubernetes", Protocol::Tcp)
        {
            return [relay].into();
        }
        let is_near = |endpoint: &Endpoint| !only_local || self.node.as_ref().is_none_or(|own| **own == *endpoint.node);
        let those = |test: fn(&Endpoint) -> bool| {
            let mut found = Vec::new();
            for slice in catalog.slices_of(key) {
                let target = slice.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol);
                if let Some(target) = target.filter(|target| target.port != 0) {
                    let endpoints = slice.endpoints.iter().filter(|endpoint| test(endpoint) && is_near(endpoint));
                    found.extend(endpoints.map(|endpoint| SocketAddrV4::new(endpoint.address, target.port)));
                }
            }
            found.sort_unstable();
            found.dedup();
            found
        };
        let ready = those(|endpoint| endpoint.is_ready);
        if ready.is_empty() { those(|endpoint| endpoint.is_draining) } else { ready }.into()
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn frontends() -> Frontends {
        let addresses = vec![Ipv4Addr::new(192, 0, 2, 1)];
        Frontends::new(Viewpoint { node: Some("here".into()), addresses, api_relay: None })
    }

    fn endpoint(host: u8, node: &str, conditions: Value) -> Value {
        json!({"addresses": [format!("10.244.0.{host}")], "nodeName": node, "conditions": conditions})
    }

    /// Each changed frontend, with the last bytes of its back ends for the cluster and for the outside.
    fn summary(frontends: &mut Frontends, catalog: &Catalog, name: &str) -> Vec<String> {
        let hosts = |backends: &Backends| backends.iter().map(|each| each.ip().octets()[3]).collect::<Vec<_>>();
        let describe = |Change { frontend, new, .. }| match new {
            Some(new) => {
                format!("{} {:?} {:?}", frontend.address, hosts(&new.backends), new.outside.as_ref().map(hosts))
            }
            None => format!("{} gone", frontend.address),
        };
        frontends.update(catalog, [&Key::new("shop", name)]).into_iter().map(describe).collect()
    }

    #[test]
    fn terminating_endpoints_serve_only_where_none_is_ready() {
        let (mut catalog, mut frontends) = (Catalog::default(), frontends());
        let ports = json!([{"port": 80, "nodePort": 30080}]);
        let spec = json!({"clusterIP": "10.96.0.5", "ports": ports, "externalTrafficPolicy": "Local"});
        catalog.set_service("web", Some(json!({"spec": spec})));
        let draining = endpoint(3, "here", json!({"ready": false, "serving": true, "terminating": true}));
        let unready = endpoint(4, "here", json!({"ready": false, "serving": false, "terminating": true}));
        catalog.set_endpoints("web", json!([endpoint(2, "there", json!({})), draining, unready]));
        assert_eq!(
            summary(&mut frontends, &catalog, "web"),
            ["10.96.0.5:80 [2] None", "192.0.2.1:30080 [2] Some([3])"]
        );
        assert_eq!(summary(&mut frontends, &catalog, "web"), [""; 0]);
        catalog.set_endpoints("web", json!([draining, unready]));
        assert_eq!(
            summary(&mut frontends, &catalog, "web"),
            ["10.96.0.5:80 [3] None", "192.0.2.1:30080 [3] Some([3])"]
        );
    }

    #[test]
    fn an_internal_local_policy_narrows_only_the_cluster_ip() {
        let mut catalog = Catalog::default();
        let ports = json!([{"port": 80, "nodePort": 30080}]);
        let spec = json!({"clusterIP": "10.96.0.5", "ports": ports, "internalTrafficPolicy": "Local"});
        catalog.set_service("web", Some(json!({"spec": spec})));
        catalog.set_endpoints("web", json!([endpoint(2, "there", json!({})), endpoint(3, "here", json!({}))]));
        assert_eq!(
            summary(&mut frontends(), &catalog, "web"),
            ["10.96.0.5:80 [3] None", "192.0.2.1:30080 [2, 3] None"]
        );
    }

    #[test]
    fn a_load_balancer_leaves_the_machines_their_own_ports_and_sctp_is_not_served() {
        let mut catalog = Catalog::default();
        let ports = json!([{"port": 22, "nodePort": 30022}, {"port": 80}, {"port": 81, "protocol": "SCTP"}]);
        let spec = json!({"type": "LoadBalancer", "clusterIP": "10.96.0.5", "ports": ports});
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        catalog.set_service("web", Some(json!({"spec": spec, "status": status})));
        assert_eq!(
            summary(&mut frontends(), &catalog, "web"),
            ["10.96.0.5:22 [] None", "10.96.0.5:80 [] None", "192.0.2.1:80 [] None", "192.0.2.1:30022 [] None"]
        );
    }

    #[test]
    fn an_external_ip_cannot_take_a_cluster_ip_until_that_is_free() {
        let (mut catalog, mut frontends) = (Catalog::default(), frontends());
        let spec = json!({"clusterIP": "10.96.0.6", "externalIPs": ["10.96.0.5", "}; flush ruleset"], "ports": [{"port": 80}]});
        catalog.set_service("a", Some(json!({"spec": spec})));
        catalog.set_endpoints("a", json!([endpoint(9, "here", json!({}))]));
        catalog.set_service("web", Some(json!({"spec": {"clusterIP": "10.96.0.5", "ports": [{"port": 80}]}})));
        assert_eq!(summary(&mut frontends, &catalog, "web"), ["10.96.0.5:80 [] None"]);
        assert_eq!(summary(&mut frontends, &catalog, "a"), ["10.96.0.6:80 [9] None"]);
        catalog.set_service("web", None);
        assert_eq!(summary(&mut frontends, &catalog, "web"), ["10.96.0.5:80 [9] None"]);
        catalog.set_service("a", None);
        assert_eq!(summary(&mut frontends, &catalog, "a"), ["10.96.0.5:80 gone", "10.96.0.6:80 gone"]);
        assert!(frontends.claims.is_empty() && frontends.by_service.is_empty());
    }
}
