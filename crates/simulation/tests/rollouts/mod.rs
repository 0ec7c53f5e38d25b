//! Rollouts keep their bounds and converge, whatever users change, however far mirrors lag, and while a node is lost.

mod rig;

use std::collections::BTreeSet;
use std::time::Duration;

use muster_control::writes;
use muster_objects::Key;
use muster_objects::well_known::{
    COVERS_ANNOTATION, DEPLOYMENTS, NODE_LOST_CONDITION, PODS, REPLICA_SETS, SLOT_ANNOTATION,
};
use muster_proto::v1::{Preconditions, Target};
use serde_json::{Value, json};

use self::rig::{MIRRORS, Rig};

const NODES: [&str; 3] = ["a", "b", "lost"];
/// Its pods never become Ready.
const BROKEN: &str = "web:0";

struct Scene {
    rig: Rig,
    random: fastrand::Rng,
    seed: u64,
    /// `maxSurge` and `maxUnavailable`, or nothing for `Recreate`.
    bounds: Option<(usize, usize)>,
    min_ready: u64,
    most_slots: usize,
    fewest_available: usize,
    is_node_lost: bool,
    /// Whether a spare has been seen while two versions ran.
    has_covered_in_rollout: bool,
}

fn holds<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    object["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == kind && it["status"] == "True")
}

fn image(pod: &Value) -> &str {
    pod["spec"]["containers"][0]["image"].as_str().unwrap()
}

fn is_deleting(pod: &Value) -> bool {
    !pod["metadata"]["deletionTimestamp"].is_null()
}

fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "web", "image": image}]}})
}

