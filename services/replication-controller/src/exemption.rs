//! Pods that may need to be the only copy, and so get no spare.

use std::fmt;
use std::time::Duration;

use muster_objects::well_known::{COVER_ANNOTATION, UNREACHABLE_TAINT};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::pod::Pod;
use crate::set::Set;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exemption {
    /// By the annotation on what is named.
    OptedOut(&'static str),
    VolumeClaim,
    NamedNode,
    LongToleration,
}

impl fmt::Display for Exemption {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OptedOut(place) => write!(out, "{place} has the annotation {COVER_ANNOTATION}=false"),
            Self::VolumeClaim => out.write_str("it or its template has a volume claim"),
            Self::NamedNode => out.write_str("its template sets nodeName"),
            Self::LongToleration => {
                write!(out, "its template tolerates {UNREACHABLE_TAINT} for longer than --pod-eviction-timeout")
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
}

impl Volume {
    pub fn is_claim(&self) -> bool {
        self.persistent_volume_claim.is_some() || self.ephemeral.is_some()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TemplateSpec {
    node_name: String,
    volumes: Vec<Volume>,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Toleration {
    key: String,
    value: String,
    effect: String,
    toleration_seconds: Option<i64>,
}

impl Toleration {
    fn outlasts(&self, timeout: Duration) -> bool {
        let is_longer = |seconds| Duration::from_secs(u64::try_from(seconds).unwrap_or(0)) > timeout;
        ["", UNREACHABLE_TAINT].contains(&&*self.key)
            && ["", "NoExecute"].contains(&&*self.effect)
            && self.value.is_empty()
            && self.toleration_seconds.is_none_or(is_longer)
    }
}

/// It parses the template, so it is asked only when a pod is lost.
pub fn of_set(set: &Set, eviction_timeout: Duration) -> Option<Exemption> {
    let template = &set.spec.template;
    let spec: TemplateSpec =
        template.spec.as_ref().and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default();
    let rules = [
        (set.refuses_cover, Exemption::OptedOut("its controller")),
        (template.metadata.refuses_cover(), Exemption::OptedOut("its template")),
        (spec.volumes.iter().any(Volume::is_claim), Exemption::VolumeClaim),
        (!spec.node_name.is_empty(), Exemption::NamedNode),
        (spec.tolerations.iter().any(|each| each.outlasts(eviction_timeout)), Exemption::LongToleration),
    ];
    rules.into_iter().find_map(|(applies, exemption)| applies.then_some(exemption))
}

/// A pod may differ from the template: it may be older, adopted or annotated by hand.
pub fn of_pod(pod: &Pod) -> Option<Exemption> {
    let opted_out = pod.marks.refuses_cover().then_some(Exemption::OptedOut("the pod"));
    opted_out.or(pod.has_claim.then_some(Exemption::VolumeClaim))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn judged(set: &Value) -> Option<Exemption> {
        of_set(&serde_json::from_str(&set.to_string()).unwrap(), Duration::from_secs(300))
    }

    #[test]
    fn the_annotation_counts_on_the_set_the_template_and_the_pod() {
        let opted_out = json!({"metadata": {"resourceVersion": "1", "annotations": {COVER_ANNOTATION: "false"}}});
        assert_eq!(judged(&opted_out), Some(Exemption::OptedOut("its controller")));
        assert_eq!(judged(&json!({"spec": {"template": opted_out}})), Some(Exemption::OptedOut("its template")));
        assert_eq!(of_pod(&serde_json::from_value(opted_out).unwrap()), Some(Exemption::OptedOut("the pod")));
        assert_eq!(judged(&json!({"metadata": {"annotations": {COVER_ANNOTATION: "true"}}})), None);
    }

    #[test]
    fn a_spec_is_exempt_only_for_what_ties_it_to_one_copy() {
        let tolerating = |key, effect, seconds: Option<i64>| json!({"tolerations": [{"key": key, "operator": "Exists", "effect": effect, "tolerationSeconds": seconds}]});
        for (spec, expected) in [
            (json!({"volumes": [{"emptyDir": {}}, {"persistentVolumeClaim": {}}]}), Some(Exemption::VolumeClaim)),
            (json!({"volumes": [{"ephemeral": {}}]}), Some(Exemption::VolumeClaim)),
            (json!({"volumes": [{"emptyDir": {}}]}), None),
            (json!({"nodeName": "a"}), Some(Exemption::NamedNode)),
            (tolerating("", "", None), Some(Exemption::LongToleration)),
            (tolerating(UNREACHABLE_TAINT, "NoExecute", Some(301)), Some(Exemption::LongToleration)),
            (tolerating(UNREACHABLE_TAINT, "NoExecute", Some(300)), None),
            (tolerating(UNREACHABLE_TAINT, "NoExecute", Some(-1)), None),
            (tolerating(UNREACHABLE_TAINT, "NoSchedule", None), None),
            (tolerating("gpu", "", None), None),
        ] {
            assert_eq!(judged(&json!({"spec": {"template": {"spec": spec}}})), expected, "{spec}");
            let pod = serde_json::from_value(json!({"spec": spec})).unwrap();
            assert_eq!(of_pod(&pod), expected.filter(|it| *it == Exemption::VolumeClaim), "{spec}");
        }
    }
}
