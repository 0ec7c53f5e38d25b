//! The status page, in a real browser.

use std::os::unix::fs::PermissionsExt;

use http::Method;
use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use muster_control::writes;
use muster_objects::well_known::NODES;
use muster_rpc::Identity;
use muster_testkit::objects::{pod, replication_controller};
use muster_testkit::{Cluster, Signal, eventually, isolated, signal};
use serde_json::json;

use crate::browser::{Browser, muster_ui};
use crate::{support, viewer};

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";

/// The link with which `muster ui` opens a browser, and the one that it prints.
async fn both_links(cluster: &Cluster) -> (crate::Running, String, String) {
    let (opener, noted) = (cluster.dir().join("opener"), cluster.dir().join("link"));
    std::fs::write(
        cluster.dir().join("text"),
        format!("#!/bin/sh\necho \"$1\" > {0}.new && mv {0}.new {0}\n", noted.display()),
    )
    .unwrap();
    // Another test's child may still hold a file that this process wrote, which could then not be run.
    xtask::output(std::process::Command::new("cp").arg(cluster.dir().join("text")).arg(&opener)).unwrap();
    std::fs::set_permissions(&opener, PermissionsExt::from_mode(0o700)).unwrap();
    let (ui, printed) = muster_ui(cluster, opener.to_str().unwrap());
    (ui, eventually("a link", async || std::fs::read_to_string(&noted)).await.trim().into(), printed)
}

#[tokio::test]
async fn muster_ui_lends_its_rights_only_to_the_page_and_only_with_the_link() {
    let cluster = support::cluster().start().await;
    let (_ui, opened, printed) = both_links(&cluster).await;
    let secret = |link: &str| link.split(['=', '&']).nth(1).unwrap().to_owned();
    let (code, token, root) = (secret(&opened), secret(&printed), printed.split("/ui/").next().unwrap());
    let client = Client::builder(TokioExecutor::new()).build_http();
    let send = async |method, path: &str, secret: &str| {
        let request = http::Request::builder().method(method).uri(format!("{root}{path}"));
        client
            .request(request.header("authorization", format!("Bearer {secret}")).body(Empty::<Bytes>::new()).unwrap())
            .await
            .unwrap()
    };
    let page = send(Method::GET, "/ui/", "").await;
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    assert_eq!(send(Method::GET, "/ui/session", &code).await.into_body().collect().await.unwrap().to_bytes(), token);
    let cases = [
        (Method::GET, "/ui/session", &*code, 401),
        (Method::GET, "/muster/v1/feed", &code, 401),
        (Method::GET, "/muster/v1/feed", "", 401),
        (Method::GET, "/muster/v1/feed", &token, 200),
        (Method::GET, "/muster/v1/feed?namespace=A", &token, 400),
        (Method::DELETE, "/muster/v1/feed", &token, 404),
        (Method::GET, "/api/v1/secrets", &token, 404),
    ];
    for (method, path, secret, status) in cases {
        assert_eq!(send(method, path, secret).await.status(), status, "{path}");
    }
}

