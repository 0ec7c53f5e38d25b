//! `muster server` and `muster join` on loopback, with the process runtime.

#![cfg(test)]

#[path = "join/servers.rs"]
mod servers;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, UNIX_EPOCH};

use http::Method;
use muster_client::{Api, kubeconfig_text};
use muster_control::{Store, writes};
use muster_objects::well_known::{CLAIM_ANNOTATION, JOINED_AT_ANNOTATION, NODES};
use muster_proto::v1::certificate_service_client::CertificateServiceClient;
use muster_proto::v1::{RenewRequest, Subresource, Target};
use muster_rpc::authority::{LifetimeFlag, NewKey};
use muster_rpc::client::channel;
use muster_rpc::credentials::Pems;
use muster_rpc::{Authority, Certificate, Credentials, Identity, Service, StoreFlags};
use muster_testkit::objects::{is_ready, name, pod};
use muster_testkit::{Signal, eventually, is_alive, isolated, signal, until};
use serde_json::{Value, json};
use tempfile::TempDir;

const MUSTER: &str = env!("CARGO_BIN_EXE_muster");
const ON_LOOPBACK: [&str; 3] = ["--runtime=process", "--kubelet-port=0", "--proxy-port=0"];

/// A data directory, and the supervisor that runs in it. Dropping it stops that and its pods.
struct Machine {
    dir: TempDir,
    supervisor: Option<Child>,
}

impl Machine {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), supervisor: None }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(MUSTER);
        command.args(words).arg("--data-dir").arg(self.dir.path()).stdin(Stdio::null());
        command
    }

    /// Gives what it has printed, once that holds `awaited`.
    async fn start(&mut self, words: &[&str], awaited: &str) -> String {
        let (path, mut command) = (self.path("output"), self.command(words));
        let log = File::create(&path).unwrap();
        let supervisor = self.supervisor.insert(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        let output = async || {
            let (ended, output) = (supervisor.try_wait().unwrap(), fs::read_to_string(&path).unwrap());
            assert_eq!(ended, None, "{output}");
            output
        };
        until(awaited, output, |output| output.contains(awaited)).await
    }

    async fn join(&mut self, words: &[&str]) {
        self.start(&[&["join"], words, &ON_LOOPBACK].concat(), "This machine is the node").await;
    }

    /// The one line with which a join gives up.
    fn refusal(&self, words: &[&str]) -> String {
        let is_set = |flag: &&str| words.iter().any(|word| word.split('=').next() == flag.split('=').next());
        let defaults = ON_LOOPBACK.into_iter().filter(|flag| !is_set(flag));
        let output = self.command(&[&["join"], words].concat()).args(defaults).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.lines().count() == 1, "{said}");
        assert!(!self.path("pki").exists() && !self.path("membership.json").exists(), "{said}");
        said
    }

    /// Starts a member that is to be turned away, and waits until it has said why.
    async fn turned_away(&mut self, why: &str) {
        let log = File::create(self.path("output")).unwrap();
        self.supervisor = Some(self.command(&["join"]).args(ON_LOOPBACK).stderr(log).spawn().unwrap());
        self.says(why).await;
        self.stop(Signal::TERM);
    }

    async fn says(&self, words: &str) {
        until(words, async || fs::read_to_string(self.path("output")).unwrap(), |said| said.contains(words)).await;
    }

    fn stop(&mut self, with: Signal) {
        if let Some(mut supervisor) = self.supervisor.take() {
            if supervisor.try_wait().unwrap().is_none() {
                signal(supervisor.id(), with);
            }
            supervisor.wait().unwrap();
        }
    }

    fn processes(&self) -> Vec<Value> {
        let roster: Value = serde_json::from_slice(&fs::read(self.path("cluster.json")).unwrap()).unwrap();
        roster["processes"].as_array().unwrap().clone()
    }

    fn address_of(&self, service: &str) -> String {
        let process = self.processes().into_iter().find(|each| each["service"] == service).unwrap();
        process["grpc"].as_str().unwrap().into()
    }

    fn health(&self, service: &str, credentials: &Path) -> Output {
        let address = self.address_of(service);
        Command::new(MUSTER).args(["health", &address, "--credentials"]).arg(credentials).output().unwrap()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop(Signal::USR1);
        if std::thread::panicking() {
            for log in fs::read_dir(self.path("logs")).into_iter().flatten().flatten() {
                eprintln!("--- {}\n{}", log.path().display(), fs::read_to_string(log.path()).unwrap_or_default());
            }
        }
    }
}

