//! A container's environment and command line: literal values, the downward API and `$(VAR)` references.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Container, EnvVarSource, Pod, ResourceFieldSelector};
use muster_objects::resources::CPU;
use muster_objects::{Quantity, Resources};

use super::spec::{self, PodExt};

/// References can double a value with each variable. The kernel would refuse far less than this.
const MAX_TOTAL_BYTES: usize = 2 << 20;

/// What a container may be told about where it runs.
pub struct Surroundings<'a> {
    pub pod: &'a Pod,
    pub pod_address: &'a str,
    pub host_address: &'a str,
    pub allocatable: &'a Resources,
}

#[derive(Debug, Default)]
pub struct Resolved {
    pub env: Vec<(String, String)>,
    pub command: Vec<String>,
    pub args: Vec<String>,
}

impl Surroundings<'_> {
    pub fn resolve(&self, container: &Container) -> Result<Resolved, String> {
        let (mut values, mut room) = (HashMap::new(), MAX_TOTAL_BYTES);
        for variable in container.env.iter().flatten() {
            let value = match &variable.value_from {
                Some(source) => {
                    self.look_up(source, container).and_then(|value| spend(&mut room, &value).map(|()| value))
                }
                None => expand(variable.value.as_deref().unwrap_or_default(), &values, &mut room),
            };
            let value = value.map_err(|why| format!("env {:?}: {why}", variable.name))?;
            values.insert(variable.name.as_str(), value);
        }
        let mut words = |words: &Option<Vec<String>>| {
            words.iter().flatten().map(|word| expand(word, &values, &mut room)).collect::<Result<_, _>>()
        };
        let (command, args) = (words(&container.command)?, words(&container.args)?);
        // A name that is set twice stands where it was set last.
        let last_first =
            container.env.iter().flatten().rev().filter_map(|variable| values.remove_entry(&*variable.name));
        let mut env: Vec<_> = last_first.map(|(name, value)| (name.to_owned(), value)).collect();
        env.reverse();
        Ok(Resolved { command, args, env })
    }

    fn look_up(&self, source: &EnvVarSource, container: &Container) -> Result<String, String> {
        match (&source.field_ref, &source.resource_field_ref) {
            (Some(field), _) => {
                self.field(&field.field_path).ok_or_else(|| format!("unsupported fieldPath {:?}", field.field_path))
            }
            (_, Some(selector)) => self.resource(selector, container),
            _ => Err("only fieldRef and resourceFieldRef are supported in valueFrom".into()),
        }
    }

    fn field(&self, path: &str) -> Option<String> {
        let (metadata, spec) = (&self.pod.metadata, self.pod.spec());
        let value = match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
            Some(("metadata.labels", key)) => metadata.labels.as_ref().and_then(|labels| labels.get(key)),
            Some(("metadata.annotations", key)) => {
                metadata.annotations.as_ref().and_then(|annotations| annotations.get(key))
            }
            _ => match path {
                "metadata.name" => metadata.name.as_ref(),
                "metadata.namespace" => metadata.namespace.as_ref(),
                "metadata.uid" => metadata.uid.as_ref(),
                "spec.nodeName" => spec.node_name.as_ref(),
                "spec.serviceAccountName" => spec.service_account_name.as_ref(),
                "status.hostIP" | "status.hostIPs" => return Some(self.host_address.into()),
                "status.podIP" | "status.podIPs" => return Some(self.pod_address.into()),
                _ => return None,
            },
        };
        Some(value.cloned().unwrap_or_default())
    }

    /// In units of the divisor, rounded up. A container without a limit may use all that is allocatable.
    fn resource(&self, selector: &ResourceFieldSelector, own: &Container) -> Result<String, String> {
        let name = selector.container_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(&own.name);
        let found = self.pod.containers().find(|(_, each)| each.name == name);
        let (_, container) = found.ok_or_else(|| format!("the pod has no container {name:?}"))?;
        let (kind, resource) = selector.resource.split_once('.').unwrap_or_default();
        let scaled = |amount: Quantity| i128::from(if resource == CPU { amount.millis() } else { amount.units() });
        let amount = match kind {
            "limits" => spec::limit(container, resource).map_or_else(|| self.allocatable.get(resource), scaled),
            "requests" => spec::request(container, resource).map_or(0, scaled),
            _ => return Err(format!("unsupported resource {:?}", selector.resource)),
        };
        let divisor = selector.divisor.as_ref().and_then(|divisor| spec::positive(&divisor.0));
        let divisor = scaled(divisor.unwrap_or(Quantity::from_units(1)));
        Ok(((amount + divisor - 1) / divisor).to_string())
    }
}

