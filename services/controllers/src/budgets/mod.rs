//! Keeps each PodDisruptionBudget's status. Evictions do not wait for it, since the store counts for itself.

mod status;

use std::convert::Infallible;

use futures_util::future::select_all;
use jiff::Timestamp;
use muster_control::{Controller, Mirror, Plan, Store, while_any, writes};
use muster_objects::Key;
use muster_objects::budget::{Member, SCALED_KINDS, Scaled};
use muster_objects::well_known::{POD_DISRUPTION_BUDGETS, PODS};
use muster_proto::v1::{Collection, Preconditions};

use self::status::Budget;

pub async fn run(store: &Store) -> Infallible {
    while_any(store, POD_DISRUPTION_BUDGETS, async || muster_control::run(Budgets::new(store), store).await).await
}

struct Budgets {
    budgets: Mirror<Budget>,
    pods: Mirror<Member>,
    workloads: [(&'static str, Mirror<Scaled>); SCALED_KINDS.len()],
}

impl Budgets {
    fn new(store: &Store) -> Self {
        Self {
            budgets: Mirror::new(store, Collection::all(POD_DISRUPTION_BUDGETS)),
            pods: Mirror::new(store, Collection::all(PODS)),
            workloads: SCALED_KINDS.map(|(_, resource)| {
                (
                    resource,
                    Mirror::new(
                        store,
                        Collection::all(if resource.starts_with("stateful") { "deployments.apps" } else { resource }),
                    ),
                )
            }),
        }
    }
}

impl Controller for Budgets {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        let workloads = select_all(self.workloads.iter_mut().map(|(_, mirror)| Box::pin(mirror.changed())));
        let mut concerned = Vec::new();
        tokio::select! {
            changes = self.budgets.changed() => concerned.extend(changes.into_iter().map(|change| change.key)),
            changes = self.pods.changed() => {
                for change in changes.iter().filter(|change| change.old != change.new) {
                    let covers = |budget: &Budget| change.old.iter().chain(&change.new).any(|pod| budget.covers(pod));
                    let budgets = self.budgets.in_namespace(&change.key.namespace);
                    concerned.extend(budgets.filter(|(_, budget)| covers(budget)).map(|(key, _)| key.clone()));
                }
            }
            (changes, ..) = workloads => {
                for change in changes.iter().filter(|change| change.old != change.new) {
                    concerned.extend(self.budgets.in_namespace(&change.key.namespace).map(|(key, _)| key.clone()));
                }
            }
        }
        concerned
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        let workloads = self.workloads.iter().map(|(resource, mirror)| (*resource, mirror.version()));
        [(POD_DISRUPTION_BUDGETS, self.budgets.version()), (PODS, self.pods.version())].into_iter().chain(workloads)
    }

    fn plan(&mut self, key: &Key, _: Timestamp) -> Plan {
        let Some(budget) = self.budgets.get(key) else { return Plan::default() };
        let find = |resource: &str, name: &str| {
            let (_, mirror) = self.workloads.iter().find(|(each, _)| *each == resource)?;
            mirror.get(&Key::new(&key.namespace, name)).map(|found| Scaled::clone(found))
        };
        let status = budget.next_status(self.pods.in_namespace(&key.namespace).map(|(_, pod)| &**pod), find);
        let target = writes::target(POD_DISRUPTION_BUDGETS, key);
        let write =
            status.map(|status| writes::set_status(target, Preconditions::uid(&budget.metadata.uid), &status, &[]));
        Plan { writes: Vec::from_iter(write), again_after: None }
    }
}
