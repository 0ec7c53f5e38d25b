//! What a person who runs a cluster uses: the status page, `status`, `why`, `doctor`, the command line and the packages.

#![cfg(test)]

mod browser;
mod command_line;
mod doctor;
mod install;
mod page;
mod status;
#[path = "../support/mod.rs"]
mod support;
mod why;

use std::process::Child;

use muster_testkit::{Cluster, Signal, signal};
use serde_json::{Value, json};

/// What `muster` prints with `-o json`, and its exit code.
fn ask(cluster: &Cluster, line: &str) -> (Value, i32) {
    let output = cluster.run(&Vec::from_iter(["muster"].into_iter().chain(line.split(' ')).chain(["-o", "json"])), "");
    let complaint = String::from_utf8_lossy(&output.stderr);
    (
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{line}: {complaint}")),
        output.status.code().unwrap(),
    )
}

/// The token of an account that may view the default namespace, and nothing else.
async fn viewer(cluster: &Cluster) -> String {
    cluster.create("serviceaccounts", &json!({"metadata": {"name": "viewer"}})).await;
    let binding = json!({
        "metadata": {"name": "viewer"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "name": "viewer", "namespace": "default"}],
    });
    cluster.create("/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings", &binding).await;
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}});
    cluster.create("serviceaccounts/viewer/token", &request).await["status"]["token"].as_str().unwrap().into()
}

/// The path of a kubeconfig for [`viewer`].
async fn viewer_kubeconfig(cluster: &Cluster) -> String {
    let own = std::fs::read_to_string(cluster.dir().join("kubeconfig")).unwrap();
    let (start, _) = own.split_once("client-certificate-data").unwrap();
    let file = cluster.dir().join("viewer");
    std::fs::write(&file, format!("{start}token: {}\n", viewer(cluster).await)).unwrap();
    file.to_str().unwrap().into()
}

/// A process that is stopped when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            signal(self.0.id(), Signal::TERM);
            self.0.wait().unwrap();
        }
    }
}
