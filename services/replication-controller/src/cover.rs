//! The planner's part for lost pods: which get a spare, and when a spare goes or stays for good.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use muster_control::Cache;
use muster_objects::Key;

use crate::exemption::{self, Exemption};
use crate::host::Host;
use crate::pace::Pace;
use crate::plan::Member;
use crate::set::Set;
use crate::slot::{Clock, Slot};

/// How long, beyond `minReadySeconds`, a returned pod has to become available. Its spare serves meanwhile.
pub const RETURN_PATIENCE: Duration = Duration::from_secs(120);

/// What is remembered of a set's lost pods. Forgetting it only stretches a wait or repeats an event.
#[derive(Debug, Default)]
pub struct Memory {
    /// Apart from the set's own, since a full quota refuses other pods and admits spares.
    pub pace: Pace,
    /// By slot, since when it has had a returned pod beside a spare.
    pub returns: BTreeMap<Box<str>, Timestamp>,
    /// The lost pods of which it has been said why they get no spare.
    pub explained: BTreeSet<Box<str>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Cover<'a> {
    /// Lost pods that need a spare.
    pub wanted: Vec<Member<'a>>,
    pub exempt: Vec<(Member<'a>, Exemption)>,
    pub dismiss: Vec<Dismissal<'a>>,
    /// Spares that become ordinary pods.
    pub promote: Vec<Member<'a>>,
    /// The next [`Memory::returns`].
    pub returns: BTreeMap<Box<str>, Timestamp>,
    pub again_after: Option<Duration>,
}

/// A pod that goes because another of its slot stays.
#[derive(Debug, PartialEq)]
pub struct Dismissal<'a> {
    pub pod: Member<'a>,
    pub kept: Member<'a>,
    /// Whether the wait for a returned pod ran out.
    pub is_overdue: bool,
}

pub fn decide<'a>(
    set: &Set,
    slots: &[Slot<'a>],
    hosts: &Cache<Host>,
    memory: &Memory,
    eviction_timeout: Duration,
    clock: Clock,
) -> Cover<'a> {
    let (mut cover, mut of_set) = (Cover::default(), None);
    for slot in slots {
        let dismissed = cover.dismiss.len();
        if let Some(lost) = slot.uncovered() {
            let of_set = *of_set.get_or_insert_with(|| exemption::of_set(set, eviction_timeout));
            match of_set.or_else(|| slot.pods.iter().find_map(|(_, pod)| exemption::of_pod(pod))) {
                Some(why) => cover.exempt.push((lost, why)),
                None => cover.wanted.push(lost),
            }
        } else if slot.pods.len() > 1 {
            cover.settle(slot, hosts, memory, clock);
        }
        // The heir may be among those that go.
        cover.promote.extend(slot.heir().filter(|_| cover.dismiss.len() == dismissed));
    }
    cover
}

impl<'a> Cover<'a> {
    fn settle(&mut self, slot: &Slot<'a>, hosts: &Cache<Host>, memory: &Memory, clock: Clock) {
        let Some((_, first)) = slot.present().next() else { return };
        let mut is_overdue = false;
        let is_awaited = slot.present().count() > 1 && !clock.is_available(first);
        if is_awaited && hosts.get(&Key::cluster_wide(&first.node)).is_some_and(|host| !host.is_ready) {
            // The pod may be healthy, and its kubelet unable to say so. The wait has yet to begin.
            self.returns.insert(slot.id.into(), Timestamp::MAX);
        } else if is_awaited {
            // A clock that was set back starts the wait again.
            let since = memory.returns.get(slot.id).map_or(clock.now, |since| clock.now.min(*since));
            self.returns.insert(slot.id.into(), since);
            let waited = clock.now.duration_since(since).unsigned_abs();
            match RETURN_PATIENCE.saturating_add(clock.min_ready).saturating_sub(waited) {
                Duration::ZERO => is_overdue = true,
                left => self.again_after = Some(self.again_after.map_or(left, |other| other.min(left))),
            }
        }
        if let Some((kept, needless)) = slot.needless(clock, is_overdue) {
            self.dismiss.extend(needless.into_iter().map(|pod| Dismissal { pod, kept, is_overdue }));
        }
    }
}