#[tokio::test]
#[ignore = "needs root and chromedriver"]
async fn a_person_sees_a_node_die_and_its_spares_take_over() {
    isolated("page::a_person_sees_a_node_die_and_its_spares_take_over", async {
        let cluster = support::cluster().nodes(4).start().await;
        let hard = json!({"pods": "20", "requests.cpu": "4"});
        cluster.create("resourcequotas", &json!({"metadata": {"name": "team"}, "spec": {"hard": hard}})).await;
        let gate = cluster.dir().join("gate");
        std::fs::write(&gate, "").unwrap();
        for (name, replicas) in [("web", 8), ("cache", 4)] {
            let mut workload = replication_controller(name, replicas);
            let container = &mut workload["spec"]["template"]["spec"]["containers"][0];
            container["resources"] = json!({"requests": {"cpu": "200m", "memory": "1Gi"}});
            container["startupProbe"] =
                json!({"exec": {"command": ["test", "-e", gate]}, "periodSeconds": 1, "failureThreshold": 999});
            cluster.create("replicationcontrollers", &workload).await;
        }
        let ((_ui, link, _), browser) = (both_links(&cluster).await, Browser::desktop().await);
        browser.open(&link).await;
        browser.shows("#workloads", &["8 / 8 ready", "4 / 4 ready"]).await;
        browser.shows("#nodes", &["4 of 4 Ready", "In use:"]).await;
        browser.shows("#quotas", &["default/team", "12 / 20"]).await;
        assert_eq!(browser.eval("location.hash").await, "");

        // The spares stay unready until the page has shown them so.
        std::fs::remove_file(&gate).unwrap();
        let kubelet = cluster.process("node-2").pid;
        signal(kubelet, Signal::STOP);
        browser.shows("[data-node=node-2]", &["Lost"]).await;
        browser.shows("#workloads", &["6 / 8 ready", "2 lost, 2 starting, 2 spares"]).await;
        browser.photograph("covering").await;
        std::fs::write(&gate, "").unwrap();
        browser.shows("#workloads", &["8 / 8 ready", "4 / 4 ready", "2 lost, 2 spares"]).await;
        browser.type_into("#events input", "node").await;
        browser.shows("#events", &["NodeLost", "Node/node-2"]).await;
        browser.photograph("covered").await;
        signal(kubelet, Signal::CONT);
        browser.shows("#nodes", &["4 of 4 Ready"]).await;

        cluster.kill("gateway").await;
        cluster.get("pods").await;
        cluster.patch("replicationcontrollers/cache", &json!({"spec": {"replicas": 1}})).await;
        browser.shows("body", &["Live", "1 / 1 ready"]).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root and chromedriver"]
async fn a_viewer_signs_in_on_a_phone_and_sees_only_their_own_as_text() {
    isolated("page::a_viewer_signs_in_on_a_phone_and_sees_only_their_own_as_text", async {
        let cluster = support::cluster().simulated(2).start().await;
        let markup = format!("<img src=x onerror=alert(1)><b>{}</b>", "long".repeat(60));
        let subject = json!({"kind": "<i>", "name": markup, "namespace": "default"});
        let event =
            json!({"metadata": {"name": "a"}, "involvedObject": subject, "reason": "<script>", "message": markup});
        cluster.create("replicationcontrollers", &replication_controller("own", 2)).await;
        cluster
            .create("/api/v1/namespaces/kube-system/replicationcontrollers", &replication_controller("foreign", 1))
            .await;
        let kubeconfig = std::fs::read_to_string(cluster.dir().join("kubeconfig")).unwrap();
        let gateway = kubeconfig.split('"').find(|part| part.starts_with("https://")).unwrap();
        let browser = Browser::phone().await;
        browser.open(&format!("{gateway}/ui")).await;
        browser.shows("#sign-in", &["Sign in"]).await;
        browser.press(&format!("a.b.c{ENTER}")).await;
        browser.shows("#refusal", &["wrong"]).await;
        browser.type_into("#token", &(viewer(&cluster).await + ENTER)).await;
        browser.shows("body", &["default/own", "2 / 2 ready", r#"cannot watch resource "nodes""#]).await;
        cluster.create("events", &event).await;
        browser.shows("#events", &["<script>", &markup]).await;
        assert_eq!(browser.eval("document.querySelectorAll('main :is(img, b, i, script)').length").await, 0);
        assert_eq!(browser.eval("document.documentElement.scrollWidth").await, 375);
        assert!(!browser.text("body").await.contains("foreign"));
        browser.photograph("viewer").await;

        browser.type_into("#namespace", &format!("kube-system{ENTER}")).await;
        browser.shows("#workloads", &["You may not watch"]).await;
        browser.press(&format!("{TAB}{TAB}{ENTER}")).await;
        browser.shows("#sign-in", &["Sign in"]).await;
        assert_eq!(browser.eval("sessionStorage.length").await, 0);

        let (_ui, link) = muster_ui(&cluster, "");
        browser.open(&link).await;
        browser.shows("body", &["2 of 2 Ready", "kube-system/foreign"]).await;
        assert_eq!(browser.eval("document.documentElement.scrollWidth").await, 375);
        browser.photograph("phone").await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root and chromedriver"]
async fn of_a_thousand_nodes_the_unwell_come_first_and_the_keyboard_reaches_any() {
    isolated("page::of_a_thousand_nodes_the_unwell_come_first_and_the_keyboard_reaches_any", async {
        let cluster = support::cluster().simulated(3).start().await;
        // A thousand kubelets would take both cores of a debug build.
        let node =
            |number| writes::create(NODES, "", &json!({"metadata": {"name": format!("without-kubelet-{number}")}}));
        cluster.store(&Identity::administrator()).write(&Vec::from_iter((1..=997).map(node))).await;
        let browser = Browser::desktop().await;
        let (_ui, link) = muster_ui(&cluster, "");
        browser.open(&link).await;
        browser.shows("#nodes", &["3 of 1000 Ready", "Show more (976 left)"]).await;
        browser.photograph("thousand").await;
        assert!(browser.text("#nodes li:first-child").await.starts_with("without-kubelet-1\n"));

        // Past the namespace, its button, signing out, and the search.
        browser.press(&TAB.repeat(4)).await;
        browser.press(&format!("sim-2{TAB}{ENTER}")).await;
        browser.shows("dialog", &["sim-2", "kubernetes.io/hostname=sim-2"]).await;
        let mut placed = pod("late");
        placed["spec"]["nodeName"] = "sim-2".into();
        cluster.create("pods", &placed).await;
        browser.shows("dialog", &["default/late: Ready"]).await;
        browser.press(ESCAPE).await;
        assert_eq!(browser.eval("document.activeElement.dataset.node").await, "sim-2");
    })
    .await;
}
