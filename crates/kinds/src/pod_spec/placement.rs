//! Validation of what tells the scheduler where a pod may go.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{
    NodeAffinity, NodeSelectorTerm, PodAffinityTerm, PodSpec, Toleration, TopologySpreadConstraint,
    WeightedPodAffinityTerm,
};
use muster_objects::names;

use crate::field::{Field, list_of, text_of};
use crate::metadata::{check_label_selector, check_labels, check_set_expression};

pub const TAINT_EFFECTS: &[&str] = &["NoSchedule", "PreferNoSchedule", "NoExecute"];
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub fn check(spec: &PodSpec, at: &Field) {
    at.child("nodeName").spelled_if_set(&spec.node_name, names::check_dns_subdomain);
    check_labels(&spec.node_selector, &at.child("nodeSelector"));
    at.child("priorityClassName").spelled_if_set(&spec.priority_class_name, names::check_dns_subdomain);
    at.child("preemptionPolicy").one_of_if_set(&spec.preemption_policy, &["PreemptLowerPriority", "Never"]);
    for (toleration, at) in at.child("tolerations").each(list_of(&spec.tolerations)) {
        check_toleration(toleration, &at);
    }
    let mut gates = BTreeSet::new();
    for (gate, at) in at.child("schedulingGates").each(list_of(&spec.scheduling_gates)) {
        at.spelled(&gate.name, names::check_qualified_name);
        if !gates.insert(&gate.name) {
            at.duplicate(&gate.name);
        }
    }
    check_spread(list_of(&spec.topology_spread_constraints), &at.child("topologySpreadConstraints"));
    let Some(affinity) = &spec.affinity else { return };
    if let Some(rules) = &affinity.node_affinity {
        check_node_affinity(rules, &at.child("affinity.nodeAffinity"));
    }
    if let Some(rules) = &affinity.pod_affinity {
        check_pod_affinity(
            list_of(&rules.required_during_scheduling_ignored_during_execution),
            list_of(&rules.preferred_during_scheduling_ignored_during_execution),
            &at.child("affinity.podAffinity"),
        );
    }
    if let Some(rules) = &affinity.pod_anti_affinity {
        check_pod_affinity(
            list_of(&rules.required_during_scheduling_ignored_during_execution),
            list_of(&rules.preferred_during_scheduling_ignored_during_execution),
            &at.child("affinity.podAntiAffinity"),
        );
    }
}

fn check_toleration(toleration: &Toleration, at: &Field) {
    let (operator, value) = (text_of(&toleration.operator), text_of(&toleration.value));
    at.child("key").spelled_if_set(&toleration.key, names::check_qualified_name);
    at.child("effect").one_of_if_set(&toleration.effect, TAINT_EFFECTS);
    if text_of(&toleration.key).is_empty() && operator != "Exists" {
        at.child("operator").invalid(operator, "must be Exists when there is no key");
    }
    if toleration.toleration_seconds.is_some() && text_of(&toleration.effect) != "NoExecute" {
        at.child("effect").invalid(text_of(&toleration.effect), "must be NoExecute when tolerationSeconds is given");
    }
    // Kubernetes reports a bad value under the operator.
    match operator {
        "" | "Equal" => at.child("operator").spelled(value, names::check_label_value),
        "Exists" if value.is_empty() => {}
        "Exists" => at.child("operator").invalid(value, "Exists takes no value"),
        other => at.child("operator").unsupported(other, &["Equal", "Exists"]),
    }
}

fn check_node_affinity(rules: &NodeAffinity, at: &Field) {
    if let Some(selector) = &rules.required_during_scheduling_ignored_during_execution {
        let at = at.child(REQUIRED);
        let at = at.child("nodeSelectorTerms");
        if selector.node_selector_terms.is_empty() {
            at.required("give at least one term");
        }
        at.each(&selector.node_selector_terms).for_each(|(term, at)| check_node_term(term, &at));
    }
    for (term, at) in at.child(PREFERRED).each(list_of(&rules.preferred_during_scheduling_ignored_during_execution)) {
        at.child("weight").within(Some(term.weight), 1..=100);
        check_node_term(&term.preference, &at.child("preference"));
    }
}