struct Server {
    machine: Machine,
    url: String,
    token: String,
}

impl Server {
    async fn start(flags: &[&str]) -> Self {
        Self::start_on(Machine::new(), flags).await
    }

    async fn start_on(mut machine: Machine, flags: &[&str]) -> Self {
        let ports = ["--port=0", "--join-port=0", "--store-port=0", "--node-controller-port=0"];
        let words =
            [&["server", "--advertise-address=127.0.0.1", "--replication-controller-port=0"], &ports[..], flags];
        let output = machine.start(&words.concat(), "A token lasts").await;
        Self::announced(machine, &output)
    }

    fn announced(machine: Machine, output: &str) -> Self {
        let printed: Vec<_> = output.split_once("muster join ").unwrap().1.split_whitespace().collect();
        Self { machine, url: printed[0].into(), token: printed[2].into() }
    }

    async fn joined(&self, name: &str) -> Machine {
        let mut machine = Machine::new();
        machine.join(&[&self.url, "--token", &self.token, "--name", name]).await;
        self.once(&format!("/api/v1/nodes/{name}"), is_ready).await;
        machine
    }

    /// With whatever the kubeconfig holds now, over a new connection.
    async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Value {
        let api = || Api::from_kubeconfig(&self.machine.path("kubeconfig")).unwrap();
        eventually(path, async || api().request(method.clone(), path, body).await).await
    }

    async fn once(&self, path: &str, test: impl Fn(&Value) -> bool) -> Value {
        until(path, async || self.call(Method::GET, path, None).await, test).await
    }

    async fn node_names(&self) -> Vec<String> {
        let nodes = self.call(Method::GET, "/api/v1/nodes", None).await;
        nodes["items"].as_array().unwrap().iter().map(|node| name(node).into()).collect()
    }

    fn store_for(&self, folder: &Path) -> Store {
        #[derive(clap::Parser)]
        struct Flags {
            #[command(flatten)]
            store: StoreFlags,
        }
        let flags: Flags = clap::Parser::parse_from(["", "--store", &self.machine.address_of("store")]);
        Store::connect(&Credentials::load(folder).unwrap(), &flags.store).unwrap()
    }

    async fn renew(&self, credentials: &Credentials) -> Result<Certificate, String> {
        let address = self.machine.address_of("node-controller");
        let channel = channel(credentials, &Service::NodeController.identity(), &[address]).unwrap();
        let request = RenewRequest { public_key: NewKey::generate().unwrap().public().into() };
        let answer = CertificateServiceClient::new(channel).renew(request).await;
        let answer = answer.map_err(|status| status.message().to_owned())?;
        Ok(Certificate::from_pem(&answer.get_ref().certificate).unwrap())
    }
}

fn certificate(folder: &Path) -> Certificate {
    Credentials::load(folder).unwrap().certificate().unwrap()
}

#[tokio::test]
async fn a_joined_machine_runs_pods_across_restarts_until_it_leaves() {
    let server = Server::start(&[]).await;
    let mut node = server.joined("a").await;
    assert_eq!(certificate(&node.path("pki/kubelet")).hosts, ["a.node.muster.internal"]);
    assert!(node.health("proxy", &node.path("pki/proxy")).status.success());
    assert!(!node.health("proxy", &node.path("pki/kubelet")).status.success());

    let (mut web, pid_file) = (pod("web"), node.path("pid"));
    web["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "cut -d' ' -f4 /proc/self/stat >\"$0\"; exec sleep 3600", pid_file]);
    server.call(Method::POST, "/api/v1/namespaces/default/pods", Some(&web)).await;
    let pid = eventually("the pod's process", async || {
        fs::read_to_string(&pid_file).unwrap_or_default().trim().parse::<u32>()
    })
    .await;

    for how in [Signal::TERM, Signal::KILL] {
        node.stop(how);
        node.join(&[]).await;
        assert!(is_alive(pid));
    }
    node.stop(Signal::TERM);
    node.join(&[&server.url, "--token", &server.token]).await;
    server.once("/api/v1/namespaces/default/pods/web", is_ready).await;
    assert!(is_alive(pid));
    assert!(node.command(&["leave"]).output().unwrap().status.success());
    assert!(!is_alive(pid) && !node.path("pki").exists());

    // As after a join that was cut off, it has only its claim.
    node.stop(Signal::TERM);
    node.join(&[&server.url, "--token", &server.token, "--name=a"]).await;
    let logs = [&server.machine, &node].into_iter().flat_map(|machine| fs::read_dir(machine.path("logs")).unwrap());
    let secret = server.token.rsplit('.').next().unwrap();
    assert!(logs.map(|log| fs::read_to_string(log.unwrap().path()).unwrap()).all(|log| !log.contains(secret)));
}

