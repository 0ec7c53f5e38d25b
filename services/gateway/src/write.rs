//! Creates, replaces, patches and binds.

use http::StatusCode;
use muster_objects::{ApiError, Cause};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{
    Bind, CreateRequest, PatchRequest, PatchType, Preconditions, UpdateRequest, WriteOptions, WriteResult,
};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::Call;
use crate::body;
use crate::negotiate::media_type;
use crate::reply::{self, Response};

pub const PATCH_TYPES: [(&str, PatchType); 4] = [
    ("application/apply-patch+yaml", PatchType::Apply),
    ("application/json-patch+json", PatchType::Json),
    ("application/merge-patch+json", PatchType::Merge),
    ("application/strategic-merge-patch+json", PatchType::StrategicMerge),
];

pub async fn create(call: Call<'_>) -> Result<Response, ApiError> {
    let request = CreateRequest {
        resource: call.address.written().resource,
        namespace: call.address.namespace.clone(),
        options: Some(call.query.write_options("CreateOptions")?),
        json: body::to_json(call.content_type, call.body.clone()).await?,
    };
    written(&call, StatusCode::CREATED, call.store.create(request).await?)
}

pub async fn update(call: Call<'_>) -> Result<Response, ApiError> {
    let request = UpdateRequest {
        target: Some(call.address.written()),
        subresource: call.address.subresource().into(),
        options: Some(call.query.write_options("UpdateOptions")?),
        json: body::to_json(call.content_type, call.body.clone()).await?,
    };
    created_or_changed(&call, call.store.update(request).await?)
}

pub async fn patch(call: Call<'_>) -> Result<Response, ApiError> {
    let patch_type = patch_type(call.content_type)?;
    let mut options = WriteOptions { force: call.query.flag("force"), ..call.query.write_options("PatchOptions")? };
    let mut json = call.body.clone();
    if patch_type == PatchType::Apply {
        // An applier must name itself, since its name decides what is removed.
        options.field_manager = call.query.get("fieldManager").unwrap_or_default().into();
        if serde_json::from_slice::<IgnoredAny>(&json).is_err() {
            json = body::to_json(body::YAML, json).await?;
        }
    }
    let request = PatchRequest {
        target: Some(call.address.written()),
        subresource: call.address.subresource().into(),
        patch_type: patch_type.into(),
        options: Some(options),
        json,
    };
    created_or_changed(&call, call.store.patch(request).await?)
}

fn created_or_changed(call: &Call, result: WriteResult) -> Result<Response, ApiError> {
    written(call, if result.created { StatusCode::CREATED } else { StatusCode::OK }, result)
}

fn patch_type(content_type: &str) -> Result<PatchType, ApiError> {
    let media_type = media_type(content_type);
    let known = PATCH_TYPES.into_iter().find_map(|(name, patch_type)| (name == media_type).then_some(patch_type));
    known.ok_or_else(|| body::unsupported(&media_type, &PATCH_TYPES.map(|(name, _)| name)))
}

pub fn written(call: &Call, code: StatusCode, result: WriteResult) -> Result<Response, ApiError> {
    let object = result.object.ok_or_else(|| ApiError::internal("the store's answer has no object"))?;
    Ok(reply::with_warnings(reply::json(code, call.renderer.object(&object)?), result.warnings))
}

/// The members of a `Binding`'s metadata and target, and of a deletion's preconditions.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    kind: String,
    name: String,
    uid: Option<String>,
    resource_version: Option<String>,
}

impl Reference {
    pub fn preconditions(self) -> Result<Preconditions, ApiError> {
        // To the store, zero accepts any version.
        let parse = |text: String| {
            let refusal = || ApiError::bad_request(format_args!("{text:?} is not a resourceVersion"));
            text.parse().ok().filter(|version| *version > 0).ok_or_else(refusal)
        };
        let version = self.resource_version.filter(|text| !text.is_empty()).map(parse).transpose()?;
        Ok(Preconditions { uid: self.uid.unwrap_or_default(), resource_version: version.unwrap_or(0) })
    }
}

pub async fn bind(call: Call<'_>) -> Result<Response, ApiError> {
    if call.query.write_options("CreateOptions")?.dry_run {
        return Err(ApiError::bad_request("a binding cannot be a dry run"));
    }
    let json = body::to_json(call.content_type, call.body.clone()).await?;
    let (node, preconditions) = read_binding(&json, &call.address.name)?;
    let bind = Bind { target: Some(call.address.target()), preconditions: Some(preconditions), node };
    for outcome in call.store.try_writes(&[Operation::Bind(bind).into()]).await {
        outcome.result?;
    }
    Ok(reply::success(StatusCode::CREATED, reply::details(call.address.kind.resource, &call.address.name)))
}

fn read_binding(json: &[u8], pod: &str) -> Result<(String, Preconditions), ApiError> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Binding {
        metadata: Reference,
        target: Reference,
    }
    let Binding { metadata, target } = serde_json::from_slice(json)
        .map_err(|error| ApiError::bad_request(format_args!("the body is not a Binding: {error}")))?;
    let invalid = |cause| Err(ApiError::invalid("Binding", pod, vec![cause]));
    if metadata.name != pod {
        Err(ApiError::bad_request(format_args!("the Binding's name, {:?}, is not the pod's", metadata.name)))
    } else if !matches!(target.kind.as_str(), "" | "Node") {
        invalid(Cause::unsupported("target.kind", &target.kind, &["Node"]))
    } else if target.name.is_empty() {
        invalid(Cause::required("target.name", ""))
    } else {
        Ok((target.name, metadata.preconditions()?))
    }
}

#[cfg(test)]
mod tests {
    use muster_objects::Reason;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_content_type_picks_the_patch_type() {
        assert_eq!(patch_type("application/merge-patch+json; charset=utf-8"), Ok(PatchType::Merge));
        for (content_type, hint) in
            [("application/json", "json-patch"), ("application/apply-patch+cbor", "apply-patch+yaml")]
        {
            let error = patch_type(content_type).unwrap_err();
            assert!(error.reason == Reason::UnsupportedMediaType && error.message.contains(hint), "{error}");
        }
    }

    #[test]
    fn a_binding_names_its_own_pod_and_a_node() {
        let read = |name: &str, target| {
            let binding = json!({"metadata": {"name": name, "uid": "u"}, "target": target});
            read_binding(binding.to_string().as_bytes(), "web").map_err(|error| error.reason)
        };
        assert_eq!(read("web", json!({"name": "n"})), Ok(("n".into(), Preconditions::uid("u"))));
        assert_eq!(read("other", json!({"name": "n"})), Err(Reason::BadRequest));
        assert_eq!(read("web", json!({})), Err(Reason::Invalid));
        assert_eq!(read("web", json!({"kind": "Pod", "name": "n"})), Err(Reason::Invalid));
    }
}
