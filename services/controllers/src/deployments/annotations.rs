//! The annotations that a Deployment keeps on its ReplicaSets.
//!
//! `kubectl rollout undo` replaces a Deployment's annotations with those of an old set. So Muster's own are kept current
//! on every set, and those derived for a set must do no harm on a Deployment.

use std::collections::BTreeMap;

use muster_objects::Labels;
use muster_objects::well_known::COVER_ANNOTATION;
use muster_objects::workload::{
    CONFIG_SEEN_ANNOTATION, REBALANCE_ANNOTATION, REVISION_ANNOTATION, ROLL_ON_CONFIG_ANNOTATION,
};

use super::view::{Deployment, Spec};

/// The Deployment's `replicas` when the set was last sized.
pub const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
const MAX_EARLIER_REVISIONS: usize = 100;
/// Beside an opt-out of cover that the controller put on a set: where it came from.
const COVER_SOURCE: &str = "muster.io/cover-source";
const FROM_STRATEGY: &str = "strategy";
/// The rebalance annotation of a set that must not move pods yet. On a Deployment it says the same as "true".
const AFTER_ROLLOUT: &str = "after-rollout";
const NOT_COPIED: [&str; 9] = [
    REVISION_ANNOTATION,
    REVISION_HISTORY,
    DESIRED_REPLICAS,
    MAX_REPLICAS,
    CONFIG_SEEN_ANNOTATION,
    COVER_ANNOTATION,
    COVER_SOURCE,
    REBALANCE_ANNOTATION,
    ROLL_ON_CONFIG_ANNOTATION,
];

/// Changes to an object's annotations, in which `None` removes one.
pub struct Edits<'a> {
    stored: &'a Labels,
    pub changes: BTreeMap<String, Option<String>>,
}

fn says(annotations: &Labels, name: &str, word: &str) -> bool {
    annotations.get(name).is_some_and(|value| value.eq_ignore_ascii_case(word))
}

pub fn may_move_pods(set: &Labels) -> bool {
    says(set, REBALANCE_ANNOTATION, "true")
}

impl<'a> Edits<'a> {
    pub fn of(stored: &'a Labels) -> Self {
        Self { stored, changes: BTreeMap::new() }
    }

    pub fn set(&mut self, name: &str, value: Option<&str>) {
        if self.stored.get(name) != value {
            self.changes.insert(name.into(), value.map(Into::into));
        }
    }

    /// On a Deployment: takes off what an undo has brought over from a set.
    pub fn shed_derived(&mut self) {
        if says(self.stored, COVER_SOURCE, FROM_STRATEGY) {
            self.set(COVER_ANNOTATION, None);
        }
        self.set(COVER_SOURCE, None);
    }

    /// On every set. `is_at_rest` says that it has all the replicas, and no rollout or scaling is under way.
    pub fn steer(&mut self, deployment: &Deployment, is_at_rest: bool) {
        let own = &deployment.metadata.annotations;
        let opted_out = says(own, COVER_ANNOTATION, "false") && !says(own, COVER_SOURCE, FROM_STRATEGY);
        let source = opted_out.then_some("deployment").or(deployment.spec.forbids_surge().then_some(FROM_STRATEGY));
        let is_by_hand = says(self.stored, COVER_ANNOTATION, "false") && self.stored.get(COVER_SOURCE).is_none();
        if !is_by_hand {
            self.set(COVER_ANNOTATION, source.and(Some("false")));
            self.set(COVER_SOURCE, source);
        }
        let rebalances = may_move_pods(own) || says(own, REBALANCE_ANNOTATION, AFTER_ROLLOUT);
        self.set(REBALANCE_ANNOTATION, rebalances.then_some(if is_at_rest { "true" } else { AFTER_ROLLOUT }));
        self.set(ROLL_ON_CONFIG_ANNOTATION, own.get(ROLL_ON_CONFIG_ANNOTATION));
    }

    /// On the set that has the Deployment's template.
    pub fn make_current(&mut self, deployment: &Deployment, revision: u64) {
        let copied = deployment.metadata.annotations.iter().filter(|(name, _)| !NOT_COPIED.contains(name));
        copied.for_each(|(name, value)| self.set(name, Some(value)));
        let revision = revision.to_string();
        if let Some(former) = self.stored.get(REVISION_ANNOTATION).filter(|former| *former != revision) {
            let earlier = self.stored.get(REVISION_HISTORY).into_iter().flat_map(|history| history.split(','));
            let mut history: Vec<_> = earlier.chain([former]).collect();
            history.drain(..history.len().saturating_sub(MAX_EARLIER_REVISIONS));
            self.set(REVISION_HISTORY, Some(&history.join(",")));
        }
        self.set(REVISION_ANNOTATION, Some(&revision));
    }

    pub fn sized_for(&mut self, spec: &Spec) {
        self.set(DESIRED_REPLICAS, Some(&spec.replicas.to_string()));
        self.set(MAX_REPLICAS, Some(&spec.most_pods().to_string()));
    }
}
