//! The planner: from one set, its pods and the time to what should change.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use muster_control::Cache;
use muster_objects::Key;
use muster_proto::{MAX_BATCH_WRITES, MAX_MESSAGE_BYTES};

use crate::cover::{self, Cover};
use crate::host::Host;
use crate::pace::Pace;
use crate::pod::Pod;
use crate::ranking::by_deletion_order;
use crate::rebalance::{self, Rebalance};
use crate::set::{Set, Status};
use crate::slot::{Clock, Slot, slots};

/// Enough finished pods to see what goes wrong with them.
pub const FINISHED_KEPT: usize = 5;

pub type Member<'a> = (&'a Key, &'a Pod);

#[derive(Debug, Default, PartialEq)]
pub struct Decision<'a> {
    pub adopt: Vec<Member<'a>>,
    pub release: Vec<Member<'a>>,
    pub create: usize,
    pub delete: Vec<Member<'a>>,
    pub cover: Cover<'a>,
    pub rebalance: Rebalance<'a>,
    /// Set if the stored one is out of date.
    pub status: Option<Status>,
    /// Whether it has as many slots as it wants.
    pub satisfied: bool,
    pub again_after: Option<Duration>,
}

impl Decision<'_> {
    pub fn wake_within(&mut self, wait: Duration) {
        self.again_after = Some(self.again_after.map_or(wait, |other| other.min(wait)));
    }
}

/// What a set's plans carry over from one to the next.
#[derive(Debug, Default)]
pub struct Memory {
    pub pace: Pace,
    pub cover: cover::Memory,
    pub rebalance: rebalance::Memory,
}

/// `owned` are the pods that the set controls, and `strays` some adoptable ones, among them all that it selects.
pub fn decide<'a>(
    set: &Set,
    owned: impl Iterator<Item = Member<'a>>,
    strays: impl Iterator<Item = Member<'a>>,
    hosts: &Cache<Host>,
    memory: &Memory,
    eviction_timeout: Duration,
    now: Timestamp,
) -> Decision<'a> {
    let (deleting, owned): (Vec<_>, Vec<_>) = owned.partition(|(_, pod)| pod.deleting);
    let (selected, release): (Vec<_>, Vec<_>) = owned.into_iter().partition(|(_, pod)| set.selects(&pod.labels));
    let (active, finished): (Vec<_>, Vec<_>) = selected.into_iter().partition(|(_, pod)| pod.is_active());
    let clock = Clock { now, min_ready: Duration::from_secs(set.spec.min_ready_seconds.try_into().unwrap_or(0)) };
    let mut slots = slots(active);
    let (mut status, next_available) = observe(set, &slots, clock);
    if set.counts_terminating {
        status.terminating_replicas = deleting.iter().filter(|(_, pod)| !pod.phase.is_finished()).count();
    }
    let satisfied = set.metadata.is_deleting() || slots.len() == set.spec.replicas;
    let mut decision = Decision { satisfied, again_after: next_available, ..Decision::default() };
    if !satisfied {
        // The stored failure stands after an election, until the count is met or another refusal replaces it.
        status.conditions.extend(memory.pace.refusal.as_ref().or(set.status.failure()).cloned());
    }
    decision.status = Some(status).filter(|status| !status.says_the_same(&set.status));
    if set.metadata.is_deleting() {
        return decision;
    }

    decision.adopt = strays.filter(|(_, pod)| set.selects(&pod.labels)).collect();
    decision.release = release;
    // A change of owner may be refused. Until it is seen, the pod counts against creating and not towards deleting.
    let changing_hands = decision.adopt.iter().chain(&decision.release).filter(|(_, pod)| pod.is_active());
    let unsettled: HashSet<_> = changing_hands.map(|(_, pod)| pod.slot()).collect();
    let missing = set.spec.replicas.saturating_sub(slots.len() + unsettled.len());
    decision.rebalance = rebalance::decide(set, &slots, hosts, &memory.rebalance, eviction_timeout, clock);
    decision.rebalance.again_after.into_iter().for_each(|wait| decision.wake_within(wait));
    if let Some(surplus @ 1..) = slots.len().checked_sub(set.spec.replicas + usize::from(decision.rebalance.has_extra))
    {
        sort_for_deletion(&mut slots, clock);
        if set.metadata.controller().is_some() {
            // A Deployment that scales a set down counts on the slots that are not available going first.
            slots.sort_by_key(|slot| slot.pods.iter().any(|(_, pod)| clock.is_available(pod)));
        }
        // A spare goes after the pod that it covers, which would otherwise get another if the deletes stopped halfway.
        decision.delete.extend(slots.drain(..surplus).flat_map(|slot| slot.pods));
    }
    decision.delete.extend(beyond_the_newest(finished));
    slots.retain(|slot| !unsettled.contains(slot.id));
    decision.cover = cover::decide(set, &slots, hosts, &memory.cover, eviction_timeout, clock);
    decision.cover.again_after.into_iter().for_each(|wait| decision.wake_within(wait));
    // Nobody else would, once it is released.
    decision.cover.promote.extend(decision.release.iter().filter(|(_, pod)| pod.marks.is_spare()));

    let room = MAX_MESSAGE_BYTES / (set.template_bytes() + 1);
    let spares = allowed(decision.cover.wanted.len().min(room), &memory.cover.pace, now, &mut decision);
    decision.cover.wanted.truncate(spares);
    decision.create = allowed(missing.min(room - spares), &memory.pace, now, &mut decision);
    for list in [&mut decision.adopt, &mut decision.release, &mut decision.delete, &mut decision.cover.promote] {
        list.truncate(MAX_BATCH_WRITES);
    }
    decision.cover.dismiss.truncate(MAX_BATCH_WRITES);
    decision
}

