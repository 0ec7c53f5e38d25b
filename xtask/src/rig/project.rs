//! A compose project that shares nothing with a user's: its own name, images, subnet, ports and folder.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use tempfile::TempDir;

use super::docker;
use crate::output;

/// Root gives the compose file away, so that files left to root show.
const SOMEONE: u32 = 4242;

#[derive(Clone, Copy)]
pub struct ComposeFile {
    name: &'static str,
    path: &'static str,
    text: &'static str,
    /// The first two parts of its /24.
    network: &'static str,
}

impl ComposeFile {
    pub const PLAIN: Self = Self {
        name: "plain",
        path: "docker-compose.yml",
        text: include_str!("../../../docker-compose.yml"),
        network: "10.214",
    };
    pub const REPLICATED: Self = Self {
        name: "replicated",
        path: "docker/replicated.yml",
        text: include_str!("../../../docker/replicated.yml"),
        network: "10.215",
    };
}

/// This process's own tag. Dropping it removes every image that has it.
pub struct Images {
    pub tag: String,
}

impl Images {
    pub fn build_with(build: impl FnOnce(&str) -> Result<()>) -> Result<Arc<Self>> {
        let images = Self { tag: format!("muster-test-{}", std::process::id()) };
        build(&images.tag).map(|()| images.into())
    }

    pub fn name(&self, repository: &str) -> String {
        format!("muster.local/{repository}:{}", self.tag)
    }
}

impl Drop for Images {
    fn drop(&mut self) {
        let names = docker(&["images", "--format={{.Repository}}:{{.Tag}}", &self.name("*")]).unwrap_or_default();
        let _ = Command::new("docker").arg("rmi").args(names.lines()).output();
    }
}

/// Dropping it removes all of it, and shows its logs if a test is failing.
pub struct Project {
    name: String,
    file: ComposeFile,
    folder: TempDir,
    variables: Vec<(String, String)>,
    pub subnet: String,
    pub images: Arc<Images>,
}

impl Project {
    pub fn new(file: ComposeFile, images: Arc<Images>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join(file.path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&path, file.text)?;
        if fs::metadata(&path)?.uid() == 0 {
            chown(&path, Some(SOMEONE), Some(SOMEONE))?;
        }
        let subnet = format!("{}.{}", file.network, std::process::id() % 256);
        let mut variables = vec![("MUSTER_SUBNET".into(), subnet.clone()), ("MUSTER_TAG".into(), images.tag.clone())];
        let mut held = Vec::new();
        let named = file.text.split("${").skip(1).filter_map(|rest| rest.split(':').next());
        for variable in named.filter(|variable| variable.ends_with("_PORT")) {
            // The kubeconfig names the API's ports, so Docker cannot pick those.
            let listener = variable.contains("_API_").then(|| TcpListener::bind("127.0.0.1:0")).transpose()?;
            let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
            variables.push((variable.into(), address.map_or(0, |address| address.port()).to_string()));
            held.push(listener);
        }
        Ok(Self { name: format!("{}-{}", images.tag, file.name), file, folder, variables, subnet, images })
    }

    /// For every later compose command.
    pub fn set(&mut self, variable: &str, value: &str) {
        self.variables.push((variable.into(), value.into()));
    }

    pub fn path(&self, inside: &str) -> PathBuf {
        self.folder.path().join(inside)
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("docker");
        command.args(["compose", "--project-name", &self.name, "--file", self.file.path]).args(words);
        let prefixes = ["COMPOSE_", "MUSTER_", "OTEL_"];
        for (variable, _) in std::env::vars().filter(|(name, _)| prefixes.iter().any(|each| name.starts_with(each))) {
            command.env_remove(variable);
        }
        command.envs(self.variables.iter().cloned()).current_dir(&self.folder);
        command
    }

    /// All services, or only those given.
    pub fn up(&self, services: &[&str]) -> Result<()> {
        output(self.command(&["up", "--detach", "--wait", "--wait-timeout=150", "--no-build"]).args(services)).map(drop)
    }

    pub fn container(&self, service: &str) -> String {
        format!("{}-{service}-1", self.name)
    }

    /// Each container's state and last lines.
    pub fn show_logs(&self) {
        for words in [&["ps", "--all"][..], &["--profile=*", "logs", "--no-color", "--tail=25"]] {
            eprintln!("{}", output(&mut self.command(words)).unwrap_or_default());
        }
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show_logs();
        }
        if let Err(error) = output(&mut self.command(&["--profile=*", "down", "--volumes", "--timeout=1"])) {
            eprintln!("warning: cannot remove the compose project {}: {error:#}", self.name);
        }
    }
}
