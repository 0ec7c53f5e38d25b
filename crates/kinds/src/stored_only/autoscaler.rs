//! HorizontalPodAutoscalers.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{one_of_if_set, warning};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: "horizontalpodautoscalers.autoscaling",
    group: "autoscaling",
    version: "v2",
    api_version: "autoscaling/v2",
    kind: "HorizontalPodAutoscaler",
    plural: "horizontalpodautoscalers",
    singular: "horizontalpodautoscaler",
    short_names: &["hpa"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    columns: &[
        Column::NAME,
        Column::text("Reference", "What it would scale."),
        Column::text("Targets", "The metrics that it aims at."),
        Column::text("MinPods", "The fewest replicas."),
        Column::integer("MaxPods", "The most replicas."),
        Column::integer("Replicas", "The replicas last seen."),
        Column::AGE,
    ],
    rules: &Autoscalers,
    ..Kind::PLAIN
};

/// Each type of metric, and the field that describes it.
const SOURCES: [(&str, &str); 5] = [
    ("ContainerResource", "containerResource"),
    ("External", "external"),
    ("Object", "object"),
    ("Pods", "pods"),
    ("Resource", "resource"),
];
const DIRECTIONS: [&str; 2] = ["scaleUp", "scaleDown"];
const POSITIVE: std::ops::RangeInclusive<i64> = 1..=i32::MAX as i64;

struct Autoscalers;

impl Rules for Autoscalers {
    fn fill_defaults(&self, autoscaler: &mut Value, _: Option<&Value>) {
        let spec = autoscaler.map_at("spec");
        spec.fill("minReplicas", 1);
        let cpu = json!({"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}});
        spec.fill("metrics", json!([{"type": "Resource", "resource": cpu}]));
        let Some(behavior) = spec.get_mut("behavior") else { return };
        let step = |unit: &str, value: i32| json!({"type": unit, "value": value, "periodSeconds": 15});
        behavior.map_at("scaleUp").fill("stabilizationWindowSeconds", 0);
        behavior.map_at("scaleUp").fill("policies", [step("Pods", 4), step("Percent", 100)]);
        behavior.map_at("scaleDown").fill("policies", [step("Percent", 100)]);
        DIRECTIONS.iter().for_each(|direction| behavior.map_at(direction).fill("selectPolicy", "Max"));
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"desiredReplicas": 0}))
    }

    fn validate(&self, autoscaler: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&autoscaler["spec"], root.child("spec"));
        let (fewest, most) = (spec["minReplicas"].integer(), spec["maxReplicas"].integer());
        at.child("minReplicas").within(Some(fewest), POSITIVE);
        at.child("maxReplicas").within(Some(most), fewest.max(1)..=*POSITIVE.end());
        for name in ["kind", "name"] {
            at.child("scaleTargetRef").child(name).present(spec["scaleTargetRef"][name].text());
        }
        let (target, version) = (&spec["scaleTargetRef"], spec["scaleTargetRef"]["apiVersion"].text());
        if target["kind"] != "ReplicationController" && !version.contains('/') {
            at.child("scaleTargetRef.apiVersion").invalid(version, "must name the API group, as apps/v1 does");
        }
        at.child("metrics").each(spec["metrics"].items()).for_each(|(metric, at)| check_metric(metric, &at));
        for direction in DIRECTIONS {
            check_scaling(&spec["behavior"][direction], &at.child("behavior").child(direction));
        }
    }

    fn warnings(&self, autoscaler: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, "nothing is scaled automatically", autoscaler, old)
    }

    fn cells(&self, autoscaler: &Value, now: Timestamp) -> Vec<Value> {
        const SHOWN: usize = 2;
        let (spec, metrics) = (&autoscaler["spec"], autoscaler["spec"]["metrics"].items());
        let mut targets = Vec::from_iter(metrics.iter().take(SHOWN).map(target)).join(", ");
        if metrics.len() > SHOWN {
            targets = format!("{targets} + {} more...", metrics.len() - SHOWN);
        }
        vec![
            table::name(autoscaler),
            format!("{}/{}", spec["scaleTargetRef"]["kind"].text(), spec["scaleTargetRef"]["name"].text()).into(),
            targets.into(),
            spec["minReplicas"].integer().to_string().into(),
            spec["maxReplicas"].integer().into(),
            autoscaler["status"]["currentReplicas"].integer().into(),
            table::age(autoscaler, now),
        ]
    }
}

fn source_of(metric: &Value) -> Option<&'static str> {
    SOURCES.iter().find(|(name, _)| metric["type"] == *name).map(|(_, field)| *field)
}

fn check_metric(metric: &Value, at: &Field) {
    let Some(field) = source_of(metric) else {
        return at.child("type").one_of(metric["type"].text(), &SOURCES.map(|(name, _)| name));
    };
    for (_, other) in SOURCES.iter().filter(|(_, other)| *other != field && !metric[other].is_null()) {
        at.child(other).forbidden("a metric has only the source that its type names");
    }
    let at = at.child(field);
    let Some(source) = metric.get(field) else { return at.required("the metric's type names it") };
    match field {
        "resource" | "containerResource" => at.child("name").present(source["name"].text()),
        _ => at.child("metric.name").present(source["metric"]["name"].text()),
    };
    let (target, at) = (&source["target"], at.child("target"));
    at.child("type").present_and_spelled(target["type"].text(), |given| match given {
        "Utilization" | "Value" | "AverageValue" => Ok(()),
        _ => Err("must be Utilization, Value or AverageValue"),
    });
    at.child("averageUtilization").within(target["averageUtilization"].as_i64(), POSITIVE);
    if ["value", "averageValue", "averageUtilization"].iter().all(|name| target[name].is_null()) {
        let usual = if source["name"].is_null() { "averageValue" } else { "averageUtilization" };
        at.child(usual).required("give the value to aim at");
    }
}

fn check_scaling(rules: &Value, at: &Field) {
    at.child("stabilizationWindowSeconds").within(rules["stabilizationWindowSeconds"].as_i64(), 0..=3600);
    one_of_if_set(&rules["selectPolicy"], &["Disabled", "Max", "Min"], &at.child("selectPolicy"));
    for (policy, at) in at.child("policies").each(rules["policies"].items()) {
        at.child("type").one_of(policy["type"].text(), &["Percent", "Pods"]);
        at.child("value").within(policy["value"].as_i64(), POSITIVE);
        at.child("periodSeconds").within(policy["periodSeconds"].as_i64(), 1..=1800);
    }
}

/// Such as `cpu: <unknown>/80%`. Nothing measures the first half.
fn target(metric: &Value) -> String {
    let source = &metric[source_of(metric).unwrap_or_default()];
    let target = &source["target"];
    let aim = match (target["averageValue"].as_str(), target["averageUtilization"].as_i64()) {
        (Some(average), _) if matches!(metric["type"].text(), "External" | "Object") => format!("{average} (avg)"),
        (Some(average), _) => average.into(),
        (None, Some(percent)) => format!("{percent}%"),
        (None, None) => target["value"].text().into(),
    };
    let name = source["name"].as_str().map(|name| format!("{name}: ")).unwrap_or_default();
    format!("{name}{}/{aim}", table::UNKNOWN)
}
