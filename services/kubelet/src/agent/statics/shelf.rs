//! The last good content of each manifest, so that a typo or a server that is down stops no pod. It does no I/O.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use anyhow::Result;
use muster_objects::Key;
use serde_json::Value;

use super::Reading;
use super::manifest::{Channel, StaticPod};

/// Each manifest's channel and name, with its pods as they were given.
pub type SavedShelf = Vec<(Channel, String, Vec<Value>)>;

#[derive(Default)]
pub struct Shelf {
    manifests: BTreeMap<(Channel, String), Vec<Arc<StaticPod>>>,
    faults: BTreeMap<Channel, Vec<String>>,
}

impl Shelf {
    pub fn restore(saved: SavedShelf, node: &str) -> Self {
        let restore = |(channel, name, pods): (Channel, String, Vec<Value>)| {
            let pods = pods.into_iter().filter_map(|given| StaticPod::new(given, channel, node).ok());
            ((channel, name), pods.map(Arc::new).collect())
        };
        Self { manifests: saved.into_iter().map(restore).collect(), faults: BTreeMap::new() }
    }

    pub fn saved(&self) -> SavedShelf {
        let given = |pods: &[Arc<StaticPod>]| pods.iter().map(|pod| pod.given.clone()).collect();
        self.manifests.iter().map(|((channel, name), pods)| (*channel, name.clone(), given(pods))).collect()
    }

    /// Takes all that a channel has now, and gives the faults that are new.
    pub fn take(&mut self, channel: Channel, readings: Result<Vec<Reading<Vec<StaticPod>>>>) -> Vec<String> {
        let mut faults = Vec::new();
        if let Ok(readings) = readings.inspect_err(|error| faults.push(format!("{error:#}"))) {
            self.manifests.retain(|(own, name), _| *own != channel || readings.iter().any(|(read, _)| read == name));
            for (name, result) in readings {
                match result {
                    Ok(pods) => drop(self.manifests.insert((channel, name), pods.into_iter().map(Arc::new).collect())),
                    Err(error) => faults.push(format!("{error:#}")),
                }
            }
        }
        self.choose(|own, fault| faults.extend((own == channel).then_some(fault)));
        let known = self.faults.insert(channel, faults.clone()).unwrap_or_default();
        faults.retain(|fault| !known.contains(fault));
        faults
    }

    pub fn pods(&self) -> BTreeMap<Key, Arc<StaticPod>> {
        self.choose(|_, _| ())
    }

    /// Of namesakes the first wins, so `web.yaml` comes before an editor's `web.yaml~`.
    fn choose(&self, mut complain: impl FnMut(Channel, String)) -> BTreeMap<Key, Arc<StaticPod>> {
        let mut chosen = BTreeMap::new();
        for ((channel, name), pods) in &self.manifests {
            for pod in pods {
                match chosen.entry(pod.key.clone()) {
                    Entry::Vacant(free) => drop(free.insert(pod.clone())),
                    Entry::Occupied(_) => complain(*channel, format!("{name}: the pod {} is defined already", pod.key)),
                }
            }
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::super::manifest::tests::web;
    use super::*;

    #[test]
    fn a_pod_outlasts_faults_and_restarts_and_goes_only_with_its_manifest() {
        let (mut shelf, uid) = (Shelf::default(), web("app:1").uid);
        let is_there = |shelf: &Shelf| shelf.pods().values().map(|pod| &pod.uid).eq([&uid]);
        let twice = vec![("a~".into(), Ok(vec![web("app:2")])), ("a".into(), Ok(vec![web("app:1")]))];
        assert!(shelf.take(Channel::File, Ok(twice))[0].starts_with("a~: ") && is_there(&shelf));
        let broken = || Ok(vec![("a".into(), Err(anyhow!("typo")))]);
        assert_eq!(
            (shelf.take(Channel::File, broken()), shelf.take(Channel::File, broken())),
            (vec!["typo".into()], vec![])
        );
        shelf.take(Channel::File, Err(anyhow!("cannot list")));
        shelf.take(Channel::Http, Ok(Vec::new()));
        assert!(is_there(&Shelf::restore(shelf.saved(), "n")));
        shelf.take(Channel::File, Ok(Vec::new()));
        assert!(shelf.pods().is_empty());
    }
}
