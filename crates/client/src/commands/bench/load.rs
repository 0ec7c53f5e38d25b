//! ReplicationControllers that are scaled up, and the time until their pods are Ready.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use http::Method;
use indicatif::ProgressBar;
use muster_objects::json::{is_ready, text};
use muster_objects::{ApiError, Reason};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::figures::Spread;
use crate::Api;

const REPLICAS_EACH: u32 = 100;
/// Between two steps, so that each meets a cluster at rest.
const REST: Duration = Duration::from_millis(50);

pub struct Load {
    pub api: Api,
    base: String,
    image: String,
    patience: Duration,
}

impl Load {
    pub fn new(api: Api, namespace: &str, image: &str, patience: Duration) -> Self {
        Self { api, base: format!("/api/v1/namespaces/{namespace}"), image: image.into(), patience }
    }

    /// The namespace's path.
    pub fn base(&self) -> &str {
        &self.base
    }

    /// Times each step from the request to the new pod's Ready event.
    pub async fn step_up(&self, steps: u16, bar: &ProgressBar) -> Result<Option<Spread>> {
        self.create("step", 0).await?;
        let (mut pods, mut ready, mut samples) = (self.follow("pods").await?, HashSet::new(), Vec::new());
        let controller = format!("{}/replicationcontrollers/step", self.base);
        for replicas in 1..=usize::from(steps) {
            let began = Instant::now();
            self.api.request(Method::PATCH, &controller, Some(&json!({"spec": {"replicas": replicas}}))).await?;
            while ready.len() < replicas {
                let pod = pods.next(began).await?;
                if is_ready(&pod) {
                    ready.insert(text(&pod["metadata"]["uid"]).to_owned());
                }
            }
            samples.push(began.elapsed());
            bar.inc(1);
            sleep(REST).await;
        }
        self.api.request(Method::PATCH, &controller, Some(&json!({"spec": {"replicas": 0}}))).await?;
        Ok(Spread::of(samples))
    }

    /// Gives the time from the first request until the controllers report that every pod is Ready.
    pub async fn fill(&self, pods: u32, bar: &ProgressBar) -> Result<Duration> {
        let mut controllers = self.follow("replicationcontrollers").await?;
        let began = Instant::now();
        let create = async {
            for (index, first) in (0..pods).step_by(REPLICAS_EACH as usize).enumerate() {
                self.create(&format!("load-{index}"), REPLICAS_EACH.min(pods - first)).await?;
            }
            Ok(())
        };
        let count = async {
            let (mut ready_in, mut ready, mut most, mut advanced_at) = (HashMap::new(), 0, 0, began);
            while ready < u64::from(pods) {
                let controller = controllers.next(advanced_at).await?;
                let name = text(&controller["metadata"]["name"]);
                if name.starts_with("load-") {
                    let own = controller["status"]["readyReplicas"].as_u64().unwrap_or(0);
                    ready = own.saturating_add(ready - ready_in.insert(name.to_owned(), own).unwrap_or(0));
                }
                if ready > most {
                    (most, advanced_at) = (ready, Instant::now());
                    bar.set_position(ready);
                }
            }
            anyhow::Ok(began.elapsed())
        };
        Ok(tokio::try_join!(create, count)?.1)
    }

    async fn create(&self, name: &str, replicas: u32) -> Result<()> {
        let container = json!({"name": "main", "image": self.image, "imagePullPolicy": "IfNotPresent"});
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}});
        let controller = json!({
            "apiVersion": "v1", "kind": "ReplicationController", "metadata": {"name": name},
            "spec": {"replicas": replicas, "template": template},
        });
        let path = format!("{}/replicationcontrollers", self.base);
        self.api.request(Method::POST, &path, Some(&controller)).await.context("cannot create the load")?;
        Ok(())
    }

    async fn follow(&self, resource: &str) -> Result<Follower<'_>> {
        let path = format!("{}/{resource}?watch=true", self.base);
        Ok(Follower { events: self.api.watch(&path).await?.boxed_local(), path, load: self })
    }
}

/// A watch that starts again, with every object, when the server ends it.
struct Follower<'a> {
    load: &'a Load,
    path: String,
    events: LocalBoxStream<'static, Result<Value, ApiError>>,
}

impl Follower<'_> {
    async fn next(&mut self, advanced_at: Instant) -> Result<Value> {
        let patience = self.load.patience;
        let stalled = || anyhow!("no further pod became Ready within {patience:?}: --keep leaves them to look at");
        loop {
            let deadline = advanced_at.checked_add(patience).context("--timeout is too long")?;
            match timeout_at(deadline, self.events.next()).await.map_err(|_| stalled())? {
                Some(Ok(mut event)) => return Ok(event.get_mut("object").map(Value::take).unwrap_or_default()),
                Some(Err(error)) if error.reason != Reason::Expired => return Err(error.into()),
                _ => self.events = self.load.api.watch(&self.path).await?.boxed_local(),
            }
        }
    }
}
