//! Which objects a quota is about.

use serde::Deserialize;

/// What scopes ask about an object.
#[derive(Debug, Default)]
pub enum Traits {
    Pod {
        has_deadline: bool,
        is_best_effort: bool,
        looks_across_namespaces: bool,
        priority_class: Option<Box<str>>,
    },
    Claim {
        attributes_classes: Vec<Box<str>>,
    },
    #[default]
    Other,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scopes {
    scopes: Vec<Box<str>>,
    scope_selector: ScopeSelector,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ScopeSelector {
    match_expressions: Vec<Expression>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Expression {
    scope_name: Box<str>,
    operator: Box<str>,
    values: Vec<Box<str>>,
}

impl Scopes {
    /// An object must be in every scope.
    pub fn admit(&self, traits: &Traits) -> bool {
        let mut expressions = self.scope_selector.match_expressions.iter();
        self.scopes.iter().all(|scope| traits.meet(scope, "Exists", &[]))
            && expressions.all(|each| traits.meet(&each.scope_name, &each.operator, &each.values))
    }
}

impl Traits {
    fn meet(&self, scope: &str, operator: &str, values: &[Box<str>]) -> bool {
        let selects = |classes: &[Box<str>]| match operator {
            "In" => classes.iter().any(|class| values.contains(class)),
            "NotIn" => classes.is_empty() || classes.iter().any(|class| !values.contains(class)),
            "DoesNotExist" => classes.is_empty(),
            _ => !classes.is_empty(),
        };
        match (self, scope) {
            (Self::Pod { has_deadline, .. }, "Terminating") => *has_deadline,
            (Self::Pod { has_deadline, .. }, "NotTerminating") => !has_deadline,
            (Self::Pod { is_best_effort, .. }, "BestEffort") => *is_best_effort,
            (Self::Pod { is_best_effort, .. }, "NotBestEffort") => !is_best_effort,
            (Self::Pod { looks_across_namespaces, .. }, "CrossNamespacePodAffinity") => *looks_across_namespaces,
            (Self::Pod { priority_class, .. }, "PriorityClass") => selects(priority_class.as_slice()),
            (Self::Claim { attributes_classes }, "VolumeAttributesClass") => selects(attributes_classes),
            _ => false,
        }
    }
}
