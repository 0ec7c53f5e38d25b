//! A cluster from `muster up`, in a folder of its own.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use http::Method;
use muster_client::Api;
use muster_control::Store;
use muster_objects::ApiError;
use muster_rpc::{Authority, Credentials, Identity, StoreFlags};
use serde_json::Value;
use tempfile::TempDir;
use tonic::transport::Channel;

use crate::objects::{is_deleting, is_ready};
use crate::{Signal, eventually, signal, until};

/// What to start: no nodes, and the `process` runtime, unless said otherwise.
#[derive(Clone)]
pub struct Setup {
    binary: PathBuf,
    nodes: usize,
    simulated: usize,
    runtime: &'static str,
    flags: Vec<String>,
    env: Vec<(String, String)>,
}

impl Setup {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), nodes: 0, simulated: 0, runtime: "process", flags: Vec::new(), env: Vec::new() }
    }

    pub fn nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    pub fn simulated(self, simulated: usize) -> Self {
        Self { simulated, ..self }
    }

    pub fn runtime(self, runtime: &'static str) -> Self {
        Self { runtime, ..self }
    }

    pub fn flags(mut self, flags: impl IntoIterator<Item: Into<String>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, variables: impl IntoIterator<Item = (&'static str, impl Into<String>)>) -> Self {
        self.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// Returns once every node is Ready.
    pub async fn start(self) -> Cluster {
        self.start_in(tempfile::tempdir().unwrap()).await
    }

    /// As [`Self::start`], in a folder that the test has prepared.
    pub async fn start_in(self, dir: TempDir) -> Cluster {
        let mut cluster = Cluster { setup: self, dir, up: None, api: None };
        cluster.start().await;
        cluster
    }
}

/// An entry of `cluster.json`.
#[derive(Debug)]
pub struct Process {
    pub service: String,
    pub name: String,
    pub pid: u32,
    pub grpc: String,
}

/// Dropping it stops it, and shows its logs if the test is failing.
pub struct Cluster {
    setup: Setup,
    dir: TempDir,
    up: Option<Child>,
    api: Option<Api>,
}

impl Cluster {
    /// Starts `muster up` in the cluster's folder, again after [`Self::stop`].
    pub async fn start(&mut self) {
        let (setup, kubeconfig) = (&self.setup, self.dir().join("kubeconfig"));
        let _ = fs::remove_file(&kubeconfig);
        let log = File::create(self.dir().join("up.log")).unwrap();
        let mut command = Command::new(&setup.binary);
        command.args(["up", "--port=0", "--runtime", setup.runtime, "--data-dir"]).arg(self.dir()).args(&setup.flags);
        command.arg(format!("--nodes={}", setup.nodes)).arg(format!("--simulated-nodes={}", setup.simulated));
        command.envs(setup.env.iter().cloned());
        let nodes = setup.nodes + setup.simulated;
        let up =
            self.up.insert(command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        let started = async || {
            assert_eq!(up.try_wait().unwrap(), None, "`muster up` ended");
            Api::from_kubeconfig(&kubeconfig)
        };
        self.api = Some(eventually("a kubeconfig", started).await);
        let all_ready = |found: &Vec<Value>| found.iter().filter(|node| is_ready(node)).count() == nodes;
        until("Ready nodes", async || self.items("/api/v1/nodes").await, all_ready).await;
    }

    /// As [`Self::start`], with other settings.
    pub async fn start_as(&mut self, setup: Setup) {
        self.setup = setup;
        self.start().await;
    }

    /// Signals `muster up`, and waits for it to end.
    pub fn stop(&mut self, with: Signal) -> ExitStatus {
        let mut up = self.up.take().expect("a running cluster");
        if up.try_wait().unwrap().is_none() {
            signal(up.id(), with);
        }
        up.wait().unwrap()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// What `muster up` has printed.
    pub fn output(&self) -> String {
        fs::read_to_string(self.dir().join("up.log")).unwrap()
    }

    pub fn api(&self) -> &Api {
        self.api.as_ref().unwrap()
    }

    /// A path that does not start with `/` is in the default namespace, such as `pods/web`.
    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let prefix = if path.starts_with('/') { "" } else { "/api/v1/namespaces/default/" };
        self.api().request(method, &format!("{prefix}{path}"), body).await
    }

    /// Waits out a service that is restarting.
    pub async fn get(&self, path: &str) -> Value {
        let read = async || self.call(Method::GET, path, None).await;
        until(path, read, |answer| !answer.as_ref().is_err_and(ApiError::is_transient)).await.unwrap()
    }

    pub async fn items(&self, path: &str) -> Vec<Value> {
        self.get(path).await["items"].as_array().cloned().unwrap_or_default()
    }

    pub async fn create(&self, path: &str, object: &Value) -> Value {
        self.call(Method::POST, path, Some(object)).await.unwrap()
    }

    /// With a merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Value {
        self.call(Method::PATCH, path, Some(patch)).await.unwrap()
    }

    pub async fn delete(&self, path: &str) -> Value {
        self.call(Method::DELETE, path, None).await.unwrap()
    }

    /// The object, once it passes `test`.
    pub async fn once(&self, path: &str, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        until(&format!("{path}: {what}"), async || self.get(path).await, test).await
    }

    /// The app's pods in the default namespace, once it has just `count` that are not being deleted, all Ready.
    pub async fn ready_pods(&self, app: &str, count: usize) -> Vec<Value> {
        let read = async || {
            let pods = self.items(&format!("pods?labelSelector=app%3D{app}")).await;
            pods.into_iter().filter(|pod| !is_deleting(pod)).collect::<Vec<_>>()
        };
        until(&format!("{count} Ready pods of {app}"), read, |pods| pods.len() == count && pods.iter().all(is_ready))
            .await
    }

    pub fn processes(&self) -> Vec<Process> {
        let roster: Value = serde_json::from_slice(&fs::read(self.dir().join("cluster.json")).unwrap()).unwrap();
        let entry = |each: &Value| {
            let [service, name, grpc] =
                ["service", "name", "grpc"].map(|field| each[field].as_str().unwrap_or_default().to_owned());
            Process { service, name, grpc, pid: each["pid"].as_u64().unwrap().try_into().unwrap() }
        };
        roster["processes"].as_array().unwrap().iter().map(entry).collect()
    }

    /// A service, or a node's kubelet.
    pub fn process(&self, name: &str) -> Process {
        self.processes().into_iter().find(|each| each.name == name && each.service != "containerd").unwrap()
    }

    /// SIGKILL, and then waits for its successor.
    pub async fn kill(&self, name: &str) {
        let old = self.process(name).pid;
        signal(old, Signal::KILL);
        until("a new process", async || self.process(name), |new| new.pid != old).await;
    }

    /// Signed by the cluster's authority.
    pub fn credentials(&self, identity: &Identity) -> Credentials {
        Credentials::from_pems(&Authority::load(&self.dir().join("pki/ca")).unwrap().issue(identity, &[]).unwrap())
            .unwrap()
    }

    /// To a service or a kubelet.
    pub fn channel(&self, caller: &Identity, server: &Identity) -> Channel {
        let name = server.node_name().or(server.service().map(|service| service.name())).unwrap();
        muster_rpc::client::channel(&self.credentials(caller), server, &[self.process(name).grpc]).unwrap()
    }

    pub fn store(&self, caller: &Identity) -> Store {
        Store::connect(&self.credentials(caller), &StoreFlags { store: vec![self.process("store").grpc] }).unwrap()
    }

    /// Runs a client with this cluster's kubeconfig. The program `muster` is the one under test.
    pub fn run(&self, words: &[&str], input: &str) -> Output {
        let mut command = Command::new(if words[0] == "muster" { &self.setup.binary } else { Path::new(words[0]) });
        command
            .args(&words[1..])
            .env("KUBECONFIG", self.dir().join("kubeconfig"))
            .env("KUBECACHEDIR", self.dir().join("cache"));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect(words[0]);
        // A client that fails early does not read it.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.wait_with_output().unwrap()
    }

    /// The standard output of a client that must succeed.
    pub fn succeeds(&self, words: &[&str], input: &str) -> String {
        let output = self.run(words, input);
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The standard error of a client that must fail.
    pub fn fails(&self, words: &[&str], input: &str) -> String {
        let output = self.run(words, input);
        assert!(!output.status.success(), "{words:?} succeeded: {}", String::from_utf8_lossy(&output.stdout));
        String::from_utf8(output.stderr).unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.up.is_some() {
            self.stop(Signal::TERM);
        }
        if std::thread::panicking() {
            let logs = fs::read_dir(self.dir().join("logs")).into_iter().flatten().flatten().map(|entry| entry.path());
            for log in logs.chain([self.dir().join("up.log")]) {
                let text = fs::read_to_string(&log).unwrap_or_default();
                eprintln!(
                    "--- {}\n{}",
                    log.display(),
                    &text[text.floor_char_boundary(text.len().saturating_sub(1500))..]
                );
            }
        }
    }
}