pub fn check_node_term(term: &NodeSelectorTerm, at: &Field) {
    for (expression, at) in at.child("matchExpressions").each(list_of(&term.match_expressions)) {
        let values = list_of(&expression.values);
        if matches!(expression.operator.as_str(), "Gt" | "Lt") {
            at.child("key").spelled(&expression.key, names::check_qualified_name);
            if values.len() != 1 {
                at.child("values").required("Gt and Lt need exactly one value");
            }
        } else {
            check_set_expression(&expression.key, &expression.operator, values, &at);
        }
    }
    for (expression, at) in at.child("matchFields").each(list_of(&term.match_fields)) {
        if expression.key != "metadata.name" {
            at.child("key").invalid(&expression.key, "only metadata.name can be matched");
        }
        if !matches!(expression.operator.as_str(), "In" | "NotIn") {
            at.child("operator").invalid(&expression.operator, "must be In or NotIn");
        } else if list_of(&expression.values).len() != 1 {
            at.child("values").required("a field is matched against exactly one value");
        }
    }
}

fn check_pod_affinity(required: &[PodAffinityTerm], preferred: &[WeightedPodAffinityTerm], at: &Field) {
    at.child(REQUIRED).each(required).for_each(|(term, at)| check_pod_term(term, &at));
    for (term, at) in at.child(PREFERRED).each(preferred) {
        at.child("weight").within(Some(term.weight), 1..=100);
        check_pod_term(&term.pod_affinity_term, &at.child("podAffinityTerm"));
    }
}

fn check_pod_term(term: &PodAffinityTerm, at: &Field) {
    check_label_selector(&term.label_selector, &at.child("labelSelector"));
    check_label_selector(&term.namespace_selector, &at.child("namespaceSelector"));
    for namespace in list_of(&term.namespaces) {
        at.child("namespace").spelled(namespace, names::check_dns_label);
    }
    at.child("topologyKey").present_and_spelled(&term.topology_key, names::check_qualified_name);
    let (matched, mismatched) = (list_of(&term.match_label_keys), list_of(&term.mismatch_label_keys));
    check_label_keys(matched, term.label_selector.is_some(), &at.child("matchLabelKeys"));
    check_label_keys(mismatched, term.label_selector.is_some(), &at.child("mismatchLabelKeys"));
    let mismatched = BTreeSet::from_iter(mismatched);
    for (key, at) in at.child("matchLabelKeys").each(matched).filter(|(key, _)| mismatched.contains(key)) {
        at.invalid(key, "exists in both matchLabelKeys and mismatchLabelKeys");
    }
}

fn check_label_keys(keys: &[String], has_selector: bool, at: &Field) {
    if !keys.is_empty() && !has_selector {
        at.forbidden("must not be specified when labelSelector is not set");
    }
    at.each(keys).for_each(|(key, at)| at.spelled(key, names::check_qualified_name));
}

fn check_spread(constraints: &[TopologySpreadConstraint], at: &Field) {
    let mut seen = BTreeSet::new();
    for (constraint, at) in at.each(constraints) {
        let (key, action) = (&constraint.topology_key, &constraint.when_unsatisfiable);
        at.child("maxSkew").within(Some(constraint.max_skew), 1..=i32::MAX.into());
        at.child("topologyKey").present(key);
        at.child("whenUnsatisfiable").one_of(action, &["DoNotSchedule", "ScheduleAnyway"]);
        if !seen.insert((key, action)) {
            at.child("{topologyKey, whenUnsatisfiable}").duplicate([key, action]);
        }
        at.child("minDomains").within(constraint.min_domains, 1..=i32::MAX.into());
        if constraint.min_domains.is_some() && action != "DoNotSchedule" {
            at.child("minDomains").invalid(constraint.min_domains, "needs whenUnsatisfiable: DoNotSchedule");
        }
        at.child("nodeAffinityPolicy").one_of_if_set(&constraint.node_affinity_policy, &["Honor", "Ignore"]);
        at.child("nodeTaintsPolicy").one_of_if_set(&constraint.node_taints_policy, &["Honor", "Ignore"]);
        check_label_selector(&constraint.label_selector, &at.child("labelSelector"));
        let has_selector = constraint.label_selector.is_some();
        check_label_keys(list_of(&constraint.match_label_keys), has_selector, &at.child("matchLabelKeys"));
    }
}
