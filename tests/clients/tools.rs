//! Helm, k9s and the official Python client.

use muster_testkit::{Cluster, until};

use crate::support;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

#[tokio::test]
#[ignore = "needs python3 with the kubernetes package"]
async fn the_python_client_writes_pages_and_watches() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.succeeds(&["python3", &format!("{FOLDER}/official.py")], "");
}

#[tokio::test]
#[ignore = "needs helm"]
async fn helm_installs_upgrades_rolls_back_and_uninstalls() {
    let (cluster, chart) = (support::cluster().simulated(1).start().await, format!("{FOLDER}/chart"));
    let helm = |words: &[&str]| cluster.succeeds(&[&["helm"], words, &["--wait", "--timeout=3m"]].concat(), "");
    let installed = async || {
        let shop = cluster.get("/apis/apps/v1/namespaces/default/deployments/shop").await;
        let image = shop["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap().to_owned();
        let ingresses = cluster.items("/apis/networking.k8s.io/v1/ingresses").await.len();
        (image, shop["status"]["readyReplicas"].as_u64(), ingresses)
    };
    helm(&["install", "shop", &chart]);
    assert_eq!(installed().await, ("web:1".into(), Some(2), 0));
    assert_eq!(cluster.get("/apis/example.com/v1/namespaces/default/shelves/shop").await["spec"]["size"], 5);
    assert_eq!(cluster.get("configmaps/hook").await["data"]["revision"], "1");
    helm(&["upgrade", "shop", &chart, "--set=image=web:2,replicas=3,exposed=true"]);
    assert_eq!(installed().await, ("web:2".into(), Some(3), 1));
    assert_eq!(cluster.get("configmaps/hook").await["data"]["revision"], "2");
    helm(&["rollback", "shop", "1"]);
    assert_eq!(installed().await, ("web:1".into(), Some(2), 0));
    assert_eq!(cluster.items("secrets?labelSelector=owner%3Dhelm").await.len(), 3);
    helm(&["uninstall", "shop"]);
    assert!(cluster.items("secrets").await.is_empty());
    until("no pod", async || cluster.items("pods").await, Vec::is_empty).await;
}

/// A tmux server of the test's own, which ends with it.
struct Terminal<'a>(&'a Cluster);

impl Terminal<'_> {
    fn tmux(&self, words: &[&str]) -> String {
        let socket = self.0.dir().join("tmux");
        let output = self.0.run(&[&["tmux", "-u", "-f/dev/null", "-S", socket.to_str().unwrap()], words].concat(), "");
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
    }

    /// Types the keys, and waits for the text.
    async fn shows(&self, keys: &[&str], text: &str) {
        self.tmux(&[&["send-keys"], keys].concat());
        until(text, async || self.tmux(&["capture-pane", "-p"]), |screen| screen.contains(text)).await;
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[tokio::test]
#[ignore = "needs k9s, kubectl and tmux"]
async fn k9s_browses_describes_and_edits() {
    let cluster = support::cluster().simulated(1).start().await;
    cluster.succeeds(&["kubectl", "run", "web", "--image=web:before"], "");
    cluster.once("pods/web", "running", |pod| pod["status"]["phase"] == "Running").await;
    let home = cluster.dir().join("k9s");
    std::fs::create_dir(&home).unwrap();
    std::fs::write(home.join("config.yaml"), "k9s: {skipLatestRevCheck: true}").unwrap();
    let [config, logs] = ["K9S_CONFIG_DIR", "K9S_LOGS_DIR"].map(|name| format!("{name}={}", home.display()));
    let terminal = Terminal(&cluster);
    let editor = "K9S_EDITOR=sed -i s/web:before/web:after/";
    terminal.tmux(&["new-session", "-d", "-x160", "-y50", "env", &config, &logs, editor, "k9s", "--splashless"]);

    terminal.shows(&[], "Running").await;
    terminal.shows(&["d"], "web:before").await;
    terminal.shows(&["Escape"], "pods(default)[1]").await;
    terminal.shows(&[":events", "Enter"], "Scheduled").await;
    terminal.shows(&[":pods", "Enter"], "Running").await;
    terminal.tmux(&["send-keys", "e"]);
    cluster.once("pods/web", "edited", |pod| pod["spec"]["containers"][0]["image"] == "web:after").await;
}
