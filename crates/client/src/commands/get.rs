//! `muster get`.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::Method;
use muster_objects::{ApiError, Reason};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Cluster;
use super::selection::{self, Listing, Selection};
use crate::Api;
use crate::api::{DEADLINE, Events, JSON, TABLE};
use crate::discovery::Resource;
use crate::output::{self, Faults, items, printable, remark, text};
use crate::table::{Layout, Style};

/// A watch is renewed this often, so that a server that has vanished is noticed.
const WATCH_LIFETIME: Duration = Duration::from_secs(300);
/// Keeps a server that ends every watch at once from being asked in a tight loop.
const PAUSE_BETWEEN_WATCHES: Duration = Duration::from_millis(250);

const EXAMPLES: &str = "\
Examples:
  muster get pods
  muster get rc,nodes -o wide
  muster get rc web -o yaml
  muster get pods -A -l app=web --watch";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Get {
    /// TYPE[,TYPE...] [NAME...], or TYPE/NAME...
    #[arg(value_name = "OBJECTS", required = true)]
    words: Vec<String>,
    /// What to print in place of the usual table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    /// Only objects with these labels, such as app=web,tier!=test
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Only objects with these fields, such as status.phase=Running
    #[arg(long, value_name = "SELECTOR")]
    field_selector: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Keep printing objects as they change
    #[arg(short, long)]
    watch: bool,
    /// Leave out the table's first line
    #[arg(long)]
    no_headers: bool,
    /// Add a column of labels
    #[arg(long)]
    show_labels: bool,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    Wide,
    Json,
    Yaml,
    Name,
}

impl Get {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        let selections = selection::resolve(&api, &self.words).await?;
        for Selection { resource, .. } in selections.iter().filter(|selection| !selection.names.is_empty()) {
            ensure!(self.selector.is_none() && self.field_selector.is_none(), "give names or a selector, but not both");
            ensure!(!(self.all_namespaces && resource.namespaced), "a name needs one namespace: use -n in place of -A");
        }
        match selections.as_slice() {
            selections if !self.watch => self.show(&api, selections, out).await,
            [selection] if selection.names.len() <= 1 => self.follow(&api, selection, out).await,
            _ => bail!("--watch takes one type, and at most one name"),
        }
    }

    async fn show(&self, api: &Api, selections: &[Selection], out: &mut dyn Write) -> anyhow::Result<()> {
        let (mut missing, mut sections, mut objects) = (Vec::new(), Vec::new(), Vec::new());
        for selection @ Selection { resource, .. } in selections {
            let replies = self.fetch(api, selection, &mut missing).await?;
            if matches!(self.output, Some(Format::Json | Format::Yaml)) {
                objects.extend(objects_in(resource, replies));
            } else {
                sections.push(self.render(&mut self.layout(resource, selections.len() > 1), resource, replies)?);
            }
        }
        sections.retain(|section| !section.is_empty());
        let one_named = matches!(selections, [only] if only.names.len() == 1);
        let document = match one_named {
            true => objects.pop(),
            false => Some(json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": objects})),
        };
        let shown = match (self.output, document) {
            (Some(Format::Json), Some(document)) => output::json(&document),
            (Some(Format::Yaml), Some(document)) => output::yaml(&document)?,
            (Some(Format::Name), _) => sections.concat(),
            _ => sections.join(if self.no_headers { "" } else { "\n" }),
        };
        if shown.is_empty() && missing.is_empty() && self.output != Some(Format::Name) {
            match !self.all_namespaces && selections.iter().any(|selection| selection.resource.namespaced) {
                true => remark(format_args!("No resources found in {} namespace.", self.cluster.namespace(api))),
                false => remark("No resources found"),
            }
        }
        out.write_all(shown.as_bytes())?;
        Faults::check(missing)
    }

    /// The server's replies: pages of a list, or one for each name.
    async fn fetch(&self, api: &Api, selection: &Selection, missing: &mut Vec<String>) -> anyhow::Result<Vec<Value>> {
        if selection.names.is_empty() {
            return Ok(self.listing(api, &selection.resource).pages(self.accept()).await?);
        }
        let mut replies = Vec::new();
        for name in &selection.names {
            let path = selection.resource.object(self.cluster.namespace(api), name);
            match api.exchange(Method::GET, &path, self.accept(), None).await {
                Err(error) if error.reason == Reason::NotFound => missing.push(error.message),
                reply => replies.push(reply?.body),
            }
        }
        Ok(replies)
    }

    async fn follow(&self, api: &Api, selection: &Selection, out: &mut dyn Write) -> anyhow::Result<()> {
        let Selection { resource, names } = selection;
        let (mut listing, mut layout) = (self.listing(api, resource), self.layout(resource, false));
        let by_name = names.first().map(|name| selection::named(name));
        listing.fields = by_name.as_deref().unwrap_or(listing.fields);
        let mut print = |replies| Ok(out.write_all(self.render(&mut layout, resource, replies)?.as_bytes())?);
        loop {
            let Err(error) = list_and_watch(listing, self.accept(), &mut print).await;
            if error.downcast_ref::<ApiError>().is_none_or(|error| error.reason != Reason::Expired) {
                return Err(error);
            }
            remark("The server no longer has every change since the last one shown. This is the state now.");
            tokio::time::sleep(PAUSE_BETWEEN_WATCHES).await;
        }
    }

    /// Rows of a table, or one name or document for each object.
    fn render(&self, layout: &mut Layout, resource: &Resource, replies: Vec<Value>) -> anyhow::Result<String> {
        let Some(format) = self.output.filter(|format| *format != Format::Wide) else {
            return Ok(layout.render(&replies));
        };
        let render = |object: Value| {
            Ok(match format {
                Format::Json => output::json(&object),
                Format::Yaml => format!("---\n{}", output::yaml(&object)?),
                Format::Name | Format::Wide => printable(resource.label(text(&object["metadata"]["name"]))) + "\n",
            })
        };
        objects_in(resource, replies).map(render).collect()
    }

    fn accept(&self) -> &'static str {
        if matches!(self.output, None | Some(Format::Wide)) { TABLE } else { JSON }
    }

    fn listing<'a>(&'a self, api: &'a Api, resource: &'a Resource) -> Listing<'a> {
        Listing {
            api,
            resource,
            namespace: (!self.all_namespaces).then(|| self.cluster.namespace(api)),
            labels: self.selector.as_deref().unwrap_or_default(),
            fields: self.field_selector.as_deref().unwrap_or_default(),
        }
    }

    fn layout<'a>(&self, resource: &'a Resource, with_kind: bool) -> Layout<'a> {
        let style = Style {
            wide: self.output == Some(Format::Wide),
            with_headers: !self.no_headers,
            with_namespace: self.all_namespaces,
            with_labels: self.show_labels,
            with_kind,
        };
        Layout::new(resource, style)
    }
}

