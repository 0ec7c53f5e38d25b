//! The pods without a node: those to try next, and those parked until something could help them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use muster_objects::Key;

use crate::pod::{Demand, Pending};

/// A place in line: higher priorities first, then spares, then older pods.
type Ticket = (Reverse<(i32, bool)>, Timestamp, Key);

fn ticket(key: &Key, pod: &Pending) -> Ticket {
    (Reverse((pod.demand.profile.priority, pod.demand.is_spare)), pod.created, key.clone())
}

/// The parked pods of one demand leave in single file: the first is woken, and each that gets away wakes the next. So
/// room for one pod costs one attempt, however many wait.
#[derive(Default)]
pub struct Queue {
    pods: HashMap<Key, Arc<Pending>>,
    active: BTreeSet<Ticket>,
    parked: HashMap<Arc<Demand>, BTreeSet<Ticket>>,
}

impl Queue {
    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn parked_count(&self) -> usize {
        self.pods.len() - self.active.len()
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Pending>> {
        self.pods.get(key)
    }

    /// Adds a pod or takes its new version. A parked pod stays parked if it asks for the same and still says why.
    pub fn put(&mut self, key: &Key, pod: Arc<Pending>) {
        if let Some(known) = self.pods.get_mut(key)
            && (&known.uid, &known.demand) == (&pod.uid, &pod.demand)
            && pod.verdict.is_some()
        {
            *known = pod;
            return;
        }
        self.remove(key);
        self.active.insert(ticket(key, &pod));
        self.pods.insert(key.clone(), pod);
    }

    pub fn remove(&mut self, key: &Key) {
        let Some(pod) = self.pods.remove(key) else { return };
        let ticket = ticket(key, &pod);
        if self.active.remove(&ticket) {
            self.wake_first(&pod.demand);
        } else if let Some(line) = self.parked.get_mut(&pod.demand)
            && line.remove(&ticket)
            && line.is_empty()
        {
            self.parked.remove(&pod.demand);
        }
    }

    /// The pod to try next. It stays first until it is removed or parked.
    pub fn first(&self) -> Option<(Key, Arc<Pending>)> {
        let (_, _, key) = self.active.first()?;
        Some((key.clone(), self.pods.get(key)?.clone()))
    }

    pub fn park(&mut self, key: &Key) {
        if let Some(pod) = self.pods.get(key)
            && let Some(ticket) = self.active.take(&ticket(key, pod))
        {
            self.parked.entry(pod.demand.clone()).or_default().insert(ticket);
        }
    }

    pub fn wake(&mut self, key: &Key) {
        if let Some(pod) = self.pods.get(key).cloned() {
            self.remove(key);
            self.put(key, pod);
        }
    }

    pub fn wake_where(&mut self, may_fit: impl Fn(&Demand) -> bool) {
        let helped: Vec<_> = self.parked.keys().filter(|demand| may_fit(demand)).cloned().collect();
        helped.iter().for_each(|demand| self.wake_first(demand));
    }

    pub fn wake_all(&mut self) {
        self.active.extend(std::mem::take(&mut self.parked).into_values().flatten());
    }

    fn wake_first(&mut self, demand: &Demand) {
        if let Some(line) = self.parked.get_mut(demand) {
            self.active.extend(line.pop_first());
            if line.is_empty() {
                self.parked.remove(demand);
            }
        }
    }
}
