//! What a URL's path and a method mean.

use std::borrow::Cow;

use http::Method;
use muster_kinds::{Alias, Kind};
use muster_objects::ApiError;
use muster_objects::well_known::NAMESPACES;
use muster_proto::v1::{Collection, Subresource, Target};
use percent_encoding::percent_decode_str;

use crate::catalog::{self, Part, Verb};
use crate::definitions::{Catalog, Custom};
use crate::query::Query;

#[derive(Debug)]
pub enum Route {
    Liveness,
    Readiness,
    Document(Document),
    Objects(Address),
}

/// A description of the server.
#[derive(Debug, PartialEq)]
pub enum Document {
    /// The paths of the others.
    Root,
    Version,
    CoreVersions,
    Groups,
    Group(String),
    /// Of an API version, such as `v1` or `apps/v1`.
    Resources(String),
    OpenApiV2,
    OpenApiIndex,
    OpenApi(String),
}

/// A collection, an object or a part of one.
#[derive(Debug)]
pub struct Address {
    pub kind: &'static Kind,
    /// `None` for a built-in kind.
    pub custom: Option<Custom>,
    /// Empty for a cluster-wide resource, and for a collection across namespaces.
    pub namespace: String,
    /// Empty for a collection.
    pub name: String,
    pub part: Option<Part>,
    /// Whether the path has the old `/watch/` prefix.
    watch_prefix: bool,
}

/// It knows only the built-in kinds.
pub fn parse(path: &str) -> Option<Route> {
    parse_in(path, &Catalog::default())
}

pub fn parse_in(path: &str, catalog: &Catalog) -> Option<Route> {
    if path == "/" {
        return Some(Route::Document(Document::Root));
    }
    let decode = |segment| percent_decode_str(segment).decode_utf8().ok().filter(|text: &Cow<str>| !text.is_empty());
    let decoded: Vec<_> = path.trim_matches('/').split('/').map(decode).collect::<Option<_>>()?;
    let segments: Vec<&str> = decoded.iter().map(AsRef::as_ref).collect();
    let document = match segments[..] {
        ["healthz" | "livez"] | ["healthz" | "livez" | "readyz", "ping"] => return Some(Route::Liveness),
        ["readyz"] | ["readyz", "store"] => return Some(Route::Readiness),
        ["version"] => Document::Version,
        ["api"] => Document::CoreVersions,
        ["apis"] => Document::Groups,
        ["apis", group] => Document::Group(group.into()),
        ["openapi", "v2"] => Document::OpenApiV2,
        ["openapi", "v3"] => Document::OpenApiIndex,
        ["openapi", "v3", ref rest @ ..] => match split_api_version(rest)? {
            (api_version, []) => Document::OpenApi(api_version),
            _ => return None,
        },
        _ => match split_api_version(&segments)? {
            (api_version, []) => Document::Resources(api_version),
            (api_version, rest) => return Address::parse(&api_version, rest, catalog).map(Route::Objects),
        },
    };
    Some(Route::Document(document))
}

