//! Which Services select which pods, kept so that a pod's change costs one look-up for each of its labels.

use std::hash::{BuildHasher, RandomState};

use muster_control::Index;
use muster_objects::{Key, Labels};

/// Beyond this many Services under a label, another label is no longer sought for being less crowded.
const CROWD: usize = 64;

#[derive(Default)]
pub struct Selection {
    /// Each Service under one label of its selector, hashed with its namespace. A pod that it selects has that label.
    by_label: Index<u64>,
    hasher: RandomState,
    members: Index<Key>,
    is_in_use: bool,
}

impl Selection {
    /// Whether any Service has had a selector.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    pub fn pods_of<'a>(&'a self, service: &Key) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.members.get(service)
    }

    /// The Services that may select a pod with these labels, each once.
    pub fn candidates<'a>(&'a self, pod: &'a Key, labels: &'a Labels) -> impl Iterator<Item = &'a Key> {
        labels.iter().flat_map(|label| self.by_label.get(&self.term(pod, label)))
    }

    pub fn add_service(&mut self, service: &Key, selector: &Labels) {
        // Services often share a label, such as their release's, and differ in another.
        let terms = selector.iter().map(|label| self.term(service, label));
        if let Some(rarest) = terms.min_by_key(|term| self.by_label.get(term).take(CROWD).count()) {
            self.by_label.insert(rarest, service.clone());
        }
        self.is_in_use = true;
    }

    pub fn remove_service(&mut self, service: &Key, selector: &Labels) {
        for label in selector.iter() {
            self.by_label.remove(&self.term(service, label), service);
        }
        for pod in self.pods_of(service).cloned().collect::<Vec<_>>() {
            self.leave(service, &pod);
        }
    }

    pub fn join(&mut self, service: &Key, pod: &Key) {
        self.members.insert(service.clone(), pod.clone());
    }

    pub fn leave(&mut self, service: &Key, pod: &Key) {
        self.members.remove(service, pod);
    }

    fn term(&self, object: &Key, label: (&str, &str)) -> u64 {
        self.hasher.hash_one((&object.namespace, label))
    }
}
