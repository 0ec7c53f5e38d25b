//! The documents from which clients learn the server's version, groups and resources.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use muster_kinds::Kind;
use muster_objects::well_known::{KUBERNETES_VERSION, SERVICE_ACCOUNTS};
use serde_json::{Value, json};

use crate::catalog::{self, Verb, split_api_version};
use crate::definitions::Catalog;
use crate::metrics;
use crate::reviews::{AUTHENTICATION, REVIEWS, Review};
use crate::route;

/// The form that describes every resource in one answer.
pub const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

struct Resource {
    own: Endpoint,
    singular: &'static str,
    namespaced: bool,
    short_names: Value,
    categories: Value,
    parts: Vec<Endpoint>,
}

/// A resource or a part of one, with the type of what it reads and writes.
struct Endpoint {
    name: &'static str,
    api_version: &'static str,
    kind: &'static str,
    verbs: &'static [Verb],
}

const TOKEN: Endpoint =
    Endpoint { name: "token", api_version: AUTHENTICATION, kind: "TokenRequest", verbs: &[Verb::Create] };

/// A group's API versions, the preferred one first, each with its resources.
type Versions = Vec<(&'static str, Vec<Resource>)>;

pub fn version() -> Value {
    let mut numbers = KUBERNETES_VERSION.trim_start_matches('v').split('.');
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    // Generated clients insist on every member, even those that only a Go program can fill.
    json!({
        "major": numbers.next(), "minor": numbers.next(), "gitVersion": KUBERNETES_VERSION,
        "gitCommit": "", "gitTreeState": "", "buildDate": "", "goVersion": "", "compiler": "rustc",
        "platform": format!("{}/{architecture}", std::env::consts::OS),
    })
}

pub fn paths(catalog: &Catalog) -> Value {
    let fixed = ["api", "apis", "healthz", "livez", "openapi/v2", "openapi/v3", "readyz", "version"].map(String::from);
    let served = all(catalog).map(|resource| route::prefix(resource.own.api_version));
    json!({"paths": BTreeSet::from_iter(served.chain(fixed).map(|path| format!("/{path}")))})
}

pub fn core_versions() -> Value {
    json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []})
}

pub fn groups(catalog: &Catalog) -> Value {
    let named = by_group(catalog).into_iter().filter(|(name, _)| !name.is_empty());
    json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": named.map(describe_group).collect::<Value>()})
}

pub fn group(catalog: &Catalog, name: &str) -> Option<Value> {
    by_group(catalog).into_iter().find(|(each, _)| *each == name).map(describe_group)
}

fn describe_group((name, versions): (&str, Versions)) -> Value {
    let describe = |(api_version, _): &(&str, _)| json!({"groupVersion": api_version, "version": split_api_version(api_version).1});
    let versions = Vec::from_iter(versions.iter().map(describe));
    json!({"apiVersion": "v1", "kind": "APIGroup", "name": name, "preferredVersion": versions.first(), "versions": versions})
}

pub fn resources(catalog: &Catalog, api_version: &str) -> Option<Value> {
    let resources =
        Vec::from_iter(all(catalog).filter(|it| it.own.api_version == api_version).flat_map(Resource::entries));
    let list =
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": resources});
    (!resources.is_empty()).then_some(list)
}

/// The core group, or all the others.
pub fn aggregated(catalog: &Catalog, core: bool) -> Value {
    let version = |(api_version, resources): (&str, Vec<Resource>)| {
        let resources = Value::from_iter(resources.into_iter().map(Resource::aggregated));
        json!({"version": split_api_version(api_version).1, "resources": resources, "freshness": "Current"})
    };
    let group = |(name, versions): (&str, Versions)| json!({"metadata": {"name": name}, "versions": Value::from_iter(versions.into_iter().map(version))});
    let items = Value::from_iter(by_group(catalog).into_iter().filter(|(name, _)| name.is_empty() == core).map(group));
    json!({"apiVersion": "apidiscovery.k8s.io/v2", "kind": "APIGroupDiscoveryList", "metadata": {}, "items": items})
}

/// The built-in ones come first, since clients give a name that two resources have to the earlier.
fn all(catalog: &Catalog) -> impl Iterator<Item = Resource> {
    let custom = catalog.served().map(|custom| Resource {
        short_names: json!(custom.defined.definition.short_names),
        categories: json!(custom.defined.definition.categories),
        ..Resource::of(custom.version.kind())
    });
    let metrics = [&metrics::NODE_METRICS, &metrics::POD_METRICS].map(|each| Resource {
        own: Endpoint {
            name: each.plural,
            api_version: metrics::API_VERSION,
            kind: each.kind,
            verbs: &[Verb::Get, Verb::List],
        },
        singular: "",
        namespaced: each.namespaced,
        short_names: Value::Null,
        categories: Value::Null,
        parts: Vec::new(),
    });
    catalog::built_in().map(Resource::of).chain(REVIEWS.iter().map(Resource::review)).chain(metrics).chain(custom)
}

fn by_group(catalog: &Catalog) -> Vec<(&'static str, Versions)> {
    fn slot<'a, T: Default>(list: &'a mut Vec<(&'static str, T)>, name: &'static str) -> Option<&'a mut T> {
        if !list.iter().any(|(each, _)| *each == name) {
            list.push((name, T::default()));
        }
        list.iter_mut().find(|(each, _)| *each == name).map(|(_, found)| found)
    }
    let mut groups = Vec::<(_, Versions)>::new();
    for resource in all(catalog) {
        let api_version = resource.own.api_version;
        if let Some(resources) =
            slot(&mut groups, split_api_version(api_version).0).and_then(|it| slot(it, api_version))
        {
            resources.push(resource);
        }
    }
    for (_, versions) in &mut groups {
        versions.sort_by_key(|(api_version, _)| (Reverse(rank(split_api_version(api_version).1)), *api_version));
    }
    groups
}