async fn list_and_watch(
    listing: Listing<'_>,
    accept: &str,
    print: &mut dyn FnMut(Vec<Value>) -> anyhow::Result<()>,
) -> anyhow::Result<Infallible> {
    let pages = listing.pages(accept).await?;
    let mut version = pages.last().map(version_of).unwrap_or_default();
    print(pages)?;
    loop {
        let mut events = Events::open(listing.api, &listing.watch_path(&version, WATCH_LIFETIME), accept).await?;
        while let Some(event) =
            timeout(WATCH_LIFETIME + DEADLINE, events.next()).await.context("the server is silent")??
        {
            version = version_of(&event["object"]);
            print(vec![event["object"].clone()])?;
        }
        tokio::time::sleep(PAUSE_BETWEEN_WATCHES).await;
    }
}

/// The version of a list, a table or an object.
fn version_of(reply: &Value) -> String {
    let of_row = items(&reply["rows"]).last().map(|row| &row["object"]["metadata"]["resourceVersion"]);
    text(reply["metadata"].get("resourceVersion").or(of_row).unwrap_or_default()).into()
}

/// The objects in lists and single replies, each ready to be applied again.
fn objects_in(resource: &Resource, replies: Vec<Value>) -> impl Iterator<Item = Value> {
    let objects = replies.into_iter().flat_map(|mut reply| match reply["kind"] == resource.kind {
        true => vec![reply],
        false => reply.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default(),
    });
    objects.filter(Value::is_object).map(|mut object| {
        object["apiVersion"] = resource.api_version.as_str().into();
        object["kind"] = resource.kind.as_str().into();
        object.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove("managedFields"));
        object
    })
}
