//! One Deployment with the ReplicaSets that it controls.

use muster_objects::Key;

use super::annotations::{DESIRED_REPLICAS, may_move_pods};
use super::sizes::{self, Sets, Size};
use super::view::{Deployment, ReplicaSet};

const MAX_NAME_LENGTH: usize = 253;

pub type Member<'a> = (&'a Key, &'a ReplicaSet);

pub struct Family<'a> {
    pub key: &'a Key,
    pub deployment: &'a Deployment,
    /// The set with the Deployment's template.
    pub current: Option<Member<'a>>,
    /// Oldest revision first.
    pub old: Vec<Member<'a>>,
    /// Sets that are being deleted.
    pub leaving: Vec<Member<'a>>,
}

impl<'a> Family<'a> {
    pub fn new(key: &'a Key, deployment: &'a Deployment, owned: Vec<Member<'a>>) -> Self {
        let (leaving, mut old): (Vec<_>, Vec<_>) = owned.into_iter().partition(|(_, set)| set.meta().is_deleting());
        old.sort_by_key(|&(key, set)| (set.revision(), set.meta().creation_timestamp, key));
        let current = old.iter().rposition(|(_, set)| set.spec.template == deployment.spec.template.digest);
        Self { key, deployment, current: current.map(|index| old.remove(index)), old, leaving }
    }

    /// The old sets, and then the current one.
    pub fn sets(&self) -> impl Iterator<Item = Member<'a>> {
        self.old.iter().copied().chain(self.current)
    }

    pub fn hash(&self) -> String {
        self.deployment.spec.template.digest.hash(self.deployment.status.collision_count)
    }

    /// The name that the current set has, or will get.
    pub fn current_name(&self) -> String {
        if let Some((key, _)) = self.current {
            return key.name.to_string();
        }
        let (name, hash) = (&*self.key.name, self.hash());
        let start = &name[..name.floor_char_boundary(MAX_NAME_LENGTH - hash.len() - 1)];
        format!("{}-{hash}", start.trim_end_matches('.'))
    }

    pub fn current_revision(&self) -> u64 {
        let latest = self.old.iter().chain(&self.leaving).map(|(_, set)| set.revision()).max().unwrap_or(0);
        latest.saturating_add(1).max(self.current.map_or(0, |(_, set)| set.revision()))
    }

    /// Whether no set needs another size.
    pub fn is_at_rest(&self) -> bool {
        self.current.is_some_and(|(_, set)| set.spec.replicas == self.deployment.spec.replicas)
            && self.old.iter().all(|(_, set)| set.spec.replicas == 0 && set.is_settled())
    }

    /// The next size of each of [`Self::sets`], and then of the current set if that is yet to be made. There are none
    /// while a status is out of date, or a set may still add a pod of its own accord.
    pub fn next_sizes(&self) -> Option<Vec<usize>> {
        let (spec, is_at_rest) = (&self.deployment.spec, self.is_at_rest());
        let is_firm = |set: &ReplicaSet| set.is_settled() && (is_at_rest || !may_move_pods(&set.metadata.annotations));
        if !self.sets().all(|(_, set)| is_firm(set)) {
            return None;
        }
        let size = |(_, set): Member<'_>| Size {
            wanted: set.spec.replicas,
            available: set.status.available_replicas,
            terminating: set.status.terminating_replicas,
        };
        let to_be_made = (self.current.is_none() && !spec.paused).then(Size::default);
        let sizes: Vec<_> = self.sets().map(size).chain(to_be_made).collect();
        let running = |set: &ReplicaSet| set.status.replicas + set.status.terminating_replicas;
        let sized_for = self.sets().filter(|(_, set)| set.spec.replicas > 0);
        let mut sized_for = sized_for.filter_map(|(_, set)| set.annotation(DESIRED_REPLICAS)?.parse::<usize>().ok());
        let sets = Sets {
            sizes: &sizes,
            has_current: sizes.len() > self.old.len(),
            leaving: self.leaving.iter().map(|(_, set)| running(set)).sum(),
            is_rescaled: sized_for.any(|replicas| replicas != spec.replicas),
        };
        Some(sizes::next(spec, &sets))
    }

    /// The empty sets that are beyond the history limit.
    pub fn expired(&self) -> impl Iterator<Item = Member<'a>> {
        let spec = &self.deployment.spec;
        let surplus = self.old.len().saturating_sub(spec.revision_history_limit);
        // A rollout that has not succeeded keeps what it may be undone to.
        let has_succeeded =
            self.is_at_rest() && self.current.is_some_and(|(_, set)| set.status.available_replicas >= spec.replicas);
        let oldest = self.old.iter().copied().take(if has_succeeded || spec.paused { surplus } else { 0 });
        oldest.filter(|(_, set)| set.is_empty())
    }
}
