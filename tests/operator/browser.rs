//! Headless Chromium. It calls home by itself, so tests use it only inside `isolated`.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use fantoccini::actions::{InputSource, KeyAction, KeyActions};
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use muster_testkit::{Cluster, eventually, free_port, until};
use serde_json::{Value, json};

use crate::Running;
use crate::support::MUSTER;

pub struct Browser {
    pub client: Client,
    _driver: Running,
}

/// A running `muster ui`, and its link.
pub fn muster_ui(cluster: &Cluster, browser: &str) -> (Running, String) {
    let mut command = Command::new(MUSTER);
    command.args(["ui", "-o", "json", "--data-dir"]).arg(cluster.dir()).env("BROWSER", browser).stdout(Stdio::piped());
    let mut ui = Running(command.spawn().unwrap());
    let line = BufReader::new(ui.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (ui, line.parse::<Value>().unwrap()["url"].as_str().unwrap().into())
}

impl Browser {
    pub async fn desktop() -> Self {
        Self::with_screen(json!({"width": 1280, "height": 720, "touch": false, "mobile": false})).await
    }

    pub async fn phone() -> Self {
        Self::with_screen(json!({"width": 375, "height": 1100, "touch": true, "mobile": true})).await
    }

    async fn with_screen(screen: Value) -> Self {
        let (port, mut driver) = (free_port(), Command::new("chromedriver"));
        let driver = Running(driver.arg(format!("--port={port}")).stdout(Stdio::null()).spawn().expect("chromedriver"));
        let arguments = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"];
        let options = json!({"args": arguments, "mobileEmulation": {"deviceMetrics": screen}});
        let capabilities = json!({"goog:chromeOptions": options, "acceptInsecureCerts": true});
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities(capabilities.as_object().unwrap().clone());
        let client = eventually("a browser", async || builder.connect(&format!("http://127.0.0.1:{port}")).await).await;
        Self { client, _driver: driver }
    }

    /// Returns once the page's scripts have run. A browser that has just started may drop requests while its view of the
    /// network settles, and a person would then reload.
    pub async fn open(&self, url: &str) {
        let load = async || {
            self.client.goto("about:blank").await?;
            self.client.goto(url).await?;
            self.client.execute("return import(new URL('app.js', location.href)).then(() => true)", Vec::new()).await
        };
        eventually(url, load).await;
    }

    pub async fn eval(&self, expression: &str) -> Value {
        self.client.execute(&format!("return {expression}"), Vec::new()).await.unwrap()
    }

    /// What a person sees there.
    pub async fn text(&self, selector: &str) -> String {
        let shown = format!("[...document.querySelectorAll({selector:?})].filter(it => it.checkVisibility())");
        self.eval(&format!("{shown}.map(it => it.innerText).join('\\n')")).await.as_str().unwrap().into()
    }

    pub async fn shows(&self, selector: &str, words: &[&str]) {
        let has_all = |text: &String| words.iter().all(|word| text.contains(word));
        until(&format!("{selector} with {words:?}"), async || self.text(selector).await, has_all).await;
    }

    /// Into whatever has the focus.
    pub async fn press(&self, keys: &str) {
        let press = |all: KeyActions, value| all.then(KeyAction::Down { value }).then(KeyAction::Up { value });
        self.client.perform_actions(keys.chars().fold(KeyActions::new("keyboard".into()), press)).await.unwrap();
    }

    pub async fn type_into(&self, selector: &str, keys: &str) {
        let field = self.client.find(Locator::Css(selector)).await.unwrap();
        field.clear().await.unwrap();
        field.send_keys(keys).await.unwrap();
    }

    /// For people to look at, in `target/tmp`.
    pub async fn photograph(&self, name: &str) {
        let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("status-page-{name}.png"));
        std::fs::write(file, self.client.screenshot().await.unwrap()).unwrap();
    }
}
