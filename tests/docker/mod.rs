//! A compose project that shares nothing with another: its own name, images, subnet, ports and folder.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Output};

use http::Method;
use muster_client::Api;
use muster_testkit::eventually;
use serde_json::Value;
use tempfile::TempDir;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const COMPOSE_FILE: &str = include_str!("../../docker-compose.yml");
/// Root gives the folder away, so that files left to root show.
const SOMEONE: u32 = 4242;

/// Dropping it removes all of it, and shows its logs if the test is failing.
pub struct Project {
    /// Also its images' tag.
    name: String,
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Project {
    /// Builds its images.
    pub fn new(binary: &str) -> Self {
        let (folder, number) = (tempfile::tempdir().unwrap(), std::process::id());
        let file = folder.path().join("docker-compose.yml");
        fs::write(&file, COMPOSE_FILE).unwrap();
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&file, Some(SOMEONE), Some(SOMEONE)).unwrap();
        }
        let mut project = Self { name: format!("muster-test-{number}"), folder, variables: Vec::new() };
        let variables = COMPOSE_FILE.split("${").skip(1).filter_map(|rest| rest.split(':').next());
        variables.filter(|variable| variable.ends_with("_PORT")).for_each(|variable| project.set(variable, "0"));
        // The kubeconfig names this one, so Docker cannot pick it.
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        project.set("MUSTER_API_PORT", &port.to_string());
        project.set("MUSTER_SUBNET", &format!("10.214.{}", number % 256));
        project.set("MUSTER_TAG", &project.name.clone());

        let mut cargo = Command::new(env!("CARGO"));
        succeed(cargo.args(["xtask", "images", "--binary", binary, "--tag", &project.name]).current_dir(CHECKOUT));
        project
    }

    /// For every later compose command.
    pub fn set(&mut self, variable: &str, value: &str) {
        self.variables.push((variable.into(), value.into()));
    }

    pub fn path(&self, inside: &str) -> PathBuf {
        self.folder.path().join(inside)
    }

    /// Its own name for an image, which is then removed with it.
    pub fn image(&self, repository: &str) -> String {
        format!("muster.local/{repository}:{}", self.name)
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("docker");
        command.args(["compose", "--project-name", &self.name]).args(words).current_dir(&self.folder);
        let prefixes = ["COMPOSE_", "MUSTER_", "OTEL_"];
        for (variable, _) in std::env::vars().filter(|(name, _)| prefixes.iter().any(|each| name.starts_with(each))) {
            command.env_remove(variable);
        }
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn try_compose(&self, words: &[&str]) -> Output {
        self.command(words).output().unwrap()
    }

    /// What a compose command that must succeed prints.
    pub fn compose(&self, words: &[&str]) -> String {
        succeed(&mut self.command(words))
    }

    /// All services, or only those given.
    pub fn up(&self, services: &[&str]) {
        self.compose(&[&["up", "--detach", "--wait", "--wait-timeout=150", "--no-build"], services].concat());
    }

    pub fn container(&self, service: &str) -> String {
        format!("{}-{service}-1", self.name)
    }

    pub fn inspect(&self, service: &str) -> Value {
        serde_json::from_str::<Value>(&docker(&["inspect", &self.container(service)])).unwrap()[0].take()
    }

    /// Where a container's port is on this machine.
    pub fn published(&self, service: &str, port: u16) -> String {
        self.compose(&["port", service, &port.to_string()])
    }

    /// Reads the kubeconfig anew.
    pub fn api(&self) -> Api {
        Api::from_kubeconfig(&self.path(".muster/compose/kubeconfig")).unwrap()
    }

    pub async fn items(&self, path: &str) -> Vec<Value> {
        let list = eventually(path, async || self.api().request(Method::GET, path, None).await).await;
        list["items"].as_array().cloned().unwrap_or_default()
    }

    pub async fn create(&self, collection: &str, object: &Value) {
        let path = format!("/api/v1/namespaces/default/{collection}");
        self.api().request(Method::POST, &path, Some(object)).await.unwrap();
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        // Nothing here may panic, or a failing test would leave its containers behind.
        let print =
            |mut command: Command| command.output().map(|done| String::from_utf8_lossy(&done.stdout).into_owned());
        if std::thread::panicking() {
            for words in [&["ps", "--all"][..], &["--profile=*", "logs", "--no-color", "--tail=25"]] {
                eprintln!("{}", print(self.command(words)).unwrap_or_default());
            }
        }
        let _ = self.command(&["--profile=*", "down", "--volumes", "--timeout=1"]).output();
        let mut list = Command::new("docker");
        list.args(["images", "--format={{.Repository}}:{{.Tag}}", &self.image("*")]);
        let _ = Command::new("docker").arg("rmi").args(print(list).unwrap_or_default().lines()).output();
    }
}

pub fn docker(words: &[&str]) -> String {
    succeed(Command::new("docker").args(words))
}

/// The standard output of a command that must succeed.
pub fn succeed(command: &mut Command) -> String {
    let done = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [output, errors] = [&done.stdout, &done.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(done.status.success(), "{command:?} failed:\n{output}{errors}");
    output.trim().to_owned()
}
