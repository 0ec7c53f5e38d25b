//! `muster why`. It decides nothing itself: it asks the scheduler, reads what the controllers and kubelets have recorded,
//! and judges by the functions that they judge by.

mod deletion;
mod finding;
mod inquiry;
mod node;
mod placement;
mod pod;
mod service;
mod workload;

use std::io::Write;

use anyhow::bail;
use http::Method;
use muster_objects::json::is_deleting;
use muster_objects::summary::WORKLOAD_KINDS;
use serde_json::{Value, json};

use self::finding::{Finding, from_condition};
use self::inquiry::Inquiry;
use super::Cluster;
use super::selection::{self, Selection};
use crate::discovery::Resource;
use crate::output::{self, Output, items, text};

const EXAMPLES: &str = "\
Examples:
  muster why pod/web-x7k2p
  muster why deployment/web -n shop
  muster why node/node-2
  muster why service/web -o json
  muster why namespace/old";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Why {
    /// TYPE/NAME, or TYPE NAME
    #[arg(value_name = "OBJECT", required = true, num_args = 1..=2)]
    words: Vec<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

impl Why {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        let selections = selection::resolve(&api, &self.words).await?;
        let (resource, name) = match selections.as_slice() {
            [Selection { resource, names }] if names.len() == 1 => (resource, &names[0]),
            _ => bail!("name one object, such as pod/web"),
        };
        let inquiry = Inquiry { api: &api, namespace: self.cluster.namespace(&api) };
        let object = api.request(Method::GET, &resource.object(inquiry.namespace, name), None).await?;
        let finding = explain(inquiry, resource, &object).await?;
        let shown = if self.output.is_json() { output::json(&json!(finding)) } else { finding.to_string() };
        Ok(out.write_all(shown.as_bytes())?)
    }
}

async fn explain(inquiry: Inquiry<'_>, resource: &Resource, object: &Value) -> anyhow::Result<Finding> {
    let (api_version, kind) = (&*resource.api_version, &*resource.kind);
    let workload = WORKLOAD_KINDS.into_iter().find(|each| (each.1, each.2) == (api_version, kind));
    Ok(match (api_version, kind, workload) {
        _ if is_deleting(object) => deletion::explain(inquiry, resource, object).await?,
        (_, _, Some((.., kind))) => workload::explain(inquiry, kind, resource, object).await?,
        ("batch/v1", "CronJob", _) => workload::explain_cron_job(inquiry, object).await?,
        ("v1", "Pod", _) => pod::explain(inquiry, object).await,
        ("v1", "Node", _) => node::judge(object, &inquiry.events_of(object).await),
        ("v1", "Service", _) => service::explain(inquiry, object).await?,
        _ => other(resource, object, &inquiry.events_of(object).await),
    })
}

/// For a kind of which only the conventions are known.
fn other(resource: &Resource, object: &Value, events: &[Value]) -> Finding {
    let (label, phase) = (resource.label(text(&object["metadata"]["name"])), text(&object["status"]["phase"]));
    let is_unmet = |each: &&Value| {
        ["Ready", "Available", "Established", "NamesAccepted", "DisruptionAllowed"].contains(&text(&each["type"]))
            && each["status"] != "True"
    };
    let unmet = Vec::from_iter(items(&object["status"]["conditions"]).iter().filter(is_unmet).map(from_condition));
    let finding = match phase {
        "Pending" | "Lost" | "Failed" => {
            Finding::wrong(phase, format!("{label} is {phase}")).because(finding::latest(events, |_| true))
        }
        _ if !unmet.is_empty() => Finding::wrong("ConditionUnmet", format!("{label} has a condition that is not met")),
        _ => Finding::fine("NothingKnown", format!("{label} reports nothing wrong")).because(finding::warnings(events)),
    };
    let finalizers = Vec::from_iter(items(&object["metadata"]["finalizers"]).iter().map(text)).join(", ");
    let hold = (!finalizers.is_empty()).then(|| format!("A deletion would wait for the finalizers {finalizers}"));
    finding.because(unmet).because(hold.map(|hold| Finding::fine("Finalizers", hold)))
}
