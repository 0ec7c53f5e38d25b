//! The cluster of docker/replicated.yml, seen through `muster`'s own client and from inside its containers.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{ComposeFile, Images, Project, docker, wait_for};
use crate::output;

pub const MACHINES: [&str; 3] = ["machine-1", "machine-2", "machine-3"];
pub const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];

pub struct Replicated {
    pub project: Project,
    binary: PathBuf,
}

impl Replicated {
    /// Returns once the nodes are Ready.
    pub fn start(images: Arc<Images>, binary: &Path) -> Result<Self> {
        let cluster = Self { project: Project::new(ComposeFile::REPLICATED, images)?, binary: absolute(binary)? };
        let started = cluster.project.up(&[]).and_then(|()| cluster.wait_for_ready("nodes", NODES.len()));
        started.inspect_err(|_| cluster.project.show_logs())?;
        Ok(cluster)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.project.path(".muster/replicated/kubeconfig")
    }

    pub fn muster(&self, words: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(words).env("KUBECONFIG", self.kubeconfig());
        command
    }

    pub fn list(&self, resource: &str) -> Result<Vec<Value>> {
        let mut list: Value = serde_json::from_str(&output(&mut self.muster(&["get", resource, "--output=json"]))?)?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Until there are just that many, and all are Ready.
    pub fn wait_for_ready(&self, resource: &str, count: usize) -> Result<Vec<Value>> {
        wait_for(&format!("{count} Ready {resource}"), || {
            let found = self.list(resource)?;
            ensure!(found.len() == count && found.iter().all(is_ready), "last seen: {}", Value::from(found));
            Ok(found)
        })
    }

    /// Makes or resizes the ReplicationController `web`, and returns its pods once they are Ready.
    pub fn run_web(&self, replicas: usize) -> Result<Vec<Value>> {
        let container = json!({"name": "main", "image": "muster.local/builtin:1", "command": ["muster", "hello"]});
        let pod = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
        let web = json!({
            "apiVersion": "v1", "kind": "ReplicationController", "metadata": {"name": "web"},
            "spec": {"replicas": replicas, "template": {"metadata": {"labels": {"app": "web"}}, "spec": pod}},
        });
        let file = self.project.path("web.json");
        std::fs::write(&file, web.to_string())?;
        wait_for("the controller to be stored", || output(self.muster(&["apply", "--filename"]).arg(&file)))?;
        self.wait_for_ready("pods", replicas)
    }

    /// Each running container and sandbox as `NODE ID PID`. It asks containerd, so a kubelet cannot hide a restart.
    pub fn containers(&self) -> Result<BTreeSet<String>> {
        const LIST: &str = "ctr --address /run/muster/*/containerd.sock --namespace k8s.io tasks list";
        let mut running = BTreeSet::new();
        for node in NODES {
            for line in docker(&["exec", &self.project.container(node), "sh", "-c", LIST])?.lines() {
                if let [id, pid, "RUNNING"] = line.split_whitespace().collect::<Vec<_>>()[..] {
                    running.insert(format!("{node} {id} {pid}"));
                }
            }
        }
        Ok(running)
    }

    /// The lines that a service's container has logged, each after Docker's time for it.
    pub fn log(&self, service: &str) -> Result<String> {
        let done = Command::new("docker").args(["logs", "--timestamps", &self.project.container(service)]).output()?;
        ensure!(done.status.success(), "cannot read the log of {service}");
        Ok(String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned())
    }

    /// The machine whose replica of a controller was elected last.
    pub fn leader(&self, service: &str) -> Result<&'static str> {
        self.last_to_log(service, |line| line.contains(" leading ") && !line.contains(" not leading "))
    }

    /// The machine whose store took over the writing last.
    pub fn writer(&self) -> Result<&'static str> {
        self.last_to_log("store", |line| line.contains("became the writer"))
    }

    fn last_to_log(&self, service: &str, is_wanted: impl Fn(&str) -> bool) -> Result<&'static str> {
        let mut lines = Vec::new();
        for machine in MACHINES {
            let log = self.log(&Self::replica(service, machine))?;
            lines.extend(log.lines().filter(|line| is_wanted(line)).map(|line| (line.to_owned(), machine)));
        }
        Ok(lines.into_iter().max().with_context(|| format!("no {service} has logged its election"))?.1)
    }

    /// The compose service of a machine's replica, such as `store-2`.
    pub fn replica(service: &str, machine: &str) -> String {
        machine.replace("machine", service)
    }
}

/// The status of an object's condition, or nothing.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a str {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|each| each["type"] == kind).and_then(|found| found["status"].as_str()).unwrap_or_default()
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready") == "True" && object["metadata"]["deletionTimestamp"].is_null()
}