impl Scene {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let bounds = [None, Some((0, 1)), Some((1, 0)), Some((2, 1)), Some((1, 2)), Some((3, 0))][seed as usize % 6];
        let strategy = bounds.map_or(
            json!({"type": "Recreate"}),
            |(surge, unavailable)| json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}),
        );
        let (mut rig, replicas, min_ready) = (Rig::new(&mut random), random.usize(2..7), random.u64(..2) * 3);
        let spec = json!({
            "replicas": replicas, "strategy": strategy, "minReadySeconds": min_ready, "revisionHistoryLimit": 1,
            "selector": {"matchLabels": {"app": "web"}}, "template": template("web:1"),
        });
        rig.write(writes::create(DEPLOYMENTS, "default", &json!({"metadata": {"name": "web"}, "spec": spec})));
        let (most_slots, fewest_available, is_node_lost, has_covered_in_rollout) = Default::default();
        let mut scene = Self {
            rig,
            random,
            seed,
            bounds,
            min_ready,
            most_slots,
            fewest_available,
            is_node_lost,
            has_covered_in_rollout,
        };
        scene.allow_for(replicas);
        scene.converge();
        scene.fewest_available = replicas;
        scene.allow_for(replicas);
        scene
    }

    /// A planner may act on any number of replicas that was asked for, so the loosest bounds apply.
    fn allow_for(&mut self, replicas: usize) {
        let (surge, unavailable) = self.bounds.unwrap_or((0, usize::MAX));
        self.most_slots = self.most_slots.max(replicas + surge);
        self.fewest_available = self.fewest_available.min(replicas.saturating_sub(unavailable));
    }

    fn edit(&mut self, spec: Value) {
        self.rig.write(writes::merge_patch(Target::new(DEPLOYMENTS, "default", "web"), &json!({"spec": spec})));
    }

    fn slots(&self, counts: impl Fn(&Value) -> bool) -> usize {
        let pods = self.rig.all(PODS).filter(|pod| !is_deleting(pod) && counts(pod)).map(|pod| &pod["metadata"]);
        BTreeSet::from_iter(pods.map(|it| it["annotations"][SLOT_ANNOTATION].as_str().or(it["uid"].as_str()))).len()
    }

    fn available(&self) -> usize {
        let since = |ready: &Value| ready["lastTransitionTime"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        let latest = self.rig.now - Duration::from_secs(self.min_ready);
        self.slots(|pod| holds(pod, "Ready").is_some_and(|ready| since(ready) <= latest))
    }

    fn work(&mut self, planner: usize) -> bool {
        let has_worked = self.rig.work(planner);
        let (seed, versions) = (self.seed, BTreeSet::from_iter(self.rig.all(PODS).map(image)).len());
        let has_spare = self.slots(|pod| pod["metadata"]["annotations"][COVERS_ANNOTATION].is_string()) > 0;
        assert!(self.slots(|_| true) <= self.most_slots, "seed {seed}: too many pods");
        assert!(self.available() >= self.fewest_available, "seed {seed}: too few pods are available");
        assert!(self.bounds.is_some() || versions <= 1, "seed {seed}: two versions");
        assert!(!has_spare || self.bounds.is_some_and(|(surge, _)| surge > 0), "seed {seed}: a spare without surge");
        self.has_covered_in_rollout |= has_spare && versions > 1;
        has_worked
    }

    /// Runs these planners, with mirrors that are current, until they have nothing to do.
    fn catch_up(&mut self, planners: &[usize]) {
        for _ in 0..5000 {
            (0..MIRRORS.len()).for_each(|mirror| self.rig.deliver(mirror, usize::MAX));
            if !planners.iter().any(|planner| self.work(*planner)) {
                return;
            }
        }
        panic!("seed {}: the planners keep writing", self.seed);
    }

    /// What the scheduler, the kubelet or the node controller would do next. Says whether there was anything.
    fn tend(&mut self, pod: &Value) -> bool {
        let key = Key::new("default", pod["metadata"]["name"].as_str().unwrap());
        let (target, any) = (writes::target(PODS, &key), Preconditions::default());
        let node = pod["spec"]["nodeName"].as_str();
        let write = if node.is_none() {
            writes::bind(&key, "", NODES[self.random.usize(..NODES.len() - usize::from(self.is_node_lost))])
        } else if self.is_node_lost && node == Some("lost") {
            return false;
        } else if is_deleting(pod) {
            writes::delete(target, any, Some(0))
        } else if holds(pod, NODE_LOST_CONDITION).is_some() {
            writes::set_status(target, any, &json!({}), &[NODE_LOST_CONDITION])
        } else if holds(pod, "Ready").is_none() && image(pod) != BROKEN {
            let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            writes::set_status(target, any, &status, &[])
        } else {
            return false;
        };
        self.rig.write(write);
        true
    }

    fn on_the_lost_node(&self) -> Vec<Target> {
        let pods = self.rig.all(PODS).filter(|pod| pod["spec"]["nodeName"] == "lost");
        pods.map(|pod| Target::new(PODS, "default", pod["metadata"]["name"].as_str().unwrap())).collect()
    }

    /// No planner can allow for a loss before it hears of it. From then on it must make nothing worse.
    fn lose_node(&mut self) {
        self.catch_up(&[0, 1]);
        self.is_node_lost = true;
        let marks = json!({"conditions": [{"type": "Ready", "status": "False"}, {"type": NODE_LOST_CONDITION, "status": "True"}]});
        for pod in self.on_the_lost_node() {
            self.rig.write(writes::set_status(pod, Preconditions::default(), &marks, &[]));
        }
        self.fewest_available = self.fewest_available.min(self.available());
        self.catch_up(&[1]);
    }

    fn step(&mut self) {
        let number = self.random.usize(..60);
        match self.random.usize(..400) {
            0..4 => self.edit(json!({"template": template(&format!("web:{}", number % 4))})),
            4 => self.edit(json!({"paused": number < 20})),
            5..7 if self.seed % 5 < 2 => {
                self.allow_for(number % 9);
                self.edit(json!({"replicas": number % 9}));
            }
            7..9 if !self.is_node_lost => self.lose_node(),
            9 if number < 30 => self.is_node_lost = false,
            9 if self.is_node_lost => {
                let evictions =
                    self.on_the_lost_node().into_iter().map(|pod| writes::delete(pod, Default::default(), None));
                evictions.for_each(|write| self.rig.write(write));
            }
            10..30 => self.rig.now += Duration::from_secs(1),
            30..110 => {
                let pod = self.rig.all(PODS).nth(number % self.rig.all(PODS).count().max(1)).cloned();
                pod.inspect(|pod| _ = self.tend(pod));
            }
            110..220 => self.rig.deliver(number % 4, number / 4),
            _ => _ = self.work(number % 2),
        }
    }

    fn converge(&mut self) {
        let mut quiet_rounds = 0;
        for _ in 0..200 {
            self.rig.now += Duration::from_secs(5);
            self.catch_up(&[0, 1]);
            let pods = Vec::from_iter(self.rig.all(PODS).cloned());
            quiet_rounds = if pods.iter().filter(|pod| self.tend(pod)).count() == 0 { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == 2 {
                return;
            }
        }
        panic!("seed {}: the pods keep changing", self.seed);
    }

    fn finish(&mut self) {
        self.edit(json!({"paused": false, "template": template("web:2")}));
        self.is_node_lost = false;
        self.converge();
        let (web, seed) = (self.rig.all(DEPLOYMENTS).next().unwrap(), self.seed);
        let replicas = web["spec"]["replicas"].as_u64().unwrap();
        assert_eq!(Vec::from_iter(self.rig.all(PODS).map(image)), vec!["web:2"; replicas as usize], "seed {seed}");
        for count in ["replicas", "updatedReplicas", "availableReplicas"] {
            assert_eq!(web["status"][count].as_u64().unwrap_or(0), replicas, "seed {seed}: {count}");
        }
        assert_eq!(holds(web, "Progressing").unwrap()["reason"], "NewReplicaSetAvailable", "seed {seed}");
        assert!(self.rig.all(REPLICA_SETS).count() <= 2, "seed {seed}: too much history");
    }
}

#[test]
fn rollouts_keep_their_bounds_and_converge() {
    let play = |seed: &u64| {
        let mut scene = Scene::new(*seed);
        (0..1000).for_each(|_| scene.step());
        scene.finish();
        scene.has_covered_in_rollout
    };
    assert!((0..90).filter(play).count() >= 10, "too few rollouts met a lost node");
}
