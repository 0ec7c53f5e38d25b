//! Client-side apply: rehearses every object as a dry run, and only then writes.

mod merge;
mod order;

use std::collections::{HashMap, HashSet};
use std::io::Write;

use http::Method;
use muster_objects::well_known::DEFAULT_NAMESPACE;
use muster_objects::{ApiError, Reason};
use serde_json::Value;

use crate::api::{JSON, Reply};
use crate::discovery::{Discovery, Resource, with_query};
use crate::output::{Faults, Output, progress, remark, text};
use crate::results::Results;
use crate::{Api, Manifest};

/// Each attempt loses only to another write within a few milliseconds.
const MAX_ATTEMPTS: usize = 8;

/// Creates or updates the objects, and writes a line about each. If the server would refuse any, nothing is written,
/// except that custom objects and pods are checked only once a definition, account or class beside them is stored.
pub async fn apply_manifests(api: &Api, manifests: &[Manifest], out: &mut dyn Write) -> anyhow::Result<()> {
    let work = async |results: &mut Results| apply(api, manifests, None, results).await;
    Results::of(out, Output::default(), false, work).await.map_err(|error| Faults::from_error(error).into())
}

/// `namespace` is one that the user insists on.
pub(crate) async fn apply(
    api: &Api,
    manifests: &[Manifest],
    namespace: Option<&str>,
    results: &mut Results<'_>,
) -> anyhow::Result<()> {
    let (mut later, first): (Vec<_>, Vec<_>) =
        manifests.iter().cloned().partition(|manifest| order::prerequisite(manifest, manifests).is_some());
    let changed = apply_together(api, &first, namespace, results).await?;
    if results.is_dry_run() {
        later.retain(|manifest| {
            let missing = order::prerequisite(manifest, &changed);
            let why =
                missing.map(|other| format!("not checked, since {} {:?} is not stored", other.kind(), other.name()));
            why.inspect(|why| remark(format_args!("Warning: {}", manifest.fault("kind", why)))).is_none()
        });
    }
    apply_together(api, &later, namespace, results).await.map(drop)
}

/// Gives the manifests that differ from what the cluster had.
async fn apply_together(
    api: &Api,
    manifests: &[Manifest],
    namespace: Option<&str>,
    results: &mut Results<'_>,
) -> anyhow::Result<Vec<Manifest>> {
    let (mut targets, mut changed) = (resolve(api, manifests, namespace).await?, Vec::new());
    check_for_rivals(&targets)?;
    targets.sort_by_key(|target| !target.is_namespace());
    let rehearsed = rehearse(api, &targets).await?;
    for (done, (target, rehearsed)) in targets.iter().zip(rehearsed).enumerate() {
        let outcome = if results.is_dry_run() || rehearsed.change == Change::Unchanged {
            rehearsed
        } else {
            target.write(api, false).await.map_err(|error| {
                let progress = format!("stopped after {done} of {} objects: it is safe to apply again", targets.len());
                Faults([target.manifest.explain(&error), vec![progress]].concat())
            })?
        };
        for warning in &outcome.warnings {
            let field = warning.split_once(": ").map_or("", |(field, _)| field);
            remark(format_args!("Warning: {}: {warning}", target.manifest.place_of(field)));
        }
        results.add(&target.resource, target.namespace, target.manifest.name(), outcome.change.as_str())?;
        changed.extend((outcome.change != Change::Unchanged).then(|| target.manifest.clone()));
    }
    Ok(changed)
}

/// A manifest, and where its object lives.
pub(crate) struct Target<'a> {
    pub manifest: &'a Manifest,
    pub resource: Resource,
    /// Empty for an object outside namespaces.
    pub namespace: &'a str,
}

pub(crate) async fn resolve<'a>(
    api: &'a Api,
    manifests: &'a [Manifest],
    insisted: Option<&'a str>,
) -> anyhow::Result<Vec<Target<'a>>> {
    let (mut discovery, mut targets, mut faults) = (Discovery::new(api), Vec::new(), Vec::new());
    for manifest in manifests {
        let Some(resource) = discovery.by_kind(manifest.api_version(), manifest.kind()).await? else {
            let why = format!("the server has no such kind in apiVersion {:?}", manifest.api_version());
            faults.push(manifest.fault("kind", why));
            continue;
        };
        let namespace = match (text(&manifest.object["metadata"]["namespace"]), insisted) {
            _ if !resource.namespaced => "",
            ("", _) => insisted.unwrap_or(&api.namespace),
            (own, Some(insisted)) if own != insisted => {
                faults
                    .push(manifest.fault("metadata.namespace", format!("is {own:?}, but --namespace is {insisted:?}")));
                continue;
            }
            (own, _) => own,
        };
        targets.push(Target { manifest, resource, namespace });
    }
    Faults::check(faults)?;
    Ok(targets)
}

