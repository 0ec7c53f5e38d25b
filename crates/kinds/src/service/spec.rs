//! Validation of a Service's spec, which has its defaults.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use muster_objects::names;
use muster_objects::network::{Span, check_endpoint_address};
use serde_json::Value;

use super::{
    has_cluster_ip, is_balanced, is_headless, is_reached_from_outside, may_have_node_ports, needs_health_check_port,
};
use crate::endpoints::check_named_ports;
use crate::field::Field;
use crate::json::Read;
use crate::pod_spec::{PORTS, check_ip, check_port_name};

/// A day, as in Kubernetes.
const MAX_AFFINITY_SECONDS: i64 = 86_400;
const POLICIES: &[&str] = &["Cluster", "Local"];
const IPV4_ONLY: &str = "this cluster has only IPv4";
/// Every node keeps a rule for each pair of an address and a port, so a small object could otherwise fill them all.
const MAX_FRONTENDS: usize = 10_000;
pub const MAX_INGRESS: usize = 100;

pub fn validate(spec: &Value, old: Option<&Value>, at: &Field) {
    at.child("type").one_of(spec["type"].text(), &["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"]);
    if has_cluster_ip(spec) {
        check_cluster_ips(spec, at);
        check_families(spec, at);
    } else {
        check_external_name(spec, at);
    }
    check_ports(spec, &at.child("ports"));
    for (key, value) in spec["selector"].entries() {
        at.child("selector").spelled(key, names::check_qualified_name);
        at.child("selector").spelled(value.text(), names::check_label_value);
    }
    for (address, at) in at.child("externalIPs").each(spec["externalIPs"].items()) {
        at.spelled(address.text(), check_external_ip);
    }
    let addresses =
        1 + spec["externalIPs"].items().len() + if spec["type"] == "LoadBalancer" { MAX_INGRESS } else { 0 };
    if addresses.saturating_mul(spec["ports"].items().len()) > MAX_FRONTENDS {
        at.child("ports").forbidden(format_args!(
            "with up to {addresses} addresses, these make more than {MAX_FRONTENDS} pairs of address and port"
        ));
    }
    check_policies(spec, at);
    check_balancer(spec, at);
    if let Some(old) = old {
        check_changes(spec, old, at);
    }
}

fn check_cluster_ips(spec: &Value, at: &Field) {
    let (addresses, at) = (spec["clusterIPs"].items(), at.child("clusterIPs"));
    let Some(first) = addresses.first() else { return };
    if *first != spec["clusterIP"] {
        at.invalid(addresses, "the first entry must equal `clusterIP`");
    } else if addresses.len() > 1 {
        at.invalid(addresses, format_args!("must hold one address: {IPV4_ONLY}"));
    } else if is_headless(spec) && may_have_node_ports(spec) {
        at.index(0).invalid(first, format_args!("a {} Service cannot be headless", spec["type"].text()));
    } else if !is_headless(spec) && first.text().parse::<Ipv4Addr>().is_err() {
        at.index(0).invalid(first, "must be None or an IPv4 address, such as 10.96.0.10");
    }
}

fn check_families(spec: &Value, at: &Field) {
    // Such a Service has no address of either family, and Kubernetes gives it both.
    let takes_any = is_headless(spec) && spec["selector"].is_blank();
    let policy = spec["ipFamilyPolicy"].text();
    at.child("ipFamilyPolicy").one_of(policy, &["PreferDualStack", "RequireDualStack", "SingleStack"]);
    if policy == "RequireDualStack" && !takes_any {
        at.child("ipFamilyPolicy").invalid(policy, IPV4_ONLY);
    }
    let mut seen = BTreeSet::new();
    for (family, at) in at.child("ipFamilies").each(spec["ipFamilies"].items()) {
        at.one_of(family.text(), &["IPv4", "IPv6"]);
        if !seen.insert(family.text()) {
            at.duplicate(family);
        } else if family == "IPv6" && !takes_any {
            at.invalid(family, IPV4_ONLY);
        }
    }
}

fn check_external_name(spec: &Value, at: &Field) {
    for name in ["clusterIPs", "ipFamilies", "ipFamilyPolicy"].into_iter().filter(|name| !spec[name].is_blank()) {
        at.child(name).forbidden("an ExternalName Service has no address");
    }
    let name = spec["externalName"].text();
    at.child("externalName").present_and_spelled(name.strip_suffix('.').unwrap_or(name), names::check_dns_subdomain);
}

