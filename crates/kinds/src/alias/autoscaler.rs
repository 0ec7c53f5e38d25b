//! HorizontalPodAutoscalers as `autoscaling/v1` has them, where the only metric is the use of CPU.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Alias, take};
use crate::Kind;
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::stored_only::autoscaler::KIND as STORED;

pub const ALIAS: Alias = Alias {
    name: "horizontalpodautoscalers.autoscaling/v1",
    kind: Kind { version: "v1", api_version: "autoscaling/v1", rules: &Autoscalers, ..STORED },
    selectable_fields: &[],
    show,
    store,
};

/// How the spec or the status differs between the versions.
struct Section {
    name: &'static str,
    percentage: &'static str,
    metrics: &'static str,
    /// The member of a metric that has its value.
    value: &'static str,
    hidden: &'static str,
}

const SECTIONS: [Section; 2] = [
    Section {
        name: "spec",
        percentage: "targetCPUUtilizationPercentage",
        metrics: "metrics",
        value: "target",
        hidden: "behavior",
    },
    Section {
        name: "status",
        percentage: "currentCPUUtilizationPercentage",
        metrics: "currentMetrics",
        value: "current",
        hidden: "conditions",
    },
];

impl Section {
    fn percentage_in<'a>(&self, metric: &'a Value) -> Option<&'a Value> {
        let resource = &metric["resource"];
        resource[self.value].get("averageUtilization").filter(|_| resource["name"] == "cpu")
    }
}

fn show(autoscaler: &mut Value) {
    for section in SECTIONS {
        let part = autoscaler.map_at(section.name);
        take(part, section.hidden);
        let metrics = take(part, section.metrics);
        part.set(section.percentage, metrics.items().iter().find_map(|it| section.percentage_in(it)).cloned());
    }
    autoscaler.map_at("status").fill("currentReplicas", 0);
}

fn store(autoscaler: &mut Value, old: &Value) {
    for section in SECTIONS {
        let (part, old) = (autoscaler.map_at(section.name), &old[section.name]);
        let (percentage, mut metrics) = (take(part, section.percentage), old[section.metrics].items().to_vec());
        match (metrics.iter().position(|metric| section.percentage_in(metric).is_some()), percentage) {
            (None, Value::Null) => {}
            (Some(index), Value::Null) => drop(metrics.remove(index)),
            (Some(index), percentage) => {
                metrics[index].map_at("resource").map_at(section.value).set("averageUtilization", percentage);
            }
            (None, percentage) => {
                let mut value = json!({"averageUtilization": percentage});
                value.set("type", (section.name == "spec").then_some("Utilization"));
                metrics.push(json!({"type": "Resource", "resource": {"name": "cpu", section.value: value}}));
            }
        }
        part.set(section.metrics, Some(metrics).filter(|metrics| !metrics.is_empty()));
        part.set(section.hidden, old[section.hidden].clone());
    }
    if autoscaler["status"]["currentReplicas"] == 0 {
        take(autoscaler.map_at("status"), "currentReplicas");
    }
}

struct Autoscalers;

/// The stored kind's rules do the rest.
impl Rules for Autoscalers {
    fn fill_defaults(&self, autoscaler: &mut Value, _: Option<&Value>) {
        autoscaler.map_at("spec").fill("minReplicas", 1);
    }

    fn validate(&self, _: &Value, _: Option<&Value>, _: &Field) {}

    fn cells(&self, stored: &Value, now: Timestamp) -> Vec<Value> {
        STORED.rules.cells(stored, now)
    }
}
