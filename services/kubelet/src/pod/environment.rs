//! A container's environment and command line: literal values, ConfigMaps, Secrets, the downward API and `$(VAR)`
//! references.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;

use k8s_openapi::api::core::v1::{
    Container, DownwardAPIVolumeFile, EnvFromSource, EnvVarSource, Pod, ResourceFieldSelector,
};
use muster_objects::resources::CPU;
use muster_objects::{Quantity, Resources};

use super::service_links::Variables;
use super::spec::{self, PodExt};
use crate::supplies::Stock;

/// References can double a value with each variable. The kernel would refuse far less than this.
const MAX_TOTAL_BYTES: usize = 2 << 20;

/// What a container may be told about where it runs.
pub struct Surroundings<'a> {
    pub pod: &'a Pod,
    pub pod_address: &'a str,
    pub host_address: &'a str,
    pub allocatable: &'a Resources,
    pub stock: &'a Stock,
}

#[derive(Debug, Default)]
pub struct Resolved {
    pub env: Vec<(String, String)>,
    pub command: Vec<String>,
    pub args: Vec<String>,
}

impl Surroundings<'_> {
    /// `env` overrides `envFrom`, which overrides `links`.
    pub fn resolve(&self, container: &Container, links: Variables) -> Result<Resolved, String> {
        let (mut values, mut room) = (Values::default(), MAX_TOTAL_BYTES);
        links.into_iter().for_each(|(name, value)| values.set(name, value));
        for source in container.env_from.iter().flatten() {
            for (key, value) in self.whole(source)? {
                let name = format!("{}{key}", source.prefix.as_deref().unwrap_or_default());
                let value = as_text(&name, value)?;
                spend(&mut room, &name).and_then(|()| spend(&mut room, value))?;
                values.set(name, value.into());
            }
        }
        for variable in container.env.iter().flatten() {
            let value = match &variable.value_from {
                Some(source) => {
                    let Some(value) = self.look_up(source, container)? else { continue };
                    let value = as_text(&variable.name, &value)?;
                    spend(&mut room, value).map(|()| value.into())
                }
                None => expand(variable.value.as_deref().unwrap_or_default(), |name| values.get(name), &mut room),
            };
            values.set(variable.name.clone(), value.map_err(|why| format!("env {:?}: {why}", variable.name))?);
        }
        let mut words = |words: &Option<Vec<String>>| {
            words
                .iter()
                .flatten()
                .map(|word| expand(word, |name| values.get(name), &mut room))
                .collect::<Result<_, _>>()
        };
        let (command, args) = (words(&container.command)?, words(&container.args)?);
        Ok(Resolved { command, args, env: values.in_order() })
    }

    /// What a file of a downwardAPI volume holds.
    pub fn file_content(&self, file: &DownwardAPIVolumeFile) -> Result<String, String> {
        match (file.field_ref.as_ref().map(|field| &*field.field_path), &file.resource_field_ref) {
            (Some("metadata.labels"), _) => Ok(as_lines(&self.pod.metadata.labels)),
            (Some("metadata.annotations"), _) => Ok(as_lines(&self.pod.metadata.annotations)),
            (Some(path), _) => self.field(path).ok_or_else(|| format!("unsupported fieldPath {path:?}")),
            (_, Some(selector)) => self.resource(selector, ""),
            _ => Err(format!("{:?} has neither a fieldRef nor a resourceFieldRef", file.path)),
        }
    }

    fn whole(&self, source: &EnvFromSource) -> Result<Data<'_>, String> {
        let found = match (&source.config_map_ref, &source.secret_ref) {
            (Some(it), _) => self.config_map(&it.name, it.optional)?,
            (_, Some(it)) => self.secret(&it.name, it.optional)?,
            _ => None,
        };
        Ok(found.unwrap_or_default())
    }

    /// Unset if it is optional and absent.
    fn config_map(&self, name: &str, optional: Option<bool>) -> Result<Option<Data<'_>>, String> {
        let found = self.stock.config_map(self.pod, name)?;
        let data = found.map(|found| found.data.iter().map(|(key, value)| (&**key, value.as_bytes())).collect());
        unless_optional(data, optional, || format!("configmap {name:?} not found"))
    }

    fn secret(&self, name: &str, optional: Option<bool>) -> Result<Option<Data<'_>>, String> {
        let found = self.stock.secret(self.pod, name)?;
        let data = found.map(|found| found.data.iter().map(|(key, value)| (&**key, &*value.0)).collect());
        unless_optional(data, optional, || format!("secret {name:?} not found"))
    }

    /// Unset if it is optional and absent.
    fn look_up(&self, source: &EnvVarSource, container: &Container) -> Result<Option<Vec<u8>>, String> {
        let pick = |data: Option<Data>, kind: &str, name: &str, key: &str, optional| {
            let value = data.and_then(|data| Some(data.get(key)?.to_vec()));
            unless_optional(value, optional, || {
                format!("couldn't find key {key} in {kind} {}/{name}", self.pod.namespace())
            })
        };
        let text = match source {
            EnvVarSource { config_map_key_ref: Some(it), .. } => {
                return pick(self.config_map(&it.name, it.optional)?, "ConfigMap", &it.name, &it.key, it.optional);
            }
            EnvVarSource { secret_key_ref: Some(it), .. } => {
                return pick(self.secret(&it.name, it.optional)?, "Secret", &it.name, &it.key, it.optional);
            }
            EnvVarSource { field_ref: Some(field), .. } => {
                self.field(&field.field_path).ok_or_else(|| format!("unsupported fieldPath {:?}", field.field_path))
            }
            EnvVarSource { resource_field_ref: Some(selector), .. } => self.resource(selector, &container.name),
            _ => Err("a valueFrom has no source that is supported".into()),
        };
        text.map(|text| Some(text.into()))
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
    fn resource(&self, selector: &ResourceFieldSelector, own: &str) -> Result<String, String> {
        let name = selector.container_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(own);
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

/// The keys and values of a ConfigMap or a Secret.
type Data<'a> = BTreeMap<&'a str, &'a [u8]>;

/// Each variable with the moment at which it was last set.
#[derive(Default)]
struct Values {
    by_name: HashMap<String, (usize, String)>,
    sets: usize,
}

impl Values {
    fn set(&mut self, name: String, value: String) {
        self.sets += 1;
        self.by_name.insert(name, (self.sets, value));
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.by_name.get(name).map(|(_, value)| &**value)
    }

    fn in_order(self) -> Vec<(String, String)> {
        let ordered: BTreeMap<_, _> = self.by_name.into_iter().map(|(name, (at, value))| (at, (name, value))).collect();
        ordered.into_values().collect()
    }
}

fn unless_optional<T>(found: Option<T>, optional: Option<bool>, why: impl Fn() -> String) -> Result<Option<T>, String> {
    if found.is_none() && optional != Some(true) { Err(why()) } else { Ok(found) }
}

/// A runtime's own complaint would quote the value, which may be a secret.
fn as_text<'a>(name: &str, value: &'a [u8]) -> Result<&'a str, String> {
    let text = str::from_utf8(value).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| format!("env {name:?}: the value must be UTF-8 text without a null byte"))
}

