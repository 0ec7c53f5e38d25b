//! Services. The store allocates their cluster IPs and node ports once they have passed here.

mod defaults;
mod spec;

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::Read;
use crate::kind::Rules;
use crate::pod_spec::check_ip;
use crate::table::{self, NONE};
use crate::{Column, Kind, SelectableField, unheeded};

pub const KIND: Kind = Kind {
    resource: well_known::SERVICES,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "Service",
    plural: "services",
    singular: "service",
    short_names: &["svc"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    selectable_fields: &[
        SelectableField::text("spec.clusterIP", &["spec", "clusterIP"]),
        SelectableField::text("spec.type", &["spec", "type"]),
    ],
    columns: &[
        Column::NAME,
        Column::text("Type", "How it is reached."),
        Column::text("Cluster-IP", "Its address inside the cluster."),
        Column::text("External-IP", "Its addresses outside the cluster."),
        Column::text("Port(s)", "Its ports, each with its node port and protocol."),
        Column::AGE,
        Column::text("Selector", "The labels of the pods that it leads to.").wide(),
    ],
    rules: &Services,
    ..Kind::PLAIN
};

/// The older spelling of `spec.loadBalancerSourceRanges`. To ignore it would open the Service to everyone.
const SOURCE_RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

struct Services;

impl Rules for Services {
    /// An RFC 1035 label.
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        names::check_dns_label(name)?;
        if name.starts_with(|first: char| first.is_ascii_digit()) { Err("must start with a letter") } else { Ok(()) }
    }

    fn fill_defaults(&self, service: &mut Value, old: Option<&Value>) {
        defaults::fill(service, old);
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"loadBalancer": {}}))
    }

    fn validate(&self, service: &Value, old: Option<&Value>, root: &Field) {
        if !service["metadata"]["annotations"][SOURCE_RANGES_ANNOTATION].is_blank() {
            let why = "is not supported: use spec.loadBalancerSourceRanges";
            root.child("metadata.annotations").key(SOURCE_RANGES_ANNOTATION).forbidden(why);
        }
        spec::validate(&service["spec"], old.map(|old| &old["spec"]), &root.child("spec"));
    }

    fn check_status(&self, status: &Value, at: &Field) {
        if status["loadBalancer"]["ingress"].items().len() > spec::MAX_INGRESS {
            at.child("loadBalancer.ingress").forbidden(format_args!("may have at most {} entries", spec::MAX_INGRESS));
        }
        for (ingress, at) in at.child("loadBalancer.ingress").each(status["loadBalancer"]["ingress"].items()) {
            at.child("ip").spelled_unless_blank(&ingress["ip"], check_ip);
            at.child("hostname").spelled_unless_blank(&ingress["hostname"], names::check_dns_subdomain);
            if !ingress["ipMode"].is_null() {
                at.child("ipMode").one_of(ingress["ipMode"].text(), &["Proxy", "VIP"]);
            }
        }
    }

    fn warnings(&self, service: &Value, old: Option<&Value>) -> Vec<String> {
        unheeded::warnings(unheeded::SERVICE, "", service, old)
    }

    fn cells(&self, service: &Value, now: Timestamp) -> Vec<Value> {
        let spec = &service["spec"];
        let ports = spec["ports"].items().iter().map(|port| match port["nodePort"].integer() {
            0 => format!("{}/{}", port["port"], port["protocol"].text()),
            node_port => format!("{}:{node_port}/{}", port["port"], port["protocol"].text()),
        });
        let selector = spec["selector"].entries().map(|(key, value)| format!("{key}={}", value.text()));
        vec![
            table::name(service),
            spec["type"].text().into(),
            table::text_or(spec["clusterIP"].text(), NONE),
            external_addresses(service),
            table::text_or(&Vec::from_iter(ports).join(","), NONE),
            table::age(service, now),
            table::text_or(&Vec::from_iter(selector).join(","), NONE),
        ]
    }
}

fn external_addresses(service: &Value) -> Value {
    let spec = &service["spec"];
    if spec["type"] == "ExternalName" {
        return spec["externalName"].text().into();
    }
    let ingress = service["status"]["loadBalancer"]["ingress"].items().iter().filter(|_| is_balanced(spec));
    let ingress = ingress.map(|each| each.get("ip").unwrap_or(&each["hostname"]));
    let addresses: Vec<_> = ingress.chain(spec["externalIPs"].items()).map(Read::text).collect();
    table::text_or(&addresses.join(","), if is_balanced(spec) { "<pending>" } else { NONE })
}

fn is_balanced(spec: &Value) -> bool {
    spec["type"] == "LoadBalancer"
}

fn is_headless(spec: &Value) -> bool {
    spec["clusterIP"] == "None"
}

fn has_cluster_ip(spec: &Value) -> bool {
    spec["type"] != "ExternalName"
}

fn may_have_node_ports(spec: &Value) -> bool {
    spec["type"] == "NodePort" || is_balanced(spec)
}

fn is_reached_from_outside(spec: &Value) -> bool {
    may_have_node_ports(spec) || (spec["type"] == "ClusterIP" && !spec["externalIPs"].is_blank())
}

/// Whether each port of this Service spec gets a node port without asking for one.
pub fn needs_node_ports(spec: &Value) -> bool {
    may_have_node_ports(spec) && spec["allocateLoadBalancerNodePorts"] != false
}

pub fn needs_health_check_port(spec: &Value) -> bool {
    is_balanced(spec) && spec["externalTrafficPolicy"] == "Local"
}
