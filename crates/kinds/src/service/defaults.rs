//! A Service's defaults, and what an update keeps or sheds of the stored one.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::{
    has_cluster_ip, is_balanced, is_reached_from_outside, may_have_node_ports, needs_health_check_port,
    needs_node_ports,
};
use crate::json::{Edit, Read};

/// Three hours, as in Kubernetes.
const AFFINITY_SECONDS: i64 = 10_800;

type Applies = fn(&Value) -> bool;

/// Fields that only some Services have. One that an update leaves as it was goes when it stops applying, so that a
/// patch of the type alone is valid.
const DEPENDENT: &[(&str, Applies)] = &[
    ("clusterIP", has_cluster_ip),
    ("clusterIPs", has_cluster_ip),
    ("ipFamilies", has_cluster_ip),
    ("ipFamilyPolicy", has_cluster_ip),
    ("internalTrafficPolicy", has_cluster_ip),
    ("healthCheckNodePort", needs_health_check_port),
    ("allocateLoadBalancerNodePorts", is_balanced),
    ("loadBalancerClass", is_balanced),
    ("externalTrafficPolicy", is_reached_from_outside),
];

pub fn fill(service: &mut Value, old: Option<&Value>) {
    let spec = service.map_at("spec");
    spec.fill("type", "ClusterIP");
    if let Some(old) = old {
        shed_what_no_longer_applies(spec, &old["spec"]);
        keep_what_was_allocated(spec, &old["spec"]);
    }
    fill_spec(spec);
    if old.is_some() && !is_balanced(spec) {
        service.map_at("status").set("loadBalancer", json!({}));
    }
}

fn fill_spec(spec: &mut Value) {
    spec.fill("sessionAffinity", "None");
    if spec["sessionAffinity"] == "ClientIP" {
        spec.map_at("sessionAffinityConfig").map_at("clientIP").fill("timeoutSeconds", AFFINITY_SECONDS);
    } else {
        spec.set("sessionAffinityConfig", Value::Null);
    }
    for port in spec.items_at("ports") {
        port.fill("protocol", "TCP");
        if port["targetPort"].is_blank() || port["targetPort"] == 0 {
            port.set("targetPort", port["port"].clone());
        }
    }
    if !spec["clusterIP"].is_blank() {
        spec.fill("clusterIPs", json!([spec["clusterIP"]]));
    }
    if has_cluster_ip(spec) {
        spec.fill("internalTrafficPolicy", "Cluster");
        spec.fill("ipFamilyPolicy", "SingleStack");
        spec.fill("ipFamilies", json!(["IPv4"]));
    }
    if is_reached_from_outside(spec) {
        spec.fill("externalTrafficPolicy", "Cluster");
    }
    if is_balanced(spec) {
        spec.fill("allocateLoadBalancerNodePorts", true);
    }
}

fn shed_what_no_longer_applies(spec: &mut Value, old: &Value) {
    for (name, applies) in DEPENDENT {
        if applies(old) && !applies(spec) && spec[name] == old[name] {
            spec.set(name, Value::Null);
        }
    }
    if !may_have_node_ports(spec) && node_ports(spec).is_subset(&node_ports(old)) {
        spec.items_at("ports").for_each(|port| port.set("nodePort", Value::Null));
    }
}

/// A manifest that is applied again does not name what the store chose.
fn keep_what_was_allocated(spec: &mut Value, old: &Value) {
    if has_cluster_ip(spec) {
        for name in ["clusterIP", "ipFamilyPolicy"] {
            spec.fill(name, old[name].clone());
        }
        // A client that knows only the single address has changed that alone.
        if spec["clusterIP"] != old["clusterIP"] && spec["clusterIPs"] == old["clusterIPs"] {
            spec.set("clusterIPs", Value::Null);
        }
    }
    if needs_health_check_port(spec) {
        spec.fill("healthCheckNodePort", old["healthCheckNodePort"].clone());
    }
    if needs_node_ports(spec) {
        let named = node_ports(spec);
        let free = old["ports"].items().iter().filter(|port| !named.contains(&port["nodePort"].integer()));
        let by_name: HashMap<_, _> = free.map(|port| (port["name"].text(), &port["nodePort"])).collect();
        for port in spec.items_at("ports") {
            if let Some(kept) = by_name.get(port["name"].text()).copied() {
                port.fill("nodePort", kept.clone());
            }
        }
    }
}

fn node_ports(spec: &Value) -> BTreeSet<i64> {
    spec["ports"].items().iter().filter_map(|port| port["nodePort"].as_i64()).collect()
}