#[tokio::test]
async fn a_node_whose_certificate_expired_gets_its_node_back_with_a_token() {
    let server = Server::start(&[]).await;
    let mut node = server.joined("a").await;
    let before = server.once("/api/v1/nodes/a", is_ready).await;
    node.stop(Signal::TERM);
    let authority = Authority::load(&server.machine.path("pki/ca")).unwrap();
    let authority = authority.with_lifetime(LifetimeFlag { certificate_lifetime: Duration::ZERO });
    authority.issue(&Identity::node("a"), &[]).unwrap().save(&node.path("pki/kubelet")).unwrap();

    let refused = node.command(&["join"]).args(ON_LOOPBACK).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("has expired: give --token"), "{refused:?}");
    node.join(&["--token", &server.token]).await;
    assert!(!certificate(&node.path("pki/kubelet")).has_expired());
    assert_eq!(server.once("/api/v1/nodes/a", is_ready).await["metadata"]["uid"], before["metadata"]["uid"]);
}

#[tokio::test]
async fn each_refusal_names_its_cause_and_leaves_nothing() {
    let server = Server::start(&["--cluster-cidr=10.8.0.0/23"]).await;
    let (url, token, machine) = (server.url.as_str(), server.token.as_str(), Machine::new());
    let made = server.machine.command(&["token", "--ttl=0s"]).output().unwrap();
    let expired = String::from_utf8(made.stdout).unwrap();
    let wrong = format!("{}.{}", token.rsplit_once('.').unwrap().0, "A".repeat(43));
    let elsewhere = Authority::load_or_create(&machine.path("other")).unwrap();
    let foreign = elsewhere.token(Duration::from_secs(600)).unwrap().reveal();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken_port = format!("--proxy-port={}", taken.local_addr().unwrap().port());
    let mut first = server.joined("a").await;
    let expiry: u64 = expired.split('.').nth(2).unwrap().parse().unwrap();
    until("the expiry", async || UNIX_EPOCH.elapsed().unwrap().as_secs(), |now| *now > expiry).await;

    let cases: [(&[&str], &str); 8] = [
        (&[url, "--token", &expired], "the token expired"),
        (&[url, "--token", &wrong], "the token is wrong"),
        (&[url, "--token", &token[..50]], "the token is malformed"),
        (&[url, "--token", &foreign], "its certificate authority is not the one that the token names"),
        (&[&server.machine.address_of("store"), "--token", token], "not a join port"),
        (&[url, "--token", token, "--name=a"], "the name a is taken"),
        (&[url, "--token", token, "--name=No_Name"], "RFC 1123"),
        (&[url, "--token", token, &taken_port], "Address already in use"),
    ];
    for (words, cause) in cases {
        let said = machine.refusal(words);
        assert!(said.contains(cause) && !said.contains(words[2]), "{said}");
    }

    // No check finds this before the join, so the join is undone.
    let broken = Machine::new();
    fs::create_dir_all(broken.path("logs/b.log")).unwrap();
    assert!(broken.refusal(&[url, "--token", token, "--name=b"]).contains("b.log"));
    assert_eq!(server.node_names().await, ["a"]);

    let _second = server.joined("b").await;
    assert!(machine.refusal(&[url, "--token", token, "--name=c"]).contains("10.8.0.0/23 is exhausted"));
    assert_eq!(server.node_names().await, ["a", "b"]);

    first.stop(Signal::TERM);
    let moved = first.command(&["join", url, "--token", &foreign, "--runtime=process"]).output().unwrap();
    assert!(String::from_utf8_lossy(&moved.stderr).contains("another cluster"), "{moved:?}");
}

