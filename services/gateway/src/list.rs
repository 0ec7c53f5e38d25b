//! Lists: a page at a time when the client sets a limit, and otherwise streamed, in bounded memory.

use std::time::Duration;

use futures_util::StreamExt;
use http::StatusCode;
use muster_control::Watch;
use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{ListRequest, ListResponse, WatchRequest, WatchResponse};
use muster_rpc::client::CALL_TIMEOUT;

use crate::api::Call;
use crate::body::JSON;
use crate::encoding::LargeDocument;
use crate::query::{Query, invalid};
use crate::render::List;
use crate::reply::{self, Response};

pub const OPTIONS: &str = "ListOptions";

/// Which snapshots will do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Freshness {
    AtLeast(u64),
    Exactly(u64),
}

impl Freshness {
    fn of(query: &Query) -> Result<Self, ApiError> {
        let version = query.number("resourceVersion")?;
        let refuse = |field, why| Err(invalid(OPTIONS, Cause::forbidden(field, why)));
        if query.boolean("sendInitialEvents").is_some() {
            return refuse("sendInitialEvents", "it is only for watches");
        }
        match (query.get("resourceVersionMatch"), version) {
            (_, Some(1..)) if query.get("continue").is_some() => {
                Err(ApiError::bad_request("a resourceVersion cannot be given together with continue"))
            }
            (None, _) | (Some("NotOlderThan"), Some(_)) => Ok(Self::AtLeast(version.unwrap_or(0))),
            (Some("Exact"), Some(version @ 1..)) => Ok(Self::Exactly(version)),
            (Some("Exact" | "NotOlderThan"), _) => {
                refuse("resourceVersionMatch", "it needs a resourceVersion to match")
            }
            (Some(other), _) => {
                Err(invalid(OPTIONS, Cause::unsupported("resourceVersionMatch", other, &["Exact", "NotOlderThan"])))
            }
        }
    }

    pub fn check(self, snapshot: u64) -> Result<(), ApiError> {
        match self {
            // Go's clients know this cause, and list again without a version.
            Self::AtLeast(wanted) | Self::Exactly(wanted) if wanted > snapshot => Err(ApiError {
                causes: vec![Cause::new("ResourceVersionTooLarge", "", "Too large resource version")],
                ..ApiError::new(
                    Reason::Timeout,
                    format_args!("Too large resource version: {wanted}, current: {snapshot}"),
                )
            }),
            Self::Exactly(wanted) if wanted < snapshot => {
                Err(ApiError::new(Reason::Expired, format_args!("too old resource version: {wanted} ({snapshot})")))
            }
            _ => Ok(()),
        }
    }
}

pub async fn list(call: Call<'_>) -> Result<Response, ApiError> {
    let freshness = Freshness::of(&call.query)?;
    let limit = call.query.number::<i64>("limit")?.map_or(0, |limit| u32::try_from(limit.max(0)).unwrap_or(u32::MAX));
    let continue_token = call.query.get("continue").unwrap_or_default().to_owned();
    let collection = Some(call.address.collection(&call.query)?);
    let resource_version = if let Freshness::Exactly(version) = freshness { version } else { 0 };
    if limit == 0 && continue_token.is_empty() && resource_version == 0 {
        return whole(&call, WatchRequest { collection, after_version: 0, send_initial: true }, freshness).await;
    }
    let request = ListRequest { collection, limit, continue_token, resource_version };
    let page = call.store.list(request.clone()).await?;
    freshness.check(page.resource_version)?;
    if limit == 0 && !page.continue_token.is_empty() {
        return Ok(all_pages(call, request, page));
    }
    let mut list = call.renderer.page(page.resource_version, &page.continue_token, page.remaining_count);
    page.objects.iter().try_for_each(|object| list.push(&object.json))?;
    Ok(reply::json(StatusCode::OK, list.finish()))
}

/// A client that sets no limit does not look for a continue token.
fn all_pages(Call { store, renderer, .. }: Call<'_>, request: ListRequest, mut page: ListResponse) -> Response {
    let mut list = renderer.list(page.resource_version, "");
    large(reply::streamed(JSON, async move |sink| {
        loop {
            std::mem::take(&mut page.objects).iter().try_for_each(|object| list.push(&object.json))?;
            if page.continue_token.is_empty() {
                return sink.send(list.finish()).await;
            }
            sink.send(list.take_piece()).await?;
            page = store.list(ListRequest { continue_token: page.continue_token, ..request.clone() }).await?;
        }
    }))
}

fn large(mut response: Response) -> Response {
    response.extensions_mut().insert(LargeDocument);
    response
}

/// A watch's initial events are one snapshot which, unlike pages, cannot expire half-way.
async fn whole(call: &Call<'_>, request: WatchRequest, freshness: Freshness) -> Result<Response, ApiError> {
    let mut responses = call.store.watch(request).await?;
    let first = next(&mut responses, true).await?;
    freshness.check(first.resource_version)?;
    let mut list = call.renderer.list(first.resource_version, "");
    if !push_events(&mut list, first)? {
        return Ok(reply::json(StatusCode::OK, list.finish()));
    }
    Ok(large(reply::streamed(JSON, async move |sink| {
        loop {
            sink.send(list.take_piece()).await?;
            if !push_events(&mut list, next(&mut responses, true).await?)? {
                drop(responses);
                return sink.send(list.finish()).await;
            }
        }
    })))
}

/// Returns whether more follow.
fn push_events(list: &mut List, response: WatchResponse) -> Result<bool, ApiError> {
    response.events.into_iter().filter_map(|event| event.object).try_for_each(|object| list.push(&object.json))?;
    Ok(response.initial_incomplete)
}

/// Initial events are there to be sent, so they have a deadline. Later ones come when something changes.
pub async fn next(responses: &mut Watch, is_initial: bool) -> Result<WatchResponse, ApiError> {
    let patience = if is_initial { CALL_TIMEOUT } else { Duration::MAX };
    let response = tokio::time::timeout(patience, responses.next()).await.ok().flatten();
    response.unwrap_or_else(|| Err(ApiError::unavailable("the store stopped sending")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(query: &str, snapshot: u64) -> Result<(), Reason> {
        Freshness::of(&Query::parse(Some(query)))
            .and_then(|wanted| wanted.check(snapshot))
            .map_err(|error| error.reason)
    }

    #[test]
    fn a_snapshot_is_served_only_if_it_is_one_that_was_asked_for() {
        assert_eq!(verdict("", 5), Ok(()));
        assert_eq!(verdict("resourceVersion=4", 5), Ok(()));
        assert_eq!(verdict("resourceVersion=5&resourceVersionMatch=Exact", 5), Ok(()));
        assert_eq!(verdict("resourceVersion=4&resourceVersionMatch=Exact", 5), Err(Reason::Expired));
        assert_eq!(verdict("resourceVersion=6&resourceVersionMatch=NotOlderThan", 5), Err(Reason::Timeout));
    }

    #[test]
    fn contradictory_options_are_refused() {
        assert_eq!(verdict("resourceVersion=4&continue=x", 5), Err(Reason::BadRequest));
        for query in
            ["resourceVersionMatch=Exact", "resourceVersion=1&resourceVersionMatch=Near", "sendInitialEvents=true"]
        {
            assert_eq!(verdict(query, 5), Err(Reason::Invalid), "{query}");
        }
    }
}
