//! `pods/eviction`. The store decides.

use http::StatusCode;
use muster_objects::ApiError;
use muster_proto::v1::write::Operation;
use muster_proto::v1::{DeleteRequest, Evict};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Call;
use crate::reply::{self, Response};
use crate::{body, delete};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Eviction {
    metadata: Names,
    delete_options: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    namespace: String,
    name: String,
}

pub async fn evict(call: Call<'_>) -> Result<Response, ApiError> {
    let json = body::to_json(call.content_type, call.body.clone()).await?;
    let Eviction { metadata, delete_options } = serde_json::from_slice(&json)
        .map_err(|error| ApiError::bad_request(format_args!("the body is not an Eviction: {error}")))?;
    if metadata.name != call.address.name {
        return Err(ApiError::bad_request("name in URL does not match name in Eviction object"));
    }
    if !metadata.namespace.is_empty() && metadata.namespace != call.address.namespace {
        return Err(ApiError::bad_request("namespace in URL does not match namespace in Eviction object"));
    }
    let options = delete::read_options(delete_options.to_string().as_bytes(), &call.query)?;
    let deletion = Some(DeleteRequest { target: Some(call.address.target()), ..options });
    for outcome in call.store.try_writes(&[Operation::Evict(Evict { deletion, ..Evict::default() }).into()]).await {
        outcome.result?;
    }
    Ok(reply::success(StatusCode::CREATED, json!({})))
}
