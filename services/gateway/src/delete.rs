//! Deletes one object, or each object of a collection.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{DeleteRequest, ListRequest, Object, Preconditions, Propagation, Target, WriteOptions};
use serde::Deserialize;

use crate::api::Call;
use crate::body;
use crate::query::{self, Query, invalid};
use crate::render::read_stored;
use crate::reply::{self, Response};
use crate::write::{self, Reference};

const OPTIONS: &str = "DeleteOptions";
/// Kubernetes answers the removal of these with the object, and of most others with a `Status`.
const SHOWN_WHEN_REMOVED: &[&str] = &[
    "csidrivers.storage.k8s.io",
    "customresourcedefinitions.apiextensions.k8s.io",
    "namespaces",
    "persistentvolumeclaims",
    "persistentvolumes",
    "pods",
    "podtemplates",
    "resourcequotas",
    "serviceaccounts",
    "services",
    "storageclasses.storage.k8s.io",
];
/// Enough to share the store's commits, and far below its limit on one user's calls.
const CONCURRENT_DELETES: usize = 32;
/// A collection larger than this is answered with a `Status`, and not with the list of what was deleted.
const MAX_REPORT_BYTES: usize = 4 * 1024 * 1024;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Option<Vec<String>>,
    grace_period_seconds: Option<i64>,
    orphan_dependents: Option<bool>,
    preconditions: Option<Reference>,
    propagation_policy: Option<String>,
}

/// A request without a target. Each option may come in the body or the query, and the body's wins.
pub fn read_options(json: &[u8], query: &Query) -> Result<DeleteRequest, ApiError> {
    let parsed = if json.is_empty() { Ok(None) } else { serde_json::from_slice(json) };
    let parsed = parsed.map_err(|error| ApiError::bad_request(format_args!("the body is not a {OPTIONS}: {error}")))?;
    let body: DeleteOptions = parsed.unwrap_or_default();
    let policy = body.propagation_policy.as_deref().or(query.get("propagationPolicy"));
    let propagation = match (policy, body.orphan_dependents.or(query.boolean("orphanDependents"))) {
        (None, None) => Propagation::Unspecified,
        (Some("Background"), None) | (None, Some(false)) => Propagation::Background,
        (Some("Orphan"), None) | (None, Some(true)) => Propagation::Orphan,
        (Some("Foreground"), None) => Propagation::Foreground,
        (Some(other), None) => {
            let supported = ["Background", "Foreground", "Orphan"];
            return Err(invalid(OPTIONS, Cause::unsupported("propagationPolicy", other, &supported)));
        }
        (Some(_), Some(_)) => {
            return Err(invalid(OPTIONS, Cause::forbidden("propagationPolicy", "orphanDependents is also set")));
        }
    };
    let dry_run = body.dry_run.iter().flatten().map(String::as_str).chain(query.all("dryRun"));
    Ok(DeleteRequest {
        target: None,
        grace_period_seconds: body.grace_period_seconds.or(query.number("gracePeriodSeconds")?),
        propagation: propagation.into(),
        options: Some(WriteOptions { dry_run: query::dry_run(OPTIONS, dry_run)?, ..WriteOptions::default() }),
        preconditions: body.preconditions.map(Reference::preconditions).transpose()?,
    })
}

async fn options(call: &Call<'_>) -> Result<DeleteRequest, ApiError> {
    // Clients send any Content-Type with no body.
    let content_type = if call.body.is_empty() { "" } else { call.content_type };
    read_options(&body::to_json(content_type, call.body.clone()).await?, &call.query)
}

