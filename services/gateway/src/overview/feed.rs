//! All that the status page shows, as one stream of JSON lines. A browser allows too few connections for a watch of
//! each kind, and whole pods would be ten times the bytes.
//!
//! | Line | Means |
//! |---|---|
//! | `{"user": NAME, "home": NAMESPACE, "resources": [...]}` | Comes first. `home` is a service account's namespace |
//! | `{"of": RESOURCE, "changes": [[KEY, SUMMARY]], "whole": BOOL}` | A null summary is a removal. `whole` once every object has been sent |
//! | `{"of": RESOURCE, "refused": WHY}` | The caller may not watch these |
//! | `{}` | The connection is alive |

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use muster_control::{Store, Watch};
use muster_objects::names::check_dns_label;
use muster_objects::summary::{Event, Node, Pod, Quota, WORKLOAD_KINDS, Workload};
use muster_objects::well_known::{EVENTS, NODES, PODS, RESOURCE_QUOTAS};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::{Collection, WatchEvent, WatchEventType, WatchRequest, WatchResponse};
use muster_rpc::Identity;
use muster_rpc::identity::split_account_user;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::render::read_stored;
use crate::reply::{self, Response, Sink};
use crate::share::Share;

const HEARTBEAT: Duration = Duration::from_secs(5);
/// The page then asks again, so a token or a right that was taken away stops working.
const LIFETIME: Duration = Duration::from_secs(600);

pub async fn open(store: &Store, caller: &Identity, namespace: &str, mut share: Share) -> Result<Response, ApiError> {
    if !namespace.is_empty() {
        check_dns_label(namespace).map_err(|why| ApiError::bad_request(format_args!("the namespace {why}")))?;
    }
    let workloads = WORKLOAD_KINDS.into_iter().map(|(resource, ..)| resource);
    let resources = Vec::from_iter([NODES, PODS, RESOURCE_QUOTAS, EVENTS].into_iter().chain(workloads));
    share.grow(resources.len())?;
    let store = store.on_behalf_of(caller.clone());
    let watch = |resource: &&str| {
        let namespace = if *resource == NODES { "" } else { namespace }.into();
        let collection = Collection { namespace, unhurried: true, ..Collection::all(resource) };
        store.watch(WatchRequest { collection: Some(collection), after_version: 0, send_initial: true })
    };
    let home = split_account_user(caller.user()).map(|(namespace, _)| namespace);
    let (mut first, mut watches) =
        (format!("{}\n", json!({"user": caller.user(), "home": home, "resources": resources})), Vec::new());
    for (opened, resource) in join_all(resources.iter().map(watch)).await.into_iter().zip(resources) {
        match opened {
            Ok(watch) => watches.push((resource, watch)),
            Err(error) if error.reason == Reason::Forbidden => {
                first += &format!("{}\n", json!({"of": resource, "refused": error.message}));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(reply::streamed("application/x-ndjson", async move |sink| {
        let _until_it_ends = share;
        sink.send(first).await?;
        relay(watches, sink).await
    }))
}

/// Ends with the first watch that does, so that no part of the page goes stale unnoticed.
async fn relay(watches: Vec<(&'static str, Watch)>, sink: Sink) -> Result<(), ApiError> {
    let named = |(resource, watch): (&'static str, Watch)| {
        let end = stream::iter([Err(ApiError::unavailable("the store ended a watch"))]);
        watch.chain(end).map(move |response| (resource, response)).boxed()
    };
    let mut responses = stream::select_all(Vec::from_iter(watches.into_iter().map(named))).chain(stream::pending());
    let end = Instant::now() + LIFETIME;
    while Instant::now() < end {
        let line = match timeout(HEARTBEAT, responses.next()).await {
            Ok(Some((resource, response))) => changes(resource, &response?)?,
            _ => json!({}),
        };
        sink.send(format!("{line}\n")).await?;
    }
    Ok(())
}

fn changes(resource: &str, response: &WatchResponse) -> Result<Value, ApiError> {
    let change = |event: &WatchEvent| {
        let object = event.object.as_ref().filter(|_| event.r#type() != WatchEventType::Deleted);
        let object = object.map(|object| read_stored(&object.json)).transpose()?;
        Ok(json!([Key::new(&event.namespace, &event.name).to_string(), object.map(|it| summary(resource, &it))]))
    };
    let changes = response.events.iter().map(change).collect::<Result<Value, ApiError>>()?;
    Ok(json!({"of": resource, "changes": changes, "whole": !response.initial_incomplete}))
}

fn summary(resource: &str, object: &Value) -> Value {
    match (resource, WORKLOAD_KINDS.into_iter().find(|(each, ..)| *each == resource)) {
        (_, Some((.., kind))) => json!(Workload::of(kind, object)),
        (NODES, _) => json!(Node::of(object)),
        (PODS, _) => json!(Pod::of(object)),
        (RESOURCE_QUOTAS, _) => json!(Quota::of(object)),
        _ => json!(Event::of(object)),
    }
}
