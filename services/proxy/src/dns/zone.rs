//! The cluster's names, as Kubernetes' DNS specification has them. It does no I/O.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use hickory_proto::rr::rdata::{A, CNAME, PTR, SOA, SRV, TXT};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use muster_objects::Key;
use muster_objects::network::{CLUSTER_DOMAIN, Ipv4Net};

use crate::catalog::Catalog;
use crate::views::{Endpoint, Port, Service};

/// Also how long an absence may be cached. It is short because endpoints come and go.
const TTL: u32 = 5;
const SPECIFICATION: &str = "1.1.0";
/// Ends a ring of ExternalNames.
const MAX_ALIASES: usize = 8;
/// Each SRV target's address takes a look through the endpoints. A client asks for those that are left out.
const MAX_ADDITIONAL: usize = 16;

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub records: Vec<Record>,
    /// The addresses of SRV records' targets.
    pub additional: Vec<Record>,
    pub end: End,
}

/// Where the name, or the last of its aliases, led.
#[derive(Debug, Default, PartialEq)]
pub enum End {
    #[default]
    Found,
    /// The name exists, with no record of that type.
    NoData,
    NoName,
    /// Only another server knows this name.
    Outside(Name),
    Ring,
}

pub struct Zone<'a> {
    pub catalog: &'a Catalog,
    pub pods: Ipv4Net,
}

impl Zone<'_> {
    pub fn answer(&self, name: &Name, kind: RecordType) -> Answer {
        let (mut answer, mut name) = (Answer::default(), name.clone());
        for _ in 0..MAX_ALIASES {
            let found = match self.find(&name) {
                Ok(found) => found,
                Err(end) => return Answer { end, ..answer },
            };
            if let [RData::CNAME(CNAME(target))] = &found[..]
                && !matches!(kind, RecordType::CNAME | RecordType::ANY)
            {
                let alias = std::mem::replace(&mut name, target.clone());
                answer.records.extend(records(&alias, found));
                continue;
            }
            let wanted: Vec<_> =
                found.into_iter().filter(|it| kind == RecordType::ANY || it.record_type() == kind).collect();
            answer.end = if wanted.is_empty() { End::NoData } else { End::Found };
            for data in wanted.iter().take(MAX_ADDITIONAL) {
                if let RData::SRV(SRV { target, .. }) = data {
                    let addresses = self.find(target).unwrap_or_default().into_iter();
                    answer.additional.extend(records(target, addresses.filter(|it| matches!(it, RData::A(_)))));
                }
            }
            answer.records.extend(records(&name, wanted));
            return answer;
        }
        Answer { end: End::Ring, ..Answer::default() }
    }

    /// A name's records of every type.
    fn find(&self, name: &Name) -> Result<Vec<RData>, End> {
        let labels: Vec<_> = name.iter().map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
        let labels: Vec<_> = labels.iter().map(String::as_str).collect();
        if let [d, c, b, a, "in-addr", "arpa"] = labels[..]
            && let Ok(address) = format!("{a}.{b}.{c}.{d}").parse()
        {
            return match self.names_of(address) {
                names if !names.is_empty() => Ok(names),
                _ if self.pods.contains(&address) => Err(End::NoName),
                _ => Err(End::Outside(name.clone())),
            };
        }
        let domain: Vec<_> = CLUSTER_DOMAIN.split('.').collect();
        let found = match labels.strip_suffix(&domain[..]).ok_or_else(|| End::Outside(name.clone()))? {
            [] => Some(vec![start_of_authority().data]),
            ["dns-version"] => {
                TXT::try_new(std::iter::once(SPECIFICATION.as_bytes())).ok().map(|text| vec![RData::TXT(text)])
            }
            ["svc" | "pod"] | [_, "pod"] => Some(Vec::new()),
            [address, _, "pod"] => address.replace('-', ".").parse().ok().map(|address| vec![RData::A(A(address))]),
            [namespace, "svc"] => self.catalog.services.in_namespace(namespace).next().map(|_| Vec::new()),
            [below @ .., service, namespace, "svc"] => self.in_service(&Key::new(namespace, service), below),
            _ => None,
        };
        found.ok_or(End::NoName)
    }

    fn in_service(&self, key: &Key, below: &[&str]) -> Option<Vec<RData>> {
        let service = self.catalog.services.get(key)?;
        let some = |found: Vec<RData>| Some(found).filter(|found| !found.is_empty());
        let addresses = |host: Option<&str>| {
            let endpoints = self.ready(key).filter(|endpoint| host.is_none_or(|host| is_called(endpoint, host)));
            let addresses: BTreeSet<_> = endpoints.map(|endpoint| endpoint.address).collect();
            addresses.into_iter().map(|address| RData::A(A(address))).collect::<Vec<_>>()
        };
        match (below, &service.external_name) {
            ([], Some(target)) => Some(vec![RData::CNAME(CNAME(absolute(target.trim_end_matches('.'))?))]),
            (_, Some(_)) => None,
            ([], None) => {
                let own = service.cluster_ip.map_or_else(|| addresses(None), |address| vec![RData::A(A(address))]);
                Some([some(own)?, self.servers(key, service, |_| true)].concat())
            }
            ([host], None) => match host.strip_prefix('_') {
                Some(protocol) => some(self.servers(key, service, |port| speaks(port, protocol))).map(|_| Vec::new()),
                None => some(addresses(Some(host))),
            },
            ([name, protocol], None) => {
                let (name, protocol) = (name.strip_prefix('_')?, protocol.strip_prefix('_')?);
                some(
                    self.servers(key, service, |port| {
                        !name.is_empty() && *port.name == *name && speaks(port, protocol)
                    }),
                )
            }
            _ => None,
        }
    }

    /// SRV records: of the Service itself or, if it is headless, of each endpoint.
    fn servers(&self, key: &Key, service: &Service, test: impl Fn(&Port) -> bool) -> Vec<RData> {
        let mut servers = BTreeSet::new();
        if service.cluster_ip.is_some() {
            servers.extend(service.ports.iter().filter(|port| test(port)).map(|port| (service_name(key), port.port)));
        } else {
            for slice in self.catalog.slices_of(key) {
                for port in slice.ports.iter().filter(|port| port.port != 0 && test(port)) {
                    let ready = slice.endpoints.iter().filter(|endpoint| endpoint.is_ready);
                    servers.extend(ready.map(|endpoint| (endpoint_name(key, endpoint), port.port)));
                }
            }
        }
        let weight = (100 / servers.len().clamp(1, 100)) as u16;
        let record = |(name, port): (String, u16)| Some(RData::SRV(SRV::new(0, weight, port, absolute(&name)?)));
        servers.into_iter().filter_map(record).collect()
    }

    fn names_of(&self, address: Ipv4Addr) -> Vec<RData> {
        let mut names: BTreeSet<_> = self.catalog.services_at(address).map(service_name).collect();
        for key in self.catalog.services_behind(address) {
            let Some(service) = self.catalog.services.get(&key).filter(|it| it.external_name.is_none()) else {
                continue;
            };
            let is_named = |endpoint: &&Endpoint| endpoint.hostname.is_some() || service.cluster_ip.is_none();
            let endpoints = self.ready(&key).filter(|endpoint| endpoint.address == address).filter(is_named);
            names.extend(endpoints.map(|endpoint| endpoint_name(&key, endpoint)));
        }
        names.iter().filter_map(|name| Some(RData::PTR(PTR(absolute(name)?)))).collect()
    }

    fn ready<'a>(&'a self, service: &'a Key) -> impl Iterator<Item = &'a Endpoint> {
        self.catalog.slices_of(service).flat_map(|slice| &slice.endpoints).filter(|endpoint| endpoint.is_ready)
    }
}

