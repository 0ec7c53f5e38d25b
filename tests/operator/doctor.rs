//! `muster doctor`.

use std::net::TcpListener;
use std::process::Command;

use muster_testkit::{free_port, isolated};
use serde_json::Value;

use crate::support::MUSTER;

/// Its exit code, and the checks that have failed.
fn failures(flags: &str) -> (i32, Vec<Value>) {
    let folder = tempfile::tempdir().unwrap();
    let mut doctor = Command::new(MUSTER);
    let output = doctor.args(["doctor", "-o", "json", "--data-dir"]).arg(folder.path().join("a/b"));
    let output = output.args(flags.split_whitespace()).output().unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "it left something behind");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["outcome"] == "failed");
    (output.status.code().unwrap(), failed.cloned().collect())
}

#[test]
fn a_taken_port_and_an_absent_server_fail_with_a_remedy() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap().port();
    // These ranges are for documentation and benchmarks, so no machine is in them.
    let rest =
        "--runtime process --proxy-port 0 --cluster-cidr 198.18.0.0/16 --service-cluster-ip-range 203.0.113.0/24";
    assert_eq!(failures(&format!("127.0.0.1:{taken} --kubelet-port 0 {rest}")), (0, Vec::new()));
    let (code, failed) = failures(&format!("127.0.0.1:{} --kubelet-port {taken} {rest}", free_port()));
    assert_eq!(
        (code, Vec::from_iter(failed.iter().map(|it| it["name"].as_str().unwrap()))),
        (3, vec![&*format!("port {taken}"), "server"])
    );
    assert!(failed[0]["remedy"].as_str().unwrap().contains("--kubelet-port"));
}

#[tokio::test]
#[ignore = "needs root, containerd and nftables"]
async fn a_fit_machine_passes_until_it_loses_its_plugins() {
    isolated("doctor::a_fit_machine_passes_until_it_loses_its_plugins", async {
        let devices = || xtask::output(Command::new("ip").args(["-brief", "link"])).unwrap().lines().count();
        let before = devices();
        assert_eq!(failures("--role both"), (0, Vec::new()));
        assert_eq!(devices(), before);
        for folder in
            ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"].into_iter().filter(|it| std::fs::exists(it).unwrap())
        {
            xtask::output(Command::new("mount").args(["-t", "tmpfs", "none", folder])).unwrap();
        }
        let (code, failed) = failures("--cluster-cidr 10.250.0.0/16");
        assert_eq!(
            (code, Vec::from_iter(failed.iter().map(|it| it["name"].as_str().unwrap()))),
            (3, vec!["CNI plugins", "address ranges"])
        );
    })
    .await;
}
