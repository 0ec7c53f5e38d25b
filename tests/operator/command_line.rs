//! What all commands have in common.

use std::process::{Command, Stdio};

use muster_testkit::objects::{is_ready, pod, replication_controller};
use muster_testkit::{Cluster, until};
use serde_json::{Value, json};

use crate::ask;
use crate::support::{self, MUSTER};

fn muster(cluster: &Cluster, line: &str) -> Command {
    let mut command = Command::new(MUSTER);
    command.args(line.split(' ')).env("MUSTER_DATA_DIR", cluster.dir()).current_dir(cluster.dir());
    command
}

#[tokio::test]
async fn each_command_prints_json_and_outlives_its_reader() {
    let cluster = support::cluster().nodes(1).flags(["-o", "json"]).start().await;
    let manifest = cluster.dir().join("web.json");
    std::fs::write(&manifest, replication_controller("web", 1).to_string()).unwrap();
    let result = |line: &str| ask(&cluster, line).0["items"][0]["result"].clone();
    assert_eq!(result(&format!("apply -f {}", manifest.display())), "created");
    assert_eq!(result("scale rc/web --replicas 2"), "scaled");
    let (partly, code) = ask(&cluster, "delete rc none web --dry-run");
    assert_eq!((&partly["items"][0]["name"], &partly["dryRun"], code), (&json!("web"), &json!(true), 1));
    for (line, field) in [
        ("token", "token"),
        ("backup saved", "objects"),
        ("restore saved --check", "objects"),
        ("completions bash", "script"),
    ] {
        let printed: Value = xtask::output(&mut muster(&cluster, &format!("{line} -o json"))).unwrap().parse().unwrap();
        assert!(!printed[field].is_null(), "{line}: {printed}");
    }
    let news =
        async || Vec::from_iter(cluster.output().lines().map(|line| line.parse::<Value>().unwrap()["event"].clone()));
    until("the last line of `up`", news, |events| events.contains(&json!("started"))).await;

    cluster.ready_pods("web", 2).await;
    for line in ["get pods", "why rc/web", "status", "token", "completions zsh", "scale rc/web --replicas 2", "--help"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = muster(&cluster, line).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 3)) && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn a_wrong_setting_names_its_source() {
    let output = Command::new(MUSTER).arg("up").env("MUSTER_NODES", "many").output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && complaint.contains("--nodes is set by $MUSTER_NODES"), "{complaint}");
}

#[tokio::test]
#[ignore = "needs script, from bsdutils"]
async fn a_terminal_gets_colours_unless_it_declines_and_never_an_objects_escapes() {
    let cluster = support::cluster().nodes(1).start().await;
    let mut noisy = pod("noisy");
    noisy["spec"]["containers"][0]["command"] = json!(["sh", "-c", r"printf '\033]0;title\007\n'; exec sleep 3600"]);
    cluster.create("pods", &noisy).await;
    let subject = json!({"kind": "Namespace", "name": "default", "uid": cluster.get("/api/v1/namespaces/default").await["metadata"]["uid"]});
    let event = json!({"metadata": {"name": "a"}, "involvedObject": subject, "type": "Warning", "message": "\u{1b}]0;title\u{7}"});
    cluster.create("events", &event).await;
    cluster.once("pods/noisy", "Ready", is_ready).await;
    let on_terminal = |line: &str, no_color: &str| {
        let mut script = Command::new("script");
        script.args(["--quiet", "--command", &format!("{MUSTER} {line}"), "/dev/null"]).stdin(Stdio::piped());
        script
            .env("MUSTER_DATA_DIR", cluster.dir())
            .env("TERM", "xterm")
            .env("NO_COLOR", no_color)
            .env_remove("CLICOLOR");
        xtask::output(&mut script).unwrap()
    };
    assert!(on_terminal("status", "").contains("\u{1b}[3"));
    assert!(!on_terminal("status", "1").contains('\u{1b}'));
    for line in ["logs noisy", "logs noisy -o json", "why ns/default", "get events"] {
        let shown = until(line, async || on_terminal(line, "1"), |shown| shown.contains("title")).await;
        assert!(!shown.contains(['\u{1b}', '\u{7}']), "{shown:?}");
    }
    assert!(cluster.succeeds(&["muster", "logs", "noisy"], "").starts_with('\u{1b}'));
}
