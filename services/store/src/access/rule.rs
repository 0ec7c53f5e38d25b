//! One rule of a role: what it allows, and whether some rules allow all that it does.

use serde::{Deserialize, Serialize};

use super::{ANY, Access, OWNERS};

/// Events are one resource under two groups.
const EVENT_GROUPS: [&str; 2] = ["", "events.k8s.io"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyRule {
    pub verbs: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub api_groups: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resource_names: Vec<String>,
    #[serde(rename = "nonResourceURLs", skip_serializing_if = "Vec::is_empty")]
    pub urls: Vec<String>,
}

/// The smallest thing that a rule grants. A `*` in it is matched only by a `*`.
#[derive(Clone, Copy, Debug)]
pub enum Right<'a> {
    Resource { verb: &'a str, group: &'a str, plural: &'a str, subresource: &'a str, name: Option<&'a str> },
    Url { verb: &'a str, path: &'a str },
}

impl std::fmt::Display for Right<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Url { verb, path } => write!(out, "{verb:?} on {path:?}"),
            Self::Resource { verb, group, plural, subresource, name } => {
                let resource = if subresource.is_empty() { plural.into() } else { format!("{plural}/{subresource}") };
                write!(out, "{verb:?} on {resource:?} in API group {group:?}")?;
                name.map_or(Ok(()), |name| write!(out, " named {name:?}"))
            }
        }
    }
}

fn has(list: &[String], word: &str) -> bool {
    list.iter().any(|each| each == word || each == ANY)
}

impl PolicyRule {
    /// Verbs and resources are separated by spaces.
    pub fn new(verbs: &str, group: &str, resources: &str) -> Self {
        Self { verbs: words(verbs), api_groups: vec![group.into()], resources: words(resources), ..Self::default() }
    }

    pub fn for_urls(verbs: &str, urls: &str) -> Self {
        Self { verbs: words(verbs), urls: words(urls), ..Self::default() }
    }

    pub fn allows(&self, access: &Access) -> bool {
        let (plural, group) = access.resource.split_once('.').unwrap_or((access.resource, ""));
        let subresource = if access.subresource == OWNERS { "" } else { access.subresource };
        let (verb, name) = (access.verb, Some(access.name).filter(|name| !name.is_empty()));
        let in_group = |group| self.grants(Right::Resource { verb, group, plural, subresource, name });
        if plural == "events" && EVENT_GROUPS.contains(&group) {
            EVENT_GROUPS.into_iter().any(in_group)
        } else {
            in_group(group)
        }
    }

    pub fn grants(&self, right: Right) -> bool {
        match right {
            Right::Url { verb, path } => {
                let leads_there = |url: &String| match url.strip_suffix('*') {
                    Some(prefix) => path.starts_with(prefix.trim_end_matches('*')),
                    None => url == path,
                };
                has(&self.verbs, verb) && self.urls.iter().any(leads_there)
            }
            Right::Resource { verb, group, plural, subresource, name } => {
                let is_meant = |resource: &String| match resource.split_once('/') {
                    None => resource == ANY || (resource == plural && subresource.is_empty()),
                    Some((whole, part)) => !part.is_empty() && part == subresource && [ANY, plural].contains(&whole),
                };
                has(&self.verbs, verb)
                    && has(&self.api_groups, group)
                    && self.resources.iter().any(is_meant)
                    && (self.resource_names.is_empty() || self.resource_names.iter().any(|it| Some(&**it) == name))
            }
        }
    }

    /// Their number is the product of the lists' lengths, so take no more than can be afforded.
    pub fn rights(&self) -> impl Iterator<Item = Right<'_>> {
        self.verbs.iter().flat_map(move |verb| {
            let places = self.api_groups.iter().flat_map(|group| self.resources.iter().map(move |it| (group, it)));
            let on_resources = places.flat_map(move |(group, resource)| {
                let (plural, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                let named = self.resource_names.iter().map(|name| Some(name.as_str()));
                let names = named.chain(self.resource_names.is_empty().then_some(None));
                names.map(move |name| Right::Resource { verb, group, plural, subresource, name })
            });
            on_resources.chain(self.urls.iter().map(move |path| Right::Url { verb, path }))
        })
    }

    /// A bound on the comparisons that [`Self::grants`] makes.
    pub fn size(&self) -> usize {
        [&self.verbs, &self.api_groups, &self.resources, &self.resource_names, &self.urls].map(Vec::len).iter().sum()
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}