/// Each as `key="value"`, with the value quoted as Go does.
fn as_lines(map: &Option<BTreeMap<String, String>>) -> String {
    let line = |(key, value): (&String, &String)| {
        let mut line = format!("{key}=\"");
        for each in value.chars() {
            let named = "\"\\\x07\x08\x0c\n\r\t\x0b".chars().zip("\"\\abfnrtv".chars()).find(|(raw, _)| *raw == each);
            // Writing to a string cannot fail.
            let _ = match (named, u32::from(each)) {
                (Some((_, letter)), _) => write!(line, "\\{letter}"),
                (_, code) if each.is_ascii_control() => write!(line, "\\x{code:02x}"),
                (_, code) if each.is_control() || (each.is_whitespace() && each != ' ') => {
                    write!(line, "\\u{code:04x}")
                }
                _ => line.write_char(each),
            };
        }
        line + "\""
    };
    map.iter().flatten().map(line).collect::<Vec<_>>().join("\n")
}

/// For a `subPathExpr`, in which a variable that is unset or empty is an error.
pub fn expand_path(expression: &str, env: &[(String, String)]) -> Result<String, String> {
    let (mut missing, mut room) = (BTreeSet::new(), MAX_TOTAL_BYTES);
    let look_up = |name: &str| {
        let value = env.iter().find(|(each, value)| each == name && !value.is_empty());
        missing.extend(value.is_none().then(|| name.to_owned()));
        value.map(|(_, value)| &**value)
    };
    let path = expand(expression, look_up, &mut room)?;
    if missing.is_empty() { Ok(path) } else { Err(format!("missing value for {}", Vec::from_iter(missing).join(", "))) }
}

