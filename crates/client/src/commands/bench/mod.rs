//! `muster bench`: the same load on any cluster, through the Kubernetes API alone.

mod churn;
mod figures;
mod load;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::Method;
use serde_json::json;

use self::figures::Figures;
use self::load::Load;
use super::Cluster;
use crate::output::{self, Output, progress, remark, text};

const EXAMPLES: &str = "\
It works in a new namespace, which it deletes at the end. The pods are real unless the nodes are simulated.

Examples:
  muster up --nodes 0 --simulated-nodes 100 &
  muster bench
  muster bench --kubeconfig other.yaml --pods 200 --image registry.k8s.io/pause:3.10
  muster bench --pods 30000 --churn 100 --churn-for 1m -o json";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Bench {
    /// How many times to add one replica and wait for it
    #[arg(long, value_name = "N", default_value_t = 100)]
    steps: u16,
    /// How many pods to ask for at once, in controllers of 100
    #[arg(long, value_name = "N", default_value_t = 3000)]
    pods: u32,
    /// How many of those to delete each second, while single reads and writes are timed
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    churn: u16,
    /// How long that lasts
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = humantime::parse_duration)]
    churn_for: Duration,
    /// The pods' image, which must keep running
    #[arg(long, default_value = "registry.k8s.io/pause:3.10")]
    image: String,
    /// Give up after this long without progress
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Leave the namespace and its pods in place
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

impl Bench {
    pub(super) async fn run(self, out: &mut dyn Write) -> Result<()> {
        let api = self.cluster.connect()?;
        let metadata = match &self.cluster.namespace {
            Some(name) => json!({"name": name}),
            None => json!({"generateName": "muster-bench-"}),
        };
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        let created = api.request(Method::POST, "/api/v1/namespaces", Some(&namespace)).await;
        let created = created.context("cannot make a namespace for the load")?;
        let name = text(&created["metadata"]["name"]);
        let load = Load::new(api.clone(), name, &self.image, self.timeout);
        let figures = tokio::select! {
            figures = self.measure(&load) => figures,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        };
        if self.keep {
            remark(format_args!("The pods are in the namespace {name}."));
        } else if let Err(error) = api.request(Method::DELETE, load.base(), None).await {
            remark(format_args!("Delete the namespace {name} yourself: {error}"));
        }
        let figures = figures?;
        let shown = if self.output.is_json() { output::json(&json!(figures)) } else { figures.to_string() };
        Ok(out.write_all(shown.as_bytes())?)
    }

    async fn measure(&self, load: &Load) -> Result<Figures> {
        let mut figures = Figures::default();
        if self.steps > 0 {
            figures.one_more_replica =
                load.step_up(self.steps, &progress("One more replica", self.steps.into())).await?;
        }
        if self.pods > 0 {
            let took = load.fill(self.pods, &progress("Pods Ready", self.pods.into())).await?;
            figures.pods_ready_per_second = Some(f64::from(self.pods) / took.as_secs_f64());
        }
        if self.pods > 0 && !self.churn_for.is_zero() {
            let bar = progress("Seconds of churn", self.churn_for.as_secs());
            let probes = [self.cluster.connect()?, self.cluster.connect()?];
            figures.churn = Some(churn::run(load, probes, self.churn, self.churn_for, &bar).await?);
        }
        Ok(figures)
    }
}
