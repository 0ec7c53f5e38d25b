//! The real planners under the real executor. Each is wired as in its service's `controller.rs`, less the I/O.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use jiff::Timestamp;
use muster_control::simulated::{Batch, Executor};
use muster_control::{Cache, Change, Controller, Outcome, Plan, Update};
use muster_node_controller::simulated as nodes;
use muster_objects::well_known::{NODES, PODS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS};
use muster_proto::v1::{Object, Write};
use muster_replication_controller::simulated as replication;
use muster_scheduler::simulated as scheduling;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::Instant;

use crate::probes::{Prober, TIMING};
use crate::processes::{NODE_CONTROLLER, REPLICATION_CONTROLLER};
use crate::world::{EVICTION_TIMEOUT, World};

pub enum Planner {
    Nodes(Box<Running<Nodes>>, Prober),
    Other(Box<dyn Driver>),
}

impl Planner {
    pub fn new(role: usize, world: &mut World<'_>) -> Self {
        match role {
            NODE_CONTROLLER => {
                let (nodes, pods) = Default::default();
                let wired = Nodes { fleet: nodes::Fleet::new(TIMING), nodes, pods };
                Self::Nodes(Running::new(wired), Prober::new(world.kubelets.len(), world.now))
            }
            REPLICATION_CONTROLLER => {
                let (sets, pods, quotas) = Default::default();
                let replicas = replication::Replicas::new(world.random.fork(), EVICTION_TIMEOUT);
                Self::Other(Running::new(Replication { replicas, sets, pods, quotas }))
            }
            _ => Self::Other(Running::new(Scheduler::default())),
        }
    }

    pub fn driver(&mut self) -> &mut dyn Driver {
        match self {
            Self::Nodes(running, _) => &mut **running,
            Self::Other(driver) => &mut **driver,
        }
    }
}

/// An executor, whatever its planner.
pub trait Driver {
    fn resources(&self) -> &'static [&'static str];
    fn version_of(&self, resource: &str) -> Option<u64>;
    fn take_in(&mut self, resource: &str, update: Update<Object>, now: Timestamp) -> Result<()>;
    fn next_due(&self, now: Instant) -> Option<Instant>;
    fn plan(&mut self, batch: u64, now: Instant, wall_clock: Timestamp) -> Vec<Write>;
    fn finish(&mut self, batch: u64, outcomes: Vec<Outcome>, now: Instant);
}

/// Stands in for [`Controller::observe`].
pub trait Wired: Controller {
    const RESOURCES: &[&str];

    fn changed(&mut self, resource: &str, update: Update<Object>, now: Timestamp) -> Result<Vec<Self::Key>>;
}

pub struct Running<C: Wired> {
    pub executor: Executor<C>,
    in_flight: BTreeMap<u64, Batch<C::Key>>,
}

impl<C: Wired> Running<C> {
    fn new(controller: C) -> Box<Self> {
        Box::new(Self { executor: Executor::new(controller), in_flight: BTreeMap::new() })
    }
}

impl<C: Wired> Driver for Running<C> {
    fn resources(&self) -> &'static [&'static str] {
        C::RESOURCES
    }

    fn version_of(&self, resource: &str) -> Option<u64> {
        self.executor.controller.versions().find(|(each, _)| *each == resource)?.1
    }

    fn take_in(&mut self, resource: &str, update: Update<Object>, now: Timestamp) -> Result<()> {
        let keys = self.executor.controller.changed(resource, update, now)?;
        self.executor.observed(keys);
        Ok(())
    }

    fn next_due(&self, now: Instant) -> Option<Instant> {
        self.executor.next_due(now, self.in_flight.len())
    }

    fn plan(&mut self, number: u64, now: Instant, wall_clock: Timestamp) -> Vec<Write> {
        let batch = self.executor.plan(now, wall_clock);
        let writes = batch.writes.clone();
        if !writes.is_empty() {
            self.in_flight.insert(number, batch);
        }
        writes
    }

    fn finish(&mut self, number: u64, outcomes: Vec<Outcome>, now: Instant) {
        if let Some(batch) = self.in_flight.remove(&number) {
            self.executor.finish(batch, outcomes, now);
        }
    }
}

fn apply<V: DeserializeOwned>(cache: &mut Cache<V>, update: Update<Object>) -> Result<Vec<Change<V>>> {
    let view = |object: Object| serde_json::from_slice(&object.json);
    Ok(cache.apply(match update {
        Update::Listed { objects, version } => {
            let objects = objects.into_iter().map(|(key, object)| Ok((key, view(object)?)));
            Update::Listed { objects: objects.collect::<Result<_>>()?, version }
        }
        Update::Changed { changes, version } => {
            let changes = changes.into_iter().map(|(key, object)| Ok((key, object.map(view).transpose()?)));
            Update::Changed { changes: changes.collect::<Result<_>>()?, version }
        }
        Update::Interrupted(error) => bail!(error),
    }))
}