fn speaks(port: &Port, protocol: &str) -> bool {
    port.protocol.to_string() == protocol
}

fn is_called(endpoint: &Endpoint, host: &str) -> bool {
    match &endpoint.hostname {
        Some(hostname) => **hostname == *host,
        None => host.replace('-', ".").parse() == Ok(endpoint.address),
    }
}

fn service_name(key: &Key) -> String {
    format!("{}.{}.svc.{CLUSTER_DOMAIN}", key.name, key.namespace)
}

fn endpoint_name(service: &Key, endpoint: &Endpoint) -> String {
    let host = endpoint.hostname.as_deref().map_or_else(|| endpoint.address.to_string().replace('.', "-"), Into::into);
    format!("{host}.{}", service_name(service))
}

fn absolute(name: &str) -> Option<Name> {
    Name::from_labels(name.split('.').map(str::as_bytes)).ok()
}

fn records(name: &Name, data: impl IntoIterator<Item = RData>) -> impl Iterator<Item = Record> {
    data.into_iter().map(|data| Record::from_rdata(name.clone(), TTL, data))
}

/// It goes with a negative answer, and says how long that holds.
pub fn start_of_authority() -> Record {
    let [zone, server, keeper] =
        ["", "ns.dns.", "hostmaster."].map(|host| absolute(&format!("{host}{CLUSTER_DOMAIN}")).unwrap_or_default());
    Record::from_rdata(zone, TTL, RData::SOA(SOA::new(server, keeper, 1, 7200, 1800, 86_400, TTL)))
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn catalog() -> Catalog {
        let mut catalog = Catalog::default();
        let ports = json!([{"name": "http", "port": 80}]);
        catalog.set_service("web", Some(json!({"spec": {"clusterIP": "10.96.0.5", "ports": ports}})));
        for name in ["db", "empty", "many"] {
            catalog.set_service(name, Some(json!({"spec": {"clusterIP": "None", "ports": ports}})));
        }
        let unready = json!({"addresses": ["10.244.0.4"], "hostname": "db-2", "conditions": {"ready": false}});
        let named = json!({"addresses": ["10.244.0.2"], "hostname": "db-0"});
        catalog.set_endpoints("db", json!([named, {"addresses": ["10.244.0.3"]}, unready]));
        catalog
            .set_endpoints("many", (1..=200).map(|host| json!({"addresses": [format!("10.244.1.{host}")]})).collect());
        let aliases =
            [("in", "web.shop.svc.cluster.local"), ("out", "a.example."), ("ring", "ring.shop.svc.cluster.local")];
        for (name, target) in aliases {
            catalog.set_service(name, Some(json!({"spec": {"type": "ExternalName", "externalName": target}})));
        }
        catalog
    }

    #[test]
    fn each_kind_of_name_gets_its_records_or_the_right_denial() {
        use RecordType::{A, AAAA, CNAME, PTR, SRV};
        let catalog = catalog();
        let zone = Zone { catalog: &catalog, pods: "10.244.0.0/16".parse().unwrap() };
        let outside = |name| End::Outside(absolute(name).unwrap());
        let cases = [
            ("WEB.Shop.svc.~", A, "10.96.0.5", End::Found),
            ("web.shop.svc.~", AAAA, "", End::NoData),
            ("web.shop.shop.svc.~", A, "", End::NoName),
            ("a.example.shop.svc.~", A, "", End::NoName),
            ("web.svc.~", A, "", End::NoName),
            ("web.~", A, "", End::NoName),
            ("shop.svc.~", A, "", End::NoData),
            ("db.shop.svc.~", A, "10.244.0.2, 10.244.0.3", End::Found),
            ("empty.shop.svc.~", A, "", End::NoName),
            ("db-0.db.shop.svc.~", A, "10.244.0.2", End::Found),
            ("10-244-0-3.db.shop.svc.~", A, "10.244.0.3", End::Found),
            ("db-2.db.shop.svc.~", A, "", End::NoName),
            ("10-244-9-9.shop.pod.~", A, "10.244.9.9", End::Found),
            ("10-244-9.shop.pod.~", A, "", End::NoName),
            ("_http._tcp.web.shop.svc.~", SRV, "0 100 80 web.shop.svc.~, 10.96.0.5", End::Found),
            ("_http._udp.web.shop.svc.~", SRV, "", End::NoName),
            ("_tcp.web.shop.svc.~", SRV, "", End::NoData),
            (
                "_http._tcp.db.shop.svc.~",
                SRV,
                "0 50 8080 10-244-0-3.db.shop.svc.~, 0 50 8080 db-0.db.shop.svc.~, 10.244.0.3, 10.244.0.2",
                End::Found,
            ),
            ("5.0.96.10.in-addr.arpa.", PTR, "web.shop.svc.~", End::Found),
            ("2.0.244.10.in-addr.arpa.", PTR, "db-0.db.shop.svc.~", End::Found),
            ("4.0.244.10.in-addr.arpa.", PTR, "", End::NoName),
            ("1.2.0.192.in-addr.arpa.", PTR, "", outside("1.2.0.192.in-addr.arpa")),
            ("in.shop.svc.~", A, "web.shop.svc.~, 10.96.0.5", End::Found),
            ("out.shop.svc.~", A, "a.example.", outside("a.example")),
            ("out.shop.svc.~", CNAME, "a.example.", End::Found),
            ("ring.shop.svc.~", A, "", End::Ring),
            ("notcluster.local.", A, "", outside("notcluster.local")),
        ];
        for (name, kind, data, end) in cases {
            let answer = zone.answer(&Name::from_ascii(name.replace('~', "cluster.local.")).unwrap(), kind);
            let found: Vec<_> = answer.records.iter().chain(&answer.additional).map(|it| it.data.to_string()).collect();
            assert_eq!((&*found.join(", ").replace("cluster.local.", "~"), answer.end), (data, end), "{name} {kind}");
        }
    }
}
