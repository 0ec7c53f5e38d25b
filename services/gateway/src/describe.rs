//! Answers the requests for documents about the server.

use http::StatusCode;
use muster_control::Store;
use muster_objects::ApiError;
use serde_json::Value;

use crate::definitions::Definitions;
use crate::query::Query;
use crate::reply::{self, Response};
use crate::route::Document;
use crate::{discovery, openapi};

/// `None` for a group or version that is not served.
pub async fn describe(
    document: &Document,
    accept: &str,
    query: &Query<'_>,
    definitions: &Definitions,
    store: &Store,
) -> Result<Option<Response>, ApiError> {
    let catalog = match document {
        Document::Root | Document::Groups | Document::OpenApiIndex => definitions.current(store).await?,
        // The name of a custom group has a dot.
        Document::Group(name) | Document::Resources(name) | Document::OpenApi(name) if name.contains('.') => {
            definitions.current(store).await?
        }
        _ => Default::default(),
    };
    let json = |value: Value| reply::json(StatusCode::OK, value.to_string());
    let wants_aggregated = accept.split(',').any(|range| {
        let has = |wanted| range.split(';').any(|parameter| parameter.trim() == wanted);
        discovery::AGGREGATED.split(';').all(has)
    });
    Ok(match document {
        Document::CoreVersions | Document::Groups if wants_aggregated => {
            let groups = discovery::aggregated(&catalog, *document == Document::CoreVersions);
            Some(reply::whole(StatusCode::OK, discovery::AGGREGATED, groups.to_string()))
        }
        Document::Root => Some(json(discovery::paths(&catalog))),
        Document::Version => Some(json(discovery::version())),
        Document::CoreVersions => Some(json(discovery::core_versions())),
        Document::Groups => Some(json(discovery::groups(&catalog))),
        Document::Group(name) => discovery::group(&catalog, name).map(json),
        Document::Resources(api_version) => discovery::resources(&catalog, api_version).map(json),
        Document::OpenApiV2 => Some(openapi::version_2(accept)),
        Document::OpenApiIndex => Some(json(openapi::index(&catalog))),
        Document::OpenApi(api_version) => openapi::document(store, &catalog, api_version, query.get("hash")).await?,
    })
}
