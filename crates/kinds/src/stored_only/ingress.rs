//! Ingresses and their classes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use muster_objects::names;
use serde_json::{Value, json};

use super::{one_of_if_set, warning};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, pod_spec, table};

pub const KIND: Kind = Kind {
    resource: "ingresses.networking.k8s.io",
    group: "networking.k8s.io",
    version: "v1",
    api_version: "networking.k8s.io/v1",
    kind: "Ingress",
    plural: "ingresses",
    singular: "ingress",
    short_names: &["ing"],
    namespaced: true,
    has_status: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Class", "Its IngressClass."),
        Column::text("Hosts", "The hosts that it has rules for."),
        Column::text("Address", "Where a controller serves it."),
        Column::text("Ports", "80, and 443 if it has TLS."),
        Column::AGE,
    ],
    rules: &Ingresses,
    ..Kind::PLAIN
};

pub const CLASS: Kind = Kind {
    resource: "ingressclasses.networking.k8s.io",
    group: "networking.k8s.io",
    version: "v1",
    api_version: "networking.k8s.io/v1",
    kind: "IngressClass",
    plural: "ingressclasses",
    singular: "ingressclass",
    namespaced: false,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Controller", "What serves its Ingresses."),
        Column::text("Parameters", "The object that configures it."),
        Column::AGE,
    ],
    rules: &Classes,
    ..Kind::PLAIN
};

const CONSEQUENCE: &str = "Muster has no ingress controller, so nothing is routed unless you run one";

struct Ingresses;

impl Rules for Ingresses {
    fn fill_defaults(&self, ingress: &mut Value, _: Option<&Value>) {
        ingress.map_at("spec");
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"loadBalancer": {}}))
    }

    fn validate(&self, ingress: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&ingress["spec"], root.child("spec"));
        match spec.get("defaultBackend") {
            Some(backend) => check_backend(backend, &at.child("defaultBackend")),
            None if spec["rules"].is_blank() => at.invalid((), "either `defaultBackend` or `rules` must be given"),
            None => {}
        }
        at.child("ingressClassName").spelled_unless_blank(&spec["ingressClassName"], names::check_dns_subdomain);
        for (rule, at) in at.child("rules").each(spec["rules"].items()) {
            at.child("host").spelled_unless_blank(&rule["host"], check_host);
            if let Some(http) = rule.get("http") {
                check_paths(http["paths"].items(), &at.child("http.paths"));
            }
        }
        for (tls, at) in at.child("tls").each(spec["tls"].items()) {
            at.child("hosts").each(tls["hosts"].items()).for_each(|(host, at)| at.spelled(host.text(), check_pattern));
            at.child("secretName").spelled_unless_blank(&tls["secretName"], names::check_dns_subdomain);
        }
    }

    fn warnings(&self, ingress: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, CONSEQUENCE, ingress, old)
    }

    fn cells(&self, ingress: &Value, now: Timestamp) -> Vec<Value> {
        let spec = &ingress["spec"];
        let hosts = || spec["rules"].items().iter().map(|rule| rule["host"].text()).filter(|host| !host.is_empty());
        let served = ingress["status"]["loadBalancer"]["ingress"].items().iter();
        let addresses: BTreeSet<_> = served.filter_map(|at| at["ip"].as_str().or(at["hostname"].as_str())).collect();
        vec![
            table::name(ingress),
            table::text_or(spec["ingressClassName"].text(), table::NONE),
            table::text_or(&table::first_few(hosts().map(String::from), hosts().count()), "*"),
            Vec::from_iter(addresses).join(",").into(),
            if spec["tls"].is_blank() { "80" } else { "80, 443" }.into(),
            table::age(ingress, now),
        ]
    }
}

fn check_host(host: &str) -> Result<(), &'static str> {
    if host.parse::<IpAddr>().is_ok() { Err("must be a DNS name, not an IP address") } else { check_pattern(host) }
}

fn check_pattern(host: &str) -> Result<(), &'static str> {
    names::check_dns_subdomain(host.strip_prefix("*.").unwrap_or(host))
}

