//! Validation of a pod's ports, host names and resolver.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use k8s_openapi::api::core::v1::{Container, ContainerPort, PodDNSConfig, PodSpec};
use muster_objects::names;

use crate::field::{Field, list_of, text_of};

pub const PORTS: RangeInclusive<i64> = 1..=65535;
/// The limits of the C library's resolver.
const MAX_NAME_SERVERS: usize = 3;
const MAX_SEARCH_DOMAINS: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;

pub fn check_pod(spec: &PodSpec, at: &Field) {
    at.child("hostname").spelled_if_set(&spec.hostname, names::check_dns_label);
    at.child("subdomain").spelled_if_set(&spec.subdomain, names::check_dns_label);
    if spec.hostname_override.is_some() {
        at.child("hostnameOverride").forbidden("is not supported: use hostname");
    }
    for (alias, at) in at.child("hostAliases").each(list_of(&spec.host_aliases)) {
        at.child("ip").spelled(&alias.ip, check_ip);
        for (name, at) in at.child("hostnames").each(list_of(&alias.hostnames)) {
            at.spelled(name, names::check_dns_subdomain);
        }
    }
    at.child("dnsPolicy")
        .one_of_if_set(&spec.dns_policy, &["ClusterFirstWithHostNet", "ClusterFirst", "Default", "None"]);
    let stands_alone = text_of(&spec.dns_policy) == "None";
    match &spec.dns_config {
        Some(config) => check_resolver(config, stands_alone, &at.child("dnsConfig")),
        None if stands_alone => at.child("dnsConfig").required("dnsPolicy None leaves no other source"),
        None => {}
    }
    check_host_ports(spec, at);
}

fn check_resolver(config: &PodDNSConfig, stands_alone: bool, at: &Field) {
    let (servers, domains) = (list_of(&config.nameservers), list_of(&config.searches));
    if stands_alone && servers.is_empty() {
        at.child("nameservers").required("dnsPolicy None leaves no other source");
    }
    if servers.len() > MAX_NAME_SERVERS {
        at.child("nameservers").invalid(servers, format_args!("must be no more than {MAX_NAME_SERVERS}"));
    }
    for (server, at) in at.child("nameservers").each(servers) {
        at.spelled(server, check_ip);
    }
    if domains.len() > MAX_SEARCH_DOMAINS || domains.join(" ").len() > MAX_SEARCH_BYTES {
        let why = format_args!("must be no more than {MAX_SEARCH_DOMAINS} domains and {MAX_SEARCH_BYTES} bytes");
        at.child("searches").invalid(domains, why);
    }
    for (domain, at) in at.child("searches").each(domains).filter(|(domain, _)| *domain != ".") {
        // A search domain may be absolute, and may hold underscores.
        at.spelled(domain, |it| names::check_dns_subdomain(&it.strip_suffix('.').unwrap_or(it).replace('_', "a")));
    }
    for (option, at) in at.child("options").each(list_of(&config.options)) {
        at.present(text_of(&option.name));
    }
}

fn check_host_ports(spec: &PodSpec, at: &Field) {
    let mut taken = BTreeSet::new();
    for (container, at) in at.child("containers").each(&spec.containers) {
        claim_host_ports(container, &mut taken, &at);
        for (port, at) in at.child("ports").each(list_of(&container.ports)) {
            let mapped = port.host_port.is_some_and(|host| host != 0 && host != port.container_port);
            if mapped && spec.host_network == Some(true) {
                at.child("hostPort").invalid(port.host_port, "must equal containerPort on the host's network");
            }
        }
    }
    // Init containers take turns, so each can only clash with itself.
    for (container, at) in at.child("initContainers").each(list_of(&spec.init_containers)) {
        claim_host_ports(container, &mut BTreeSet::new(), &at);
    }
}

fn claim_host_ports<'a>(container: &'a Container, taken: &mut BTreeSet<(&'a str, &'a str, i32)>, at: &Field) {
    for (port, at) in at.child("ports").each(list_of(&container.ports)) {
        let (protocol, address, number) =
            (text_of(&port.protocol), text_of(&port.host_ip), port.host_port.unwrap_or(0));
        if number != 0 && !taken.insert((protocol, address, number)) {
            at.child("hostPort").duplicate(format!("{protocol}/{address}/{number}"));
        }
    }
}

pub fn check_ports(ports: &[ContainerPort], at: &Field) {
    let mut taken = BTreeSet::new();
    for (port, at) in at.each(ports) {
        at.child("name").spelled_if_set(&port.name, check_port_name);
        if !text_of(&port.name).is_empty() && !taken.insert(&port.name) {
            at.child("name").duplicate(&port.name);
        }
        match port.container_port {
            0 => at.child("containerPort").required(""),
            number => at.child("containerPort").within(Some(number), PORTS),
        }
        at.child("hostPort").within(port.host_port.filter(|number| *number != 0), PORTS);
        at.child("hostIP").spelled_if_set(&port.host_ip, check_ip);
        at.child("protocol").one_of_if_set(&port.protocol, &["SCTP", "TCP", "UDP"]);
    }
}

/// A service name by RFC 6335.
pub fn check_port_name(name: &str) -> Result<(), &'static str> {
    if name.len() > 15 {
        Err("must be no more than 15 characters")
    } else if !name.bytes().any(|byte| byte.is_ascii_alphabetic()) {
        Err("must contain a letter: write a port's number without quotes")
    } else if name.contains("--") || names::check_dns_label(name).is_err() {
        Err("must consist of lower case letters and digits, with single '-' between them")
    } else {
        Ok(())
    }
}

pub fn check_ip(address: &str) -> Result<(), &'static str> {
    address.parse::<IpAddr>().map(drop).map_err(|_| "must be an IP address, such as 10.1.2.3 or fd00::1")
}
