//! Evicting: a deletion that a disruption budget may refuse. The pods are counted here and now, and not read from the
//! budget's status, so no number of evictions at once can exceed it.

use std::sync::Arc;

use muster_objects::budget::{BUDGET_CAUSE, BudgetSpec, Member};
use muster_objects::placement::DISRUPTION_TARGET;
use muster_objects::well_known::{POD_DISRUPTION_BUDGETS, PODS};
use muster_objects::{ApiError, Cause, Key, Reason};
use muster_proto::v1::Evict;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Context, Draft, kind_of, section};
use crate::record::Record;
use crate::state::Filter;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Budget {
    spec: BudgetSpec,
}

impl Context<'_> {
    pub(super) fn evict(&self, Evict { deletion, preemption }: Evict) -> Result<Draft, ApiError> {
        let request = deletion.unwrap_or_default();
        let address = self.address(request.target.clone())?;
        if address.kind.resource != PODS {
            return Err(ApiError::bad_request("only pods can be evicted"));
        }
        let (pod, reason, message) = if preemption.is_empty() {
            (self.existing(&address, "create", "eviction")?, "EvictionByEvictionAPI", "Eviction API: evicting")
        } else {
            self.existing(&address, "patch", "status")?;
            (self.existing(&address, "delete", "")?, "PreemptionByScheduler", &*preemption)
        };
        let mut draft = self.mark_deleted(pod.clone(), request)?;
        if preemption.is_empty() {
            self.check_budget(&pod)?;
        }
        self.mark_disrupted(&pod, &mut draft, reason, message);
        Ok(draft)
    }

    /// Tells a Job's failure policy that the cluster ended the pod. The first cause of a deletion stands.
    pub(super) fn mark_disrupted(&self, pod: &Record, draft: &mut Draft, reason: &str, message: &str) {
        if !pod.is_deleting {
            let condition = json!({"type": DISRUPTION_TARGET, "status": "True", "reason": reason, "message": message});
            self.merge_conditions(section(&mut draft.object, "status"), vec![condition], &[]);
        }
    }

    fn check_budget(&self, record: &Record) -> Result<(), ApiError> {
        let (pod, namespace) = (view::<Member>(record)?, &*record.key.namespace);
        if pod.is_idle {
            return Ok(());
        }
        let mut budgets = Vec::new();
        for budget in self.all_current(POD_DISRUPTION_BUDGETS, namespace, |_| true)? {
            let Budget { spec } = view(&budget)?;
            budgets.extend(spec.covers(&pod.labels).then(|| (budget.key.name.clone(), spec)));
        }
        let (name, budget) = match &budgets[..] {
            [] => return Ok(()),
            [only] => only,
            _ => {
                let why =
                    "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
                return Err(ApiError::internal(why));
            }
        };
        let members = self.all_current(PODS, namespace, |other| budget.covers(&other.labels))?;
        let members = members.iter().map(|member| view(member)).collect::<Result<Vec<Member>, _>>()?;
        let members = Vec::from_iter(&members);
        if budget.is_indifferent_to(&pod, &members) {
            return Ok(());
        }
        let find =
            |resource: &str, name: &str| view(self.get(kind_of(resource).ok()?, &Key::new(namespace, name))?).ok();
        let why = match budget.standing(&members, find) {
            Ok(standing) if pod.may_go(standing) => return Ok(()),
            Ok(standing) => format!("needs {} healthy pods and has {} currently", standing.desired, standing.healthy),
            Err(why) => format!("cannot be counted: {why}"),
        };
        let causes = vec![Cause::new(BUDGET_CAUSE, "", format_args!("The disruption budget {name} {why}"))];
        let message = "Cannot evict pod as it would violate the pod's disruption budget.";
        Err(ApiError { causes, ..ApiError::new(Reason::TooManyRequests, message) })
    }

    /// Some objects of a namespace, as the writes so far have left them.
    pub(super) fn all_current(
        &self,
        resource: &str,
        namespace: &str,
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Vec<Arc<Record>>, ApiError> {
        let kind = kind_of(resource)?;
        let filter = Filter::namespace(kind, namespace);
        let stored =
            self.state.select(&filter, None).filter(|it| wanted(it) && self.staged.get(kind, &it.key).is_none());
        let staged = self.staged.changes().iter().filter_map(|change| change.live());
        let staged = staged.filter(|it| it.kind.resource == resource && filter.matches(it) && wanted(it));
        Ok(stored.chain(staged).cloned().collect())
    }
}

