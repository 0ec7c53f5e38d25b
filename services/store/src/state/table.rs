//! The current objects of one kind.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use muster_objects::Key;

use super::Filter;
use crate::record::Record;

type Objects = BTreeMap<Key, Arc<Record>>;

#[derive(Default)]
pub struct Table {
    objects: Objects,
    /// Each kubelet lists its own pods, which would otherwise take a scan of all of them.
    by_node: HashMap<Box<str>, Objects>,
}

impl Table {
    pub fn get(&self, key: &Key) -> Option<&Arc<Record>> {
        self.objects.get(key)
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.objects.values()
    }

    pub fn on_node<'a>(&'a self, node: &str) -> impl Iterator<Item = &'a Arc<Record>> + use<'a> {
        self.by_node.get(node).into_iter().flat_map(Objects::values)
    }

    pub fn put(&mut self, record: Arc<Record>) {
        if let Some(old) = self.objects.insert(record.key.clone(), record.clone())
            && old.node() != record.node()
        {
            self.unindex(&old);
        }
        if let Some(node) = record.node() {
            self.by_node.entry(node.into()).or_default().insert(record.key.clone(), record);
        }
    }

    pub fn remove(&mut self, key: &Key) {
        if let Some(old) = self.objects.remove(key) {
            self.unindex(&old);
        }
    }

    /// The objects after a key that may pass the filter, in order, found without a scan where it allows.
    pub fn candidates<'a>(
        &'a self,
        filter: &'a Filter,
        after: Option<&Key>,
    ) -> impl Iterator<Item = &'a Arc<Record>> + use<'a> {
        let objects = match filter.node() {
            Some(node) => self.by_node.get(node),
            None => Some(&self.objects),
        };
        let in_one_namespace = !filter.namespace.is_empty() || !filter.kind.namespaced;
        let name = filter.name().filter(|_| in_one_namespace);
        let first = Key::new(&filter.namespace, name.unwrap_or_default());
        let start = match after {
            Some(after) if *after >= first => Bound::Excluded(after.clone()),
            _ => Bound::Included(first),
        };
        let onwards = objects.map(|objects| objects.range((start, Bound::Unbounded))).into_iter().flatten();
        let within = move |key: &Key| {
            !in_one_namespace || *key.namespace == *filter.namespace && name.is_none_or(|name| *key.name == *name)
        };
        onwards.take_while(move |(key, _)| within(key)).map(|(_, record)| record)
    }

    fn unindex(&mut self, record: &Record) {
        if let Some(node) = record.node()
            && let Some(objects) = self.by_node.get_mut(node)
            && objects.remove(&record.key).is_some()
            && objects.is_empty()
        {
            self.by_node.remove(node);
        }
    }
}