fn split_api_version<'a>(segments: &'a [&'a str]) -> Option<(String, &'a [&'a str])> {
    match segments {
        ["api", version, rest @ ..] if !version.contains('/') => Some(((*version).into(), rest)),
        ["apis", group, version, rest @ ..] => Some((format!("{group}/{version}"), rest)),
        _ => None,
    }
}

/// The start of the paths of an API version, without a leading slash.
pub fn prefix(api_version: &str) -> String {
    format!("{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

impl Address {
    fn parse(api_version: &str, segments: &[&str], defined: &Catalog) -> Option<Self> {
        let unprefixed = segments.strip_prefix(&["watch"]);
        let (namespace, rest) = match unprefixed.unwrap_or(segments) {
            whole @ ([NAMESPACES, _] | [NAMESPACES, _, "status"]) => ("", whole),
            [NAMESPACES, namespace, rest @ ..] => (*namespace, rest),
            whole => ("", whole),
        };
        let (built_in, custom) = (catalog::find(api_version, rest.first()?), defined.find(api_version, rest.first()?));
        let kind = custom.as_ref().map(|custom| custom.version.kind()).or(built_in)?;
        let (name, part) = match rest[1..] {
            [] => ("", None),
            [name] => (name, None),
            [name, part] if unprefixed.is_none() => {
                (name, Some(catalog::parts(kind).find(|each| each.name() == part)?))
            }
            _ => return None,
        };
        let in_scope = if kind.namespaced { !namespace.is_empty() || name.is_empty() } else { namespace.is_empty() };
        in_scope.then(|| Self {
            kind,
            custom,
            namespace: namespace.into(),
            name: name.into(),
            part,
            watch_prefix: unprefixed.is_some(),
        })
    }

    /// What the method asks for, if that is allowed here.
    pub fn verb(&self, method: &Method, watch_parameter: bool) -> Option<Verb> {
        let is_collection = self.name.is_empty();
        let spans_namespaces = self.kind.namespaced && self.namespace.is_empty();
        let verb = match *method {
            Method::GET if self.watch_prefix || (is_collection && watch_parameter) => Verb::Watch,
            Method::GET if is_collection => Verb::List,
            Method::GET => Verb::Get,
            _ if self.watch_prefix || spans_namespaces => return None,
            Method::POST if is_collection || self.part.is_some() => Verb::Create,
            Method::PUT if !is_collection => Verb::Update,
            Method::PATCH if !is_collection => Verb::Patch,
            Method::DELETE if is_collection => Verb::DeleteCollection,
            Method::DELETE => Verb::Delete,
            _ => return None,
        };
        self.part.map_or(catalog::verbs(self.kind), Part::verbs).contains(&verb).then_some(verb)
    }

    /// As the store takes it: with the version, if that is not the one in which a custom kind is stored.
    pub fn resource(&self) -> String {
        match &self.custom {
            Some(custom) if custom.defined.definition.storage.name() != self.kind.version => {
                format!("{}/{}", self.kind.resource, self.kind.version)
            }
            _ => self.kind.resource.into(),
        }
    }

    pub fn target(&self) -> Target {
        Target::new(&self.resource(), &self.namespace, &self.name)
    }

    /// The target of a write that has a body, which the store reads in the version named.
    pub fn written(&self) -> Target {
        Alias::of(self.kind).map_or_else(|| self.target(), |alias| Target::new(alias.name, &self.namespace, &self.name))
    }

    pub fn subresource(&self) -> Subresource {
        match self.part {
            Some(Part::Status) => Subresource::Status,
            Some(Part::Scale) => Subresource::Scale,
            Some(Part::EphemeralContainers) => Subresource::EphemeralContainers,
            _ => Subresource::Unspecified,
        }
    }

    /// The objects at this address that the query selects.
    pub fn collection(&self, query: &Query) -> Result<Collection, ApiError> {
        let mut field_selector = query.get("fieldSelector").unwrap_or_default().to_owned();
        if let Some(alias) = Alias::of(self.kind) {
            field_selector = in_stored_names(&field_selector, alias)?;
        }
        if !self.name.is_empty() {
            let name = self.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            field_selector = format!("metadata.name={name},{field_selector}");
        }
        Ok(Collection {
            resource: self.resource(),
            namespace: self.namespace.clone(),
            label_selector: query.get("labelSelector").unwrap_or_default().into(),
            field_selector,
            ..Collection::default()
        })
    }
}

fn in_stored_names(selector: &str, alias: &Alias) -> Result<String, ApiError> {
    let mut escaped = false;
    let terms = selector.split(|each| {
        let separates = each == ',' && !escaped;
        escaped = each == '\\' && !escaped;
        separates
    });
    let translate = |term: &str| {
        let (name, test) = term.split_at(term.find(['!', '=']).unwrap_or(term.len()));
        match alias.selectable_fields.iter().find(|(shown, _)| *shown == name.trim()) {
            Some((_, stored)) => Ok(format!("{stored}{test}")),
            None if term.is_empty() || name.trim().starts_with("metadata.") => Ok(term.to_owned()),
            None => Err(ApiError::bad_request(format_args!("field label not supported: {name:?}"))),
        }
    };
    Ok(terms.map(translate).collect::<Result<Vec<_>, _>>()?.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(path: &str) -> Address {
        match parse(path) {
            Some(Route::Objects(address)) => address,
            other => panic!("{path} is {other:?}"),
        }
    }

    #[test]
    fn paths_name_collections_objects_and_parts() {
        let cases = [
            ("/api/v1/pods", ("pods", "", ""), None),
            ("/api/v1/namespaces/", ("namespaces", "", ""), None),
            ("/api/v1/namespaces/pods", ("namespaces", "", "pods"), None),
            ("/api/v1/namespaces/a/status", ("namespaces", "", "a"), Some(Part::Status)),
            ("/api/v1/namespaces/status/pods", ("pods", "status", ""), None),
            ("/api/v1/namespaces/a/pods/b/log", ("pods", "a", "b"), Some(Part::Log)),
            (
                "/api/v1/namespaces/a/replicationcontrollers/b/scale",
                ("replicationcontrollers", "a", "b"),
                Some(Part::Scale),
            ),
            ("/api/v1/nodes/a%2Eb", ("nodes", "", "a.b"), None),
        ];
        for (path, (resource, namespace, name), part) in cases {
            assert_eq!((address(path).target(), address(path).part), (Target::new(resource, namespace, name), part));
        }
    }

    #[test]
    fn paths_name_documents() {
        let cases = [
            ("/api/v1/", Document::Resources("v1".into())),
            ("/apis/apps", Document::Group("apps".into())),
            ("/apis/apps/v1", Document::Resources("apps/v1".into())),
            ("/openapi/v3/api/v1", Document::OpenApi("v1".into())),
        ];
        for (path, document) in cases {
            assert!(matches!(parse(path), Some(Route::Document(found)) if found == document), "{path}");
        }
    }

    #[test]
    fn paths_outside_a_resources_scope_or_parts_lead_nowhere() {
        let paths = "/nothing /api/v2/pods /api/v1/gadgets /api/v1/pods/a /api/v1/namespaces/a/nodes /api/v1/namespaces//pods \
                     /api/v1/nodes/a/log /api/v1/namespaces/a/pods/b/scale /api/v1/nodes/a/status/b /api/v1/nodes/%ff \
                     /api/v1/watch";
        for path in paths.split(' ') {
            assert!(parse(path).is_none(), "{path}");
        }
    }

    #[test]
    fn methods_become_verbs_only_where_they_apply() {
        let cases = [
            (Method::GET, "pods", Some(Verb::List)),
            (Method::GET, "watch/nodes/a", Some(Verb::Watch)),
            (Method::POST, "nodes", Some(Verb::Create)),
            (Method::POST, "namespaces/a/pods/b/binding", Some(Verb::Create)),
            (Method::DELETE, "namespaces/a/pods", Some(Verb::DeleteCollection)),
            (Method::DELETE, "pods", None),
            (Method::DELETE, "namespaces", None),
            (Method::DELETE, "nodes/a/status", None),
            (Method::DELETE, "watch/nodes/a", None),
            (Method::POST, "nodes/a", None),
            (Method::PUT, "nodes", None),
            (Method::GET, "namespaces/a/pods/b/binding", None),
        ];
        for (method, path, verb) in cases {
            assert_eq!(address(&format!("/api/v1/{path}")).verb(&method, false), verb, "{method} {path}");
        }
    }

    #[test]
    fn an_alias_selects_by_its_own_field_names() {
        let selector = |text: &str| {
            let collection = address("/apis/events.k8s.io/v1/events").collection(&Query::parse(Some(text)));
            collection.map(|it| it.field_selector).ok()
        };
        let stored = selector(r"fieldSelector=regarding.name!=a\,regarding.kind,metadata.name=b");
        assert_eq!(stored.unwrap(), r"involvedObject.name!=a\,regarding.kind,metadata.name=b");
        assert_eq!(selector("fieldSelector=involvedObject.name=a"), None);
    }

    #[test]
    fn a_name_in_a_watch_path_stays_one_term_of_the_selector() {
        let collection = address("/api/v1/watch/nodes/a,b=c").collection(&Query::parse(None)).unwrap();
        let selector = muster_objects::Selector::parse_fields(&collection.field_selector).unwrap();
        assert_eq!(selector.pinned("metadata.name"), Some("a,b=c"));
    }
}
