//! A local copy of a collection, as slim views.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use muster_objects::Key;
use muster_proto::v1::Collection;
use serde::de::DeserializeOwned;

use crate::{Feed, Store, Update};

/// One object before and after. After a new list, objects that did not change are reported too.
#[derive(Debug, PartialEq)]
pub struct Change<V> {
    pub key: Key,
    pub old: Option<Arc<V>>,
    pub new: Option<Arc<V>>,
}

/// The copy itself. It does no I/O, so tests can drive a controller through it.
pub struct Cache<V> {
    objects: BTreeMap<Key, Arc<V>>,
    version: Option<u64>,
}

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), version: None }
    }
}

impl<V> Cache<V> {
    pub fn get(&self, key: &Key) -> Option<&Arc<V>> {
        self.objects.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Arc<V>)> {
        self.objects.iter()
    }

    pub fn in_namespace<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = (&'a Key, &'a Arc<V>)> {
        self.objects.range(Key::new(namespace, "")..).take_while(move |(key, _)| &*key.namespace == namespace)
    }

    /// It has seen every change up to this version. `None` until the first list is complete.
    pub fn version(&self) -> Option<u64> {
        self.version
    }

    pub fn apply(&mut self, update: Update<V>) -> Vec<Change<V>> {
        let (changes, version) = match update {
            Update::Interrupted(_) => return Vec::new(),
            Update::Changed { changes, version } => (changes, version),
            Update::Listed { objects, version } => {
                let gone = self.objects.keys().filter(|key| !objects.contains_key(key));
                let mut changes: Vec<_> = gone.map(|key| (key.clone(), None)).collect();
                changes.extend(objects.into_iter().map(|(key, view)| (key, Some(view))));
                (changes, version)
            }
        };
        self.version = Some(version);
        changes.into_iter().map(|(key, view)| self.set(key, view.map(Arc::new))).collect()
    }

    fn set(&mut self, key: Key, new: Option<Arc<V>>) -> Change<V> {
        // Handing out the stored key lets indexes share its text.
        let key = self.objects.get_key_value(&key).map_or(key, |(stored, _)| stored.clone());
        let old = match &new {
            Some(view) => self.objects.insert(key.clone(), view.clone()),
            None => self.objects.remove(&key),
        };
        Change { key, old, new }
    }
}

/// A [`Cache`] and the [`Feed`] that keeps it current. It changes only inside [`Mirror::changed`].
pub struct Mirror<V> {
    feed: Feed<V>,
    cache: Cache<V>,
}

impl<V: DeserializeOwned + Send + 'static> Mirror<V> {
    pub fn new(store: &Store, collection: Collection) -> Self {
        Self {
            feed: Feed::new(store, collection, |object| serde_json::from_slice(&object.json)),
            cache: Cache::default(),
        }
    }

    /// Waits for news and takes it in. The result may be empty. It is safe to cancel.
    pub async fn changed(&mut self) -> Vec<Change<V>> {
        let update = self.feed.next().await;
        self.cache.apply(update)
    }
}

impl<V> Deref for Mirror<V> {
    type Target = Cache<V>;

    fn deref(&self) -> &Cache<V> {
        &self.cache
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(objects: &[(&str, &str, u8)], version: u64) -> Update<u8> {
        let objects = objects.iter().map(|(namespace, name, view)| (Key::new(namespace, name), *view)).collect();
        Update::Listed { objects, version }
    }

    #[test]
    fn a_new_list_reports_what_vanished_meanwhile() {
        let mut cache = Cache::default();
        cache.apply(listed(&[("n", "gone", 1), ("n", "kept", 2)], 5));
        let changes = cache.apply(listed(&[("n", "kept", 3)], 9));
        let seen: Vec<_> =
            changes.iter().map(|each| (&*each.key.name, each.old.as_deref(), each.new.as_deref())).collect();
        assert_eq!(seen, [("gone", Some(&1), None), ("kept", Some(&2), Some(&3))]);
        assert_eq!(cache.version(), Some(9));
    }

    #[test]
    fn a_namespace_excludes_those_that_it_prefixes() {
        let mut cache = Cache::default();
        cache.apply(listed(&[("a", "x", 1), ("ab", "x", 2), ("ab", "y", 3), ("abc", "x", 4)], 1));
        assert_eq!(cache.in_namespace("ab").map(|(_, view)| **view).collect::<Vec<_>>(), [2, 3]);
    }
}