pub struct Nodes {
    pub fleet: nodes::Fleet,
    pub nodes: Cache<nodes::Node>,
    pub pods: Cache<nodes::Pod>,
}

impl Wired for Nodes {
    const RESOURCES: &[&str] = &[NODES, PODS];

    fn changed(&mut self, resource: &str, update: Update<Object>, _: Timestamp) -> Result<Vec<nodes::Name>> {
        if resource == PODS {
            let changes = apply(&mut self.pods, update)?;
            return Ok(changes.iter().filter_map(|change| self.fleet.pod_changed(change)).collect());
        }
        let (changes, version) = (apply(&mut self.nodes, update)?, self.nodes.version().unwrap_or(0));
        let names = changes.iter().map(|change| change.key.name.clone()).collect();
        changes.into_iter().for_each(|change| self.fleet.node_changed(change, version));
        Ok(names)
    }
}

impl Controller for Nodes {
    type Key = nodes::Name;

    async fn observe(&mut self) -> Vec<Self::Key> {
        std::future::pending().await
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(NODES, self.nodes.version()), (PODS, self.pods.version())].into_iter()
    }

    fn plan(&mut self, name: &Self::Key, now: Timestamp) -> Plan {
        Plan { writes: self.fleet.plan(name, &self.pods, now), again_after: None }
    }

    fn applied(&mut self, name: &Self::Key, _: &[Write], outcomes: &[Outcome]) {
        self.fleet.applied(name, outcomes);
    }
}

struct Replication {
    replicas: replication::Replicas,
    sets: Cache<replication::Set>,
    pods: Cache<replication::Pod>,
    quotas: Cache<IgnoredAny>,
}

impl Wired for Replication {
    const RESOURCES: &[&str] = &[REPLICATION_CONTROLLERS, PODS, RESOURCE_QUOTAS];

    fn changed(&mut self, resource: &str, update: Update<Object>, now: Timestamp) -> Result<Vec<replication::Uid>> {
        let (replicas, mut concerned) = (&mut self.replicas, Vec::new());
        match resource {
            PODS => apply(&mut self.pods, update)?.iter().for_each(|it| replicas.pod_changed(it, now, &mut concerned)),
            RESOURCE_QUOTAS => {
                let changes = apply(&mut self.quotas, update)?;
                concerned.extend(changes.iter().flat_map(|it| replicas.limits_changed(&it.key.namespace)));
            }
            _ => {
                let changes = apply(&mut self.sets, update)?.into_iter();
                concerned
                    .extend(changes.filter_map(|it| replicas.set_changed(&replication::REPLICATION_CONTROLLER, it)));
            }
        }
        Ok(concerned)
    }
}

impl Controller for Replication {
    type Key = replication::Uid;

    async fn observe(&mut self) -> Vec<Self::Key> {
        std::future::pending().await
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(REPLICATION_CONTROLLERS, self.sets.version()), (PODS, self.pods.version())].into_iter()
    }

    fn plan(&mut self, uid: &Self::Key, now: Timestamp) -> Plan {
        self.replicas.plan(uid, &self.pods, now)
    }

    fn applied(&mut self, uid: &Self::Key, _: &[Write], outcomes: &[Outcome]) {
        self.replicas.applied(uid, outcomes);
        self.replicas.take_events();
    }
}

#[derive(Default)]
struct Scheduler {
    planner: scheduling::Planner,
    nodes: Cache<scheduling::Node>,
    pods: Cache<scheduling::Pod>,
    sent: Vec<scheduling::Decision>,
}

impl Wired for Scheduler {
    const RESOURCES: &[&str] = &[NODES, PODS];

    fn changed(&mut self, resource: &str, update: Update<Object>, _: Timestamp) -> Result<Vec<()>> {
        match resource {
            PODS => apply(&mut self.pods, update)?.into_iter().for_each(|change| self.planner.pod_changed(change)),
            _ => apply(&mut self.nodes, update)?.into_iter().for_each(|change| self.planner.node_changed(change)),
        }
        Ok(Vec::from_iter(self.planner.has_work().then_some(())))
    }
}

impl Controller for Scheduler {
    type Key = ();

    async fn observe(&mut self) -> Vec<()> {
        std::future::pending().await
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(PODS, self.pods.version()), (NODES, self.nodes.version())].into_iter()
    }

    fn plan(&mut self, (): &(), now: Timestamp) -> Plan {
        let again_after;
        (self.sent, again_after) = self.planner.plan(now);
        Plan { writes: self.sent.iter().map(scheduling::write_for).collect(), again_after }
    }

    fn applied(&mut self, (): &(), _: &[Write], outcomes: &[Outcome]) {
        let sent = std::mem::take(&mut self.sent).into_iter().zip(outcomes);
        sent.filter(|(_, outcome)| outcome.result.is_err()).for_each(|(sent, _)| self.planner.refused(&sent.key));
    }
}