/// For a probe's command, which as in Kubernetes sees only the variables that have a literal value.
pub fn expand_literals(words: &[String], container: &Container) -> Result<Vec<String>, String> {
    let literals = container.env.iter().flatten();
    let env: HashMap<_, _> =
        literals.map(|each| (each.name.as_str(), each.value.clone().unwrap_or_default())).collect();
    let mut room = MAX_TOTAL_BYTES;
    words.iter().map(|word| expand(word, &env, &mut room)).collect()
}

/// Replaces each `$(NAME)` that names a variable. `$$` is a dollar sign, and anything else stays as it is.
fn expand(mut text: &str, env: &HashMap<&str, String>, room: &mut usize) -> Result<String, String> {
    let mut expanded = String::new();
    // Searching for a `)` only where there is one keeps a text of many `$(` from taking quadratic time.
    let after_last_close = text.len() - text.rfind(')').map_or(0, |at| at + 1);
    while !text.is_empty() {
        let (piece, rest) = if let Some(rest) = text.strip_prefix("$$") {
            ("$", rest)
        } else if let Some((name, rest)) = text
            .strip_prefix("$(")
            .filter(|inside| inside.len() > after_last_close)
            .and_then(|inside| inside.split_once(')'))
        {
            let value = env.get(name).map(String::as_str);
            (value.unwrap_or(&text[..text.len() - rest.len()]), rest)
        } else {
            text.split_at(text.match_indices('$').map(|(at, _)| at).find(|at| *at > 0).unwrap_or(text.len()))
        };
        spend(room, piece)?;
        expanded.push_str(piece);
        text = rest;
    }
    Ok(expanded)
}

fn spend(room: &mut usize, text: &str) -> Result<(), String> {
    *room = room.checked_sub(text.len()).ok_or("the environment and command line exceed 2 MiB")?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::pod_with;

    fn resolve(container: Value) -> Result<Resolved, String> {
        let pod = pod_with(json!({"containers": [container]}));
        let allocatable = serde_json::from_value(json!({"cpu": "4"})).unwrap();
        let surroundings =
            Surroundings { pod: &pod, pod_address: "10.0.0.2", host_address: "10.0.0.1", allocatable: &allocatable };
        surroundings.resolve(&pod.spec().containers[0])
    }

    #[test]
    fn references_see_only_earlier_variables() {
        let env = json!([{"name": "A", "value": "a$(B)"}, {"name": "B", "value": "$(A)-b"}]);
        let args = ["$(B)", "$$(A)", "$$$(A)", "$(NONE)", "$A", "é$(", "$"];
        let resolved = resolve(json!({"name": "c", "env": env, "args": args})).unwrap();
        assert_eq!(resolved.args, ["a$(B)-b", "$(A)", "$a$(B)", "$(NONE)", "$A", "é$(", "$"]);
    }

    #[test]
    fn the_downward_api_describes_the_pod() {
        let field = |path| json!({"fieldRef": {"fieldPath": path}});
        let resource = |name, divisor| json!({"resourceFieldRef": {"resource": name, "divisor": divisor}});
        let sources = [
            field("metadata.labels['tier']"),
            field("status.podIP"),
            resource("limits.memory", "1Mi"),
            resource("requests.cpu", "0"),
            resource("limits.cpu", "1m"),
        ];
        let env: Vec<_> = sources
            .iter()
            .enumerate()
            .map(|(n, source)| json!({"name": format!("V{n}"), "valueFrom": source}))
            .collect();
        let resources = json!({"limits": {"memory": "64Mi"}, "requests": {"cpu": "250m"}});
        let resolved = resolve(json!({"name": "c", "env": env, "resources": resources})).unwrap();
        assert_eq!(
            resolved.env.iter().map(|(_, value)| value).collect::<Vec<_>>(),
            ["web", "10.0.0.2", "64", "1", "4000"]
        );
    }

    #[test]
    fn a_value_that_keeps_doubling_is_refused() {
        let mut env = vec![json!({"name": "A", "value": "x"})];
        env.extend(vec![json!({"name": "A", "value": "$(A)$(A)"}); 64]);
        assert!(resolve(json!({"name": "c", "env": env})).unwrap_err().contains("exceed"));
    }
}
