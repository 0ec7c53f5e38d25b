//! A model of the store and the kubelets, against which tests run the fleet round by round.

use std::time::Duration;

use muster_control::Update;
use muster_objects::well_known::{KUBELET_ADDRESS_ANNOTATION, NODE_LOST_CONDITION, PODS};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::write::Operation;
use serde_json::{Value, from_slice, from_value, json};

use super::*;

const TIMING: Timing = Timing {
    period: Duration::from_millis(500),
    silence: Duration::from_secs(2),
    eviction_timeout: Duration::from_secs(10),
};
/// The same, in rounds.
pub const SILENCE: usize = 4;
pub const TIMEOUT: usize = 20;
pub const GRACE: usize = 2 * SILENCE;

#[derive(Default)]
pub struct Stored {
    pub nodes: BTreeMap<String, Value>,
    pub pods: BTreeMap<String, Value>,
    pub version: u64,
}

/// Nodes named by number, each with a pod of the same name.
///
/// A round takes a letter for each kubelet: `u` is up, `f` frozen, `k` killed, so that it refuses connections, `c` cut
/// off from the controller alone, `b` blind to all other nodes, `m` mute as a witness, and `s` sick.
pub struct World {
    pub fleet: Fleet,
    pub stored: Stored,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    queued: Vec<Name>,
    /// Witnesses' answers, each with the number of rounds that it still takes.
    under_way: Vec<(usize, Question, Testimony)>,
    pub asked: Vec<Question>,
    /// What was done to which pod.
    pub touched: Vec<(&'static str, String)>,
    pub events: Vec<&'static str>,
}

impl World {
    pub fn new(size: usize) -> Self {
        let (stored, nodes, pods, queued, under_way, asked, touched, events) = Default::default();
        let mut world =
            Self { fleet: Fleet::new(TIMING), stored, nodes, pods, queued, under_way, asked, touched, events };
        let metadata = json!({"annotations": {KUBELET_ADDRESS_ANNOTATION: "127.0.0.1:1"}});
        for name in (0..size).map(|index| index.to_string()) {
            world.put_node(&name, Some(json!({"metadata": metadata})));
            world.start_pod(&name, json!({"nodeName": name}));
        }
        world.run(1, &"u".repeat(size));
        world.events.clear();
        world
    }

    pub fn put_node(&mut self, name: &str, mut node: Option<Value>) {
        let version = self.stamp(name, &mut node);
        self.stored.nodes.remove(name);
        self.stored.nodes.extend(node.clone().map(|node| (name.into(), node)));
        let changes = vec![(Key::cluster_wide(name), node.map(|node| from_value(node).unwrap()))];
        self.fleet.node_changed(self.nodes.apply(Update::Changed { changes, version }).remove(0), version);
        self.queued.push(name.into());
    }

    pub fn put_pod(&mut self, name: &str, mut pod: Option<Value>) {
        let version = self.stamp(name, &mut pod);
        self.stored.pods.remove(name);
        self.stored.pods.extend(pod.clone().map(|pod| (name.into(), pod)));
        let changes = vec![(Key::new("n", name), pod.map(|pod| from_value(pod).unwrap()))];
        let changes = self.pods.apply(Update::Changed { changes, version });
        self.queued.extend(self.fleet.pod_changed(&changes[0]));
    }

    fn stamp(&mut self, name: &str, object: &mut Option<Value>) -> u64 {
        self.stored.version += 1;
        if let Some(object) = object {
            object["metadata"]["uid"] = name.into();
            object["metadata"]["resourceVersion"] = self.stored.version.to_string().into();
        }
        self.stored.version
    }

    pub fn start_pod(&mut self, name: &str, spec: Value) {
        self.put_pod(name, Some(json!({"spec": spec})));
        self.make_ready(name);
    }

    /// As its kubelet does.
    pub fn make_ready(&mut self, name: &str) {
        let mut pod = self.stored.pods[name].clone();
        set_status(&mut pod, json!({"conditions": [{"type": "Ready", "status": "True"}]}), &[]);
        self.put_pod(name, Some(pod));
    }

    pub fn set_taints(&mut self, name: &str, taints: Value) {
        let mut node = self.stored.nodes[name].clone();
        node["spec"]["taints"] = taints;
        self.put_node(name, Some(node));
    }

    /// A new leader, which knows only what is stored.
    pub fn elect(&mut self) {
        (self.fleet, self.nodes, self.pods) = (Fleet::new(TIMING), Cache::default(), Cache::default());
        self.under_way.clear();
        self.stored.nodes.clone().into_iter().for_each(|(name, node)| self.put_node(&name, Some(node)));
        self.stored.pods.clone().into_iter().for_each(|(name, pod)| self.put_pod(&name, Some(pod)));
        self.fleet.round(true);
    }

