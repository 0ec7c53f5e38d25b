//! The map of labels that every cached object has.

use std::cell::RefCell;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

/// How many recent maps are remembered, and the most text in one of them.
const SHARED_MAPS: usize = 256;
const MAX_SHARED_BYTES: usize = 1024;

type Pair = (Box<str>, Box<str>);

/// A small string map. It is a sorted slice, since the smallest `BTreeMap` takes over 500 bytes and every cached
/// object has labels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Arc<[Pair]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.binary_search_by(|(each, _)| (**each).cmp(key)).ok().map(|index| &*self.0[index].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether every pair of `wanted` is here: the rule of `nodeSelector` and of a ReplicationController's selector.
    pub fn includes(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.get(key) == Some(value))
    }
}

impl<K: Into<Box<str>>, V: Into<Box<str>>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut pairs: Vec<Pair> = pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        pairs.sort();
        pairs.dedup_by(|one, other| one.0 == other.0);
        Self(shared(pairs))
    }
}

/// The pods of one workload have equal labels, and come in runs. They can all point to one copy.
fn shared(pairs: Vec<Pair>) -> Arc<[Pair]> {
    thread_local! {
        static RECENT: RefCell<Vec<Arc<[Pair]>>> = RefCell::new(vec![Arc::default(); SHARED_MAPS]);
    }
    if pairs.is_empty() {
        return Arc::default();
    }
    if pairs.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_SHARED_BYTES {
        return pairs.into();
    }
    let mut hasher = DefaultHasher::new();
    pairs.hash(&mut hasher);
    RECENT.with_borrow_mut(|recent| {
        let slot = &mut recent[hasher.finish() as usize % SHARED_MAPS];
        if **slot != *pairs {
            *slot = pairs.into();
        }
        slot.clone()
    })
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pairs;

        impl<'de> Visitor<'de> for Pairs {
            type Value = Labels;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a map of strings")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Labels, A::Error> {
                std::iter::from_fn(|| map.next_entry::<Box<str>, Box<str>>().transpose()).collect()
            }
        }

        deserializer.deserialize_map(Pairs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_maps_share_their_text_and_others_keep_their_own() {
        let of = |number: usize| Labels::from_iter([("b", number.to_string()), ("a", "x".into())]);
        assert!(Arc::ptr_eq(&of(1).0, &of(1).0));
        let many = Vec::from_iter((0..4 * SHARED_MAPS).map(of));
        assert!(many.iter().enumerate().all(|(number, labels)| labels.get("b") == Some(&number.to_string())));
    }

    #[test]
    fn labels_include_only_their_own_pairs() {
        let labels = Labels::from_iter([("app", "web"), ("tier", "front")]);
        assert!(labels.includes(&Labels::from_iter([("app", "web")])));
        assert!(!labels.includes(&Labels::from_iter([("app", "web"), ("tier", "back")])));
    }
}
