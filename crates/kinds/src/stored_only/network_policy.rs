//! NetworkPolicies.

use std::net::IpAddr;

use jiff::Timestamp;
use serde_json::Value;

use super::{check_selector, one_of_if_set, warning};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, pod_spec, table};

pub const KIND: Kind = Kind {
    resource: "networkpolicies.networking.k8s.io",
    group: "networking.k8s.io",
    version: "v1",
    api_version: "networking.k8s.io/v1",
    kind: "NetworkPolicy",
    plural: "networkpolicies",
    singular: "networkpolicy",
    short_names: &["netpol"],
    namespaced: true,
    has_generation: true,
    columns: &[Column::NAME, Column::text("Pod-Selector", "The pods that it is about."), Column::AGE],
    rules: &Policies,
    ..Kind::PLAIN
};

/// Each list of rules, and the name of a rule's peers.
const DIRECTIONS: [(&str, &str); 2] = [("ingress", "from"), ("egress", "to")];
const SELECTORS: [&str; 2] = ["podSelector", "namespaceSelector"];

struct Policies;

impl Rules for Policies {
    fn fill_defaults(&self, policy: &mut Value, _: Option<&Value>) {
        let spec = policy.map_at("spec");
        spec.map_at("podSelector");
        let types = if spec["egress"].is_blank() { vec!["Ingress"] } else { vec!["Ingress", "Egress"] };
        spec.fill("policyTypes", types);
        for (direction, _) in DIRECTIONS {
            let ports = spec.items_at(direction).flat_map(|rule| rule.items_at("ports"));
            ports.for_each(|port| port.fill("protocol", "TCP"));
        }
    }

    fn validate(&self, policy: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&policy["spec"], root.child("spec"));
        check_selector(&spec["podSelector"], &at.child("podSelector"));
        for (direction, peers) in DIRECTIONS {
            for (rule, at) in at.child(direction).each(spec[direction].items()) {
                at.child("ports").each(rule["ports"].items()).for_each(|(port, at)| check_port(port, &at));
                at.child(peers).each(rule[peers].items()).for_each(|(peer, at)| check_peer(peer, &at));
            }
        }
        for (direction, at) in at.child("policyTypes").each(spec["policyTypes"].items()) {
            at.one_of(direction.text(), &["Ingress", "Egress"]);
        }
    }

    fn warnings(&self, policy: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, "it is not enforced, so every pod can still reach every other", policy, old)
    }

    fn cells(&self, policy: &Value, now: Timestamp) -> Vec<Value> {
        let selector = &policy["spec"]["podSelector"];
        let labels = selector["matchLabels"].entries().map(|(key, value)| format!("{key}={}", value.text()));
        let expressions = selector["matchExpressions"].items().iter().map(|term| {
            let (key, values) = (term["key"].text(), Vec::from_iter(term["values"].items().iter().map(Read::text)));
            match term["operator"].text() {
                "Exists" => key.into(),
                "DoesNotExist" => format!("!{key}"),
                operator => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
            }
        });
        let selector = Vec::from_iter(labels.chain(expressions)).join(",");
        vec![table::name(policy), table::text_or(&selector, table::NONE), table::age(policy, now)]
    }
}

fn check_port(port: &Value, at: &Field) {
    one_of_if_set(&port["protocol"], &["SCTP", "TCP", "UDP"], &at.child("protocol"));
    at.child("port").within(port["port"].as_i64(), pod_spec::PORTS);
    at.child("port").spelled_unless_blank(&port["port"], pod_spec::check_port_name);
    match (port["port"].as_i64(), port["endPort"].as_i64()) {
        (Some(first), last) => at.child("endPort").within(last, first..=*pod_spec::PORTS.end()),
        (None, Some(last)) => at.child("endPort").invalid(last, "needs a `port` that is a number"),
        (None, None) => {}
    }
}

fn check_peer(peer: &Value, at: &Field) {
    SELECTORS.iter().for_each(|name| check_selector(&peer[name], &at.child(name)));
    let selects = SELECTORS.iter().any(|name| !peer[name].is_null());
    match peer.get("ipBlock") {
        None if selects => {}
        None => at.required("give a selector or an ipBlock"),
        Some(_) if selects => at.forbidden("an ipBlock cannot stand beside a selector"),
        Some(block) => {
            at.child("ipBlock.cidr").present_and_spelled(block["cidr"].text(), check_range);
            let exceptions = at.child("ipBlock.except");
            exceptions.each(block["except"].items()).for_each(|(range, at)| at.spelled(range.text(), check_range));
        }
    }
}

fn check_range(range: &str) -> Result<(), &'static str> {
    let (address, length) = range.split_once('/').unwrap_or_default();
    match (address.parse(), length.parse::<u8>()) {
        (Ok(IpAddr::V4(_)), Ok(..=32)) | (Ok(IpAddr::V6(_)), Ok(..=128)) => Ok(()),
        _ => Err("must be an address range, such as 192.0.2.0/24"),
    }
}
