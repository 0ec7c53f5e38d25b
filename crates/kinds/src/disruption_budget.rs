//! PodDisruptionBudgets.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, metadata, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::POD_DISRUPTION_BUDGETS,
    group: "policy",
    version: "v1",
    api_version: "policy/v1",
    kind: "PodDisruptionBudget",
    plural: "poddisruptionbudgets",
    singular: "poddisruptionbudget",
    short_names: &["pdb"],
    namespaced: true,
    has_status: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Min Available", "The fewest pods that must stay ready."),
        Column::text("Max Unavailable", "The most pods that may be unready."),
        Column::integer("Allowed Disruptions", "How many pods may be evicted now."),
        Column::AGE,
    ],
    rules: &Budgets,
    ..Kind::PLAIN
};

const BOUNDS: [&str; 2] = ["minAvailable", "maxUnavailable"];
const COUNTS: [&str; 4] = ["currentHealthy", "desiredHealthy", "disruptionsAllowed", "expectedPods"];
const UNHEALTHY_POLICY: &str = "unhealthyPodEvictionPolicy";

struct Budgets;

impl Rules for Budgets {
    fn fill_defaults(&self, budget: &mut Value, _: Option<&Value>) {
        budget.map_at("spec");
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(COUNTS.into_iter().map(|name| (name, json!(0))).collect())
    }

    fn validate(&self, budget: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&budget["spec"], root.child("spec"));
        if BOUNDS.iter().all(|name| !spec[name].is_null()) {
            at.invalid(spec, "minAvailable and maxUnavailable cannot be both set");
        }
        for name in BOUNDS.into_iter().filter(|name| !spec[name].is_null()) {
            workload::check_partial_bound(&spec[name], &at.child(name));
        }
        if let Some(selector) = at.child("selector").decode(&spec["selector"]) {
            metadata::check_label_selector(&selector, &at.child("selector"));
        }
        if let Some(policy) = spec[UNHEALTHY_POLICY].as_str() {
            at.child(UNHEALTHY_POLICY).one_of(policy, &["AlwaysAllow", "IfHealthyBudget"]);
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        workload::check_counts(status, &COUNTS, &[], at);
    }

    fn cells(&self, budget: &Value, now: Timestamp) -> Vec<Value> {
        let [least, most] = BOUNDS.map(|name| match &budget["spec"][name] {
            Value::Number(pods) => pods.to_string().into(),
            other => table::text_or(other.text(), "N/A"),
        });
        let allowed = budget["status"]["disruptionsAllowed"].integer();
        vec![table::name(budget), least, most, allowed.into(), table::age(budget, now)]
    }
}
