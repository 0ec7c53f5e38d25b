//! Which resources a server has, by the names that people and manifests use, and their URLs.

use std::collections::HashMap;

use anyhow::{Context, bail};
use http::Method;
use muster_objects::Reason;
use muster_objects::well_known::NODES;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::Api;
use crate::output::{items, text};

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resource {
    #[serde(rename = "name")]
    pub plural: String,
    pub kind: String,
    pub namespaced: bool,
    singular_name: String,
    short_names: Vec<String>,
    categories: Vec<String>,
    verbs: Vec<String>,
    #[serde(skip)]
    pub api_version: String,
    #[serde(skip)]
    pub can_scale: bool,
}

impl Resource {
    /// One of Kubernetes' own, which needs no discovery. `resource` is as in `well_known`.
    pub fn built_in(resource: &str, api_version: &str, kind: &str) -> Self {
        let plural = resource.split('.').next().unwrap_or_default().into();
        Self {
            plural,
            kind: kind.into(),
            namespaced: resource != NODES,
            api_version: api_version.into(),
            ..Self::default()
        }
    }

    pub fn can(&self, verb: &str) -> bool {
        self.verbs.iter().any(|each| each == verb)
    }

    /// The path of the objects in one namespace, or in all.
    pub fn collection(&self, namespace: Option<&str>) -> String {
        let root = root_path(&self.api_version);
        match namespace.filter(|_| self.namespaced) {
            Some(namespace) => format!("{root}/namespaces/{}/{}", segment(namespace), self.plural),
            None => format!("{root}/{}", self.plural),
        }
    }

    pub fn object(&self, namespace: &str, name: &str) -> String {
        format!("{}/{}", self.collection(Some(namespace)), segment(name))
    }

    /// An object's name in messages, such as `pod/web` or `deployment.apps/web`.
    pub fn label(&self, name: &str) -> String {
        match self.group() {
            "" => format!("{}/{name}", self.kind.to_lowercase()),
            group => format!("{}.{group}/{name}", self.kind.to_lowercase()),
        }
    }

    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    fn answers_to(&self, word: &str) -> bool {
        let (name, group) = word.split_once('.').unwrap_or((word, self.group()));
        let mut names = [&self.plural, &self.singular_name, &self.kind].into_iter().chain(&self.short_names);
        group == self.group() && names.any(|each| each.eq_ignore_ascii_case(name))
    }
}

pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_PATHS).to_string()
}

fn root_path(api_version: &str) -> String {
    match api_version.split_once('/') {
        Some((group, version)) => format!("/apis/{}/{}", segment(group), segment(version)),
        None => format!("/api/{}", segment(api_version)),
    }
}

/// Adds the parameters that have a value to a path without a query.
pub fn with_query(path: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish().as_str() {
        "" => path.into(),
        query => format!("{path}?{query}"),
    }
}

/// Asks for each API version at most once, and only when it is needed.
pub struct Discovery<'a> {
    api: &'a Api,
    by_version: HashMap<String, Vec<Resource>>,
}

impl<'a> Discovery<'a> {
    pub fn new(api: &'a Api) -> Self {
        Self { api, by_version: HashMap::new() }
    }

    pub async fn by_kind(&mut self, api_version: &str, kind: &str) -> anyhow::Result<Option<Resource>> {
        Ok(self.resources(api_version).await?.iter().find(|resource| resource.kind == kind).cloned())
    }

    /// The one resource that a word such as `rc` names, or those of a category such as `all`.
    pub async fn by_word(&mut self, word: &str) -> anyhow::Result<Vec<Resource>> {
        let mut known = self.resources("v1").await?.to_vec();
        if !known.iter().any(|resource| resource.answers_to(word)) {
            known = self.all().await?;
        }
        if let Some(named) = known.iter().find(|resource| resource.answers_to(word)) {
            return Ok(vec![named.clone()]);
        }
        let (members, others): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|resource| resource.categories.iter().any(|category| category == word));
        if members.is_empty() {
            let plurals: Vec<_> = others.iter().map(|resource| resource.plural.as_str()).collect();
            bail!("the server has no resource type {word:?}. It has {}", plurals.join(", "));
        }
        Ok(members)
    }

    /// Each in its preferred version.
    pub async fn all(&mut self) -> anyhow::Result<Vec<Resource>> {
        let mut known = self.resources("v1").await?.to_vec();
        for group in items(&self.api.request(Method::GET, "/apis", None).await?["groups"]) {
            known.extend_from_slice(self.resources(text(&group["preferredVersion"]["groupVersion"])).await?);
        }
        Ok(known)
    }

    async fn resources(&mut self, api_version: &str) -> anyhow::Result<&[Resource]> {
        if !self.by_version.contains_key(api_version) {
            let listed = match self.api.request(Method::GET, &root_path(api_version), None).await {
                Ok(list) => {
                    Option::deserialize(&list["resources"]).context("the server's list of kinds is malformed")?
                }
                Err(error) if error.reason == Reason::NotFound => None,
                Err(error) => return Err(error.into()),
            };
            self.by_version.insert(api_version.into(), whole_resources(api_version, listed.unwrap_or_default()));
        }
        Ok(self.by_version.get(api_version).map_or(&[], Vec::as_slice))
    }
}

/// Folds subresources, such as `pods/log`, into their resources.
fn whole_resources(api_version: &str, listed: Vec<Resource>) -> Vec<Resource> {
    let (parts, mut wholes): (Vec<_>, Vec<_>) = listed.into_iter().partition(|resource| resource.plural.contains('/'));
    for whole in &mut wholes {
        whole.api_version = api_version.into();
        whole.can_scale = parts.iter().any(|part| part.plural.strip_suffix("/scale") == Some(&whole.plural));
    }
    wholes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn deployments() -> Resource {
        let listed = json!([
            {"name": "deployments", "kind": "Deployment", "namespaced": true, "shortNames": ["deploy"]},
            {"name": "deployments/scale", "kind": "Scale", "namespaced": true},
        ]);
        let [resource] = whole_resources("apps/v1", serde_json::from_value(listed).unwrap()).try_into().unwrap();
        resource
    }

    #[test]
    fn a_resource_answers_to_each_of_its_names() {
        for word in ["deployments", "Deployment", "deploy", "deployment.apps"] {
            assert!(deployments().answers_to(word), "{word}");
        }
        assert!(!deployments().answers_to("deployments.other") && deployments().can_scale);
    }

    #[test]
    fn a_name_cannot_reach_another_path_or_add_a_query() {
        assert_eq!(deployments().object("a/b", "c?d"), "/apis/apps/v1/namespaces/a%2Fb/deployments/c%3Fd");
        assert_eq!(with_query("/x", &[("a", "b&c=d"), ("unset", "")]), "/x?a=b%26c%3Dd");
    }
}
