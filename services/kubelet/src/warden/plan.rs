//! Decides when a node is under pressure, and which pods must go. It does no I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::Policy;
use crate::machine::thresholds::{Pressure, Signal};
use crate::machine::vitals::Level;

/// A signal that cannot be measured is absent.
pub type Levels = BTreeMap<Signal, Level>;

/// A threshold that is crossed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shortage {
    pub signal: Signal,
    pub is_hard: bool,
    pub threshold: u64,
    pub available: u64,
    /// How much must be freed.
    pub missing: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    pub pressures: BTreeSet<Pressure>,
    /// Those to evict for, the most urgent first.
    pub due: Vec<Shortage>,
}

#[derive(Default)]
pub struct Judge {
    /// Since when each hard or soft threshold has been crossed.
    crossed: BTreeMap<(Signal, bool), Instant>,
    last_felt: BTreeMap<Pressure, Instant>,
}

impl Judge {
    /// A threshold that was crossed at the last verdict stays so until the minimum has been reclaimed.
    pub fn shortages(&self, policy: &Policy, levels: &Levels) -> Vec<Shortage> {
        let hard = policy.hard();
        let all = hard.iter().map(|each| (each, true)).chain(policy.soft.iter().map(|each| (each, false)));
        let shortages = all.filter_map(|((&signal, amount), is_hard)| {
            let Level { capacity, available } = *levels.get(&signal).filter(|level| level.capacity > 0)?;
            let threshold = amount.of(capacity);
            let goal =
                threshold.saturating_add(policy.minimum_reclaim.get(&signal).map_or(0, |more| more.of(capacity)));
            let bar = if self.crossed.contains_key(&(signal, is_hard)) { goal } else { threshold };
            (available < bar).then(|| Shortage { signal, is_hard, threshold, available, missing: goal - available })
        });
        shortages.collect()
    }

    pub fn judge(&mut self, policy: &Policy, levels: &Levels, now: Instant) -> Verdict {
        let mut due = self.shortages(policy, levels);
        let since = |key| (key, self.crossed.get(&key).copied().unwrap_or(now));
        self.crossed = due.iter().map(|shortage| since((shortage.signal, shortage.is_hard))).collect();
        self.last_felt.retain(|_, felt| now - *felt < policy.transition);
        self.last_felt.extend(due.iter().map(|shortage| (shortage.signal.pressure(), now)));
        due.retain(|Shortage { signal, is_hard, .. }| {
            let lasted = self.crossed.get(&(*signal, false)).map(|since| now - *since);
            *is_hard || lasted >= policy.soft_periods.get(signal).copied()
        });
        Verdict { pressures: self.last_felt.keys().copied().collect(), due }
    }
}

/// A pod that may be evicted, and what that would free of the resource that is short.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub priority: i32,
    pub requested: u64,
    pub used: u64,
}

/// Every pod has a few files and log lines. To evict it for those would free nothing.
fn least_worth_freeing(signal: Signal) -> u64 {
    match signal {
        Signal::Memory | Signal::Pids => 1,
        Signal::NodeBytes | Signal::ImageBytes => 1 << 20,
        Signal::NodeInodes | Signal::ImageInodes => 100,
    }
}

