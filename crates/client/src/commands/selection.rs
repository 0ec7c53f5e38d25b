//! Which objects a command line means: `pods`, `pods,nodes`, `rc web db` or `rc/web pod/db`.

use std::time::Duration;

use anyhow::{bail, ensure};
use http::Method;
use muster_objects::ApiError;
use serde_json::Value;

use crate::Api;
use crate::api::JSON;
use crate::discovery::{Discovery, Resource, with_query};
use crate::output::{items, text};

/// Keeps each reply, and the server's work for it, small.
const PAGE_SIZE: &str = "500";

pub struct Selection {
    pub resource: Resource,
    /// Empty for all objects.
    pub names: Vec<String>,
}

pub async fn resolve(api: &Api, words: &[String]) -> anyhow::Result<Vec<Selection>> {
    let (mut discovery, mut selections) = (Discovery::new(api), Vec::<Selection>::new());
    for (word, names) in parse(words)? {
        for resource in discovery.by_word(word).await? {
            let names = names.iter().map(|name| name.to_string());
            match selections.iter_mut().find(|each| each.resource.collection(None) == resource.collection(None)) {
                Some(earlier) => earlier.names.extend(names),
                None => selections.push(Selection { resource, names: names.collect() }),
            }
        }
    }
    Ok(selections)
}

/// Each word for a type, with the names that it applies to.
fn parse(words: &[String]) -> anyhow::Result<Vec<(&str, Vec<&str>)>> {
    let pairs: Vec<_> = words.iter().filter_map(|word| word.split_once('/')).collect();
    let parsed: Vec<(_, Vec<_>)> = match words {
        [] => bail!("name a resource type, such as pods or rc"),
        [types, names @ ..] if pairs.is_empty() => {
            types.split(',').map(|word| (word, names.iter().map(String::as_str).collect())).collect()
        }
        _ if pairs.len() == words.len() => pairs.into_iter().map(|(word, name)| (word, vec![name])).collect(),
        _ => bail!("write either TYPE NAME... or TYPE/NAME..., but not both"),
    };
    for name in parsed.iter().flat_map(|(_, names)| names) {
        // The path of an object without a name would be that of the whole collection.
        ensure!(!["", ".", ".."].contains(name) && !name.contains('/'), "{name:?} is not the name of an object");
    }
    Ok(parsed)
}

/// The objects of one resource that pass selectors.
#[derive(Clone, Copy)]
pub struct Listing<'a> {
    pub api: &'a Api,
    pub resource: &'a Resource,
    /// `None` stands for all namespaces.
    pub namespace: Option<&'a str>,
    pub labels: &'a str,
    pub fields: &'a str,
}

impl Listing<'_> {
    /// The pages of the list, or of its table. There is at least one.
    pub async fn pages(&self, accept: &str) -> Result<Vec<Value>, ApiError> {
        let mut pages = Vec::new();
        self.each_page(accept, |page| pages.push(page)).await.map(|()| pages)
    }

    /// Shows `visit` every object, and holds only a page of them at a time.
    pub async fn each(&self, mut visit: impl FnMut(&Value)) -> Result<(), ApiError> {
        self.each_page(JSON, |page| items(&page["items"]).iter().for_each(&mut visit)).await
    }

    async fn each_page(&self, accept: &str, mut take: impl FnMut(Value)) -> Result<(), ApiError> {
        let mut next = String::new();
        loop {
            let path = self.path(&[("limit", PAGE_SIZE), ("continue", &next)]);
            let page = self.api.exchange(Method::GET, &path, accept, None).await?.body;
            next = text(&page["metadata"]["continue"]).into();
            take(page);
            if next.is_empty() {
                return Ok(());
            }
        }
    }

    /// The path of a watch from a version, which the server ends after `lifetime`.
    pub fn watch_path(&self, version: &str, lifetime: Duration) -> String {
        let seconds = lifetime.as_secs().to_string();
        self.path(&[("watch", "true"), ("resourceVersion", version), ("timeoutSeconds", &seconds)])
    }

    fn path(&self, more: &[(&str, &str)]) -> String {
        let selectors = [("labelSelector", self.labels), ("fieldSelector", self.fields)];
        with_query(&self.resource.collection(self.namespace), &[&selectors, more].concat())
    }
}

/// The field selector for one name.
pub fn named(name: &str) -> String {
    format!("metadata.name={}", name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\="))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> anyhow::Result<String> {
        parse(&line.split(' ').map(String::from).collect::<Vec<_>>()).map(|parsed| format!("{parsed:?}"))
    }

    #[test]
    fn types_and_names_are_written_as_for_kubectl() {
        assert_eq!(parsed("pods,nodes").unwrap(), r#"[("pods", []), ("nodes", [])]"#);
        assert_eq!(parsed("rc web db").unwrap(), r#"[("rc", ["web", "db"])]"#);
        assert_eq!(parsed("rc/web pod/db").unwrap(), r#"[("rc", ["web"]), ("pod", ["db"])]"#);
    }

    #[test]
    fn a_missing_name_never_means_everything() {
        for line in ["pods ", "pods/", "pods ..", "pods/a/status", "pods rc/web"] {
            assert!(parsed(line).is_err(), "{line:?}");
        }
    }
}
