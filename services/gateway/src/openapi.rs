//! The OpenAPI documents, from which kubectl learns that the server validates fields, and how lists merge.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use muster_control::Store;
use muster_kinds::Kind;
use muster_objects::ApiError;
use muster_objects::well_known::{CUSTOM_RESOURCE_DEFINITIONS, KUBERNETES_VERSION};
use muster_proto::v1::{PatchType, Subresource, Target};
use muster_schema::{Components, Schema};
use prost::encoding::{bytes as bytes_field, string as string_field};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use crate::body::{JSON, PROTOBUF, YAML};
use crate::catalog::{self, Part, Verb, split_api_version};
use crate::definitions::{Catalog, Custom};
use crate::render::read_stored;
use crate::reply::{self, Response};
use crate::reviews::{REVIEWS, Review};
use crate::route;
use crate::write::PATCH_TYPES;

const TITLE: &str = "Muster";

/// Documents are large and rarely asked for, so none is kept, and one is made at a time.
static TURN: Semaphore = Semaphore::const_new(1);

pub fn index(catalog: &Catalog) -> Value {
    let custom = catalog.served().map(|custom| custom.version.kind().api_version);
    let reviews = REVIEWS.iter().map(|review| review.api_version);
    let paths =
        catalog::api_versions().into_iter().chain(reviews).chain(custom).collect::<BTreeSet<_>>().into_iter().map(
            |api_version| {
                let prefix = route::prefix(api_version);
                let url = format!("/openapi/v3/{prefix}?hash={}", hash(catalog, api_version));
                (prefix, json!({"serverRelativeURL": url}))
            },
        );
    json!({"paths": paths.collect::<Value>()})
}

/// Of what a document is made from: this program, and the definitions.
fn hash(catalog: &Catalog, api_version: &str) -> String {
    static PROGRAM: LazyLock<Option<(u64, Option<std::time::SystemTime>)>> = LazyLock::new(|| {
        std::env::current_exe().and_then(std::fs::metadata).ok().map(|file| (file.len(), file.modified().ok()))
    });
    let mut hasher = DefaultHasher::new();
    (KUBERNETES_VERSION, *PROGRAM, api_version).hash(&mut hasher);
    served(catalog, api_version).for_each(|custom| custom.defined.identity.hash(&mut hasher));
    format!("{:016X}", hasher.finish())
}

fn served(catalog: &Catalog, api_version: &str) -> impl Iterator<Item = Custom> {
    catalog.served().filter(move |custom| custom.version.api_version == api_version)
}

fn reviews(api_version: &str) -> impl Iterator<Item = &'static Review> {
    REVIEWS.iter().filter(move |review| review.api_version == api_version)
}

/// A document that is asked for by its hash never changes, so clients may keep it.
pub async fn document(
    store: &Store,
    catalog: &Catalog,
    api_version: &str,
    asked_hash: Option<&str>,
) -> Result<Option<Response>, ApiError> {
    let customs = Vec::from_iter(served(catalog, api_version));
    if customs.is_empty() && catalog::kinds(api_version).next().is_none() && reviews(api_version).next().is_none() {
        return Ok(None);
    }
    let turn = TURN.acquire().await.map_err(ApiError::internal)?;
    let mut definitions = Vec::new();
    for custom in customs {
        let target = Target::new(CUSTOM_RESOURCE_DEFINITIONS, "", custom.version.kind().resource);
        definitions.push((custom, store.get(target, Subresource::Unspecified).await?.json));
    }
    let name = api_version.to_owned();
    let text = tokio::task::spawn_blocking(move || {
        let (mut document, _turn) = (Builder::default(), turn);
        for (custom, json) in definitions {
            document.add_custom(&custom, read_stored(&json)?);
        }
        Ok::<_, ApiError>(document.finish(&name).to_string())
    });
    let mut response = reply::json(StatusCode::OK, text.await.map_err(ApiError::internal)??);
    if asked_hash == Some(&hash(catalog, api_version)) {
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("max-age=31536000, immutable"));
    }
    Ok(Some(response))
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

