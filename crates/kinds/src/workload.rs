//! The rules that every kind with a pod template shares.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use muster_objects::Labels;
use muster_objects::workload::Bound;
use serde::Deserialize;
use serde_json::Value;

use crate::field::{self, Field};
use crate::json::{Edit, Read};
use crate::{Column, metadata, pod_spec, table, unheeded};

pub const CONTAINERS: Column = Column::text("Containers", "The names of the template's containers.").wide();
pub const IMAGES: Column = Column::text("Images", "The images of the template's containers.").wide();
pub const SELECTOR: Column = Column::text("Selector", "The labels of the pods that it counts.").wide();

/// `spec` is whatever holds the `template`, here and below.
pub fn fill_template(spec: &mut Value) {
    let template = spec.map_at("template");
    template.map_at("metadata");
    pod_spec::fill_defaults(template.map_at("spec"));
}

/// The selector must be given, ask for something, match the template's labels and stay as it was in `old_spec`.
pub fn check_selector(spec: &Value, old_spec: Option<&Value>, at: &Field) {
    let (value, selector_at) = (&spec["selector"], at.child("selector"));
    check_unchanged(spec, old_spec, "selector", at);
    let Some(typed) = selector_at.decode::<Option<LabelSelector>>(value) else { return };
    metadata::check_label_selector(&typed, &selector_at);
    let is_sound = field::check(|root| metadata::check_label_selector(&typed, root)).is_ok();
    let labels = &spec["template"]["metadata"]["labels"];
    let mismatch =
        || at.child("template.metadata.labels").invalid(labels, "`selector` does not match template `labels`");
    match muster_objects::LabelSelector::deserialize(value).ok().filter(|_| is_sound) {
        None if typed.is_none() => {
            selector_at.required("");
            mismatch();
        }
        None => selector_at.invalid(value, "is not a valid label selector"),
        Some(selector) if selector.is_empty() => selector_at.invalid(value, "an empty selector would take every pod"),
        Some(selector) if !selector.matches(&Labels::deserialize(labels).unwrap_or_default()) => mismatch(),
        Some(_) => {}
    }
}

pub fn check_unchanged(spec: &Value, old_spec: Option<&Value>, name: &str, at: &Field) {
    if old_spec.is_some_and(|old| old[name] != spec[name]) {
        at.child(name).invalid(&spec[name], "field is immutable");
    }
}

/// A template for pods that run until they are deleted.
pub fn check_lasting_template(spec: &Value, at: &Field) {
    let (template, at) = (&spec["template"], at.child("template"));
    pod_spec::validate_template(template, &at);
    at.child("spec.restartPolicy").one_of(template["spec"]["restartPolicy"].text(), &["Always"]);
    if !template["spec"]["activeDeadlineSeconds"].is_null() {
        at.child("spec.activeDeadlineSeconds").forbidden("replicas run without a deadline");
    }
}

/// Gives the bound back if it is well formed.
pub fn check_bound(value: &Value, at: &Field) -> Option<Bound> {
    let bound = Bound::deserialize(value).ok().filter(|it| matches!(it, Bound::Pods(_)) || it.percent().is_some());
    if bound.is_none() {
        at.invalid(value, "must be a number that is not negative, or a percentage such as 25%");
    }
    bound
}

/// As [`check_bound`], for one that cannot exceed the whole.
pub fn check_partial_bound(value: &Value, at: &Field) -> Option<Bound> {
    let bound = check_bound(value, at)?;
    if bound.percent() > Some(100) {
        at.invalid(value, "must not be greater than 100%");
    }
    Some(bound)
}

/// None of `counts` may be negative, and no part may exceed its whole.
pub fn check_counts(status: &Value, counts: &[&str], parts_and_wholes: &[(&str, &str)], at: &Field) {
    counts.iter().for_each(|name| at.child(name).not_negative(status[name].as_i64()));
    for (part, whole) in parts_and_wholes {
        if status[part].integer() > status[whole].integer() {
            at.child(part).invalid(status[part].integer(), format_args!("cannot exceed status.{whole}"));
        }
    }
}

/// Raises the generation if one of the annotations that `counts` has changed, so that a client can wait until the
/// controller has seen it.
pub fn count_annotations(object: &mut Value, old: Option<&Value>, counts: impl Fn(&str) -> bool) {
    let Some(old) = old.map(|old| &old["metadata"]) else { return };
    let [before, after] = [old, &object["metadata"]].map(|metadata| &metadata["annotations"]);
    if before.entries().chain(after.entries()).any(|(name, _)| counts(name) && before[name] != after[name]) {
        object.map_at("metadata").set("generation", old["generation"].integer().saturating_add(1));
    }
}

/// For an object with a `spec.template`.
pub fn template_warnings(object: &Value, old: Option<&Value>) -> Vec<String> {
    let old = old.map(|old| &old["spec"]["template"]);
    unheeded::warnings(unheeded::POD, "spec.template", &object["spec"]["template"], old)
}

pub fn selector_text(spec: &Value) -> String {
    muster_objects::LabelSelector::deserialize(&spec["selector"]).unwrap_or_default().to_string()
}

/// The cells of [`CONTAINERS`], [`IMAGES`] and [`SELECTOR`].
pub fn wide_cells(spec: &Value) -> [Value; 3] {
    let containers = spec["template"]["spec"]["containers"].items();
    let joined = |key: &str| containers.iter().map(|each| each[key].text()).collect::<Vec<_>>().join(",").into();
    [joined("name"), joined("image"), table::text_or(&selector_text(spec), table::NONE)]
}
