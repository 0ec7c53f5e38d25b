//! The store's logic without its I/O, and short ways to spell requests.

use jiff::Timestamp;
use muster_objects::{ApiError, Key};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{Collection, CreateRequest, DeleteRequest, PatchRequest, PatchType, Subresource, Target, Write};
use muster_rpc::Identity;
use serde_json::{Value, json};

use crate::claims::Ranges;
use crate::policy::Policy;
use crate::state::{Filter, State};
use crate::write::{Context, Decision, Staged};

pub struct Bench {
    pub state: State,
    pub policy: Policy,
    pub now: Timestamp,
    pub caller: Identity,
}

impl Bench {
    /// With the namespaces `default` and `other`.
    pub fn new() -> Self {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let mut bench =
            Self { state: State::new(0), policy: policy("10.96.0.0/16"), now, caller: Identity::administrator() };
        for name in ["default", "other"] {
            bench.write(create("namespaces", &json!({"metadata": {"name": name}}))).unwrap();
        }
        bench
    }

    pub fn decide(&self, write: Write) -> Result<Decision, ApiError> {
        let (staged, random) = (&Staged::default(), &mut fastrand::Rng::with_seed(1));
        Context { state: &self.state, staged, policy: &self.policy, caller: &self.caller, now: self.now, random }
            .decide(write)
    }

    /// Decides and applies. Gives the object afterwards.
    pub fn write(&mut self, write: Write) -> Result<Value, ApiError> {
        self.round(vec![(self.caller.clone(), write)]).remove(0)
    }

    /// As the writer does: in as few commits as hold them, and with the status of the quotas that they use.
    pub fn round(&mut self, writes: Vec<(Identity, Write)>) -> Vec<Result<Value, ApiError>> {
        let mut staged = Staged::default();
        let results = writes.into_iter().map(|(caller, write)| self.stage(&mut staged, &caller, write)).collect();
        for write in staged.take_quota_writes(&self.state) {
            self.stage(&mut staged, &Identity::administrator(), write).unwrap();
        }
        self.commit(&mut staged);
        results
    }

    fn stage(&mut self, staged: &mut Staged, caller: &Identity, write: Write) -> Result<Value, ApiError> {
        let random = &mut fastrand::Rng::with_seed(1);
        let decision = Context { state: &self.state, staged, policy: &self.policy, caller, now: self.now, random }
            .decide(write)?;
        if let Some(change) = decision.change {
            if !staged.has_room_for(&change) {
                self.commit(staged);
            }
            staged.push(change);
        }
        Ok(serde_json::from_slice(&decision.result.object.unwrap().json).unwrap())
    }

    fn commit(&mut self, staged: &mut Staged) {
        staged.take().into_iter().for_each(|change| self.state.apply(change));
    }

    /// Keeps nothing but the objects.
    pub fn restart(&mut self) {
        let mut loaded = State::new(self.state.version());
        for kind in muster_kinds::all() {
            self.state.select(&Filter::namespace(kind, ""), None).for_each(|record| loaded.restore(record.clone()));
        }
        self.state = loaded;
    }

    pub fn get(&self, target: &Target) -> Option<Value> {
        let found =
            self.state.get(self.state.kind(&target.resource).unwrap(), &Key::new(&target.namespace, &target.name));
        found.map(|record| record.parse().unwrap())
    }
}

/// With four node ports.
pub fn policy(cluster_ips: &str) -> Policy {
    let ranges = Ranges { cluster_ips: cluster_ips.parse().unwrap(), node_ports: 30000..=30003 };
    Policy { ranges, pod_eviction_timeout: std::time::Duration::from_secs(300) }
}

pub fn pod_target(name: &str) -> Target {
    Target::new("pods", "default", name)
}

/// In the object's own namespace, or else in `default`.
pub fn create(resource: &str, object: &Value) -> Write {
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default").into();
    Operation::Create(CreateRequest {
        resource: resource.into(),
        namespace,
        json: object.to_string().into(),
        options: None,
    })
    .into()
}

pub fn patch_as(patch_type: PatchType, target: &Target, subresource: Subresource, patch: &Value) -> Write {
    let (target, json) = (Some(target.clone()), patch.to_string().into());
    Operation::Patch(PatchRequest {
        target,
        subresource: subresource.into(),
        patch_type: patch_type.into(),
        json,
        options: None,
    })
    .into()
}

pub fn patch(target: &Target, patch: &Value) -> Write {
    patch_as(PatchType::Merge, target, Subresource::Unspecified, patch)
}

pub fn delete(target: &Target, grace_period_seconds: Option<i64>) -> Write {
    Operation::Delete(DeleteRequest { target: Some(target.clone()), grace_period_seconds, ..DeleteRequest::default() })
        .into()
}

pub fn pods(namespace: &str, labels: &str, fields: &str) -> Filter {
    let (resource, namespace) = ("pods".into(), namespace.into());
    Filter::parse(
        Some(Collection {
            resource,
            namespace,
            label_selector: labels.into(),
            field_selector: fields.into(),
            ..Collection::default()
        }),
        &State::new(0),
    )
    .unwrap()
}
