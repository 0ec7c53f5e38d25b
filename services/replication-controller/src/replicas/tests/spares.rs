//! Lost pods and their spares, in the set `a`.

use super::*;
use crate::cover::RETURN_PATIENCE;

impl World {
    fn running(replicas: usize) -> Self {
        let mut world = Self::new([replicas, 0]);
        world.settle();
        world.names().iter().for_each(|name| world.report(name, true, false));
        world.settle();
        world.replicas.take_events();
        world
    }

    /// Plans until nothing is written, while the clock stands still.
    fn settle(&mut self) {
        let is_quiet = |_| {
            self.deliver(usize::MAX);
            self.plan("a") == 0
        };
        assert!((0..30).any(is_quiet), "the set keeps writing");
    }

    fn after(&mut self, wait: Duration) {
        self.now += wait;
        self.settle();
    }

    fn names(&self) -> Vec<String> {
        self.store.pods.iter().filter(|(_, pod)| pod.is_active()).map(|(key, _)| key.name.to_string()).collect()
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Pod)) {
        let key = Key::new("n", name);
        let mut pod = self.store.pods[&key].clone();
        edit(&mut pod);
        self.store.put_pod(key, Some(pod));
    }

    fn report(&mut self, name: &str, ready: bool, lost: bool) {
        let ready_since = ready.then_some(self.now);
        self.edit(name, |pod| *pod = Pod { phase: Phase::Running, ready_since, lost, ..pod.clone() });
    }

    fn spare_of(&self, name: &str) -> Option<String> {
        let is_it = |pod: &Pod| pod.is_active() && pod.marks.covers.as_deref() == Some(name);
        self.store.pods.iter().find(|(_, pod)| is_it(pod)).map(|(key, _)| key.name.to_string())
    }

    /// Gives the pod's spare, which is ready.
    fn lose(&mut self, name: &str) -> String {
        self.report(name, false, true);
        self.settle();
        let spare = self.spare_of(name).unwrap();
        self.report(&spare, true, false);
        self.settle();
        spare
    }

    fn counts(&self) -> [u64; 3] {
        ["replicas", "readyReplicas", "availableReplicas"]
            .map(|it| self.store.sets["a"]["status"][it].as_u64().unwrap_or(0))
    }

    fn pod_events(&mut self) -> Vec<&'static str> {
        self.replicas.take_events().iter().filter(|it| it.subject.kind == "Pod").map(|it| it.reason).collect()
    }

    /// A new leader lists everything, and remembers nothing.
    fn restart(&mut self) {
        self.replicas = Replicas::new(fastrand::Rng::with_seed(self.store.version + 2), EVICTION_TIMEOUT);
        (self.pods, self.sets) = Default::default();
        self.store.unseen.clear();
        SETS.into_iter().for_each(|name| self.store.edit_set(name, |_| ()));
        self.store.pods.clone().into_iter().for_each(|(key, pod)| self.store.put_pod(key, Some(pod)));
        self.deliver(usize::MAX);
    }

    fn ready_slots(&self) -> BTreeSet<String> {
        self.store
            .active("a")
            .filter(|pod| pod.ready_since.is_some() && !pod.lost)
            .map(|pod| pod.slot().into())
            .collect()
    }
}

#[test]
fn a_spare_stays_until_its_pod_is_unmarked_and_available() {
    let mut world = World::running(2);
    world.store.edit_set("a", |set| set["spec"]["minReadySeconds"] = 10.into());
    let original = world.names();
    world.lose(&original[0]);
    world.report(&original[0], true, true);
    world.after(Duration::from_secs(600));
    assert_eq!((world.names().len(), world.counts()), (3, [2; 3]));
    world.report(&original[0], true, false);
    world.after(Duration::from_secs(9));
    assert_eq!((world.names().len(), world.counts()), (3, [2; 3]));
    world.after(Duration::from_secs(1));
    assert_eq!((world.names(), world.counts(), world.pod_events()), (original, [2; 3], vec!["Covered", "Returned"]));
}

#[test]
fn a_returned_pod_that_stays_unready_gives_way_only_to_a_better_spare() {
    for spare_is_ready in [true, false] {
        let mut world = World::running(1);
        let pod = world.names().remove(0);
        let spare = world.lose(&pod);
        world.report(&spare, spare_is_ready, false);
        world.report(&pod, false, false);
        world.settle();
        world.after(RETURN_PATIENCE - Duration::from_secs(1));
        assert_eq!(world.names().len(), 2);
        world.after(Duration::from_secs(1));
        assert_eq!((world.spare_of(&pod), world.names()), (None, vec![if spare_is_ready { spare } else { pod }]));
    }
}

#[test]
fn a_returned_pod_is_given_its_time_only_once_its_node_is_ready() {
    let mut world = World::running(1);
    let pod = world.names().remove(0);
    let spare = world.lose(&pod);
    world.report(&spare, true, false);
    world.edit(&pod, |pod| pod.node = "far".into());
    world.report(&pod, false, false);
    world.settle();
    for (is_ready, wait) in [(false, RETURN_PATIENCE * 10), (true, RETURN_PATIENCE - Duration::from_secs(1))] {
        assert!(world.replicas.needs_hosts());
        let changes = vec![(Key::cluster_wide("far"), Some(Host { is_ready, ..Host::default() }))];
        world.queued.extend(world.replicas.hosts_changed(Update::Changed { changes, version: 1 }, world.now));
        world.settle();
        world.after(wait);
        assert_eq!(world.names().len(), 2);
    }
    world.after(Duration::from_secs(1));
    assert_eq!((world.names(), world.replicas.needs_hosts()), (vec![spare], false));
}

