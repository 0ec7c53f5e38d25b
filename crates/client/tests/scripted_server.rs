//! What the client sends, and makes of the replies, against an HTTPS server on loopback that follows a script.
#![cfg(test)]

use std::convert::Infallible;
use std::fs;
use std::sync::{Arc, Mutex};

use clap::Parser;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use muster_client::{Api, Command, apply_manifests, kubeconfig_text, read_manifests};
use muster_objects::Reason;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;

/// From a request's line, such as `GET /api/v1`, and its body, to a code and a reply.
type Script = fn(&str, &Value) -> (u16, String);

struct Server {
    folder: TempDir,
    /// The lines of the requests other than reads.
    writes: Arc<Mutex<Vec<String>>>,
}

impl Server {
    async fn start(script: Script) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        #[expect(deprecated, reason = "the client's own provider")]
        let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
        let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, cert) = (format!("https://{}", listener.local_addr().unwrap()), identity.cert.pem());
        let server = Self { folder: tempfile::tempdir().unwrap(), writes: Arc::default() };
        let kubeconfig = kubeconfig_text(&url, &cert, &cert, &identity.signing_key.serialize_pem());
        fs::write(server.folder.path().join("kubeconfig"), kubeconfig).unwrap();
        let writes = server.writes.clone();
        let service = hyper::service::service_fn(move |request| answer(request, script, writes.clone()));
        tokio::spawn(async move {
            loop {
                let Ok(stream) = tls.accept(listener.accept().await.unwrap().0).await else { continue };
                let http = hyper::server::conn::http1::Builder::new();
                tokio::spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        server
    }

    fn api(&self) -> Api {
        Api::from_kubeconfig(&self.folder.path().join("kubeconfig")).unwrap()
    }

    async fn apply(&self, yaml: &str) -> anyhow::Result<String> {
        let (file, mut out) = (self.folder.path().join("m.yaml"), Vec::new());
        fs::write(&file, yaml).unwrap();
        apply_manifests(&self.api(), &read_manifests(&[file])?, &mut out).await?;
        Ok(String::from_utf8(out).unwrap())
    }

    async fn run(&self, words: &[&str]) -> anyhow::Result<()> {
        #[derive(Parser)]
        struct Line {
            #[command(subcommand)]
            command: Command,
        }
        let words = [&["muster"], words, &["--data-dir", self.folder.path().to_str().unwrap()]].concat();
        muster_client::run(Line::try_parse_from(words)?.command).await
    }

    fn writes(&self) -> Vec<String> {
        let writes = self.writes.lock().unwrap();
        writes.iter().map(|line| line.replace("?fieldManager=muster&fieldValidation=Strict", "")).collect()
    }
}

async fn answer(
    request: Request<Incoming>,
    script: Script,
    writes: Arc<Mutex<Vec<String>>>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let line = format!("{} {}", request.method(), request.uri());
    let body = serde_json::from_slice(&request.into_body().collect().await.unwrap().to_bytes()).unwrap_or_default();
    if !line.starts_with("GET") {
        writes.lock().unwrap().push(line.clone());
    }
    let resources = json!([
        {"name": "pods", "kind": "Pod", "namespaced": true},
        {"name": "namespaces", "kind": "Namespace"},
        {"name": "serviceaccounts", "kind": "ServiceAccount", "namespaced": true},
    ]);
    let (code, reply) =
        if line == "GET /api/v1" { (200, json!({"resources": resources}).to_string()) } else { script(&line, &body) };
    Ok(Response::builder().status(code).body(reply.into()).unwrap())
}

/// A cluster with nothing in it, which refuses an object named `bad`.
fn empty_cluster(line: &str, body: &Value) -> (u16, String) {
    let causes = json!([{"field": "metadata.name", "message": "is \u{1b}[31mbad"}]);
    match line.split(' ').next() {
        Some("GET") => (404, json!({"reason": "NotFound", "message": "not found"}).to_string()),
        _ if body["metadata"]["name"] == "bad" => {
            (422, json!({"reason": "Invalid", "message": "invalid", "details": {"causes": causes}}).to_string())
        }
        _ => (201, body.to_string()),
    }
}

fn manifest(kind: &str, metadata: &str) -> String {
    format!("---\napiVersion: v1\nkind: {kind}\nmetadata: {{{metadata}}}\n")
}

#[tokio::test]
async fn one_refused_object_keeps_all_from_being_written() {
    let server = Server::start(empty_cluster).await;
    let error = server.apply(&(manifest("Pod", "name: good") + &manifest("Pod", "name: bad"))).await.unwrap_err();
    assert!(error.to_string().ends_with(r#"m.yaml:8: Pod "bad": metadata.name: is \u{1b}[31mbad"#), "{error}");
    assert_eq!(server.writes(), ["POST /api/v1/namespaces/default/pods&dryRun=All"; 2]);
}

#[tokio::test]
async fn a_new_namespace_is_created_first_and_its_contents_are_rehearsed_without_it() {
    let server = Server::start(empty_cluster).await;
    let said = server.apply(&(manifest("Pod", "name: a, namespace: new") + &manifest("Namespace", "name: new"))).await;
    assert_eq!(said.unwrap(), "namespace/new created\npod/a created\n");
    let rehearsal = ["POST /api/v1/namespaces&dryRun=All", "POST /api/v1/namespaces/default/pods&dryRun=All"];
    assert_eq!(server.writes(), [rehearsal, ["POST /api/v1/namespaces", "POST /api/v1/namespaces/new/pods"]].concat());
}

#[tokio::test]
async fn a_pod_is_tried_only_once_the_account_beside_it_is_stored() {
    let server = Server::start(empty_cluster).await;
    let pod = manifest("Pod", "name: a") + "spec: {serviceAccountName: robot}\n";
    let said = server.apply(&(pod + &manifest("ServiceAccount", "name: robot"))).await;
    assert_eq!(said.unwrap(), "serviceaccount/robot created\npod/a created\n");
    assert_eq!(server.writes()[1], "POST /api/v1/namespaces/default/serviceaccounts");
}

#[tokio::test]
async fn unknown_kinds_and_rival_manifests_are_refused_before_any_write() {
    let server = Server::start(empty_cluster).await;
    for (second, why) in
        [(manifest("Pot", "name: a"), "no such kind"), (manifest("Pod", "name: a, labels: {a: b}"), "m.yaml:2 ")]
    {
        let error = server.apply(&(manifest("Pod", "name: a") + &second)).await.unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    assert!(server.writes().is_empty());
}

#[tokio::test]
async fn a_watch_yields_its_events_and_ends_with_the_servers_error() {
    let expired = |_: &str, _: &Value| {
        let error = json!({"type": "ERROR", "object": {"code": 410, "message": "too old"}});
        (200, format!("{}\n{error}\n", json!({"type": "ADDED", "object": "x".repeat(100_000)})))
    };
    let events: Vec<_> =
        Server::start(expired).await.api().watch("/api/v1/pods?watch=true").await.unwrap().collect().await;
    let summary =
        events.into_iter().map(|event| event.map(|event| event["type"].clone()).map_err(|error| error.reason));
    assert_eq!(summary.collect::<Vec<_>>(), [Ok(json!("ADDED")), Err(Reason::Expired)]);
}

#[tokio::test]
async fn a_server_that_the_kubeconfig_does_not_vouch_for_is_sent_nothing() {
    let (trusted, other) = (Server::start(empty_cluster).await, Server::start(empty_cluster).await);
    let text = |server: &Server| fs::read_to_string(server.folder.path().join("kubeconfig")).unwrap();
    let address = |server| text(server).lines().find(|line| line.contains("server:")).unwrap().to_owned();
    let misdirected = text(&trusted).replace(&address(&trusted), &address(&other));
    fs::write(trusted.folder.path().join("kubeconfig"), misdirected).unwrap();
    let error = trusted.apply(&manifest("Pod", "name: a")).await.unwrap_err().to_string();
    assert!(error.contains("certificate") && other.writes().is_empty(), "{error}");
}

#[tokio::test]
async fn delete_never_takes_a_missing_name_or_a_blank_selector_to_mean_everything() {
    let server = Server::start(|_, _| (200, json!({"items": [{"metadata": {"name": "a"}}]}).to_string())).await;
    for rest in [&[][..], &[""], &["-l", ""], &["-l", " "], &["a", "--all"], &["--all", "-n", ""]] {
        assert!(server.run(&[&["delete", "pods"], rest].concat()).await.is_err(), "{rest:?}");
    }
    assert!(server.writes().is_empty());
    server.run(&["delete", "pods", "--all"]).await.unwrap();
    assert_eq!(server.writes(), ["DELETE /api/v1/namespaces/default/pods/a"]);
}
