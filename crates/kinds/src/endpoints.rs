//! Endpoints, and the checks that Services and EndpointSlices share with them.
//!
//! A loopback address passes here, since the pods of the `process` runtime have one. The store decides who may write it.

use jiff::Timestamp;
use muster_objects::network::check_endpoint_address;
use muster_objects::{names, well_known};
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::pod_spec::{PORTS, check_ip};
use crate::{Column, Kind, table, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::ENDPOINTS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Endpoints",
    plural: "endpoints",
    singular: "endpoints",
    short_names: &["ep"],
    namespaced: true,
    columns: &[Column::NAME, Column::text("Endpoints", "The first ready addresses, with their ports."), Column::AGE],
    rules: &Endpoints,
    ..Kind::PLAIN
};

struct Endpoints;

impl Rules for Endpoints {
    fn fill_defaults(&self, endpoints: &mut Value, _: Option<&Value>) {
        let ports = endpoints.items_at("subsets").flat_map(|subset| subset.items_at("ports"));
        ports.for_each(|port| port.fill("protocol", "TCP"));
    }

    fn validate(&self, endpoints: &Value, _: Option<&Value>, root: &Field) {
        for (subset, at) in root.child("subsets").each(endpoints["subsets"].items()) {
            if subset["addresses"].is_blank() && subset["notReadyAddresses"].is_blank() {
                at.required("give `addresses` or `notReadyAddresses`");
            }
            for list in ["addresses", "notReadyAddresses"] {
                for (address, at) in at.child(list).each(subset[list].items()) {
                    at.child("ip").spelled(address["ip"].text(), check_address);
                    check_host(address, &at);
                }
            }
            check_named_ports(subset["ports"].items(), &at.child("ports"));
        }
    }

    fn warnings(&self, endpoints: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::ENDPOINTS, "", endpoints, old)
    }

    fn cells(&self, endpoints: &Value, now: Timestamp) -> Vec<Value> {
        let subsets = endpoints["subsets"].items();
        let pairs = subsets.iter().flat_map(|subset| {
            let ports = if subset["ports"].is_blank() { &[Value::Null] } else { subset["ports"].items() };
            ports.iter().flat_map(|port| subset["addresses"].items().iter().map(move |address| (address, port)))
        });
        let shown = pairs.map(|(address, port)| match (address["ip"].text(), port["port"].integer()) {
            (ip, 0) => ip.to_owned(),
            (ip, port) if ip.contains(':') => format!("[{ip}]:{port}"),
            (ip, port) => format!("{ip}:{port}"),
        });
        let count = |subset: &Value| subset["addresses"].items().len() * subset["ports"].items().len().max(1);
        let summary = table::first_few(shown, subsets.iter().map(count).sum());
        let otherwise = if subsets.is_empty() { table::NONE } else { "" };
        vec![table::name(endpoints), table::text_or(&summary, otherwise), table::age(endpoints, now)]
    }
}

pub fn check_address(address: &str) -> Result<(), &'static str> {
    address.parse().map_or_else(|_| check_ip(address), check_endpoint_address)
}

pub fn check_host(endpoint: &Value, at: &Field) {
    at.child("hostname").spelled_unless_blank(&endpoint["hostname"], names::check_dns_label);
    at.child("nodeName").spelled_unless_blank(&endpoint["nodeName"], names::check_dns_subdomain);
}

/// Ports that each have a number, and a name if there are several.
pub fn check_named_ports(ports: &[Value], at: &Field) {
    for (port, at) in at.each(ports) {
        if ports.len() > 1 {
            at.child("name").present(port["name"].text());
        }
        at.child("port").within(Some(port["port"].integer()), PORTS);
        check_port_words(port, &at);
    }
}

pub fn check_port_words(port: &Value, at: &Field) {
    at.child("name").spelled_unless_blank(&port["name"], names::check_dns_label);
    at.child("protocol").one_of(port["protocol"].text(), &["SCTP", "TCP", "UDP"]);
    at.child("appProtocol").spelled_unless_blank(&port["appProtocol"], names::check_qualified_name);
}
