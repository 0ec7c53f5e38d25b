//! The workloads, and what users do to them during the storm.

use anyhow::Result;
use muster_control::writes;
use muster_objects::well_known::{
    DEFAULT_NAMESPACE, NAMESPACES, NODES, PODS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS,
};
use muster_proto::v1::{Preconditions, Target, Write};
use serde_json::{Value, json};

use crate::calls::Call;
use crate::network::{Party, Trouble};
use crate::world::World;

const SETS: [&str; 2] = ["web", "db"];
const QUOTA: &str = "limits";

fn target(resource: &str, name: &str) -> Target {
    Target::new(resource, DEFAULT_NAMESPACE, name)
}

impl World<'_> {
    pub fn install_workloads(&mut self) -> Result<()> {
        let mut writes = vec![writes::create(NAMESPACES, "", &json!({"metadata": {"name": DEFAULT_NAMESPACE}}))];
        if !self.one_in(3) {
            let quota = json!({"metadata": {"name": QUOTA}, "spec": self.any_limits()});
            writes.push(writes::create(RESOURCE_QUOTAS, DEFAULT_NAMESPACE, &quota));
        }
        for name in SETS.into_iter().take(self.random.usize(1..=SETS.len())) {
            let annotations = json!({"muster.io/cover": (!self.one_in(6)).to_string()});
            let template = json!({"metadata": {"labels": {"app": name}}, "spec": self.any_pod_spec()});
            let (replicas, min_ready) = (self.random.u8(1..=4), self.random.u8(..2) * 2);
            let spec = json!({"replicas": replicas, "minReadySeconds": min_ready, "template": template});
            let set = json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec});
            writes.push(writes::create(REPLICATION_CONTROLLERS, DEFAULT_NAMESPACE, &set));
        }
        let outcomes = self.apply(&Call::new(Party::User, writes))?;
        Ok(outcomes.into_iter().try_for_each(|outcome| outcome.result.map(drop))?)
    }

    pub fn act_as_user(&mut self) -> Result<()> {
        match self.any_action().filter(|_| self.store.is_some()) {
            Some(write) => self.serve(Call::new(Party::User, vec![write])),
            None => Ok(()),
        }
    }

    fn any_action(&mut self) -> Option<Write> {
        let patch = |target, spec| writes::merge_patch(target, &json!({"spec": spec}));
        let set = target(REPLICATION_CONTROLLERS, self.random.choice(self.books.sets.keys())?);
        Some(match self.random.u8(..10) {
            0..3 => patch(set, json!({"replicas": self.random.u8(..=4)})),
            3 => patch(set, json!({"template": {"spec": self.any_pod_spec()}})),
            4..6 => self.books.quota.is_some().then(|| patch(target(RESOURCE_QUOTAS, QUOTA), self.any_limits()))?,
            6..8 => writes::delete(self.any_pod()?, Preconditions::default(), self.one_in(3).then_some(0)),
            8 => writes::set_status(self.any_pod()?, Preconditions::default(), &json!({"phase": "Failed"}), &[]),
            _ => {
                let index = self.random.usize(..self.kubelets.len());
                let kubelet = self.kubelets.get_mut(index)?;
                self.network.has(Trouble::Down(Party::Node(index))).then(|| {
                    kubelet.was_deleted = true;
                    writes::delete(Target::new(NODES, "", &kubelet.name), Preconditions::default(), None)
                })?
            }
        })
    }

    fn any_pod(&mut self) -> Option<Target> {
        self.random.choice(self.books.pods.keys()).map(|name| target(PODS, name))
    }

    fn any_pod_spec(&mut self) -> Value {
        let requests = json!({"cpu": format!("{}m", self.random.u32(1..=2) * 100)});
        json!({"containers": [{"name": "main", "image": "pause", "resources": {"requests": requests}}]})
    }

    fn any_limits(&mut self) -> Value {
        let (pods, cpu) = (self.random.u8(3..=7).to_string(), format!("{}m", self.random.u32(5..=12) * 100));
        json!({"hard": {"pods": pods, "requests.cpu": cpu}})
    }
}