fn view<T: DeserializeOwned>(record: &Record) -> Result<T, ApiError> {
    let unreadable = |error| format!("{} {} is unreadable: {error}", record.kind.resource, record.key);
    serde_json::from_slice(&record.json).map_err(|error| ApiError::internal(unreadable(error)))
}

#[cfg(test)]
mod tests {
    use muster_control::writes::{evict, preempt, set_status};
    use muster_proto::v1::{Preconditions, Write};
    use muster_rpc::Service;
    use muster_testkit::objects::{condition, pod};
    use serde_json::Value;

    use super::*;
    use crate::testing::*;

    fn budget(name: &str, least: u32) -> Write {
        let spec = json!({"selector": {}, "minAvailable": least});
        create(POD_DISRUPTION_BUDGETS, &json!({"metadata": {"name": name}, "spec": spec}))
    }

    fn with_ready_pods(names: &[&str]) -> Bench {
        let mut bench = Bench::new();
        for name in names {
            let mut bound = pod(name);
            bound["spec"]["nodeName"] = "node-1".into();
            bound["spec"]["terminationGracePeriodSeconds"] = 30.into();
            bench.write(create(PODS, &bound)).unwrap();
            let ready = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            bench.write(set_status(pod_target(name), Preconditions::default(), &ready, &[])).unwrap();
        }
        bench
    }

    fn eviction(name: &str) -> Write {
        evict(&Key::new("default", name), "")
    }

    fn cause(pod: &Value) -> &Value {
        &condition(pod, DISRUPTION_TARGET)["reason"]
    }

    #[test]
    fn evictions_in_one_commit_stop_at_a_budget_made_in_that_commit() {
        let mut bench = with_ready_pods(&["a", "b", "c", "d"]);
        let writes = [budget("web", 2)].into_iter().chain(["a", "b", "c", "d", "a"].map(eviction));
        let results = bench.round(writes.map(|write| (bench.caller.clone(), write)).collect());
        assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, true, true, false, false, true]);
        assert_eq!(cause(results[1].as_ref().unwrap()), "EvictionByEvictionAPI");
        let refusal = results[3].as_ref().unwrap_err();
        assert_eq!((refusal.reason, refusal.is_transient()), (Reason::TooManyRequests, false));
        assert_eq!(refusal.causes[0].message, "The disruption budget web needs 2 healthy pods and has 2 currently");
    }

    #[test]
    fn a_deletion_is_a_disruption_only_from_the_node_controller() {
        let mut bench = with_ready_pods(&["a", "b", "c"]);
        assert!(cause(&bench.write(delete(&pod_target("a"), None)).unwrap()).is_null());
        bench.caller = Service::NodeController.identity();
        assert_eq!(cause(&bench.write(delete(&pod_target("b"), None)).unwrap()), "DeletionByTaintManager");
        assert_eq!(cause(&bench.write(delete(&pod_target("c"), Some(0))).unwrap()), "DeletionByPodGC");
    }

    #[test]
    fn two_budgets_refuse_a_running_pod_but_not_a_pending_one() {
        let mut bench = with_ready_pods(&["a"]);
        for write in [budget("one", 0), budget("two", 0), create(PODS, &pod("pending")), eviction("pending")] {
            bench.write(write).unwrap();
        }
        assert_eq!(bench.write(eviction("a")).unwrap_err().reason, Reason::InternalError);
    }

    #[test]
    fn preemption_passes_a_budget_and_needs_the_right_to_delete() {
        let (mut bench, key) = (with_ready_pods(&["a"]), Key::new("default", "a"));
        bench.write(budget("web", 1)).unwrap();
        bench.caller = Service::Gateway.identity();
        for write in [eviction("a"), preempt(&key, "", "room")] {
            assert_eq!(bench.write(write).unwrap_err().reason, Reason::Forbidden);
        }
        bench.caller = Service::Scheduler.identity();
        assert_eq!(bench.write(preempt(&key, "another", "room")).unwrap_err().reason, Reason::Conflict);
        assert_eq!(cause(&bench.write(preempt(&key, "", "room")).unwrap()), "PreemptionByScheduler");
    }
}
