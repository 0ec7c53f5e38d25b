//! What a Job's pod failure policy makes of a failed pod, and when its success policy is met.

use muster_kinds::Indexes;
use serde::Deserialize;

use crate::workloads::kind::Member;
use crate::workloads::pod::Pod;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct FailurePolicy {
    rules: Vec<FailureRule>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FailureRule {
    action: Action,
    on_exit_codes: Option<ExitCodes>,
    on_pod_conditions: Vec<Pattern>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Action {
    #[default]
    Count,
    Ignore,
    FailIndex,
    FailJob,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExitCodes {
    container_name: Option<Box<str>>,
    operator: Box<str>,
    values: Vec<i32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Pattern {
    r#type: String,
    status: String,
}

impl FailurePolicy {
    /// The action of the first rule that matches, and a sentence that says why.
    pub fn judge(&self, pod: Member<'_, Pod>) -> (Action, String) {
        let matched = self.rules.iter().enumerate().find_map(|(index, rule)| {
            let cause = rule.cause(pod)?;
            Some((rule.action, format!("{cause} matching {:?} rule at index {index}", rule.action)))
        });
        matched.unwrap_or_default()
    }
}

impl FailureRule {
    fn cause(&self, (key, pod): Member<'_, Pod>) -> Option<String> {
        let ending = pod.ending.as_ref()?;
        if let Some(ExitCodes { container_name, operator, values }) = &self.on_exit_codes {
            let (container, code) = ending.exits.iter().find(|(container, code)| {
                container_name.as_ref().is_none_or(|name| name == container)
                    && values.contains(code) == (&**operator == "In")
            })?;
            return Some(format!("Container {container} for pod {key} failed with exit code {code}"));
        }
        let is_listed = |(kind, status): &&(String, String)| {
            self.on_pod_conditions.iter().any(|pattern| (&pattern.r#type, &pattern.status) == (kind, status))
        };
        ending.conditions.iter().find(is_listed).map(|(kind, _)| format!("Pod {key} has condition {kind}"))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct SuccessPolicy {
    rules: Vec<SuccessRule>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SuccessRule {
    #[serde(deserialize_with = "super::read_indexes")]
    succeeded_indexes: Option<Indexes>,
    succeeded_count: Option<u32>,
}

impl SuccessPolicy {
    /// The place of the first rule that is met.
    pub fn met_by(&self, succeeded: &Indexes, completions: u32) -> Option<usize> {
        self.rules.iter().position(|rule| {
            let chosen = rule.succeeded_indexes.as_ref().map(|indexes| indexes.below(completions));
            let have = chosen.as_ref().map_or(succeeded.count(), |chosen| chosen.count_shared(succeeded));
            have > 0 && rule.succeeded_count.or(chosen.map(|chosen| chosen.count())).is_some_and(|need| have >= need)
        })
    }
}