#[derive(Default)]
struct Builder {
    paths: Map<String, Value>,
    components: Components,
    /// The schemas of custom kinds and their lists.
    custom_schemas: Map<String, Value>,
    /// References to those two, by resource.
    custom_references: HashMap<&'static str, [Value; 2]>,
}

impl Builder {
    /// Adds the API version's built-in kinds.
    fn finish(mut self, api_version: &str) -> Value {
        catalog::kinds(api_version).for_each(|kind| self.add_paths(kind));
        reviews(api_version).for_each(|review| self.add_review(review));
        let mut schemas = self.components.into_schemas();
        self.custom_schemas.into_iter().for_each(|(name, schema)| schemas[name] = schema);
        let mut document = json!({"openapi": "3.0.0", "info": {"title": TITLE, "version": KUBERNETES_VERSION}});
        (document["paths"], document["components"]["schemas"]) = (self.paths.into(), schemas);
        document
    }

    fn add_review(&mut self, Review { api_version, plural, kind, namespaced }: &Review) {
        let Some(schema) = Schema::of(api_version, kind).map(|schema| self.components.object(schema)) else { return };
        let (group, version) = split_api_version(api_version);
        let operation = json!({
            "requestBody": {"required": true, "content": content(&[JSON, YAML, PROTOBUF], &schema)},
            "responses": {"201": {"description": "Success", "content": content(&[JSON], &schema)}},
            "x-kubernetes-action": "post",
            "x-kubernetes-group-version-kind": {"group": group, "version": version, "kind": kind},
        });
        let scope = if *namespaced { "/namespaces/{namespace}" } else { "" };
        self.insert(format!("/apis/{api_version}{scope}/{plural}"), "post", operation);
    }

