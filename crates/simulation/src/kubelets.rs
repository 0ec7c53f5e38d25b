//! A model of the kubelets: each registers its Node, starts its pods, and removes those that are being deleted.

use std::sync::Arc;

use muster_control::writes;
use muster_objects::well_known::{DEFAULT_NAMESPACE, KUBELET_ADDRESS_ANNOTATION, NODES, PODS};
use muster_proto::v1::{GetNodeInfoResponse, Preconditions, ProbeResponse, Target, Write};
use serde_json::json;

use crate::Plant;
use crate::books::Pod;
use crate::calls::Call;
use crate::network::{Party, Trouble};
use crate::world::{Event, Millis, TICK, World};

pub struct Kubelet {
    pub name: Arc<str>,
    /// How many pods fit.
    pub room: usize,
    /// Whether a user has ever deleted its Node.
    pub was_deleted: bool,
    store_link_down_for: Millis,
}

impl Kubelet {
    pub fn new(index: usize, room: usize) -> Self {
        Self { name: format!("{:?}", Party::Node(index)).into(), room, was_deleted: false, store_link_down_for: 0 }
    }

    pub fn answer_probe(&self) -> ProbeResponse {
        let down_for = std::time::Duration::from_millis(self.store_link_down_for);
        let store_link_down_for = down_for.try_into().ok().filter(|_| !down_for.is_zero());
        ProbeResponse { store_link_down_for, ..ProbeResponse::default() }
    }

    pub fn describe(&self, plant: Option<Plant>) -> GetNodeInfoResponse {
        let room = self.room + usize::from(plant == Some(Plant::InflatedRoom));
        let amounts = [("cpu", "8".into()), ("memory", "8Gi".into()), ("pods", room.to_string())];
        let amounts = amounts.map(|(name, amount)| (name.to_owned(), amount));
        GetNodeInfoResponse { capacity: amounts.clone().into(), allocatable: amounts.into(), ..Default::default() }
    }

    fn register(&self) -> Write {
        let metadata = json!({"name": self.name, "annotations": {KUBELET_ADDRESS_ANNOTATION: "192.0.2.1:10250"}});
        writes::create(NODES, "", &json!({"metadata": metadata}))
    }
}

fn tend(pod: &Pod) -> Option<Write> {
    let target = || Target::new(PODS, DEFAULT_NAMESPACE, &pod.metadata.name);
    if pod.is_deleting() {
        return Some(writes::delete(target(), Preconditions::uid(&pod.metadata.uid), Some(0)));
    }
    (pod.is_active() && !pod.is_ready()).then(|| {
        // With the version, it cannot bring back a pod that has failed meanwhile.
        let seen = Preconditions { resource_version: pod.version, ..Preconditions::uid(&pod.metadata.uid) };
        let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        writes::set_status(target(), seen, &status, &[])
    })
}

impl World<'_> {
    pub fn tend_kubelets(&mut self) {
        for index in 0..self.kubelets.len() {
            let (party, kubelet) = (Party::Node(index), &mut self.kubelets[index]);
            let is_linked = self.network.joins(party, Party::Store);
            let is_waiting = !is_linked && !self.network.has(Trouble::Down(party));
            kubelet.store_link_down_for = if is_waiting { kubelet.store_link_down_for + TICK } else { 0 };
            if !is_linked || self.random.bool() {
                continue;
            }
            let mut writes =
                Vec::from_iter((!self.books.nodes.contains_key(&kubelet.name)).then(|| kubelet.register()));
            writes.extend(self.books.pods_on(&kubelet.name).filter_map(tend));
            if !writes.is_empty() {
                let latency = self.latency();
                self.after(latency, Event::Call(Call::new(party, writes)));
            }
        }
    }
}