/// A stable version outranks a beta, and that an alpha. Then the higher numbers win. Other names have no rank.
fn rank(version: &str) -> Option<(u8, u64, u64)> {
    let numbers = version.strip_prefix('v')?;
    let unstable =
        [(1, "beta"), (0, "alpha")].into_iter().find_map(|(level, word)| Some((level, numbers.split_once(word)?)));
    let (level, (major, minor)) = unstable.unwrap_or((2, (numbers, "0")));
    Some((level, major.parse().ok()?, minor.parse().ok()?))
}

impl Resource {
    fn of(kind: &'static Kind) -> Self {
        let parts = catalog::parts(kind).map(|part| {
            let (api_version, kind) = part.object_type(kind);
            Endpoint { name: part.name(), api_version, kind, verbs: part.verbs() }
        });
        Self {
            own: Endpoint {
                name: kind.plural,
                api_version: kind.api_version,
                kind: kind.kind,
                verbs: catalog::verbs(kind),
            },
            singular: kind.singular,
            namespaced: kind.namespaced,
            short_names: kind.short_names.into(),
            categories: kind.categories.into(),
            parts: parts.chain((kind.resource == SERVICE_ACCOUNTS).then_some(TOKEN)).collect(),
        }
    }

    fn review(&Review { api_version, plural, kind, namespaced }: &Review) -> Self {
        Self {
            own: Endpoint { name: plural, api_version, kind, verbs: &[Verb::Create] },
            singular: plural.trim_end_matches('s'),
            namespaced,
            short_names: Value::Null,
            categories: Value::Null,
            parts: Vec::new(),
        }
    }

    /// Its own entry, and one for each of its parts.
    fn entries(self) -> Vec<Value> {
        let entry = |name: &str, of: &Endpoint| json!({"name": name, "singularName": "", "namespaced": self.namespaced, "kind": of.kind, "verbs": of.verbs()});
        let mut own = self.with_aliases(entry(self.own.name, &self.own));
        own["singularName"] = self.singular.into();
        let parts = self.parts.iter().map(|part| {
            let mut entry = entry(&format!("{}/{}", self.own.name, part.name), part);
            if part.api_version != self.own.api_version {
                let (group, version) = split_api_version(part.api_version);
                (entry["group"], entry["version"]) = (group.into(), version.into());
            }
            entry
        });
        std::iter::once(own).chain(parts).collect()
    }

    fn aggregated(self) -> Value {
        let part = |part: &Endpoint| json!({"subresource": part.name, "responseKind": part.object_type(), "verbs": part.verbs()});
        self.with_aliases(json!({
            "resource": self.own.name, "singularResource": self.singular, "responseKind": self.own.object_type(),
            "scope": if self.namespaced { "Namespaced" } else { "Cluster" }, "verbs": self.own.verbs(),
            "subresources": Value::from_iter(self.parts.iter().map(part)),
        }))
    }

    fn with_aliases(&self, mut entry: Value) -> Value {
        for (member, names) in [("shortNames", &self.short_names), ("categories", &self.categories)] {
            if names.get(0).is_some() {
                entry[member] = names.clone();
            }
        }
        entry
    }
}

impl Endpoint {
    fn verbs(&self) -> Value {
        self.verbs.iter().map(|verb| verb.name()).collect()
    }

    fn object_type(&self) -> Value {
        let (group, version) = split_api_version(self.api_version);
        json!({"group": group, "version": version, "kind": self.kind})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str) -> Value {
        let list = resources(&Catalog::default(), "v1").unwrap();
        list["resources"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap().clone()
    }

    #[test]
    fn the_version_is_that_of_the_api() {
        assert_eq!((&version()["major"], &version()["minor"]), (&json!("1"), &json!("34")));
    }

    #[test]
    fn a_resource_is_listed_with_its_names_and_scope() {
        let pods = entry("pods");
        assert_eq!(
            (&pods["kind"], &pods["singularName"], &pods["namespaced"]),
            (&json!("Pod"), &json!("pod"), &json!(true))
        );
        assert_eq!((&pods["shortNames"], &pods["categories"]), (&json!(["po"]), &json!(["all"])));
        assert_eq!(entry("nodes")["namespaced"], false);
    }

    #[test]
    fn a_scale_names_the_group_that_its_kind_is_from() {
        let scale = entry("replicationcontrollers/scale");
        assert_eq!([&scale["group"], &scale["version"], &scale["kind"]], ["autoscaling", "v1", "Scale"]);
    }

    #[test]
    fn what_is_not_served_is_not_described() {
        let catalog = Catalog::default();
        assert_eq!((resources(&catalog, "v2"), group(&catalog, "example.com")), (None, None));
    }

    #[test]
    fn versions_are_ranked_as_in_kubernetes() {
        let ranks = ["v10", "v2", "v1", "v11beta2", "v10beta3", "v3beta1", "v12alpha1", "v11alpha2", "other"].map(rank);
        assert!(ranks.is_sorted_by(|one, next| one > next));
    }
}
