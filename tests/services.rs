//! Services get addresses, and endpoints that follow their pods.

#![cfg(test)]

mod support;

use std::collections::BTreeSet;

use futures_util::future::join_all;
use http::Method;
use muster_objects::Reason;
use muster_testkit::objects::{name, pod, replication_controller};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

fn service(name: &str, mut spec: Value) -> Value {
    spec["ports"] = json!([{"port": 80}]);
    json!({"metadata": {"name": name}, "spec": spec})
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

async fn slices(cluster: &Cluster, service: &str) -> Vec<Value> {
    cluster.items(&format!("{SLICES}?labelSelector=kubernetes.io/service-name%3D{service}")).await
}

/// Waits until the Service's slices and its Endpoints both have just these pods ready.
async fn leads_to(cluster: &Cluster, service: &str, pods: &[Value]) {
    let wanted: BTreeSet<_> = pods.iter().map(|pod| pod["status"]["podIP"].to_string()).collect();
    let read = async || -> [BTreeSet<_>; 2] {
        let slices = slices(cluster, service).await;
        let sliced =
            slices.iter().flat_map(|it| items(&it["endpoints"])).filter(|it| it["conditions"]["ready"] == true);
        let endpoints = cluster.call(Method::GET, &format!("endpoints/{service}"), None).await.unwrap_or_default();
        let listed = items(&endpoints["subsets"]).iter().flat_map(|subset| items(&subset["addresses"]));
        [sliced.map(|it| it["addresses"][0].to_string()).collect(), listed.map(|it| it["ip"].to_string()).collect()]
    };
    until("the pods' addresses", read, |found| found.iter().all(|each| *each == wanted)).await;
}

#[tokio::test]
async fn endpoints_follow_pods_across_a_restart_and_go_with_their_service() {
    let cluster = support::cluster().simulated(2).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 120)).await;
    cluster.create("services", &service("web", json!({"selector": {"app": "web"}, "type": "LoadBalancer"}))).await;
    leads_to(&cluster, "web", &cluster.ready_pods("web", 120).await).await;
    assert_eq!(slices(&cluster, "web").await.len(), 2);
    cluster.once("services/web", "an ingress", |it| it["status"]["loadBalancer"]["ingress"][0]["ip"].is_string()).await;

    cluster.kill("controllers").await;
    cluster.patch("replicationcontrollers/web", &json!({"spec": {"replicas": 3}})).await;
    leads_to(&cluster, "web", &cluster.ready_pods("web", 3).await).await;

    cluster.delete("services/web").await;
    let left = async || [slices(&cluster, "web").await, cluster.items("endpoints").await].concat();
    until("no endpoints", left, Vec::is_empty).await;
}

#[tokio::test]
async fn a_process_pods_loopback_address_is_an_endpoint_that_no_user_could_write() {
    let cluster = support::cluster().nodes(1).start().await;
    cluster.create("services", &service("web", json!({"selector": {"app": "web"}}))).await;
    cluster.create("pods", &pod("web")).await;
    leads_to(&cluster, "web", &cluster.ready_pods("web", 1).await).await;
    let copy = json!({"metadata": {"name": "copy"}, "subsets": cluster.get("endpoints/web").await["subsets"]});
    assert!(cluster.call(Method::POST, "endpoints", Some(&copy)).await.unwrap_err().message.contains("loopback"));
}

#[tokio::test]
async fn addresses_and_ports_stay_unique_across_a_crash_of_the_store() {
    let cluster = support::cluster().start().await;
    let services: Vec<_> = (0..20).map(|it| service(&format!("s{it}"), json!({"type": "NodePort"}))).collect();
    let created = join_all(services.iter().map(|each| cluster.create("services", each))).await;
    for field in ["/spec/clusterIP", "/spec/ports/0/nodePort"] {
        assert_eq!(BTreeSet::from_iter(created.iter().map(|it| it.pointer(field).unwrap().to_string())).len(), 20);
    }
    cluster.kill("store").await;
    assert_eq!(cluster.get("services/kubernetes").await["spec"]["clusterIP"], "10.96.0.1");
    let clash = service("clash", json!({"clusterIP": created[0]["spec"]["clusterIP"]}));
    assert_eq!(cluster.call(Method::POST, "services", Some(&clash)).await.unwrap_err().reason, Reason::Invalid);
    cluster.delete("services/s0").await;
    cluster.create("services", &clash).await;
}

#[tokio::test]
async fn a_kind_outside_the_core_group_is_discovered_and_collected() {
    let cluster = support::cluster().start().await;
    assert!(items(&cluster.get("/apis").await["groups"]).iter().any(|group| group["name"] == "discovery.k8s.io"));
    assert_eq!(cluster.get("/apis/discovery.k8s.io/v1").await["resources"][0]["name"], "endpointslices");
    let slice = json!({"metadata": {"name": "owner"}, "addressType": "IPv4"});
    let owner = cluster.create(SLICES, &slice).await;
    let reference = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "name": name(&owner), "uid": owner["metadata"]["uid"],
    });
    cluster
        .create(SLICES, &json!({"metadata": {"name": "owned", "ownerReferences": [reference]}, "addressType": "IPv4"}))
        .await;
    cluster.delete(&format!("{SLICES}/owner")).await;
    until("no slices", async || cluster.items(SLICES).await, Vec::is_empty).await;
}