    fn add_custom(&mut self, custom: &Custom, mut definition: Value) {
        let kind = custom.version.kind();
        let versions = definition.pointer_mut("/spec/versions").and_then(Value::as_array_mut).into_iter().flatten();
        let mut schemas =
            versions.filter(|it| it["name"] == kind.version).filter_map(|it| it.pointer_mut("/schema/openAPIV3Schema"));
        let mut schema = schemas.next().map(Value::take).filter(Value::is_object).unwrap_or_default();
        let mut properties = schema["properties"].take().as_object_mut().map(std::mem::take).unwrap_or_default();
        let text = |description| json!({"type": "string", "description": description});
        properties.insert("apiVersion".into(), text("The group and version of this object's schema."));
        properties.insert("kind".into(), text("The kind of this object."));
        let metadata = muster_kinds::custom::metadata_schema().map(|schema| self.components.object(schema));
        properties.insert("metadata".into(), json!({"allOf": [metadata], "description": "What every object has."}));
        schema["properties"] = properties.into();
        let own = self.define(kind, kind.kind, schema);
        let members = json!({
            "apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"},
            "items": {"type": "array", "items": own},
        });
        let list = json!({"type": "object", "required": ["items"], "properties": members});
        let list = self.define(kind, &custom.version.list_kind, list);
        self.custom_references.insert(kind.resource, [own, list]);
        self.add_paths(kind);
    }

    fn define(&mut self, Kind { group, version, .. }: &Kind, kind: &str, mut schema: Value) -> Value {
        let name = format!("{}.{version}.{kind}", Vec::from_iter(group.rsplit('.')).join("."));
        schema["x-kubernetes-group-version-kind"] = json!([{"group": group, "version": version, "kind": kind}]);
        let reference = json!({"$ref": format!("#/components/schemas/{name}")});
        self.custom_schemas.insert(name, schema);
        reference
    }

    fn add_paths(&mut self, kind: &'static Kind) {
        let (prefix, plural) = (route::prefix(kind.api_version), kind.plural);
        let scope = if kind.namespaced { "/namespaces/{namespace}" } else { "" };
        let collection = format!("/{prefix}{scope}/{plural}");
        for verb in catalog::verbs(kind) {
            let is_of_one = matches!(verb, Verb::Get | Verb::Update | Verb::Patch | Verb::Delete);
            self.add(format!("{collection}{}", if is_of_one { "/{name}" } else { "" }), kind, None, *verb);
        }
        self.add(format!("/{prefix}/{plural}"), kind, None, Verb::List);
        for part in catalog::parts(kind).filter(|part| !part.is_tunnel()) {
            for verb in part.verbs() {
                self.add(format!("{collection}/{{name}}/{}", part.name()), kind, Some(part), *verb);
            }
        }
    }

    fn add(&mut self, path: String, kind: &'static Kind, part: Option<Part>, verb: Verb) {
        let (method, action, code, parameters) = match verb {
            Verb::Get if part == Some(Part::Log) => ("get", "get", "200", LOG_PARAMETERS),
            Verb::Get => ("get", "get", "200", &[][..]),
            Verb::List => ("get", "list", "200", LIST_PARAMETERS),
            Verb::Create => ("post", "post", "201", WRITE_PARAMETERS),
            Verb::Update => ("put", "put", "200", WRITE_PARAMETERS),
            Verb::Patch => ("patch", "patch", "200", PATCH_PARAMETERS),
            Verb::Delete => ("delete", "delete", "200", DELETE_PARAMETERS),
            Verb::DeleteCollection => ("delete", "deletecollection", "200", DELETE_PARAMETERS),
            // A watch is a list with a parameter.
            Verb::Watch => return,
        };
        let custom = self.custom_references.get(kind.resource).filter(|_| part != Some(Part::Scale)).cloned();
        let is_custom = custom.is_some();
        let (api_version, kind) = part.map_or((kind.api_version, kind.kind), |part| part.object_type(kind));
        let schema = match (custom, Schema::of(api_version, kind), verb) {
            (Some([_, list]), _, Verb::List | Verb::DeleteCollection) => list,
            (Some([own, _]), ..) => own,
            (None, Some(schema), Verb::List | Verb::DeleteCollection) => self.components.list(schema),
            (None, Some(schema), _) => self.components.object(schema),
            (None, None, _) => json!({}),
        };
        let answer = match part {
            Some(Part::Log) => content(&["text/plain"], &json!({"type": "string"})),
            Some(Part::Binding | Part::Eviction) => content(&[JSON], &json!({"type": "object"})),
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
            Verb::Create | Verb::Update if is_custom => Some(content(&[JSON, YAML], &schema)),
            Verb::Create | Verb::Update => Some(content(&[JSON, YAML, PROTOBUF], &schema)),
            Verb::Patch => {
                let types = PATCH_TYPES.into_iter().filter(|(_, it)| !is_custom || *it != PatchType::StrategicMerge);
                Some(content(&Vec::from_iter(types.map(|(name, _)| name)), &json!({})))
            }
            _ => None,
        };
        if let Some(body) = body {
            operation["requestBody"] = json!({"required": true, "content": body});
        }
        self.insert(path, method, operation);
    }

    fn insert(&mut self, path: String, method: &str, operation: Value) {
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

const WRITE_PARAMETERS: Parameters = &[("dryRun", "string"), ("fieldManager", "string"), ("fieldValidation", "string")];
const PATCH_PARAMETERS: Parameters =
    &[("dryRun", "string"), ("fieldManager", "string"), ("fieldValidation", "string"), ("force", "boolean")];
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

    fn describe(api_version: &str) -> Value {
        Builder::default().finish(api_version)
    }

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
        let documents: HashMap<_, _> = catalog::api_versions().into_iter().map(|it| (it, describe(it))).collect();
        for kind in catalog::built_in() {
            let document = &documents[kind.api_version];
            let mut patches = document["paths"].as_object().unwrap().values().map(|item| &item["patch"]);
            let patch = patches.find(|patch| patch["x-kubernetes-group-version-kind"]["kind"] == kind.kind).unwrap();
            assert!(patch["parameters"].as_array().unwrap().iter().any(|each| each["name"] == "fieldValidation"));
            assert!(patch["responses"]["200"]["content"][JSON]["schema"]["$ref"].is_string(), "{}", kind.kind);
        }
    }
}
