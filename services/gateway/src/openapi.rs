//! The OpenAPI documents, from which kubectl learns that the server validates fields, and how lists merge.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use muster_kinds::Kind;
use muster_objects::well_known::KUBERNETES_VERSION;
use muster_schema::{Components, Schema};
use prost::encoding::{bytes as bytes_field, string as string_field};
use serde_json::{Map, Value, json};

use crate::body::{JSON, PROTOBUF, YAML};
use crate::catalog::{self, Part, Verb, split_api_version};
use crate::reply::{self, Response};
use crate::route;
use crate::write::PATCH_TYPES;

const TITLE: &str = "Muster";

/// Each API version's document and its hash, made when the first is asked for.
static DOCUMENTS: LazyLock<BTreeMap<&str, (Bytes, String)>> = LazyLock::new(|| {
    let hashed = |api_version| {
        let (text, mut hasher) = (describe(api_version).to_string(), DefaultHasher::new());
        text.hash(&mut hasher);
        (api_version, (Bytes::copy_from_slice(text.as_bytes()), format!("{:016X}", hasher.finish())))
    };
    catalog::api_versions().into_iter().map(hashed).collect()
});

pub fn index() -> Value {
    let paths = DOCUMENTS.iter().map(|(api_version, (_, hash))| {
        let prefix = route::prefix(api_version);
        let url = format!("/openapi/v3/{prefix}?hash={hash}");
        (prefix, json!({"serverRelativeURL": url}))
    });
    json!({"paths": paths.collect::<Value>()})
}

/// A document that is asked for by its hash never changes, so clients may keep it.
pub fn document(api_version: &str, asked_hash: Option<&str>) -> Option<Response> {
    let (text, hash) = DOCUMENTS.get(api_version)?;
    let mut response = reply::json(StatusCode::OK, text.clone());
    if asked_hash == Some(hash) {
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("max-age=31536000, immutable"));
    }
    Some(response)
}

/// A Swagger 2.0 document that defines nothing. kubectl will not read a `List` manifest without one, and leaves the
/// kinds that it does not define for the server to validate.
pub fn version_2(accept: &str) -> Response {
    if !accept.contains("protobuf") {
        let document = json!({"swagger": "2.0", "info": {"title": TITLE, "version": KUBERNETES_VERSION}, "paths": {}});
        return reply::json(StatusCode::OK, document.to_string());
    }
    let (mut info, mut document) = (Vec::new(), Vec::new());
    string_field::encode(1, &TITLE.into(), &mut info);
    string_field::encode(2, &KUBERNETES_VERSION.into(), &mut info);
    string_field::encode(1, &"2.0".into(), &mut document);
    bytes_field::encode(2, &info, &mut document);
    reply::whole(StatusCode::OK, "application/com.github.proto-openapi.spec.v2.v1.0+protobuf", document)
}

fn describe(api_version: &str) -> Value {
    let mut document = Builder::default();
    for kind in catalog::kinds(api_version) {
        let (prefix, plural) = (route::prefix(api_version), kind.plural);
        let scope = if kind.namespaced { "/namespaces/{namespace}" } else { "" };
        let collection = format!("/{prefix}{scope}/{plural}");
        for verb in catalog::verbs(kind) {
            let is_of_one = matches!(verb, Verb::Get | Verb::Update | Verb::Patch | Verb::Delete);
            document.add(format!("{collection}{}", if is_of_one { "/{name}" } else { "" }), kind, None, *verb);
        }
        document.add(format!("/{prefix}/{plural}"), kind, None, Verb::List);
        for part in catalog::parts(kind).filter(|part| !part.is_tunnel()) {
            for verb in part.verbs() {
                document.add(format!("{collection}/{{name}}/{}", part.name()), kind, Some(part), *verb);
            }
        }
    }
    json!({
        "openapi": "3.0.0",
        "info": {"title": TITLE, "version": KUBERNETES_VERSION},
        "paths": document.paths,
        "components": {"schemas": document.components.into_schemas()},
    })
}

#[derive(Default)]
struct Builder {
    paths: Map<String, Value>,
    components: Components,
}