#[tokio::test]
async fn a_machine_inside_one_of_the_clusters_ranges_is_refused() {
    let server = Server::start(&["--cluster-cidr=127.8.0.0/16"]).await;
    let said = Machine::new().refusal(&[&server.url, "--token", &server.token, "--name=a", "--node-ip=127.8.0.9"]);
    assert!(said.contains("127.8.0.9 overlaps the cluster's --cluster-cidr 127.8.0.0/16"), "{said}");
    assert!(server.node_names().await.is_empty());
}

#[tokio::test]
async fn only_the_present_holder_of_a_node_is_renewed() {
    let server = Server::start(&[]).await;
    let node = server.joined("a").await;
    let [kubelet, proxy] = ["pki/kubelet", "pki/proxy"].map(|folder| Credentials::load(&node.path(folder)).unwrap());
    let (old, new) = (kubelet.certificate().unwrap(), server.renew(&kubelet).await.unwrap());
    assert_eq!((&old.identity, &old.hosts), (&new.identity, &new.hosts));
    let admin = Credentials::load(&server.machine.path("pki/admin")).unwrap();
    assert!(server.renew(&admin).await.unwrap_err().contains("only the certificates of services and nodes"));

    drop(node);
    server.call(Method::DELETE, "/api/v1/nodes/a", None).await;
    for credentials in [&kubelet, &proxy] {
        assert_eq!(server.renew(credentials).await.unwrap_err(), "the Node was deleted");
    }
    until("another second", async || old.issued.elapsed().unwrap().as_secs(), |age| *age > 0).await;
    let _successor = server.joined("a").await;
    assert_eq!(server.renew(&kubelet).await.unwrap_err(), "another machine has joined as this Node");
}

#[tokio::test]
async fn every_certificate_is_renewed_with_no_restart() {
    let server =
        Server::start(&[&["--certificate-lifetime=10s", "--node", "--name=own"], &ON_LOOPBACK[..]].concat()).await;
    let node = server.joined("a").await;
    let control = &server.machine;
    let mut served: Vec<_> =
        Service::ALL.iter().map(|each| (control, each.name(), control.path("pki").join(each.name()))).collect();
    for service in ["kubelet", "proxy"] {
        served.push((control, service, control.path("node/pki").join(service)));
        served.push((&node, service, node.path("pki").join(service)));
    }
    let before = [control.processes(), node.processes()];
    let read = |folder: &Path| (certificate(folder), fs::read(folder.join("tls.key")).unwrap());
    let first: Vec<_> = served.iter().map(|(_, _, folder)| read(folder)).collect();

    for ((machine, service, folder), (old, old_key)) in served.iter().zip(first) {
        until(service, async || certificate(folder), |new| old.has_expired() && !new.has_expired()).await;
        let (new, new_key) = read(folder);
        assert!((new.identity, new.hosts) == (old.identity, old.hosts) && new_key != old_key, "{service}");
        let health = machine.health(service, folder);
        assert!(health.status.success(), "{health:?}");
    }
    // The kubeconfig too is now past its first certificate.
    assert_eq!(server.node_names().await, ["a", "own"]);
    assert_eq!([control.processes(), node.processes()], before);
}

#[tokio::test]
async fn a_replaced_machine_is_shut_out() {
    let server = Server::start(&[]).await;
    let mut old = server.joined("b").await;
    let [kubelet, proxy] = ["pki/kubelet", "pki/proxy"].map(|folder| server.store_for(&old.path(folder)));
    let target = || Target::new(NODES, "", "b");
    let annotate = async |key: &str, value: Value| {
        let patch = writes::merge_patch(target(), &json!({"metadata": {"annotations": {key: value}}}));
        kubelet.write(&[patch]).await.pop().unwrap().result.map(drop).map_err(|error| error.message)
    };
    assert_eq!(annotate("note", json!("a")).await, Ok(()));
    for key in [CLAIM_ANNOTATION, JOINED_AT_ANNOTATION] {
        for value in [json!(null), json!("2000-01-01T00:00:00Z")] {
            assert!(annotate(key, value).await.unwrap_err().contains("cannot change the annotation"));
        }
    }

    server.call(Method::DELETE, "/api/v1/nodes/b", None).await;
    let issued = certificate(&old.path("pki/proxy")).issued;
    until("another second", async || issued.elapsed().unwrap().as_secs(), |age| *age > 0).await;
    let _successor = server.joined("b").await;
    let before = server.once("/api/v1/nodes/b", is_ready).await;
    let why = "another machine has joined as the Node b";
    old.says(why).await;
    old.stop(Signal::TERM);
    old.turned_away(why).await;

    assert_eq!(annotate("note", json!("b")).await.unwrap_err(), why);
    for store in [&kubelet, &proxy] {
        assert_eq!(store.get(target(), Subresource::Unspecified).await.unwrap_err().message, why);
    }
    let config = fs::read_to_string(server.machine.path("kubeconfig")).unwrap();
    let url = config.split(['"', ' ', '\n']).find(|word| word.starts_with("https://")).unwrap();
    let Pems { ca, certificate, key } = Pems::load(&old.path("pki/kubelet")).unwrap();
    fs::write(old.path("kubeconfig"), kubeconfig_text(url, &ca, &certificate, &key)).unwrap();
    let api = Api::from_kubeconfig(&old.path("kubeconfig")).unwrap();
    assert_eq!(api.request(Method::GET, "/api/v1/nodes/b", None).await.unwrap_err().message, why);
    let after = server.once("/api/v1/nodes/b", is_ready).await;
    assert_eq!(after["metadata"]["annotations"], before["metadata"]["annotations"]);
}