#[derive(Deserialize)]
struct Identified {
    metadata: Identifiers,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Identifiers {
    namespace: String,
    name: String,
    uid: String,
}

pub async fn one(call: Call<'_>) -> Result<Response, ApiError> {
    let request = DeleteRequest { target: Some(call.address.target()), ..options(&call).await? };
    let result = call.store.delete(request).await?;
    let resource = call.address.kind.resource;
    match &result.object {
        Some(object) if result.removed && !SHOWN_WHEN_REMOVED.contains(&resource) => {
            let mut details = reply::details(resource, &call.address.name);
            details["uid"] = read_stored::<Identified>(&object.json)?.metadata.uid.into();
            Ok(reply::with_warnings(reply::success(StatusCode::OK, details), result.warnings))
        }
        _ => write::written(&call, StatusCode::OK, result),
    }
}

pub async fn collection(call: Call<'_>) -> Result<Response, ApiError> {
    let options = options(&call).await?;
    if options.preconditions.as_ref().is_some_and(|given| *given != Preconditions::default()) {
        return Err(invalid(OPTIONS, Cause::forbidden("preconditions", "they cannot hold for a whole collection")));
    }
    let mut request = ListRequest {
        collection: Some(call.address.collection(&call.query)?),
        resource_version: 0,
        limit: call.query.number("limit")?.unwrap_or(0),
        continue_token: call.query.get("continue").unwrap_or_default().into(),
    };
    let mut page = call.store.list(request.clone()).await?;
    // A client that sets a limit pages by itself.
    let is_paged = request.limit > 0;
    let mut report = Some(call.renderer.list(page.resource_version, if is_paged { &page.continue_token } else { "" }));
    loop {
        let deletions = stream::iter(page.objects).map(|object| delete_listed(&call, &options, object));
        let deleted: Vec<_> = deletions.buffered(CONCURRENT_DELETES).try_collect().await?;
        if let Some(list) = &mut report {
            deleted.iter().flatten().try_for_each(|object| list.push(&object.json))?;
        }
        report.take_if(|list| list.bytes_held() > MAX_REPORT_BYTES);
        if is_paged || page.continue_token.is_empty() {
            break;
        }
        request.continue_token = page.continue_token;
        page = match call.store.list(request.clone()).await {
            // The deletions themselves can push the snapshot out of the store's history.
            Err(error) if error.reason == Reason::Expired => {
                report = None;
                call.store.list(ListRequest { continue_token: String::new(), ..request.clone() }).await?
            }
            page => page?,
        };
    }
    Ok(match report {
        Some(list) => reply::json(StatusCode::OK, list.finish()),
        None => reply::success(StatusCode::OK, reply::details(call.address.kind.resource, "")),
    })
}

/// Deletes the very object that was listed. One that has since gone, or been replaced, is no failure.
async fn delete_listed(call: &Call<'_>, options: &DeleteRequest, object: Object) -> Result<Option<Object>, ApiError> {
    let Identifiers { namespace, name, uid } = read_stored::<Identified>(&object.json)?.metadata;
    let target = Target { resource: call.address.kind.resource.into(), namespace, name };
    let request =
        DeleteRequest { target: Some(target), preconditions: Some(Preconditions::uid(&uid)), ..options.clone() };
    match call.store.delete(request).await {
        Err(error) if matches!(error.reason, Reason::NotFound | Reason::Conflict) => Ok(None),
        result => Ok(result?.object),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: &str, query: &str) -> Result<DeleteRequest, Reason> {
        read_options(body.as_bytes(), &Query::parse(Some(query))).map_err(|error| error.reason)
    }

    #[test]
    fn options_come_from_the_body_or_else_the_query() {
        let query = "gracePeriodSeconds=9&propagationPolicy=Orphan";
        let request = read(r#"{"gracePeriodSeconds":0,"preconditions":{"resourceVersion":"7"}}"#, query).unwrap();
        assert_eq!((request.grace_period_seconds, request.propagation()), (Some(0), Propagation::Orphan));
        assert_eq!(request.preconditions.unwrap().resource_version, 7);
        assert_eq!(read("", query).unwrap().grace_period_seconds, Some(9));
        assert_eq!(read(r#"{"orphanDependents":true}"#, "").unwrap().propagation(), Propagation::Orphan);
    }

    #[test]
    fn a_dry_run_asked_for_in_either_place_is_a_dry_run() {
        for (body, query, dry_run) in
            [(r#"{"dryRun":["All"]}"#, "", true), ("{}", "dryRun=All", true), ("null", "", false)]
        {
            assert_eq!(read(body, query).unwrap().options.unwrap().dry_run, dry_run);
        }
    }

    #[test]
    fn options_that_make_no_sense_delete_nothing() {
        assert_eq!(read("{", ""), Err(Reason::BadRequest));
        assert_eq!(read(r#"{"preconditions":{"resourceVersion":"0"}}"#, ""), Err(Reason::BadRequest));
        assert_eq!(read("", "propagationPolicy=orphan"), Err(Reason::Invalid));
        assert_eq!(read(r#"{"orphanDependents":true}"#, "propagationPolicy=Background"), Err(Reason::Invalid));
    }
}
