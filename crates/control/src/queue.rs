//! The keys that need work, now or later.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::Hash;

use tokio::time::Instant;

/// A first-in, first-out queue that merges duplicates and never hands out a key that is being worked on. It holds
/// each key at most once, so the number of objects bounds it. It does no I/O and reads no clock.
pub struct WorkQueue<K> {
    ready: VecDeque<K>,
    wanted: HashSet<K>,
    busy: HashSet<K>,
    timers: BTreeSet<(Instant, K)>,
    due: HashMap<K, Instant>,
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        Self {
            ready: VecDeque::new(),
            wanted: HashSet::new(),
            busy: HashSet::new(),
            timers: BTreeSet::new(),
            due: HashMap::new(),
        }
    }
}

impl<K: Clone + Ord + Hash> WorkQueue<K> {
    pub fn add(&mut self, key: K) {
        if self.wanted.insert(key.clone()) && !self.busy.contains(&key) {
            self.ready.push_back(key);
        }
    }

    /// Adds the key at that time, or at an earlier one that is already set.
    pub fn add_at(&mut self, key: K, time: Instant) {
        if self.due.get(&key).is_none_or(|set| time < *set) {
            self.cancel_timer(&key);
            self.due.insert(key.clone(), time);
            self.timers.insert((time, key));
        }
    }

    /// The next key, which is busy until [`Self::done`]. Its timer is cancelled: the work sets a new one if it needs to.
    pub fn take(&mut self, now: Instant) -> Option<K> {
        while let Some((_, key)) = self.timers.first().filter(|(time, _)| *time <= now).cloned() {
            self.cancel_timer(&key);
            self.add(key);
        }
        let key = self.ready.pop_front()?;
        self.wanted.remove(&key);
        self.cancel_timer(&key);
        self.busy.insert(key.clone());
        Some(key)
    }

    /// Ends the work on a key. If it was added meanwhile, it is ready again.
    pub fn done(&mut self, key: &K) {
        if self.busy.remove(key) && self.wanted.contains(key) {
            self.ready.push_back(key.clone());
        }
    }

    /// When [`Self::take`] may next give a key without anything being added.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        if self.ready.is_empty() { self.timers.first().map(|(time, _)| *time) } else { Some(now) }
    }

    fn cancel_timer(&mut self, key: &K) {
        if let Some(time) = self.due.remove(key) {
            self.timers.remove(&(time, key.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_earlier_of_two_timers_fires_once() {
        let (mut queue, start) = (WorkQueue::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        [5, 2, 9].into_iter().for_each(|seconds| queue.add_at("a", at(seconds)));
        assert_eq!((queue.take(at(1)), queue.next_due(at(1))), (None, Some(at(2))));
        assert_eq!(queue.take(at(2)), Some("a"));
        queue.done(&"a");
        assert_eq!((queue.take(at(10)), queue.next_due(at(10))), (None, None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_key_is_lost_or_worked_on_twice(steps in prop::collection::vec((0..3u8, 0..4u8), 0..60)) {
            let (mut queue, now) = (WorkQueue::default(), Instant::now());
            let (mut owed, mut working) = (HashSet::new(), HashSet::new());
            for (step, key) in steps {
                match step {
                    0 => { queue.add(key); owed.insert(key); }
                    1 => { queue.done(&key); working.remove(&key); }
                    _ => if let Some(taken) = queue.take(now) { prop_assert!(owed.remove(&taken) && working.insert(taken)); }
                }
            }
            working.iter().for_each(|key| queue.done(key));
            prop_assert_eq!(std::iter::from_fn(|| queue.take(now)).collect::<HashSet<_>>(), owed);
        }
    }
}
