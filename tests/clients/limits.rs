//! Requests beyond the stated limits.

use std::fs;

use futures_util::future::join_all;
use http::Request;
use http::header::CONTENT_TYPE;
use muster_testkit::{Cluster, eventually};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::connect::{CONFIG_MAPS, administrator, editor, multiplexed, send};
use crate::support;

/// The flood sends more than this, and its aliases stand for far more.
const MAX_GROWTH_KIB: u64 = 96 * 1024;
const MAX_WATCHES: usize = 2000;
const STREAMS_PER_CONNECTION: usize = 100;

fn peak_kib(cluster: &Cluster, service: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", cluster.process(service).pid)).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn oversized_requests_are_refused_in_bounded_memory_while_others_are_served() {
    let cluster = support::cluster().start().await;
    let (flooder, bystander) = (editor(&cluster, "flooder").await, administrator(&cluster).await);
    let peaks = || ["gateway", "store"].map(|service| peak_kib(&cluster, service));
    let holding = |data: Value| json!({"metadata": {"name": "a"}, "data": {"a": data}}).to_string();
    let doubling = String::from_iter((1..40).map(|level| format!("k{level}: &k{level} [*k{0}, *k{0}]\n", level - 1)));
    let long_selector = format!("?labelSelector={}a", "a,".repeat(9000));
    let cases = [
        ("POST", "", "json", holding("a".repeat(4 << 20).into()), 413),
        ("POST", "", "json", holding(vec![0; 150_000].into()), 413),
        ("POST", "", "json", holding((0..110).fold(json!(0), |inner, _| json!([inner]))), 400),
        ("POST", "", "json", "[".repeat(50_000), 400),
        ("POST", "", "yaml", format!("k0: &k0 {}\n{doubling}", "x".repeat(10_000)), 400),
        ("GET", &long_selector, "json", String::new(), 400),
    ];
    let refusal = async |(method, query, encoding, body, _): &(&str, &str, &str, String, u16)| {
        let request = Request::builder().method(*method).uri(format!("{CONFIG_MAPS}{query}"));
        send(&flooder, request.header(CONTENT_TYPE, format!("application/{encoding}")), body.as_str()).await.code
    };
    let before = peaks();
    let flood = cases.iter().cycle().take(32 * cases.len()).map(async |case| {
        let code = refusal(case).await;
        assert!([case.4, 429].contains(&code), "{code} for {}", case.4);
    });
    let others = async {
        for _ in 0..20 {
            let request = Request::post(format!("{CONFIG_MAPS}?dryRun=All"));
            assert_eq!(send(&bystander, request, holding("small".into())).await.code, 201);
        }
    };
    tokio::join!(join_all(flood), others);
    assert!(peaks().iter().zip(before).all(|(after, before)| after - before < MAX_GROWTH_KIB), "{:?}", peaks());
    for case in &cases {
        assert_eq!(refusal(case).await, case.4);
    }
}

#[tokio::test]
async fn a_user_with_too_many_watches_is_refused_only_more_watches() {
    let cluster = support::cluster().start().await;
    let (other, client) = (editor(&cluster, "other").await, administrator(&cluster).await);
    let watch = || Request::get(format!("{CONFIG_MAPS}?watch=true&timeoutSeconds=1"));
    let mut open = Vec::new();
    while open.len() < MAX_WATCHES {
        let connection = multiplexed(&cluster).await;
        let request = || Request::get("/api/v1/secrets?watch=true").body(Default::default()).unwrap();
        let opened = (0..STREAMS_PER_CONNECTION).map(|_| connection.clone().oneshot(request()));
        open.extend(join_all(opened).await.into_iter().map(|watch| (watch.unwrap(), connection.clone())));
    }
    assert!(open.iter().all(|(watch, _)| watch.status() == 200));
    let refused = send(&client, watch(), "").await;
    assert!(refused.code == 429 && refused.headers["retry-after"] == "1");
    assert_eq!(send(&client, Request::get(CONFIG_MAPS), "").await.code, 200);
    assert_eq!(send(&other, watch(), "").await.code, 200);
    open.pop();
    eventually("room", async || Some(send(&client, watch(), "").await.code).filter(|code| *code == 200).ok_or(()))
        .await;
}