/// For a probe's command, which as in Kubernetes sees only the variables that have a literal value.
pub fn expand_literals(words: &[String], container: &Container) -> Result<Vec<String>, String> {
    let literals = container.env.iter().flatten();
    let env: HashMap<_, _> =
        literals.map(|each| (each.name.as_str(), each.value.clone().unwrap_or_default())).collect();
    let mut room = MAX_TOTAL_BYTES;
    words.iter().map(|word| expand(word, |name| env.get(name).map(String::as_str), &mut room)).collect()
}

/// Replaces each `$(NAME)` that names a variable. `$$` is a dollar sign, and anything else stays as it is.
fn expand<'a>(
    mut text: &str,
    mut look_up: impl FnMut(&str) -> Option<&'a str>,
    room: &mut usize,
) -> Result<String, String> {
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
            (look_up(name).unwrap_or(&text[..text.len() - rest.len()]), rest)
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
    use crate::supplies::need::{Named, Need};
    use crate::testing::pod_with;

    fn resolve(container: Value) -> Result<Resolved, String> {
        let pod = pod_with(json!({"containers": [container]}));
        let allocatable = serde_json::from_value(json!({"cpu": "4"})).unwrap();
        let named = |name| Named::beside(&pod, name);
        let stock = &Stock::default()
            .with(Need::ConfigMap(named("c")), json!({"c": {"data": {"A": "$(LINK)", "B": "b"}}}))
            .with(Need::ConfigMap(named("absent")), json!({}))
            .with(Need::Secret(named("s")), json!({"s": {"data": {"B": "aHVzaA=="}}}))
            .with(Need::Secret(named("binary")), json!({"binary": {"data": {"B": "aHUAc2g="}}}));
        let links = container["name"].as_str().filter(|name| *name == "linked").map(|_| [("LINK", "l"), ("A", "l")]);
        Surroundings { pod: &pod, pod_address: "10.0.0.2", host_address: "10.0.0.1", allocatable: &allocatable, stock }
            .resolve(
                &pod.spec().containers[0],
                links.into_iter().flatten().map(|(k, v)| (k.into(), v.into())).collect(),
            )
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
    fn later_sources_win_and_only_literal_values_are_expanded() {
        let whole = json!([
            {"configMapRef": {"name": "c"}},
            {"secretRef": {"name": "s"}},
            {"secretRef": {"name": "s"}, "prefix": "P_"},
            {"configMapRef": {"name": "absent", "optional": true}},
        ]);
        let env = json!([
            {"name": "P_B", "value": "$(P_B) $(LINK)"},
            {"name": "B", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "none", "optional": true}}},
            {"name": "C", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "B"}}},
        ]);
        let resolved = resolve(json!({"name": "linked", "envFrom": whole, "env": env})).unwrap();
        let seen: Vec<_> = resolved.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(seen, ["LINK=l", "A=$(LINK)", "B=hush", "P_B=hush l", "C=b"]);
    }

    #[test]
    fn what_is_missing_is_named_and_no_secret_is_shown() {
        let refusal = |source: &str, name, key| {
            let env = json!([{"name": "V", "valueFrom": {source: {"name": name, "key": key}}}]);
            resolve(json!({"name": "c", "env": env})).unwrap_err()
        };
        assert_eq!(refusal("configMapKeyRef", "absent", "A"), r#"configmap "absent" not found"#);
        assert_eq!(refusal("secretKeyRef", "s", "A"), "couldn't find key A in Secret shop/s");
        assert_eq!(
            refusal("secretKeyRef", "binary", "B"),
            r#"env "V": the value must be UTF-8 text without a null byte"#
        );
    }

    #[test]
    fn a_value_that_keeps_doubling_is_refused() {
        let mut env = vec![json!({"name": "A", "value": "x"})];
        env.extend(vec![json!({"name": "A", "value": "$(A)$(A)"}); 64]);
        assert!(resolve(json!({"name": "c", "env": env})).unwrap_err().contains("exceed"));
    }
}
