//! EndpointSlices.

use std::collections::BTreeSet;

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::Value;

use crate::endpoints::{check_address, check_host, check_port_words};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::pod_spec::PORTS;
use crate::{Column, Kind, table, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::ENDPOINT_SLICES,
    group: "discovery.k8s.io",
    version: "v1",
    api_version: "discovery.k8s.io/v1",
    kind: "EndpointSlice",
    plural: "endpointslices",
    singular: "endpointslice",
    namespaced: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("AddressType", "The family of its addresses."),
        Column::text("Ports", "Its first ports."),
        Column::text("Endpoints", "Its first addresses."),
        Column::AGE,
    ],
    rules: &EndpointSlices,
    ..Kind::PLAIN
};

/// Kubernetes' limits.
const MAX_ENDPOINTS: usize = 1000;
const MAX_ADDRESSES: usize = 100;
const MAX_PORTS: usize = 20_000;
const UNSET: &str = "<unset>";

struct EndpointSlices;

impl Rules for EndpointSlices {
    fn fill_defaults(&self, slice: &mut Value, _: Option<&Value>) {
        for port in slice.items_at("ports") {
            port.fill("name", "");
            port.fill("protocol", "TCP");
        }
    }

    fn validate(&self, slice: &Value, old: Option<&Value>, root: &Field) {
        let (family, at) = (slice["addressType"].text(), root.child("addressType"));
        if at.present(family) {
            at.one_of(family, &["FQDN", "IPv4", "IPv6"]);
        }
        if old.is_some_and(|old| old["addressType"] != family) {
            at.invalid(family, "field is immutable");
        }
        let at = root.child("endpoints");
        for (endpoint, at) in at.each(at.at_most(slice["endpoints"].items(), MAX_ENDPOINTS)) {
            check_host(endpoint, &at);
            let at = at.child("addresses");
            if endpoint["addresses"].is_blank() {
                at.required("give at least one address");
            }
            for (address, entry) in at.each(at.at_most(endpoint["addresses"].items(), MAX_ADDRESSES)) {
                if matches!((family, address.text().contains(':')), ("IPv4", true) | ("IPv6", false)) {
                    at.invalid(address, format_args!("must be an {family} address"));
                } else {
                    entry.spelled(address.text(), |address| check_address_of(family, address));
                }
            }
        }
        let (at, mut names) = (root.child("ports"), BTreeSet::new());
        for (port, at) in at.each(at.at_most(slice["ports"].items(), MAX_PORTS)) {
            check_port_words(port, &at);
            at.child("port").within(port["port"].as_i64(), PORTS);
            if !names.insert(port["name"].text()) {
                at.child("name").duplicate(&port["name"]);
            }
        }
    }

    fn warnings(&self, slice: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::ENDPOINT_SLICE, "", slice, old)
    }

    fn cells(&self, slice: &Value, now: Timestamp) -> Vec<Value> {
        let ports = slice["ports"].items().iter().map(|port| match (port["port"].as_i64(), port["name"].text()) {
            (Some(number), _) => number.to_string(),
            (None, "") => "*".into(),
            (None, name) => name.into(),
        });
        let addresses = || slice["endpoints"].items().iter().flat_map(|endpoint| endpoint["addresses"].items());
        vec![
            table::name(slice),
            slice["addressType"].text().into(),
            table::text_or(&table::first_few(ports, slice["ports"].items().len()), UNSET),
            table::text_or(&table::first_few(addresses().map(|it| it.text().into()), addresses().count()), UNSET),
            table::age(slice, now),
        ]
    }
}

fn check_address_of(family: &str, address: &str) -> Result<(), &'static str> {
    match family {
        "IPv4" | "IPv6" => check_address(address),
        "FQDN" => match address.strip_suffix('.').unwrap_or(address) {
            name if name.contains('.') => names::check_dns_subdomain(name),
            _ => Err("must be a domain name of at least two parts"),
        },
        _ => Ok(()),
    }
}