fn check_ports(spec: &Value, at: &Field) {
    let ports = spec["ports"].items();
    if ports.is_empty() && has_cluster_ip(spec) && !is_headless(spec) {
        at.required("");
    }
    check_named_ports(ports, at);
    let (mut names, mut numbers, mut node_ports) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (port, at) in at.each(ports) {
        let protocol = port["protocol"].text();
        if !port["name"].is_blank() && !names.insert(port["name"].text()) {
            at.child("name").duplicate(&port["name"]);
        }
        if !numbers.insert((protocol, port["port"].integer())) {
            at.duplicate(format!("{}/{protocol}", port["port"]));
        }
        match &port["targetPort"] {
            Value::String(name) => at.child("targetPort").spelled(name, check_port_name),
            number => at.child("targetPort").within(Some(number.integer()), PORTS),
        }
        let Some(node_port) = port["nodePort"].as_i64() else { continue };
        at.child("nodePort").within(Some(node_port), PORTS);
        if !may_have_node_ports(spec) {
            at.child("nodePort").forbidden(format_args!("may not be used when `type` is {}", spec["type"]));
        } else if !node_ports.insert((protocol, node_port)) {
            at.child("nodePort").duplicate(node_port);
        }
    }
}

fn check_external_ip(address: &str) -> Result<(), &'static str> {
    match address.parse::<IpAddr>() {
        Ok(address) if address.to_canonical().is_loopback() => Err("may not be a loopback address"),
        Ok(address) => check_endpoint_address(address),
        Err(_) => check_ip(address),
    }
}

fn check_policies(spec: &Value, at: &Field) {
    at.child("sessionAffinity").one_of(spec["sessionAffinity"].text(), &["ClientIP", "None"]);
    let timeout = spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].as_i64();
    at.child("sessionAffinityConfig.clientIP.timeoutSeconds").within(timeout, 1..=MAX_AFFINITY_SECONDS);
    let external = &spec["externalTrafficPolicy"];
    if is_reached_from_outside(spec) {
        at.child("externalTrafficPolicy").one_of(external.text(), POLICIES);
    } else if !external.is_blank() {
        at.child("externalTrafficPolicy").invalid(external, "is only for a Service that is reached from outside");
    }
    if let Some(policy) = spec["internalTrafficPolicy"].as_str() {
        at.child("internalTrafficPolicy").one_of(policy, POLICIES);
    }
    if let Some(preference) = spec["trafficDistribution"].as_str() {
        at.child("trafficDistribution").one_of(preference, &["PreferClose", "PreferSameZone", "PreferSameNode"]);
    }
}

fn check_balancer(spec: &Value, at: &Field) {
    // The capital is where Kubernetes reports it.
    let (ranges, ranges_at) = (&spec["loadBalancerSourceRanges"], at.child("LoadBalancerSourceRanges"));
    for (range, at) in ranges_at.each(ranges.items()) {
        if Span::parse(range.text().trim()).is_none() {
            at.invalid(range, "must be an address range, such as 10.1.0.0/24");
        }
    }
    if let Some(class) = spec["loadBalancerClass"].as_str() {
        at.child("loadBalancerClass").spelled(class, names::check_qualified_name);
    }
    if !is_balanced(spec) {
        let why = "may only be used when `type` is \"LoadBalancer\"";
        for name in ["allocateLoadBalancerNodePorts", "loadBalancerClass"] {
            if !spec[name].is_null() {
                at.child(name).forbidden(why);
            }
        }
        if !ranges.is_blank() {
            ranges_at.forbidden(why);
        }
    }
    let (port, at) = (spec["healthCheckNodePort"].as_i64(), at.child("healthCheckNodePort"));
    at.within(port, PORTS);
    if port.is_some() && !needs_health_check_port(spec) {
        at.invalid(port, "is only for a LoadBalancer whose `externalTrafficPolicy` is Local");
    } else if port.is_some() && spec["ports"].items().iter().any(|each| each["nodePort"].as_i64() == port) {
        at.invalid(port, "is also the node port of one of the Service's ports");
    }
}

fn check_changes(spec: &Value, old: &Value, at: &Field) {
    let changes = |name: &str, applies: fn(&Value) -> bool| applies(old) && applies(spec) && spec[name] != old[name];
    if changes("clusterIP", has_cluster_ip) {
        at.child("clusterIPs").index(0).invalid(&spec["clusterIPs"], "may not change once set");
    }
    if changes("loadBalancerClass", is_balanced) {
        at.child("loadBalancerClass").invalid(&spec["loadBalancerClass"], "may not change once set");
    }
    if changes("healthCheckNodePort", needs_health_check_port) {
        at.child("healthCheckNodePort").forbidden("may not change once set");
    }
}
