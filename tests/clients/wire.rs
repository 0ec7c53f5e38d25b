//! Encodings, and the resources that are served in two versions.

use std::io::Read;

use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, WARNING};
use http::{Method, Request};
use muster_objects::Reason;
use muster_testkit::until;
use serde_json::{Value, json};

use super::connect::{CONFIG_MAPS, administrator, send};
use crate::support;

const YAML: &str = "application/yaml";

#[tokio::test]
async fn bodies_come_and_go_as_yaml_and_large_replies_as_gzip() {
    let cluster = support::cluster().start().await;
    let client = administrator(&cluster).await;
    let post = |query| Request::post(format!("{CONFIG_MAPS}{query}")).header(CONTENT_TYPE, YAML).header(ACCEPT, YAML);
    let repeated = "metadata: {name: small}\ndata: {a: first, a: last}";
    assert_eq!(send(&client, post("?fieldValidation=Strict"), repeated).await.code, 400);
    let created = send(&client, post(""), repeated).await;
    assert!(created.text().contains("data:\n  a: last\n"), "{}", created.text());
    assert!(created.headers[WARNING].to_str().unwrap().contains("duplicate field"));

    let mut version = String::new();
    for name in ["a", "b", "c", "d"] {
        let large = json!({"metadata": {"name": name}, "data": {"a": name.repeat(1_000_000)}});
        version = cluster.create("configmaps", &large).await["metadata"]["resourceVersion"].as_str().unwrap().into();
    }
    let exact = format!("?resourceVersion={version}&resourceVersionMatch=Exact");
    for path in ["/a", "", &exact] {
        let path = format!("{CONFIG_MAPS}{path}");
        let packed = send(&client, Request::get(&path).header(ACCEPT_ENCODING, "gzip"), "").await;
        assert!(packed.headers[CONTENT_ENCODING] == "gzip" && packed.body.len() < 100_000);
        let mut json = Vec::new();
        flate2::read::GzDecoder::new(&*packed.body).read_to_end(&mut json).unwrap();
        assert!(serde_json::from_slice::<Value>(&json).unwrap() == cluster.get(&path).await, "{path}");
    }
}

#[tokio::test]
async fn events_and_autoscalers_are_the_same_objects_in_both_their_versions() {
    let cluster = support::cluster().start().await;
    let client = administrator(&cluster).await;
    let path = |version| format!("/apis/autoscaling/{version}/namespaces/default/horizontalpodautoscalers/web");
    let apply = async |percentage: u32| {
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
        let spec = json!({"scaleTargetRef": target, "maxReplicas": 3, "targetCPUUtilizationPercentage": percentage});
        let body = json!({
            "apiVersion": "autoscaling/v1", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "web"}, "spec": spec,
        });
        let request = Request::patch(format!("{}?fieldManager=test", path("v1")));
        send(&client, request.header(CONTENT_TYPE, "application/apply-patch+yaml"), body.to_string()).await
    };
    let created = apply(40).await;
    assert!(created.code == 201 && created.headers[WARNING].to_str().unwrap().contains("not acted on"));
    assert_eq!(apply(40).await.text(), created.text());
    cluster.patch(&path("v2"), &json!({"spec": {"behavior": {}}})).await;
    assert_eq!([apply(0).await.code, apply(60).await.code], [422, 200]);
    let spec = &cluster.get(&path("v2")).await["spec"];
    assert!(spec["metrics"][0]["resource"]["target"]["averageUtilization"] == 60 && spec["behavior"].is_object());

    let events = "/apis/events.k8s.io/v1/namespaces/default/events";
    let old_style = json!({"metadata": {"name": "old"}, "involvedObject": {"name": "a"}, "message": "m", "count": 2});
    cluster.create("events", &old_style).await;
    let [shown] = cluster.items(&format!("{events}?fieldSelector=regarding.name%3Da")).await.try_into().unwrap();
    assert_eq!((&shown["note"], &shown["deprecatedCount"]), (&json!("m"), &json!(2)));
    let unchanged = cluster.call(Method::PUT, &format!("{events}/old"), Some(&shown)).await.unwrap();
    assert_eq!(unchanged, shown);
    let untimed = cluster.call(Method::POST, events, Some(&json!({"metadata": {"name": "new"}}))).await.unwrap_err();
    assert!(untimed.reason == Reason::Invalid && untimed.message.contains("eventTime"), "{untimed}");
}

#[tokio::test]
async fn an_event_of_either_group_expires() {
    let cluster = support::cluster().flags(["--event-ttl=1s"]).start().await;
    let event = json!({
        "metadata": {"name": "it"}, "eventTime": "2026-01-01T00:00:00.000000Z", "type": "Normal",
        "reportingController": "test", "reportingInstance": "one", "action": "Try", "reason": "Tried",
    });
    cluster.create("/apis/events.k8s.io/v1/namespaces/default/events", &event).await;
    until("no event", async || cluster.items("events").await, Vec::is_empty).await;
}