    pub fn apply(&mut self, write: Write) -> Result<u64, ApiError> {
        match write.operation.unwrap() {
            Operation::SetStatus(status) => {
                let (target, fields) = (status.target.unwrap(), from_slice(&status.json).unwrap());
                let objects = if target.resource == PODS { &self.stored.pods } else { &self.stored.nodes };
                let mut object = objects[&target.name].clone();
                set_status(&mut object, fields, &status.remove_conditions);
                if target.resource == PODS {
                    self.put_pod(&target.name, Some(object));
                    let is_cleared = status.remove_conditions == [NODE_LOST_CONDITION];
                    self.touched.push((if is_cleared { "cleared" } else { "marked" }, target.name));
                } else {
                    self.put_node(&target.name, Some(object));
                }
            }
            Operation::Patch(patch) => {
                let (name, mut patch) = (patch.target.unwrap().name, from_slice::<Value>(&patch.json).unwrap());
                let version = &patch["metadata"]["resourceVersion"];
                if !version.is_null() && *version != self.stored.nodes[&name]["metadata"]["resourceVersion"] {
                    return Err(ApiError::new(Reason::Conflict, "it has changed"));
                }
                let taints = patch["spec"]["taints"].take();
                self.set_taints(&name, if taints.is_null() { json!([]) } else { taints });
            }
            Operation::Delete(delete) => {
                let (name, forced) = (delete.target.unwrap().name, delete.grace_period_seconds == Some(0));
                let mut pod = self.stored.pods[&name].clone();
                pod["metadata"]["deletionGracePeriodSeconds"] = 30.into();
                self.put_pod(&name, (!forced).then_some(pod));
                self.touched.push((if forced { "removed" } else { "evicted" }, name));
            }
            other => panic!("unexpected {other:?}"),
        }
        Ok(self.stored.version)
    }

    pub fn plan(&mut self, name: &str) -> Vec<Write> {
        self.fleet.plan(&name.into(), &self.pods, Timestamp::UNIX_EPOCH)
    }

    pub fn settle(&mut self) {
        let limit = self.stored.version + 100;
        while let Some(name) = self.queued.pop() {
            let results = self.plan(&name).into_iter().map(|write| self.apply(write));
            let outcomes: Vec<_> = results.map(|result| Outcome { result, catch_up_version: 0 }).collect();
            self.events.extend(self.fleet.applied(&name, &outcomes).iter().map(|event| event.reason));
            assert!(self.stored.version < limit, "the plans never end");
        }
    }

    pub fn round(&mut self, afresh: bool, kubelets: &str) {
        let state = |name: &str| kubelets.as_bytes()[name.parse::<usize>().unwrap()];
        let Round { concerned, questions } = self.fleet.round(afresh);
        self.queued.extend(concerned);
        self.settle();
        for name in (0..kubelets.len()).map(|index| index.to_string()).filter(|name| b"ubms".contains(&state(name))) {
            let problems = Vec::from_iter((state(&name) == b's').then(|| "sick".into()));
            self.fleet.described(&name, GetNodeInfoResponse::default());
            if self.fleet.probed(&name, &ProbeResponse { problems, ..ProbeResponse::default() }) {
                self.queued.push(name.into());
            }
        }
        for question in questions {
            self.asked.push(question.clone());
            match (state(&question.witness), state(&question.node)) {
                (b'f' | b'k' | b'c' | b'm', _) => {}
                (b'b', _) | (_, b'k') => self.under_way.push((0, question, Testimony::Unreachable)),
                (_, b'f') => self.under_way.push((2, question, Testimony::Unreachable)),
                _ => self.under_way.push((0, question, Testimony::Reached)),
            }
        }
        for (rounds, question, testimony) in std::mem::take(&mut self.under_way) {
            if rounds > 0 {
                self.under_way.push((rounds - 1, question, testimony));
            } else if self.fleet.witnessed(&question, testimony) {
                self.queued.push(question.node);
                self.settle();
            }
        }
        self.settle();
    }

    /// Says what these rounds did to pods.
    pub fn run(&mut self, rounds: usize, kubelets: &str) -> String {
        self.settle();
        (0..rounds).for_each(|_| self.round(false, kubelets));
        self.touched.drain(..).map(|(what, pod)| format!("{what} {pod}")).collect::<Vec<_>>().join(", ")
    }

    pub fn node(&self, name: &str) -> &Node {
        self.nodes.get(&Key::cluster_wide(name)).unwrap()
    }

    pub fn pod(&self, name: &str) -> &Pod {
        self.pods.get(&Key::new("n", name)).unwrap()
    }

    pub fn reason(&self, name: &str) -> &str {
        self.node(name).ready.as_ref().map_or("", |ready| &ready.reason)
    }

    /// Without the domain of each key.
    pub fn taints(&self, name: &str) -> String {
        let taints = self.node(name).taints.iter();
        let taints = taints.map(|taint| format!("{}:{}", taint.key.rsplit('/').next().unwrap(), taint.effect));
        taints.collect::<Vec<_>>().join(" ")
    }
}

fn set_status(object: &mut Value, fields: Value, removed: &[String]) {
    let mut conditions = object["status"]["conditions"].as_array().cloned().unwrap_or_default();
    let new = fields["conditions"].as_array().cloned().unwrap_or_default();
    conditions.retain(|old| new.iter().all(|new| new["type"] != old["type"]));
    conditions.retain(|old| removed.iter().all(|kind| old["type"] != **kind));
    for (name, value) in fields.as_object().unwrap() {
        object["status"][name] = value.clone();
    }
    object["status"]["conditions"] = [conditions, new].concat().into();
}