impl Builder {
    fn add(&mut self, path: String, kind: &'static Kind, part: Option<Part>, verb: Verb) {
        let (method, action, code, parameters) = match verb {
            Verb::Get if part == Some(Part::Log) => ("get", "get", "200", LOG_PARAMETERS),
            Verb::Get => ("get", "get", "200", &[][..]),
            Verb::List => ("get", "list", "200", LIST_PARAMETERS),
            Verb::Create => ("post", "post", "201", WRITE_PARAMETERS),
            Verb::Update => ("put", "put", "200", WRITE_PARAMETERS),
            Verb::Patch => ("patch", "patch", "200", WRITE_PARAMETERS),
            Verb::Delete => ("delete", "delete", "200", DELETE_PARAMETERS),
            Verb::DeleteCollection => ("delete", "deletecollection", "200", DELETE_PARAMETERS),
            // A watch is a list with a parameter.
            Verb::Watch => return,
        };
        let (api_version, kind) = part.map_or((kind.api_version, kind.kind), |part| part.object_type(kind));
        let schema = Schema::of(api_version, kind).map_or(json!({}), |schema| match verb {
            Verb::List | Verb::DeleteCollection => self.components.list(schema),
            _ => self.components.object(schema),
        });
        let answer = match part {
            Some(Part::Log) => content(&["text/plain"], &json!({"type": "string"})),
            Some(Part::Binding) => content(&[JSON], &json!({"type": "object"})),
            _ => content(&[JSON], &schema),
        };
        let (group, version) = split_api_version(api_version);
        let selectors = if matches!(verb, Verb::List | Verb::DeleteCollection) { SELECTORS } else { &[] };
        let parameters = parameters
            .iter()
            .chain(selectors)
            .map(|(name, kind)| json!({"name": name, "in": "query", "schema": {"type": kind}}));
        let mut operation = json!({
            "parameters": parameters.collect::<Value>(),
            "responses": {code: {"description": "Success", "content": answer}},
            "x-kubernetes-action": action,
            "x-kubernetes-group-version-kind": {"group": group, "version": version, "kind": kind},
        });
        let body = match verb {
            Verb::Create | Verb::Update => Some(content(&[JSON, YAML, PROTOBUF], &schema)),
            Verb::Patch => Some(content(&PATCH_TYPES.map(|(name, _)| name), &json!({}))),
            _ => None,
        };
        if let Some(body) = body {
            operation["requestBody"] = json!({"required": true, "content": body});
        }
        let variables = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let variables =
            variables.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let item = json!({"parameters": variables.collect::<Value>()});
        self.paths.entry(path).or_insert(item)[method] = operation;
    }
}

fn content(media_types: &[&str], schema: &Value) -> Value {
    media_types.iter().map(|media_type| (*media_type, json!({"schema": schema}))).collect()
}

type Parameters = &'static [(&'static str, &'static str)];

const WRITE_PARAMETERS: Parameters = &[("dryRun", "string"), ("fieldValidation", "string")];
const LIST_PARAMETERS: Parameters = &[
    ("allowWatchBookmarks", "boolean"),
    ("continue", "string"),
    ("limit", "integer"),
    ("resourceVersion", "string"),
    ("resourceVersionMatch", "string"),
    ("sendInitialEvents", "boolean"),
    ("timeoutSeconds", "integer"),
    ("watch", "boolean"),
];
const SELECTORS: Parameters = &[("fieldSelector", "string"), ("labelSelector", "string")];
const DELETE_PARAMETERS: Parameters = &[
    ("dryRun", "string"),
    ("gracePeriodSeconds", "integer"),
    ("orphanDependents", "boolean"),
    ("propagationPolicy", "string"),
];
const LOG_PARAMETERS: Parameters = &[
    ("container", "string"),
    ("follow", "boolean"),
    ("limitBytes", "integer"),
    ("previous", "boolean"),
    ("sinceSeconds", "integer"),
    ("sinceTime", "string"),
    ("tailLines", "integer"),
    ("timestamps", "boolean"),
];

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;
    use crate::route::Route;

    #[test]
    fn every_documented_operation_is_served() {
        for api_version in catalog::api_versions() {
            for (path, item) in describe(api_version)["paths"].as_object().unwrap() {
                let Some(Route::Objects(address)) = route::parse(path) else { panic!("{path} has no route") };
                for method in item.as_object().unwrap().keys().filter(|key| *key != "parameters") {
                    let method: Method = method.to_uppercase().parse().unwrap();
                    assert!(address.verb(&method, false).is_some(), "{method} {path}");
                }
            }
        }
    }

    #[test]
    fn every_kind_has_a_schema_and_a_patch_route_that_validates_fields() {
        for kind in muster_kinds::all() {
            let document = describe(kind.api_version);
            let mut patches = document["paths"].as_object().unwrap().values().map(|item| &item["patch"]);
            let patch = patches.find(|patch| patch["x-kubernetes-group-version-kind"]["kind"] == kind.kind).unwrap();
            assert!(patch["parameters"].as_array().unwrap().iter().any(|each| each["name"] == "fieldValidation"));
            assert!(patch["responses"]["200"]["content"][JSON]["schema"]["$ref"].is_string(), "{}", kind.kind);
        }
    }

    #[test]
    fn only_a_document_asked_for_by_its_hash_may_be_kept() {
        let index = index();
        let hash =
            index["paths"]["api/v1"]["serverRelativeURL"].as_str().unwrap().strip_prefix("/openapi/v3/api/v1?hash=");
        let may_keep =
            |hash| document("v1", hash).unwrap().headers()[CACHE_CONTROL].to_str().unwrap().contains("max-age");
        assert!(may_keep(hash) && !may_keep(Some("stale")) && !may_keep(None));
    }
}
