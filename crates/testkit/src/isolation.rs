//! Namespaces for tests that make bridges, mounts and containers.

use std::env;
use std::process::Command;

const MARK: &str = "MUSTER_TEST_ISOLATED";

/// An address that exists only inside, and a default route that leads nowhere.
const SETUP: &str = r#"set -e
    mount --make-rshared /
    mount -t tmpfs none /run
    mkdir -p /var/lib/cni
    mount -t tmpfs none /var/lib/cni
    ip link set lo up
    ip link add eth0 type bridge
    ip address add 10.250.0.1/24 dev eth0
    ip link set eth0 up
    ip route add default dev eth0
    "$@"
    exit $?"#;

/// Runs the test called `name` again, in network, mount and PID namespaces of its own, and `body` only there. Whatever
/// it leaves behind ends with it, and no packet can leave. It needs root.
pub async fn isolated(name: &str, body: impl Future<Output = ()>) {
    if env::var_os(MARK).is_some() {
        return body.await;
    }
    let mut unshare = Command::new("unshare");
    unshare
        .args(["--net", "--mount", "--pid", "--kill-child", "--mount-proc", "bash", "-c", SETUP, "-"])
        .env(MARK, "1");
    let output = unshare
        .arg(env::current_exe().unwrap())
        .args(["--exact", name, "--include-ignored"])
        .output()
        .expect("unshare");
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains(" 1 passed;"), "{stdout}\n{stderr}");
}
