//! The compose tests' images, and the plain cluster.

pub mod faults;
pub mod rollout;

use std::ops::{Deref, DerefMut};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use http::Method;
use muster_client::Api;
use muster_testkit::eventually;
use serde_json::Value;
use xtask::rig::{self, ComposeFile, Images};

use crate::MUSTER;

/// Tests that run at the same time share one build.
fn images() -> Arc<Images> {
    static BUILT: Mutex<Weak<Images>> = Mutex::new(Weak::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let build = |tag: &str| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["xtask", "images", "--binary", MUSTER, "--tag", tag]).current_dir(env!("CARGO_MANIFEST_DIR"));
        xtask::output(&mut cargo).map(drop)
    };
    let images = built.upgrade().unwrap_or_else(|| Images::build_with(build).unwrap());
    *built = Arc::downgrade(&images);
    images
}

/// Two clusters at once would starve each other on a small machine.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// That of docker-compose.yml.
pub struct Project {
    project: rig::Project,
    _turn: MutexGuard<'static, ()>,
}

impl Deref for Project {
    type Target = rig::Project;

    fn deref(&self) -> &rig::Project {
        &self.project
    }
}

impl DerefMut for Project {
    fn deref_mut(&mut self) -> &mut rig::Project {
        &mut self.project
    }
}

impl Project {
    pub fn new() -> Self {
        let (images, _turn) = (images(), take_turn());
        Self { project: rig::Project::new(ComposeFile::PLAIN, images).unwrap(), _turn }
    }

    /// What a compose command that must succeed prints.
    pub fn compose(&self, words: &[&str]) -> String {
        succeed(&mut self.command(words))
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

pub fn docker(words: &[&str]) -> String {
    rig::docker(words).unwrap()
}

/// The standard output of a command that must succeed.
pub fn succeed(command: &mut Command) -> String {
    xtask::output(command).unwrap()
}
