//! One replica: usually one pod, and while that is lost, its spare too.

use std::cmp::Reverse;
use std::time::Duration;

use jiff::Timestamp;
use muster_objects::slot::by_slot;

use crate::plan::Member;
use crate::pod::Pod;
use crate::ranking::usefulness;

/// The time, and how long a pod must be ready to be available.
#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Timestamp,
    pub min_ready: Duration,
}

impl Clock {
    /// Zero for an available pod, and nothing for one that is not ready.
    pub fn until_available(self, pod: &Pod) -> Option<Duration> {
        let ready_for = self.now.duration_since(pod.ready_since?);
        // Without a minimum, a kubelet's clock that runs ahead must not matter.
        Some(if ready_for.is_negative() && !self.min_ready.is_zero() {
            self.min_ready.saturating_add(ready_for.unsigned_abs())
        } else {
            self.min_ready.saturating_sub(ready_for.unsigned_abs())
        })
    }

    pub fn is_available(self, pod: &Pod) -> bool {
        self.until_available(pod) == Some(Duration::ZERO)
    }
}

/// Active pods, each before its spare.
pub struct Slot<'a> {
    pub id: &'a str,
    pub pods: Vec<Member<'a>>,
}

pub fn slots(active: Vec<Member<'_>>) -> Vec<Slot<'_>> {
    by_slot(active, |&(_, pod)| pod.slot()).into_iter().filter_map(Slot::new).collect()
}

fn covers((_, spare): Member<'_>, (key, _): Member<'_>) -> bool {
    spare.marks.covers.as_deref() == Some(&key.name)
}

impl<'a> Slot<'a> {
    fn new(mut pods: Vec<Member<'a>>) -> Option<Self> {
        if pods.len() > 1 {
            // Creation times are whole seconds, so the chain of names decides where it can.
            let all = pods.clone();
            let covered = |spare: &Member<'a>| all.iter().copied().find(|pod| covers(*spare, *pod));
            let depth = |pod| std::iter::successors(Some(pod), covered).take(all.len()).count();
            pods.sort_by_cached_key(|&member @ (_, pod)| (pod.marks.is_spare(), pod.created, depth(member)));
        }
        Some(Self { id: pods.first()?.1.slot(), pods })
    }

    pub fn has_lost_pod(&self) -> bool {
        self.pods.iter().any(|(_, pod)| pod.lost)
    }

    /// The pods that are not lost. There are several only after one has returned.
    pub fn present(&self) -> impl Iterator<Item = Member<'a>> {
        self.pods.iter().copied().filter(|(_, pod)| !pod.lost)
    }

    /// The pod that stands for the slot. Of equally useful ones, the first.
    pub fn best(&self, clock: Clock) -> Option<Member<'a>> {
        self.pods.iter().copied().min_by_key(|(_, pod)| Reverse((!pod.lost, clock.is_available(pod), usefulness(pod))))
    }

    /// If every pod is lost, the last that has no spare.
    pub fn uncovered(&self) -> Option<Member<'a>> {
        let is_bare = |pod: &Member<'_>| !self.pods.iter().any(|spare| covers(*spare, *pod));
        self.present().next().is_none().then(|| self.pods.iter().copied().rfind(is_bare))?
    }

    /// A spare with nothing left to cover.
    pub fn heir(&self) -> Option<Member<'a>> {
        self.pods.first().copied().filter(|(_, pod)| pod.marks.is_spare())
    }

    /// The pod to keep, and those that it makes needless: the spares behind an available pod, or else, once the wait
    /// for a returned pod is over, all present pods but the best. A lost pod ahead of it is left to be evicted.
    pub fn needless(&self, clock: Clock, is_overdue: bool) -> Option<(Member<'a>, Vec<Member<'a>>)> {
        let first = self.present().next()?;
        let (kept, needless): (_, Vec<_>) = if clock.is_available(first.1) {
            (first, self.pods.iter().copied().skip_while(|(_, pod)| pod.lost).skip(1).collect())
        } else {
            let best = self.best(clock).filter(|_| is_overdue)?;
            (best, self.present().filter(|(key, _)| *key != best.0).collect())
        };
        (!needless.is_empty()).then_some((kept, needless))
    }
}