/// Of two different manifests for one object, the later would silently undo the earlier.
fn check_for_rivals(targets: &[Target]) -> anyhow::Result<()> {
    let mut first_by_path = HashMap::new();
    let rivals = targets.iter().filter_map(|target @ Target { manifest, .. }| {
        let first = *first_by_path.entry(target.path()).or_insert(manifest);
        let why = format!("{} describes the same object differently", first.origin);
        (first.object != manifest.object).then(|| manifest.fault("metadata.name", why))
    });
    Faults::check(rivals.collect())
}

/// What each write would do. Namespaces must come first.
async fn rehearse(api: &Api, targets: &[Target<'_>]) -> anyhow::Result<Vec<Outcome>> {
    let (mut outcomes, mut faults, mut missing_namespaces) = (Vec::new(), Vec::new(), HashSet::new());
    for target in progress("Checking", targets.len() as u64).wrap_iter(targets.iter()) {
        let outcome = if missing_namespaces.contains(target.namespace) {
            target.rehearse_elsewhere(api).await
        } else {
            target.write(api, true).await
        };
        if target.is_namespace() && !outcome.as_ref().is_ok_and(|outcome| outcome.change != Change::Created) {
            missing_namespaces.insert(target.manifest.name());
        }
        match outcome {
            Ok(outcome) => outcomes.push(outcome),
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => faults.extend(target.manifest.explain(&error)),
        }
    }
    Faults::check(faults)?;
    Ok(outcomes)
}

struct Outcome {
    change: Change,
    warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Created,
    Configured,
    Unchanged,
}

impl Change {
    fn as_str(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Configured => "configured",
            Self::Unchanged => "unchanged",
        }
    }
}

impl Target<'_> {
    fn path(&self) -> String {
        self.resource.object(self.namespace, self.manifest.name())
    }

    fn is_namespace(&self) -> bool {
        self.resource.api_version == "v1" && self.resource.kind == "Namespace"
    }

    async fn write(&self, api: &Api, dry_run: bool) -> Result<Outcome, ApiError> {
        for _ in 1..MAX_ATTEMPTS {
            match self.write_once(api, dry_run).await {
                Err(error) if matches!(error.reason, Reason::Conflict | Reason::AlreadyExists) => {}
                outcome => return outcome,
            }
        }
        self.write_once(api, dry_run).await
    }

    async fn write_once(&self, api: &Api, dry_run: bool) -> Result<Outcome, ApiError> {
        let live = match api.request(Method::GET, &self.path(), None).await {
            Err(error) if error.reason == Reason::NotFound => return self.create(api, self.namespace, dry_run).await,
            live => live?,
        };
        let mut warnings = Vec::new();
        if !live["metadata"]["deletionTimestamp"].is_null() {
            warnings.push(format!("{} is being deleted", self.resource.label(self.manifest.name())));
        }
        let Some(patch) = merge::patch(&self.manifest.object, self.namespace, &live) else {
            return Ok(Outcome { change: Change::Unchanged, warnings });
        };
        let reply = send(api, Method::PATCH, &self.path(), &patch, dry_run).await?;
        warnings.extend(reply.warnings);
        // A patch can come to nothing once the server has filled in defaults and respelled quantities.
        let change = if merge::says_the_same(reply.body, live) { Change::Unchanged } else { Change::Configured };
        Ok(Outcome { change, warnings })
    }

    async fn create(&self, api: &Api, namespace: &str, dry_run: bool) -> Result<Outcome, ApiError> {
        let object = merge::annotated(&self.manifest.object, namespace);
        let reply = send(api, Method::POST, &self.resource.collection(Some(namespace)), &object, dry_run).await?;
        Ok(Outcome { change: Change::Created, warnings: reply.warnings })
    }

    /// A dry run needs its namespace to exist, so an object bound for a new one is tried in the default namespace.
    async fn rehearse_elsewhere(&self, api: &Api) -> Result<Outcome, ApiError> {
        match self.create(api, DEFAULT_NAMESPACE, true).await {
            // The server looks for a namesake last, so the object has passed everything else.
            Err(error) if error.reason == Reason::AlreadyExists => {
                Ok(Outcome { change: Change::Created, warnings: Vec::new() })
            }
            outcome => outcome,
        }
    }
}

async fn send(api: &Api, method: Method, path: &str, body: &Value, dry_run: bool) -> Result<Reply, ApiError> {
    let query =
        [("fieldManager", "muster"), ("fieldValidation", "Strict"), ("dryRun", if dry_run { "All" } else { "" })];
    api.exchange(method, &with_query(path, &query), JSON, Some(body)).await
}
