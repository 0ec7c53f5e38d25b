//! What keeps one Service from harming every node.

#![cfg(test)]

use serde_json::{Value, json};

fn create(mut spec: Value, ports: impl Iterator<Item = u16>) -> Result<Vec<String>, Vec<muster_objects::Cause>> {
    spec["ports"] = ports.map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
    let mut service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "namespace": "a"}, "spec": spec});
    muster_kinds::by_resource("services").unwrap().prepare_create(&mut service)
}

#[test]
fn addresses_times_ports_are_bounded() {
    let spec = json!({"externalIPs": (1..100).map(|host| format!("192.0.2.{host}")).collect::<Value>()});
    assert_eq!(create(spec.clone(), 1..=100), Ok(Vec::new()));
    assert_eq!(create(spec, 1..=101).unwrap_err()[0].field, "spec.ports");
    let status = json!({"loadBalancer": {"ingress": vec![json!({"ip": "192.0.2.1"}); 101]}});
    assert!(muster_kinds::by_resource("services").unwrap().check_status(&status).is_err());
}

#[test]
fn only_a_load_balancer_on_a_port_of_the_machines_draws_a_warning() {
    let warnings = |kind, port| create(json!({"type": kind}), port..=port).unwrap().len();
    assert_eq!([warnings("LoadBalancer", 22), warnings("LoadBalancer", 80), warnings("ClusterIP", 22)], [1, 0, 0]);
}
