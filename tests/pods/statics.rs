//! Static pods and their mirrors.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use muster_testkit::objects::{self, is_ready, name};
use muster_testkit::{Cluster, Signal, signal, until};
use serde_json::{Value, json};

use crate::pods::probes::await_event;
use crate::pods::{await_sleepers, first, log, mark, sleepers};
use crate::support;

fn manifest(name: &str, mark: &str) -> String {
    let mut pod = objects::pod(name);
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", format!("echo {mark}; exec sleep {mark}")]);
    pod.to_string()
}

async fn mirror(cluster: &Cluster, test: impl Fn(&Value) -> bool) -> Value {
    let is_there = |pods: &Vec<Value>| matches!(&pods[..], [only] if is_ready(only) && test(only));
    until("one Ready mirror", async || cluster.items("pods").await, is_there).await.remove(0)
}

#[tokio::test]
async fn a_static_pod_follows_its_file_and_not_its_mirror_or_the_store() {
    let folder = tempfile::tempdir().unwrap();
    let flag = format!("--kubelet-arg=--pod-manifest-path={}", folder.path().display());
    let cluster = &support::cluster().nodes(1).flags([flag]).start().await;
    let (file, old, new) = (folder.path().join("web.yaml"), mark(cluster), mark(cluster) + "0");
    fs::write(&file, manifest("web", &old)).unwrap();
    let (before, processes) = (mirror(cluster, |_| true).await, await_sleepers(&old, 1).await);
    assert_eq!((name(&before), &before["metadata"]["ownerReferences"][0]["name"]), ("web-node-1", &json!("node-1")));
    assert_eq!(log(cluster, "web-node-1").await, format!("{old}\n"));

    fs::write(&file, "kind: [").unwrap();
    await_event(cluster, "web.yaml:1").await;
    cluster.kill("node-1").await;
    cluster.delete("pods/web-node-1").await;
    let after = mirror(cluster, |pod| pod["metadata"]["uid"] != before["metadata"]["uid"]).await;
    assert_eq!((first(&after), sleepers(&old)), (first(&before), processes));

    let store = cluster.process("store").pid;
    signal(store, Signal::STOP);
    fs::write(&file, manifest("web", &new)).unwrap();
    await_sleepers(&new, 1).await;
    signal(store, Signal::CONT);
    assert_eq!(sleepers(&old).len(), 0);
    mirror(cluster, |pod| pod["spec"].to_string().contains(&new)).await;

    fs::remove_file(&file).unwrap();
    await_sleepers(&new, 0).await;
    until("no mirror", async || cluster.items("pods").await, Vec::is_empty).await;
}

#[tokio::test]
async fn a_static_pod_from_a_url_outlasts_its_server() {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new((200, String::new()))));
    let url = format!("--manifest-url=http://{}/pods", listener.local_addr().unwrap());
    let served = answer.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (code, body) = served.lock().unwrap().clone();
            let code = if head.contains(&"x-key: open".into()) { code } else { 403 };
            let _ = write!(stream, "HTTP/1.1 {code} X\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        }
    });
    let flags = [&url, "--manifest-url-header=X-Key:open", "--http-check-frequency=100ms"];
    let cluster = &support::cluster().nodes(1).flags(flags.map(|flag| format!("--kubelet-arg={flag}"))).start().await;
    let (mark, serve) = (mark(cluster), |code, body| *answer.lock().unwrap() = (code, body));
    serve(200, format!(r#"{{"apiVersion": "v1", "kind": "PodList", "items": [{}]}}"#, manifest("web", &mark)));
    let (pod, processes) = (mirror(cluster, |_| true).await, await_sleepers(&mark, 1).await);
    assert_eq!(pod["metadata"]["annotations"]["kubernetes.io/config.source"], "http");

    serve(503, String::new());
    cluster.kill("node-1").await;
    cluster.delete("pods/web-node-1").await;
    mirror(cluster, |now| now["metadata"]["uid"] != pod["metadata"]["uid"]).await;
    await_event(cluster, "--manifest-url: the server answered 503").await;
    assert_eq!(sleepers(&mark), processes);
    serve(200, String::new());
    await_sleepers(&mark, 0).await;
}
