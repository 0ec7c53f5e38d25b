//! The documents from which clients learn the server's version, groups and resources.

use muster_kinds::Kind;
use muster_objects::well_known::KUBERNETES_VERSION;
use serde_json::{Value, json};

use crate::catalog::{self, Verb, split_api_version};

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

pub fn core_versions() -> Value {
    let versions: Vec<_> = catalog::api_versions().into_iter().filter(|each| !each.contains('/')).collect();
    json!({"kind": "APIVersions", "versions": versions, "serverAddressByClientCIDRs": []})
}

pub fn groups() -> Value {
    let mut names: Vec<_> = catalog::api_versions().into_iter().map(|each| split_api_version(each).0).collect();
    names.dedup();
    let groups: Vec<_> = names.into_iter().filter(|name| !name.is_empty()).filter_map(group).collect();
    json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups})
}

pub fn group(name: &str) -> Option<Value> {
    let describe = |api_version| match split_api_version(api_version) {
        (group, version) if group == name => Some(json!({"groupVersion": api_version, "version": version})),
        _ => None,
    };
    let versions: Vec<_> = catalog::api_versions().into_iter().filter_map(describe).collect();
    let preferred = versions.last()?;
    Some(
        json!({"apiVersion": "v1", "kind": "APIGroup", "name": name, "preferredVersion": preferred, "versions": versions}),
    )
}

pub fn resources(api_version: &str) -> Option<Value> {
    let resources: Vec<_> = catalog::kinds(api_version).flat_map(entries).collect();
    let list =
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": resources});
    (!resources.is_empty()).then_some(list)
}

/// A resource's own entry, and one for each of its parts.
fn entries(kind: &'static Kind) -> impl Iterator<Item = Value> {
    let entry = move |name: &str, kind_name: &str, verbs: &[Verb]| {
        let verbs: Vec<_> = verbs.iter().map(|verb| verb.name()).collect();
        json!({"name": name, "singularName": "", "namespaced": kind.namespaced, "kind": kind_name, "verbs": verbs})
    };
    let mut own = entry(kind.plural, kind.kind, catalog::verbs(kind));
    own["singularName"] = kind.singular.into();
    for (member, names) in [("shortNames", kind.short_names), ("categories", kind.categories)] {
        if !names.is_empty() {
            own[member] = names.into();
        }
    }
    let parts = catalog::parts(kind).map(move |part| {
        let (api_version, kind_name) = part.object_type(kind);
        let mut entry = entry(&format!("{}/{}", kind.plural, part.name()), kind_name, part.verbs());
        if api_version != kind.api_version {
            let (group, version) = split_api_version(api_version);
            (entry["group"], entry["version"]) = (group.into(), version.into());
        }
        entry
    });
    std::iter::once(own).chain(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str) -> Value {
        let list = resources("v1").unwrap();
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
        assert_eq!((resources("v2"), group("example.com")), (None, None));
    }
}
