//! Pulls from real registries on loopback.

use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use muster_testkit::objects;
use muster_testkit::{Cluster, eventually};
use serde_json::{Value, json};

use super::supplies::await_event;
use super::{ready, waiting};

/// The test has a network of its own, so any port is free.
const PRIVATE: &str = "127.0.0.1:5000";
const MIRROR: &str = "127.0.0.1:5001";
pub const MIRROR_FLAG: &str = "--registry-mirror=registry.invalid=http://127.0.0.1:5001";
/// The user `puller`, with the password `letmein`.
const PASSWORDS: &str = "puller:$2b$04$TsAoNQhkC/5zSwm816rhWePA/7DntTYHh0GAGtbrQ0hsOIvUQN5uq\n";

struct Registry(Child);

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

async fn registry(cluster: &Cluster, address: &str) -> Registry {
    let folder = cluster.dir().join(address);
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("passwords"), PASSWORDS).unwrap();
    let mut settings =
        json!({"version": "0.1", "http": {"addr": address}, "storage": {"filesystem": {"rootdirectory": folder}}});
    if address == PRIVATE {
        settings["auth"] = json!({"htpasswd": {"realm": "test", "path": folder.join("passwords")}});
    }
    fs::write(folder.join("config.yml"), settings.to_string()).unwrap();
    let mut command = Command::new("docker-registry");
    command.arg("serve").arg(folder.join("config.yml")).stdout(Stdio::null()).stderr(Stdio::null());
    let registry = Registry(command.spawn().expect("docker-registry"));
    eventually("the registry", async || TcpStream::connect(address)).await;
    registry
}

fn push_busybox(name: &str) {
    let socket = fs::read_dir("/run/muster").unwrap().next().unwrap().unwrap().path().join("containerd.sock");
    let mut ctr = Command::new("ctr");
    ctr.arg("--address").arg(socket).args(["-n", "k8s.io", "images", "push", "--plain-http", "--user=puller:letmein"]);
    let pushed = ctr.args([name, "docker.io/library/busybox:1"]).output().unwrap();
    assert!(pushed.status.success(), "{pushed:?}");
}

fn pod(name: &str, image: &str, policy: &str, secrets: &[&str]) -> Value {
    let mut pod = objects::pod(name);
    pod["spec"]["imagePullSecrets"] = secrets.iter().map(|name| json!({"name": name})).collect();
    pod["spec"]["containers"][0]["image"] = json!(image);
    pod["spec"]["containers"][0]["imagePullPolicy"] = json!(policy);
    pod
}

fn login(cluster: &Cluster, name: &str, password: &str) {
    let (server, password) = (format!("--docker-server={PRIVATE}"), format!("--docker-password={password}"));
    cluster.succeeds(
        &["kubectl", "create", "secret", "docker-registry", name, "--docker-username=puller", &server, &password],
        "",
    );
}

pub async fn images_are_pulled_with_secrets_and_through_mirrors(cluster: &Cluster) {
    let (_private, _mirror) = (registry(cluster, PRIVATE).await, registry(cluster, MIRROR).await);
    let image = &format!("{PRIVATE}/team/app:1");
    push_busybox(image);
    push_busybox(&format!("{MIRROR}/public/app:1"));
    login(cluster, "wrong", "guess");
    cluster.create("pods", &pod("mirrored", "registry.invalid/public/app:1", "IfNotPresent", &[])).await;
    cluster.create("pods", &pod("private", image, "IfNotPresent", &["wrong", "late"])).await;
    cluster.create("pods", &pod("follower", image, "Never", &[])).await;
    ready(cluster, "mirrored").await;
    waiting(cluster, "follower", "ErrImageNeverPull").await;
    await_event(cluster, "FailedToRetrieveImagePullSecret", "(late)").await;
    await_event(cluster, "Failed", "401 Unauthorized").await;

    login(cluster, "late", "letmein");
    ready(cluster, "private").await;
    ready(cluster, "follower").await;
    cluster.create("pods", &pod("always", image, "Always", &[])).await;
    assert!(waiting(cluster, "always", "ImagePullBackOff").await.contains(image));
    await_event(cluster, "BackOff", &format!("Back-off pulling image {image:?}")).await;
}
