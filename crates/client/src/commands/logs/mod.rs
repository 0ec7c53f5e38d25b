//! `muster logs`.

mod form;

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, bail};
use http::Method;
use serde_json::Value;

use self::form::{Form, Shaper};
use super::Cluster;
use super::selection::{self, Listing, Selection};
use crate::Api;
use crate::api::{JSON, next_chunk};
use crate::discovery::{Discovery, Resource, with_query};
use crate::output::{Output, items, remark, text};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

const EXAMPLES: &str = "\
On a terminal, control characters are shown as escapes. A pipe or a file gets the bytes as they are.

Examples:
  muster logs web-x7k2p
  muster logs rc/web --follow --tail 20
  muster logs web-x7k2p -c proxy --previous";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Logs {
    /// A pod, or TYPE/NAME for one of a controller's pods
    pod: String,
    /// The container [default: the pod's first]
    #[arg(short, long, value_name = "NAME")]
    container: Option<String>,
    /// Keep printing until the container stops
    #[arg(short, long)]
    follow: bool,
    /// Print the run before the container's last restart
    #[arg(short, long)]
    previous: bool,
    /// Start this many lines from the end. -1 prints all
    #[arg(long, value_name = "LINES", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    tail: i64,
    /// Start this long ago, such as 30s or 2h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

impl Logs {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        let pods = Discovery::new(&api).by_kind("v1", "Pod").await?.context("the server has no pods")?;
        let pod = self.find_pod(&api, &pods).await?;
        let flag = |is_on| if is_on { "true" } else { "" };
        let container = self.container.as_deref().unwrap_or_else(|| default_container(&pod));
        let query = [
            ("container", container),
            ("follow", flag(self.follow)),
            ("previous", flag(self.previous)),
            ("timestamps", flag(self.timestamps || self.output.is_json())),
            ("tailLines", &if self.tail < 0 { String::new() } else { self.tail.to_string() }),
            ("sinceSeconds", &self.since.map(|since| since.as_secs().max(1).to_string()).unwrap_or_default()),
        ];
        let path = pods.object(self.cluster.namespace(&api), text(&pod["metadata"]["name"])) + "/log";
        let mut body = api.open(&with_query(&path, &query), "application/json, */*").await?;
        let mut shaper = Shaper::new(match self.output.is_json() {
            true => Form::Json { pod: text(&pod["metadata"]["name"]), container },
            false if std::io::stdout().is_terminal() => Form::Printable,
            false => Form::Raw,
        });
        loop {
            // A container that is being followed may be quiet for as long as it likes.
            let chunk =
                if self.follow { next_chunk(&mut body).await } else { api.in_time(next_chunk(&mut body)).await };
            let Some(chunk) = chunk? else { return Ok(out.write_all(&shaper.finish())?) };
            out.write_all(&shaper.push(&chunk))?;
            out.flush()?;
        }
    }

    async fn find_pod(&self, api: &Api, pods: &Resource) -> anyhow::Result<Value> {
        let word = if self.pod.contains('/') { self.pod.clone() } else { format!("pods/{}", self.pod) };
        let selections = selection::resolve(api, &[word]).await?;
        let [Selection { resource, names }] = selections.as_slice() else { bail!("name one pod or controller") };
        let namespace = self.cluster.namespace(api);
        let path = resource.object(namespace, &names.concat());
        if resource.kind == pods.kind {
            return Ok(api.request(Method::GET, &path, None).await?);
        }
        if !resource.can_scale {
            bail!("{} have no logs", resource.plural);
        }
        let scale = api.request(Method::GET, &(path + "/scale"), None).await?;
        let labels = scale["status"]["selector"].as_str().with_context(|| format!("{} selects no pods", self.pod))?;
        let pages = Listing { api, resource: pods, namespace: Some(namespace), labels, fields: "" }.pages(JSON).await?;
        let candidates: Vec<_> = pages.iter().flat_map(|page| items(&page["items"])).collect();
        let unfitness =
            |pod: &&&Value| (pod["status"]["phase"] != "Running", pod["metadata"]["deletionTimestamp"].is_string());
        let pod = *candidates.iter().min_by_key(unfitness).with_context(|| format!("{} has no pods", self.pod))?;
        if candidates.len() > 1 {
            remark(format_args!("Found {} pods, using pod/{}", candidates.len(), text(&pod["metadata"]["name"])));
        }
        Ok(pod.clone())
    }
}

fn default_container(pod: &Value) -> &str {
    let names: Vec<_> = items(&pod["spec"]["containers"]).iter().map(|container| text(&container["name"])).collect();
    let annotated = pod["metadata"]["annotations"][DEFAULT_CONTAINER].as_str().filter(|name| names.contains(name));
    let chosen = annotated.or(names.first().copied()).unwrap_or_default();
    if annotated.is_none() && names.len() > 1 {
        remark(format_args!("Showing the container {chosen:?}. Choose with -c from: {}", names.join(", ")));
    }
    chosen
}