/// The positions of the pods to evict, the worst first.
///
/// They rank as in Kubernetes: those over their request, then by priority, then by how far over they are. Of those
/// that it takes to end the shortage, any whose eviction the others make needless is spared. If all together cannot
/// end it, something else fills the node. Then none goes for a disk, and else only the worst before the next measurement.
pub fn victims(candidates: &[Candidate], shortage: &Shortage) -> Vec<usize> {
    let least = least_worth_freeing(shortage.signal);
    let mut ranked: Vec<_> = candidates.iter().enumerate().filter(|(_, pod)| pod.used >= least).collect();
    ranked.sort_by_key(|(_, pod)| {
        (pod.used <= pod.requested, pod.priority, Reverse(i128::from(pod.used) - i128::from(pod.requested)))
    });
    let (missing, mut freed) = (u128::from(shortage.missing), 0);
    let last_needed = ranked.iter().position(|(_, pod)| {
        freed += u128::from(pod.used);
        freed >= missing
    });
    if last_needed.is_none() && shortage.signal.pressure() == Pressure::Disk {
        return Vec::new();
    }
    ranked.truncate(last_needed.unwrap_or(0) + 1);
    let mut needed = Vec::new();
    for (position, pod) in ranked.into_iter().rev() {
        if last_needed.is_some() && freed - u128::from(pod.used) >= missing {
            freed -= u128::from(pod.used);
        } else {
            needed.insert(0, position);
        }
    }
    needed
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::machine::thresholds::{by_signal, parse};

    fn short_of(signal: Signal, missing: u64) -> Shortage {
        Shortage { signal, is_hard: true, threshold: missing, available: 0, missing }
    }

    /// Each pod is its priority, its request and its use.
    fn evicted(pods: &[(i32, u64, u64)], missing: u64) -> Vec<usize> {
        let pods: Vec<_> =
            pods.iter().map(|&(priority, requested, used)| Candidate { priority, requested, used }).collect();
        victims(&pods, &short_of(Signal::Memory, missing))
    }

    #[test]
    fn those_over_their_request_go_first_then_the_lowest_priority_then_the_furthest_over() {
        assert_eq!(evicted(&[(0, 90, 80), (5, 0, 70), (0, 40, 50), (0, 0, 20)], 220), [3, 2, 1, 0]);
        assert_eq!(evicted(&[(0, 90, 80), (5, 0, 70)], 10), [1]);
    }

    #[test]
    fn small_pods_are_spared_if_the_hog_must_go_anyway() {
        assert_eq!(evicted(&[(0, 0, 1), (0, 0, 2), (9, 0, 500)], 100), [2]);
    }

    #[test]
    fn a_shortage_that_pods_did_not_cause_costs_one_at_a_time_and_none_that_holds_next_to_nothing() {
        assert_eq!(evicted(&[(0, 0, 1), (0, 0, 2)], 100), [1]);
        let logs_only = [Candidate { priority: 0, requested: 0, used: 20_000 }];
        assert!(victims(&logs_only, &short_of(Signal::NodeBytes, 1000)).is_empty());
    }

    #[test]
    fn a_disk_that_evictions_cannot_free_enough_costs_no_pod() {
        let pods = [Candidate { priority: 0, requested: 0, used: 5 << 20 }; 2];
        assert_eq!([10, 11].map(|missing| victims(&pods, &short_of(Signal::NodeBytes, missing << 20)).len()), [2, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn the_victims_are_enough_and_each_is_needed(
            pods in prop::collection::vec((0..3, 0..50_u64, 0..100_u64), 0..12),
            missing in 1..400_u64,
        ) {
            let chosen: Vec<_> = evicted(&pods, missing).into_iter().map(|position| pods[position]).collect();
            let sum = |pods: &[(i32, u64, u64)]| pods.iter().map(|pod| pod.2).sum::<u64>();
            if sum(&pods) < missing {
                prop_assert!(chosen.len() <= 1);
            } else {
                prop_assert!(sum(&chosen) >= missing && chosen.iter().all(|pod| sum(&chosen) - pod.2 < missing));
            }
            let offenders: Vec<_> = pods.iter().copied().filter(|pod| pod.2 > pod.1).collect();
            prop_assert!(sum(&offenders) < missing || chosen.iter().all(|pod| pod.2 > pod.1));
        }
    }

    /// For each second and amount of free memory: whether there is pressure, and how much to evict for.
    fn story(policy: &Policy, readings: &[(u64, u64)]) -> Vec<(bool, Option<u64>)> {
        let (mut judge, start) = (Judge::default(), Instant::now());
        let step = |&(second, available)| {
            let levels = Levels::from([(Signal::Memory, Level { capacity: 1000, available })]);
            let verdict = judge.judge(policy, &levels, start + Duration::from_secs(second));
            (verdict.pressures.contains(&Pressure::Memory), verdict.due.first().map(|shortage| shortage.missing))
        };
        readings.iter().map(step).collect()
    }

    #[test]
    fn pressure_lasts_until_the_minimum_is_reclaimed_and_the_transition_has_passed() {
        let policy = Policy {
            given_hard: parse("memory.available<10%").ok(),
            minimum_reclaim: by_signal("memory.available=50", '=', str::parse).unwrap(),
            transition: Duration::from_secs(10),
            ..Policy::default()
        };
        assert_eq!(
            story(&policy, &[(0, 100), (1, 99), (2, 140), (3, 150), (11, 120), (12, 120)]),
            [(false, None), (true, Some(51)), (true, Some(10)), (true, None), (true, None), (false, None)]
        );
    }

    #[test]
    fn a_soft_threshold_shows_at_once_and_evicts_only_after_an_unbroken_grace_period() {
        let policy = Policy {
            soft: parse("memory.available<500").unwrap(),
            soft_periods: [(Signal::Memory, Duration::from_secs(5))].into(),
            ..Policy::default()
        };
        assert_eq!(
            story(&policy, &[(0, 400), (4, 600), (5, 400), (9, 400), (10, 400)]),
            [(true, None), (false, None), (true, None), (true, None), (true, Some(100))]
        );
    }

    #[test]
    fn a_file_system_without_a_count_of_inodes_is_never_short_of_them() {
        let policy = Policy { given_hard: parse("nodefs.inodesFree<10").ok(), ..Policy::default() };
        assert_eq!(Judge::default().shortages(&policy, &[(Signal::NodeInodes, Level::default())].into()), []);
    }
}