/// How many of the wanted pods may be created now.
fn allowed(wanted: usize, pace: &Pace, now: Timestamp, decision: &mut Decision<'_>) -> usize {
    let allowance = pace.allowance(now);
    if let (1.., Err(wait)) = (wanted, allowance) {
        decision.wake_within(wait);
    }
    wanted.min(allowance.unwrap_or(0))
}

/// Slots with only lost pods, then covered ones, then the rest. Within each group, their best pods decide.
fn sort_for_deletion(slots: &mut [Slot<'_>], clock: Clock) {
    let ranked = by_deletion_order(slots.iter().filter_map(|slot| slot.best(clock)).collect(), clock.now);
    let ranks: HashMap<_, _> = ranked.into_iter().enumerate().map(|(rank, (_, pod))| (pod.slot(), rank)).collect();
    slots.sort_by_cached_key(|slot| {
        (slot.present().next().is_some(), !slot.has_lost_pod(), ranks.get(slot.id).copied())
    });
}

fn beyond_the_newest(mut finished: Vec<Member<'_>>) -> impl Iterator<Item = Member<'_>> {
    finished.sort_by_key(|(_, pod)| Reverse(pod.version));
    finished.into_iter().skip(FINISHED_KEPT)
}

/// The counts, and how long until the next ready pod becomes available.
fn observe(set: &Set, slots: &[Slot<'_>], clock: Clock) -> (Status, Option<Duration>) {
    let count =
        |test: &dyn Fn(&Pod) -> bool| slots.iter().filter(|slot| slot.pods.iter().any(|(_, pod)| test(pod))).count();
    let status = Status {
        replicas: slots.len(),
        fully_labeled_replicas: count(&|pod| pod.labels.includes(&set.spec.template.metadata.labels)),
        ready_replicas: count(&|pod| pod.ready_since.is_some()),
        available_replicas: count(&|pod| clock.is_available(pod)),
        observed_generation: set.metadata.generation,
        ..Status::default()
    };
    let waits = slots.iter().flat_map(|slot| &slot.pods).filter_map(|(_, pod)| clock.until_available(pod));
    (status, waits.filter(|wait| !wait.is_zero()).min())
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
        decide(set, members(owned), members(strays), &Cache::default(), &Memory::default(), Duration::ZERO, at(100))
    }

    #[test]
    fn status_counts_only_the_pods_already_seen() {
        let (key, pods) =
            (Key::new("n", "p"), ["a", "b", "c", "d"].map(|uid| Pod { uid: uid.into(), ..Pod::default() }));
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
        let pods = [90, 93, 99].map(|second| Pod {
            uid: second.to_string().into(),
            ready_since: Some(at(second)),
            ..Pod::default()
        });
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
        set.spec.selector = Labels::from_iter([("app", "web")]).into();
        let pods = [Pod { labels: set.spec.selector.match_labels.clone(), ..Pod::default() }, Pod::default()];
        let status = Some(Status { replicas: 1, fully_labeled_replicas: 1, ..Status::default() });
        assert_eq!(decided(&set, &key, &pods, &pods), Decision { status, satisfied: true, ..Decision::default() });
    }
}
