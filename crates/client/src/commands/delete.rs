//! `muster delete`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use http::Method;
use muster_objects::{ApiError, Reason};
use serde_json::{Value, json};

use super::selection::{self, Listing, Selection};
use super::{Cluster, DryRun};
use crate::api::{Events, JSON};
use crate::discovery::Resource;
use crate::output::{Faults, Output, items, progress, remark, text};
use crate::results::Results;
use crate::{Api, apply, manifest};

/// After this long without a deletion, the object is read again.
const WATCH_LIFETIME: Duration = Duration::from_secs(60);

const EXAMPLES: &str = "\
Examples:
  muster delete -f web.yaml
  muster delete rc web
  muster delete pods -l app=web --wait=false";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Delete {
    /// TYPE[,TYPE...] [NAME...], or TYPE/NAME...
    #[arg(value_name = "OBJECTS", required_unless_present = "files")]
    words: Vec<String>,
    /// Delete the objects in a YAML or JSON file, a folder of them, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1..)]
    #[arg(conflicts_with_all = ["words", "selector", "all"])]
    files: Vec<PathBuf>,
    /// Delete the objects with these labels, such as app=web
    #[arg(short = 'l', long, conflicts_with = "all", value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Delete every object of the type in the namespace
    #[arg(long)]
    all: bool,
    /// Count an object that does not exist as deleted
    #[arg(long)]
    ignore_not_found: bool,
    /// What becomes of the objects that these own
    #[arg(long, value_name = "MODE", default_value = "background")]
    cascade: Cascade,
    /// The time that a pod gets to stop [default: the pod's own]
    #[arg(long, value_name = "SECONDS")]
    grace_period: Option<u32>,
    /// Remove a pod at once, though its containers may still be running
    #[arg(long)]
    force: bool,
    /// Return only when the objects are gone
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

/// The names are those of the API's propagation policies.
#[derive(Clone, Copy, Debug, clap::ValueEnum, serde::Serialize)]
enum Cascade {
    /// They are deleted afterwards
    Background,
    /// They are deleted first
    Foreground,
    /// They stay
    Orphan,
}

struct Doomed {
    resource: Resource,
    namespace: String,
    name: String,
}

impl Delete {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        Results::of(out, self.output, self.dry_run.is_on(), async |results| self.delete(results).await).await
    }

    async fn delete(&self, results: &mut Results<'_>) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        let doomed = if self.files.is_empty() { self.named(&api).await? } else { self.in_files(&api).await? };
        if doomed.is_empty() {
            remark("No resources found");
        }
        let (options, mut lingering, mut faults) = (self.options(), Vec::new(), Vec::new());
        for object @ Doomed { resource, namespace, name } in &doomed {
            match api.request(Method::DELETE, &resource.object(namespace, name), Some(&options)).await {
                Ok(reply) => {
                    results.add(resource, namespace, name, "deleted")?;
                    lingering.extend(reply["metadata"].get("uid").map(|uid| (object, uid.clone())));
                }
                Err(error) if error.reason == Reason::NotFound && (self.ignore_not_found || self.is_bulk()) => {}
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(error) => faults.push(error.message),
            }
        }
        if self.wait && !self.dry_run.is_on() {
            self.wait_for(&api, &lingering).await?;
        }
        Faults::check(faults)
    }

    fn is_bulk(&self) -> bool {
        self.all || self.selector.as_ref().is_some_and(|selector| !selector.trim().is_empty())
    }

    fn options(&self) -> Value {
        let mut options = json!({"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": self.cascade});
        let grace = if self.force { self.grace_period.or(Some(0)) } else { self.grace_period.map(|it| it.max(1)) };
        if let Some(seconds) = grace {
            options["gracePeriodSeconds"] = seconds.into();
        }
        if self.dry_run.is_on() {
            options["dryRun"] = json!([self.dry_run.parameter()]);
        }
        options
    }

    async fn named(&self, api: &Api) -> anyhow::Result<Vec<Doomed>> {
        let (namespace, mut doomed) = (self.cluster.namespace(api), Vec::new());
        for Selection { resource, mut names } in selection::resolve(api, &self.words).await? {
            ensure!(
                names.is_empty() == self.is_bulk(),
                "say which {} with one of: names, -l or --all",
                resource.plural
            );
            if self.is_bulk() {
                let labels = self.selector.as_deref().unwrap_or_default();
                let listing = Listing { api, resource: &resource, namespace: Some(namespace), labels, fields: "" };
                for page in listing.pages(JSON).await? {
                    names.extend(
                        items(&page["items"]).iter().filter_map(|it| it["metadata"]["name"].as_str()).map(Into::into),
                    );
                }
            }
            let at_home = |name| Doomed { resource: resource.clone(), namespace: namespace.into(), name };
            doomed.extend(names.into_iter().map(at_home));
        }
        Ok(doomed)
    }

    async fn in_files(&self, api: &Api) -> anyhow::Result<Vec<Doomed>> {
        let manifests = manifest::read_unchecked(&self.files)?;
        let mut targets = apply::resolve(api, &manifests, self.cluster.namespace.as_deref()).await?;
        // A namespace takes its contents with it, and they would then be reported missing.
        targets.sort_by_key(|target| !target.resource.namespaced);
        let doomed = targets.into_iter().map(|target| Doomed {
            resource: target.resource,
            namespace: target.namespace.into(),
            name: target.manifest.name().into(),
        });
        Ok(doomed.collect())
    }

    async fn wait_for(&self, api: &Api, lingering: &[(&Doomed, Value)]) -> anyhow::Result<()> {
        let mut awaited = String::new();
        let all_gone = async {
            let bar = progress("Waiting for removal", lingering.len() as u64);
            bar.enable_steady_tick(Duration::from_secs(1));
            for (object, uid) in bar.wrap_iter(lingering.iter()) {
                awaited = object.resource.label(&object.name);
                object.gone(api, uid).await?;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(self.timeout, all_gone).await.unwrap_or_else(|_| {
            let timeout = humantime::format_duration(self.timeout);
            Err(anyhow!("{awaited} is still there after {timeout}: a finalizer or a lost node may be holding it. `muster why` says which"))
        })
    }
}

impl Doomed {
    /// A new object of the same name does not count as this one.
    async fn gone(&self, api: &Api, uid: &Value) -> Result<(), ApiError> {
        let fields = &selection::named(&self.name);
        let listing = Listing { api, resource: &self.resource, namespace: Some(&self.namespace), labels: "", fields };
        loop {
            let pages = listing.pages(JSON).await?;
            let holds_it = |page: &&Value| items(&page["items"]).iter().any(|object| object["metadata"]["uid"] == *uid);
            let Some(page) = pages.iter().find(holds_it) else { return Ok(()) };
            let path = listing.watch_path(text(&page["metadata"]["resourceVersion"]), WATCH_LIFETIME);
            let mut events = Events::open(api, &path, JSON).await?;
            // However the watch ends, the list has the last word.
            while events.next().await.is_ok_and(|event| event.is_some_and(|event| event["type"] != "DELETED")) {}
        }
    }
}
