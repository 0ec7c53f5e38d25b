//! The planner: from one set, its pods and the time to what should change.

use std::cmp::Reverse;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use muster_objects::Key;
use muster_proto::{MAX_BATCH_WRITES, MAX_MESSAGE_BYTES};

use crate::pace::Pace;
use crate::pod::Pod;
use crate::ranking::by_deletion_order;
use crate::set::{Set, Status};

/// Enough finished pods to see what goes wrong with them.
pub const FINISHED_KEPT: usize = 5;

pub type Member<'a> = (&'a Key, &'a Pod);

#[derive(Debug, Default, PartialEq)]
pub struct Decision<'a> {
    pub adopt: Vec<Member<'a>>,
    pub release: Vec<Member<'a>>,
    pub create: usize,
    pub delete: Vec<Member<'a>>,
    /// Set if the stored one is out of date.
    pub status: Option<Status>,
    /// Whether it has as many pods as it wants.
    pub satisfied: bool,
    pub again_after: Option<Duration>,
}

/// `owned` are the pods that the set controls, and `strays` some adoptable ones, among them all that it selects.
pub fn decide<'a>(
    set: &Set,
    owned: impl Iterator<Item = Member<'a>>,
    strays: impl Iterator<Item = Member<'a>>,
    pace: &Pace,
    now: Timestamp,
) -> Decision<'a> {
    let (selected, release): (Vec<_>, Vec<_>) =
        owned.filter(|(_, pod)| !pod.deleting).partition(|(_, pod)| set.selects(&pod.labels));
    let (active, finished): (Vec<_>, Vec<_>) = selected.into_iter().partition(|(_, pod)| pod.is_active());
    let (mut status, next_available) = observe(set, &active, now);
    let satisfied = set.metadata.is_deleting() || active.len() == set.spec.replicas;
    let mut decision = Decision { satisfied, again_after: next_available, ..Decision::default() };
    if !satisfied {
        // The stored failure stands after an election, until the count is met or another refusal replaces it.
        status.conditions.extend(pace.refusal.as_ref().or(set.status.failure()).cloned());
    }
    decision.status = Some(status).filter(|status| !status.says_the_same(&set.status));
    if set.metadata.is_deleting() {
        return decision;
    }

    decision.adopt = strays.filter(|(_, pod)| set.selects(&pod.labels)).collect();
    decision.release = release;
    // A change of owner may be refused. Until it is seen, the pod counts against creating and not towards deleting.
    let changing_hands = decision.adopt.iter().chain(&decision.release).filter(|(_, pod)| pod.is_active()).count();
    let missing = set.spec.replicas.saturating_sub(active.len() + changing_hands);
    if missing > 0 {
        match pace.allowance(now) {
            Ok(burst) => decision.create = missing.min(burst).min(MAX_MESSAGE_BYTES / (set.template_bytes() + 1)),
            Err(wait) => decision.again_after = Some(next_available.map_or(wait, |other| other.min(wait))),
        }
    }
    if let Some(surplus @ 1..) = active.len().checked_sub(set.spec.replicas) {
        decision.delete.extend(by_deletion_order(active, now).into_iter().take(surplus));
    }
    decision.delete.extend(beyond_the_newest(finished));
    for list in [&mut decision.adopt, &mut decision.release, &mut decision.delete] {
        list.truncate(MAX_BATCH_WRITES);
    }
    decision
}

fn beyond_the_newest(mut finished: Vec<Member<'_>>) -> impl Iterator<Item = Member<'_>> {
    finished.sort_by_key(|(_, pod)| Reverse(pod.version));
    finished.into_iter().skip(FINISHED_KEPT)
}

/// The counts, and how long until the next ready pod becomes available.
fn observe(set: &Set, active: &[Member<'_>], now: Timestamp) -> (Status, Option<Duration>) {
    let mut status =
        Status { replicas: active.len(), observed_generation: set.metadata.generation, ..Status::default() };
    let (min_ready, mut next) = (SignedDuration::from_secs(set.spec.min_ready_seconds), None::<Duration>);
    for (_, pod) in active {
        status.fully_labeled_replicas += usize::from(pod.labels.includes(&set.spec.template.metadata.labels));
        let Some(since) = pod.ready_since else { continue };
        status.ready_replicas += 1;
        let left = min_ready.saturating_sub(now.duration_since(since));
        // Without a minimum, a kubelet's clock that runs ahead must not matter.
        if min_ready.is_positive() && left.is_positive() {
            next = Some(next.unwrap_or(Duration::MAX).min(left.unsigned_abs()));
        } else {
            status.available_replicas += 1;
        }
    }
    (status, next)
}

#[cfg(test)]
mod tests {
    use muster_objects::Labels;
    use muster_objects::pod::Phase;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn wanting(replicas: usize) -> Set {
        let mut set = Set::default();
        set.spec.replicas = replicas;
        set
    }

    fn decided<'a>(set: &Set, key: &'a Key, owned: &'a [Pod], strays: &'a [Pod]) -> Decision<'a> {
        let members = |pods: &'a [Pod]| pods.iter().map(move |pod| (key, pod));
        decide(set, members(owned), members(strays), &Pace::default(), at(100))
    }

    #[test]
    fn status_counts_only_the_pods_already_seen() {
        let (key, pods) = (Key::new("n", "p"), vec![Pod::default(); 4]);
        let decision = decided(&wanting(5), &key, &pods, &[]);
        assert_eq!((decision.create, decision.status.unwrap().replicas), (1, 4));
    }

    #[test]
    fn a_huge_count_is_created_a_batch_at_a_time() {
        assert_eq!(decided(&wanting(2_000_000_000), &Key::new("n", "p"), &[], &[]).create, MAX_BATCH_WRITES);
    }

    #[test]
    fn a_pod_is_available_once_it_has_been_ready_for_long_enough() {
        let (key, mut set) = (Key::new("n", "p"), wanting(3));
        set.spec.min_ready_seconds = 10;
        let pods = [90, 93, 99].map(|second| Pod { ready_since: Some(at(second)), ..Pod::default() });
        let decision = decided(&set, &key, &pods, &[]);
        let status = decision.status.unwrap();
        assert_eq!((status.ready_replicas, status.available_replicas), (3, 1));
        assert_eq!(decision.again_after, Some(Duration::from_secs(3)));
    }

    #[test]
    fn only_the_latest_finished_pods_are_kept() {
        let key = Key::new("n", "p");
        let pods: Vec<_> = (0..7).map(|version| Pod { version, phase: Phase::Failed, ..Pod::default() }).collect();
        let decision = decided(&wanting(1), &key, &pods, &[]);
        assert_eq!(decision.delete.iter().map(|(_, pod)| pod.version).collect::<Vec<_>>(), [1, 0]);
        assert_eq!(decision.create, 1);
    }

    #[test]
    fn a_set_that_is_being_deleted_only_reports() {
        let (key, mut set) = (Key::new("n", "p"), wanting(5));
        set.metadata.deletion_timestamp = Some(at(1));
        set.spec.selector = Labels::from_iter([("app", "web")]);
        let pods = [Pod { labels: set.spec.selector.clone(), ..Pod::default() }, Pod::default()];
        let status = Some(Status { replicas: 1, fully_labeled_replicas: 1, ..Status::default() });
        assert_eq!(decided(&set, &key, &pods, &pods), Decision { status, satisfied: true, ..Decision::default() });
    }
}
