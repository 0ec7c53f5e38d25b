//! Follows nodes and pods, and decides the next batch of placements and verdicts. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use muster_control::Change;
use muster_objects::Key;
use muster_proto::MAX_BATCH_WRITES;

use crate::cluster::Cluster;
use crate::node::Node;
use crate::pod::{Claim, Demand, Pending, Pod};
use crate::queue::Queue;

/// A change to a node may change why every parked pod waits, even if it helps none. Their verdicts are brought up to
/// date no more often than this, and a little less often for each pod, so that it takes at most 100 writes a second.
const REVIEW_PAUSE: Duration = Duration::from_secs(1);
const REVIEW_PAUSE_A_POD: Duration = Duration::from_millis(10);
/// Between two batches. It only has to let the watches have a turn.
const BREATHER: Duration = Duration::from_micros(1);

#[derive(Debug, PartialEq)]
pub struct Decision {
    pub key: Key,
    pub pod: Arc<Pending>,
    /// The node, or why there is none.
    pub choice: Result<Arc<str>, Arc<str>>,
}

#[derive(Default)]
pub struct Planner {
    cluster: Cluster,
    queue: Queue,
    /// Binds that the mirror has not shown yet. They take their room already.
    assumed: HashMap<Key, (Arc<Pending>, Claim)>,
    /// Nodes that may take a pod which they refused before.
    improved: HashSet<Arc<str>>,
    needs_review: bool,
    reviewed_at: Timestamp,
    /// Verdicts by demand, which hold while the cluster is at that revision.
    verdicts: (u64, HashMap<Arc<Demand>, Arc<str>>),
}

impl Planner {
    pub fn has_work(&self) -> bool {
        self.queue.has_active() || !self.improved.is_empty() || self.needs_review
    }

    pub fn node_changed(&mut self, Change { key, old, new }: Change<Node>) {
        if old != new {
            self.cluster.set_node(&key.name, new);
            self.note_improved(&key.name);
            self.needs_review |= self.queue.parked_count() > 0;
        }
    }

    pub fn pod_changed(&mut self, Change { key, old, new }: Change<Pod>) {
        if let Some(Pod::Pending(pod)) = new.as_deref()
            && let Some((assumed, _)) = self.assumed.get_mut(&key).filter(|(assumed, _)| assumed.uid == pod.uid)
        {
            *assumed = pod.clone();
            return;
        }
        let assumed = self.assumed.remove(&key);
        let before = assumed.as_ref().map(|(_, claim)| claim).or(old.as_deref().and_then(Pod::claim));
        let after = new.as_deref().and_then(Pod::claim);
        if before != after {
            before.into_iter().for_each(|claim| self.give_back(claim));
            after.into_iter().for_each(|claim| self.cluster.add(claim));
        }
        match new.as_deref() {
            Some(Pod::Pending(pod)) => self.queue.put(&key, pod.clone()),
            _ => self.queue.remove(&key),
        }
    }

    /// The decisions to write, and when to ask for more even if nothing changes.
    pub fn plan(&mut self, now: Timestamp) -> (Vec<Decision>, Option<Duration>) {
        if !self.improved.is_empty() {
            self.queue.wake_where(self.cluster.fits_any(self.improved.drain()));
        }
        let review_in = self.review(now);
        let mut decisions = Vec::new();
        for _ in 0..MAX_BATCH_WRITES {
            let Some((key, pod)) = self.queue.first() else { break };
            let choice = self.choose(&pod);
            match &choice {
                Ok(node) => {
                    let claim = pod.claim_on(node.clone());
                    self.cluster.add(&claim);
                    self.queue.remove(&key);
                    self.assumed.insert(key.clone(), (pod.clone(), claim));
                }
                Err(verdict) => {
                    self.queue.park(&key);
                    if pod.verdict.as_deref() == Some(verdict) {
                        continue;
                    }
                }
            }
            decisions.push(Decision { key, pod, choice });
        }
        self.verdicts.1.clear();
        (decisions, if self.queue.has_active() { Some(BREATHER) } else { review_in })
    }

    /// Undoes a decision that the store refused, so that the pod is tried again.
    pub fn refused(&mut self, key: &Key) {
        match self.assumed.remove(key) {
            Some((pod, claim)) => {
                self.give_back(&claim);
                self.queue.put(key, pod);
            }
            None => self.queue.wake(key),
        }
    }

    fn choose(&mut self, pod: &Pending) -> Result<Arc<str>, Arc<str>> {
        let (revision, verdicts) = &mut self.verdicts;
        if std::mem::replace(revision, self.cluster.revision()) != *revision {
            verdicts.clear();
        }
        if let Some(verdict) = verdicts.get(&pod.demand) {
            return Err(verdict.clone());
        }
        self.cluster.choose(&pod.demand, pod.family).ok_or_else(|| {
            let verdict = Arc::<str>::from(self.cluster.explain(&pod.demand));
            verdicts.insert(pod.demand.clone(), verdict.clone());
            verdict
        })
    }

    /// Wakes every parked pod if a review is due, or says when it will be.
    fn review(&mut self, now: Timestamp) -> Option<Duration> {
        if !self.needs_review {
            return None;
        }
        let pause = REVIEW_PAUSE + REVIEW_PAUSE_A_POD * u32::try_from(self.queue.parked_count()).unwrap_or(u32::MAX);
        let elapsed = now.duration_since(self.reviewed_at).unsigned_abs();
        if elapsed < pause {
            return Some(pause - elapsed);
        }
        (self.needs_review, self.reviewed_at) = (false, now);
        self.queue.wake_all();
        None
    }

    fn give_back(&mut self, claim: &Claim) {
        self.cluster.remove(claim);
        self.note_improved(&claim.node);
    }

    fn note_improved(&mut self, node: &Arc<str>) {
        if self.queue.parked_count() > 0 {
            self.improved.insert(node.clone());
        }
    }
}

#[cfg(test)]
mod tests;