#[test]
fn a_lost_spare_is_covered_in_turn_and_each_is_promoted_when_the_pod_ahead_goes() {
    let mut world = World::running(1);
    let first = world.names().remove(0);
    let second = world.lose(&first);
    let third = world.lose(&second);
    assert_eq!((world.names().len(), world.counts()), (3, [1; 3]));
    world.edit(&first, |pod| pod.deleting = true);
    world.settle();
    assert_eq!((world.spare_of(&first), world.spare_of(&second)), (None, Some(third.clone())));
    world.edit(&second, |pod| pod.phase = Phase::Failed);
    world.settle();
    assert_eq!((world.spare_of(&second), world.names()), (None, vec![third]));
    assert_eq!(world.pod_events(), ["Covered", "Covered", "Promoted", "Promoted"]);
}

#[test]
fn scaling_down_takes_whole_slots_and_lost_ones_first() {
    let mut world = World::running(3);
    let names = world.names();
    world.lose(&names[1]);
    world.report(&names[2], false, true);
    world.report(&names[0], false, false);
    world.store.edit_set("a", |set| set["spec"]["replicas"] = 1.into());
    world.settle();
    assert_eq!((&*world.names(), world.pod_events()), (&names[..1], vec!["Covered"]));
}

#[test]
fn spares_that_fail_at_once_are_replaced_with_back_off() {
    let mut world = World::running(1);
    let pod = world.names().remove(0);
    world.lose(&pod);
    let replaced = [(); 2].map(|()| {
        world.edit(&world.spare_of(&pod).unwrap(), |spare| spare.phase = Phase::Failed);
        world.settle();
        world.spare_of(&pod).is_some()
    });
    world.after(Duration::from_millis(500));
    assert_eq!((replaced, world.spare_of(&pod).is_some()), ([true, false], true));
}

#[test]
fn a_full_quota_does_not_slow_cover_and_only_a_large_loss_is_rationed() {
    let mut world = World::running(520);
    let names = world.names();
    world.store.full = true;
    world.store.edit_set("a", |set| set["spec"]["replicas"] = 521.into());
    world.turn();
    let spares = [&names[..110], &names[110..], &[]].map(|lost| {
        lost.iter().for_each(|name| world.report(name, false, true));
        world.now += if lost.is_empty() { RATION_WAIT } else { Duration::ZERO };
        world.deliver(usize::MAX);
        world.plan("a");
        world.names().len() - names.len()
    });
    assert_eq!(spares, [110, 500, 520]);
}

#[test]
fn an_exempt_pod_is_told_why_once_and_is_replaced_when_evicted() {
    let mut world = World::running(1);
    let pod = world.names().remove(0);
    world.edit(&pod, |pod| pod.has_claim = true);
    for ready in [false, true, false] {
        world.report(&pod, ready, true);
        world.settle();
    }
    assert_eq!((world.names().len(), world.pod_events()), (1, vec!["NotCovered"]));
    world.edit(&pod, |pod| pod.deleting = true);
    world.settle();
    assert_eq!((world.names().len(), world.spare_of(&pod)), (1, None));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    /// The model of the store refuses a second spare, and a slot too many, at every write.
    #[test]
    fn whatever_is_lost_each_slot_ends_with_one_present_pod(
        wanted in 1..5usize,
        steps in prop::collection::vec((0..20u8, 0..12usize), 0..150),
    ) {
        let mut world = World::running(wanted);
        for (step, number) in steps {
            let ready_since = (number % 3 > 0).then_some(world.now);
            match step {
                0..=2 => world.edit_pod(number, |pod| Some(Pod { lost: true, ready_since: None, ..pod })),
                3 => world.edit_pod(number, |pod| Some(Pod { lost: false, ..pod })),
                4 | 5 => world.edit_pod(number / 2, |pod| Some(Pod { ready_since, ..pod })),
                6 if number < 4 => world.edit_pod(number, |pod| Some(Pod { phase: Phase::Failed, ..pod })),
                6 if number < 8 => world.edit_pod(number, |pod| Some(Pod { deleting: true, ..pod })),
                6 => world.edit_pod(number, |_| None),
                7 if number < 5 => {
                    world.most = world.most.max(world.store.wanted("a"));
                    world.store.edit_set("a", |set| set["spec"]["replicas"] = number.into());
                }
                7 => world.restart(),
                8 => world.now += Duration::from_secs(20 * number as u64),
                9..=12 => world.deliver(number),
                13..=16 => drop(world.plan("a")),
                _ => {
                    world.deliver(usize::MAX);
                    let (ready, has_surplus) = (world.ready_slots(), world.store.count("a") > world.store.wanted("a"));
                    world.plan("a");
                    prop_assert!(has_surplus || world.ready_slots() == ready, "a dip in ready replicas");
                }
            }
        }
        let is_settled = |_| world.turn() + world.turn() == 0;
        prop_assert!((0..30).any(is_settled), "the set keeps writing");
        prop_assert_eq!(world.replicas.plan("a", &world.pods, world.now), Plan::default());
        let (store, wanted) = (&world.store, world.store.wanted("a"));
        let present: Vec<_> = store.active("a").filter(|pod| !pod.lost).map(Pod::slot).collect();
        prop_assert_eq!([present.len(), BTreeSet::from_iter(&present).len(), store.count("a")], [wanted; 3]);
        prop_assert_eq!(store.active("a").filter(|pod| !pod.marks.is_spare()).count(), wanted);
        prop_assert_eq!(world.counts()[0], wanted as u64);
    }
}