#[tokio::test]
async fn a_deleted_node_comes_back_only_with_a_token() {
    let server = Server::start(&[]).await;
    let mut node = server.joined("a").await;
    node.stop(Signal::TERM);
    server.call(Method::DELETE, "/api/v1/nodes/a", None).await;
    node.turned_away("the Node a was deleted: run `muster join` again, with a token").await;
    assert!(server.node_names().await.is_empty());

    node.join(&[&server.url, "--token", &server.token]).await;
    assert!(server.once("/api/v1/nodes/a", is_ready).await["metadata"]["annotations"][CLAIM_ANNOTATION].is_string());
}

#[tokio::test]
async fn a_member_with_a_token_learns_what_changed_and_runs_on_if_it_cannot() {
    let mut server = Server::start(&[]).await;
    let mut node = server.joined("a").await;
    let file = node.path("membership.json");
    let membership = || fs::read_to_string(&file).unwrap();
    node.stop(Signal::TERM);
    server.machine.stop(Signal::TERM);
    let stored = membership();
    node.join(&[&server.url, "--token", &server.token, "--timeout=200ms"]).await;
    node.stop(Signal::TERM);

    let server = Server::start_on(server.machine, &["--cluster-cidr=10.244.0.0/16"]).await;
    let made = server.machine.command(&["token", "--ttl=0s"]).output().unwrap();
    let expired = String::from_utf8(made.stdout).unwrap();
    let expiry: u64 = expired.split('.').nth(2).unwrap().parse().unwrap();
    until("the expiry", async || UNIX_EPOCH.elapsed().unwrap().as_secs(), |now| *now > expiry).await;
    node.join(&[&server.url, "--token", &expired]).await;
    node.says("the token expired").await;
    node.stop(Signal::TERM);
    assert_eq!(membership(), stored);

    node.join(&[&server.url, "--token", &server.token]).await;
    assert!(membership().contains("10.244.0.0/16") && membership().contains(&server.machine.address_of("store")));
}

#[tokio::test]
async fn a_join_that_cannot_save_its_credentials_is_withdrawn() {
    let (server, machine) = (Server::start(&[]).await, Machine::new());
    fs::write(machine.path("pki"), "").unwrap();
    let output = machine.command(&["join", &server.url, "--token", &server.token]).args(ON_LOOPBACK).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && said.contains("pki/kubelet") && said.lines().count() == 1, "{said}");
    assert!(server.node_names().await.is_empty());
}

#[tokio::test]
#[ignore = "needs root and iproute2"]
async fn a_machine_with_any_network_in_the_clusters_ranges_is_refused() {
    isolated("a_machine_with_any_network_in_the_clusters_ranges_is_refused", async {
        let server = Server::start(&["--service-cluster-ip-range=10.250.0.128/25"]).await;
        let said = Machine::new().refusal(&[&server.url, "--token", &server.token, "--name=a"]);
        assert!(said.contains("10.250.0.0/24 on eth0 overlaps the cluster's --service-cluster-ip-range"), "{said}");
        assert!(server.node_names().await.is_empty());
    })
    .await;
}
