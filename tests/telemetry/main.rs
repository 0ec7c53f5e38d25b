//! Traces, metrics and logs of a running cluster.

#![cfg(test)]

mod collector;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use http_body_util::BodyExt;
use muster_rpc::{Identity, Service};
use muster_testkit::objects::replication_controller;
use muster_testkit::{Cluster, Setup, free_port, until};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::collector::{Collector, Span};

const CONTAINER_START: &str = "start container";

fn exporting(variable: &'static str, url: String) -> Setup {
    let soon = [("OTEL_BSP_SCHEDULE_DELAY", "50"), ("OTEL_METRIC_EXPORT_INTERVAL", "200")];
    support::cluster().nodes(1).env(soon).env([(variable, url)])
}

/// Scales a controller from none to one, and gives the spans from the request down to the container's start.
async fn chain_of_a_scale_request(cluster: &Cluster, collector: &Collector) -> Vec<Span> {
    cluster.create("replicationcontrollers", &replication_controller("web", 0)).await;
    cluster.once("replicationcontrollers/web", "seen", |web| web["status"]["observedGeneration"] == 1).await;
    cluster.patch("replicationcontrollers/web/scale", &json!({"spec": {"replicas": 1}})).await;
    let chain = async || {
        let spans = collector.spans.lock().unwrap().clone();
        let last = spans.iter().find(|span| span.name == CONTAINER_START);
        let ancestors = std::iter::successors(last, |child| spans.iter().find(|span| span.id == child.parent));
        ancestors.cloned().collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>()
    };
    until("a whole trace", chain, |chain| chain.first().is_some_and(|root| root.parent.is_empty())).await
}

fn assert_passes_every_service(chain: &[Span]) {
    let mut services: Vec<_> = chain.iter().map(|span| span.service.trim_start_matches("muster-")).collect();
    services.dedup();
    assert_eq!(
        services,
        ["gateway", "store", "replication-controller", "store", "scheduler", "store", "kubelet"],
        "{chain:#?}"
    );
    assert!(chain[0].name == "PATCH" && chain.iter().all(|span| span.trace == chain[0].trace), "{chain:#?}");
}

fn scrape(port: u16) -> io::Result<String> {
    let (mut socket, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    socket.read_to_string(&mut reply).map(|_| reply)
}

#[tokio::test]
async fn one_trace_follows_a_scale_request_and_every_service_exports_metrics() {
    let collector = Collector::default();
    let setup = exporting("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.serve_http().await));
    let cluster = setup.flags(["--log-format=json", "--log-level=debug"]).start().await;
    let chain = chain_of_a_scale_request(&cluster, &collector).await;
    assert_passes_every_service(&chain);

    let log = std::fs::read_to_string(cluster.dir().join("logs/store.log")).unwrap();
    let mut lines = log
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    assert!(lines.any(|line| line["span"]["trace_id"] == chain[0].trace), "{log}");

    let expected = cluster
        .processes()
        .into_iter()
        .map(|process| (format!("muster-{}", process.service), "process.cpu.time".to_owned()));
    let expected: BTreeSet<_> = expected.chain([("muster-store".into(), "muster.store.changes".into())]).collect();
    until("metrics", async || collector.metrics.lock().unwrap().clone(), |metrics| metrics.is_superset(&expected))
        .await;
}

#[tokio::test]
async fn traces_also_travel_over_grpc() {
    let collector = Collector::default();
    let setup = exporting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("http://{}", collector.serve_grpc()));
    let cluster = setup.env([("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")]).start().await;
    assert_passes_every_service(&chain_of_a_scale_request(&cluster, &collector).await);
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_work_and_metrics_are_still_served() {
    let (silent, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), free_port());
    let variables = [
        // Longer than the test waits, so anything that waited for an export would fail it.
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "600000".to_owned()),
        ("OTEL_METRICS_EXPORTER", "otlp,prometheus".into()),
        ("OTEL_EXPORTER_PROMETHEUS_PORT", port.to_string()),
    ];
    let setup = exporting("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()));
    let cluster = setup.env(variables).start().await;
    cluster.create("replicationcontrollers", &replication_controller("web", 2)).await;
    cluster.ready_pods("web", 2).await;

    assert!(scrape(port).unwrap().contains("muster_store_commit_duration_seconds_bucket"));
    let channel = cluster.channel(&Identity::new("prometheus", &[]), &Service::Scheduler.identity());
    let page = channel.oneshot(http::Request::get("/metrics").body(tonic::body::Body::empty()).unwrap()).await.unwrap();
    let page = String::from_utf8(page.into_body().collect().await.unwrap().to_bytes().into()).unwrap();
    assert!(page.contains(r#"muster_controller_writes_total{outcome="accepted"} 2"#), "{page}");
}