fn check_paths(paths: &[Value], at: &Field) {
    if paths.is_empty() {
        at.required("");
    }
    for (entry, at) in at.each(paths) {
        let path = entry["path"].text();
        match entry["pathType"].as_str() {
            None => {
                at.child("pathType").required("give Exact, Prefix or ImplementationSpecific");
                continue;
            }
            Some("ImplementationSpecific") if path.is_empty() => {}
            Some("Exact" | "Prefix" | "ImplementationSpecific") if !path.starts_with('/') => {
                at.child("path").invalid(path, "must be an absolute path");
            }
            Some("Exact" | "Prefix") => at.child("path").spelled(path, check_plain_path),
            Some(other) => at.child("pathType").one_of(other, &["Exact", "ImplementationSpecific", "Prefix"]),
        }
        check_backend(&entry["backend"], &at.child("backend"));
    }
}

fn check_plain_path(path: &str) -> Result<(), &'static str> {
    let winds = ["//", "/./", "/../", "%2f", "%2F"].iter().any(|part| path.contains(part));
    if winds || path.ends_with("/.") || path.ends_with("/..") {
        return Err("must have no empty, '.' or '..' segment, and no escaped '/'");
    }
    Ok(())
}

fn check_backend(backend: &Value, at: &Field) {
    match (backend.get("service"), backend.get("resource")) {
        (Some(service), None) => {
            at.child("service.name").present_and_spelled(service["name"].text(), names::check_dns_label);
            match (service["port"]["name"].text(), service["port"]["number"].integer()) {
                ("", 0) => at.required("give the port's name or number"),
                ("", number) => at.child("service.port.number").within(Some(number), pod_spec::PORTS),
                (name, 0) => at.child("service.port.name").spelled(name, pod_spec::check_port_name),
                _ => at.invalid("", "a port has a name or a number, not both"),
            }
        }
        (None, Some(resource)) => check_reference(resource, &at.child("resource")),
        _ => at.invalid("", "must have either a service or a resource"),
    }
}

fn check_reference(reference: &Value, at: &Field) {
    at.child("apiGroup").spelled_unless_blank(&reference["apiGroup"], names::check_dns_subdomain);
    for name in ["kind", "name"] {
        at.child(name).present(reference[name].text());
    }
}

struct Classes;

impl Rules for Classes {
    fn fill_defaults(&self, class: &mut Value, _: Option<&Value>) {
        if let Some(parameters) = class.map_at("spec").get_mut("parameters") {
            parameters.fill("scope", "Cluster");
        }
    }

    fn validate(&self, class: &Value, old: Option<&Value>, root: &Field) {
        let (controller, at) = (&class["spec"]["controller"], root.child("spec.controller"));
        at.present_and_spelled(controller.text(), |path| match path.split_once('/') {
            Some((domain, rest)) if !rest.is_empty() => names::check_dns_subdomain(domain),
            _ => Err("must be a domain and a path, such as example.com/ingress"),
        });
        if old.is_some_and(|old| old["spec"]["controller"] != *controller) {
            at.invalid(controller, "field is immutable");
        }
        let Some(parameters) = class["spec"].get("parameters") else { return };
        let at = root.child("spec.parameters");
        check_reference(parameters, &at);
        one_of_if_set(&parameters["scope"], &["Cluster", "Namespace"], &at.child("scope"));
        match (parameters["scope"].text(), parameters["namespace"].is_null()) {
            ("Namespace", true) => at.child("namespace").required("the scope is Namespace"),
            ("Cluster", false) => at.child("namespace").forbidden("the scope is Cluster"),
            _ => {}
        }
    }

    fn warnings(&self, class: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&CLASS, CONSEQUENCE, class, old)
    }

    fn cells(&self, class: &Value, now: Timestamp) -> Vec<Value> {
        let parameters = class["spec"].get("parameters").map_or(table::NONE.into(), |object| {
            let group = object["apiGroup"].as_str().map(|group| format!(".{group}")).unwrap_or_default();
            format!("{}{group}/{}", object["kind"].text(), object["name"].text())
        });
        vec![table::name(class), class["spec"]["controller"].text().into(), parameters.into(), table::age(class, now)]
    }
}
