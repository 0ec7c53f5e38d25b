//! The files of configMap, secret, downwardAPI and projected volumes.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, Pod, ServiceAccountTokenProjection, Volume, VolumeProjection,
};

use super::environment::Surroundings;
use super::spec::PodExt;

const DEFAULT_MODE: i32 = 0o644;
/// Of a token whose reader is known.
const PRIVATE_MODE: i32 = 0o600;
/// What `fsGroup` adds.
const GROUP_READABLE: u32 = 0o440;

/// Each of the four kinds of volume, as a list of sources.
pub struct Projection<'a> {
    pub sources: Vec<Source<'a>>,
    default_mode: Option<i32>,
}

pub enum Source<'a> {
    ConfigMap(Keys<'a>),
    Secret(Keys<'a>),
    Fields(&'a [DownwardAPIVolumeFile]),
    Token(&'a ServiceAccountTokenProjection),
}

pub struct Keys<'a> {
    pub object: &'a str,
    /// Empty for every key.
    items: &'a [KeyToPath],
    is_optional: bool,
}

impl<'a> Keys<'a> {
    fn new(object: &'a str, items: &'a Option<Vec<KeyToPath>>, optional: Option<bool>) -> Self {
        Self { object, items: items.as_deref().unwrap_or_default(), is_optional: optional == Some(true) }
    }
}

/// By path within the volume.
pub type Files = BTreeMap<PathBuf, File>;

#[derive(Hash)]
pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
    /// Unset for the kubelet's own user.
    pub owner: Option<u32>,
}

/// Unset for any other kind of volume.
pub fn of(volume: &Volume) -> Option<Projection<'_>> {
    let (sources, default_mode) = if let Some(it) = &volume.config_map {
        (vec![Source::ConfigMap(Keys::new(&it.name, &it.items, it.optional))], it.default_mode)
    } else if let Some(it) = &volume.secret {
        let name = it.secret_name.as_deref().unwrap_or_default();
        (vec![Source::Secret(Keys::new(name, &it.items, it.optional))], it.default_mode)
    } else if let Some(it) = &volume.downward_api {
        (vec![Source::Fields(it.items.as_deref().unwrap_or_default())], it.default_mode)
    } else {
        let projected = volume.projected.as_ref()?;
        (projected.sources.iter().flatten().filter_map(source).collect(), projected.default_mode)
    };
    Some(Projection { sources, default_mode })
}

fn source(projection: &VolumeProjection) -> Option<Source<'_>> {
    let VolumeProjection { config_map, secret, downward_api, service_account_token, .. } = projection;
    (config_map.as_ref().map(|it| Source::ConfigMap(Keys::new(&it.name, &it.items, it.optional))))
        .or_else(|| secret.as_ref().map(|it| Source::Secret(Keys::new(&it.name, &it.items, it.optional))))
        .or_else(|| downward_api.as_ref().map(|it| Source::Fields(it.items.as_deref().unwrap_or_default())))
        .or_else(|| service_account_token.as_ref().map(Source::Token))
}

impl Projection<'_> {
    pub fn without_tokens(mut self) -> Self {
        self.sources.retain(|source| !matches!(source, Source::Token(_)));
        self
    }

    /// Where two sources give the same path, the later one wins.
    pub fn files(&self, around: &Surroundings) -> Result<Files, String> {
        let (pod, stock, mut files) = (around.pod, around.stock, Files::new());
        let group_bits = if pod.fs_group().is_some() { GROUP_READABLE } else { 0 };
        let mut add = |path: &str, content: &[u8], mode: Option<i32>, owner| {
            let mode = mode.or(self.default_mode).unwrap_or(DEFAULT_MODE).cast_unsigned() & 0o777 | group_bits;
            files.insert(file_path(path)?, File { content: content.into(), mode, owner });
            Ok(())
        };
        for source in &self.sources {
            match source {
                Source::ConfigMap(keys) => {
                    let data = stock.config_map(pod, keys.object)?.map(|found| {
                        let binary = found.binary_data.iter().map(|(key, value)| (key, &*value.0));
                        found.data.iter().map(|(key, value)| (key, value.as_bytes())).chain(binary).collect()
                    });
                    keys.pick(data, "configmap", "configmap references non-existent config key", &mut add)?;
                }
                Source::Secret(keys) => {
                    let found = stock.secret(pod, keys.object)?;
                    let data = found.map(|found| found.data.iter().map(|(key, value)| (key, &*value.0)).collect());
                    keys.pick(data, "secret", "references non-existent secret key", &mut add)?;
                }
                Source::Fields(items) => {
                    for item in *items {
                        add(&item.path, around.file_content(item)?.as_bytes(), item.mode, None)?;
                    }
                }
                Source::Token(token) => {
                    let owner = sole_user(pod);
                    let mode = (owner.is_some() || group_bits != 0).then_some(PRIVATE_MODE);
                    add(&token.path, stock.token(pod, token)?.as_bytes(), mode, owner)?;
                }
            }
        }
        Ok(files)
    }
}

impl Keys<'_> {
    fn pick(
        &self,
        data: Option<BTreeMap<&String, &[u8]>>,
        kind: &str,
        missing_key: &str,
        add: &mut impl FnMut(&str, &[u8], Option<i32>, Option<u32>) -> Result<(), String>,
    ) -> Result<(), String> {
        match data {
            None if self.is_optional => Ok(()),
            None => Err(format!("{kind} {:?} not found", self.object)),
            Some(data) if self.items.is_empty() => data.iter().try_for_each(|(key, value)| add(key, value, None, None)),
            Some(data) => self.items.iter().try_for_each(|item| match data.get(&item.key) {
                Some(value) => add(&item.path, value, item.mode, None),
                None if self.is_optional => Ok(()),
                None => Err(format!("{missing_key}: {}", item.key)),
            }),
        }
    }
}

/// The user that every container runs as, if the pod says so.
fn sole_user(pod: &Pod) -> Option<u32> {
    let shared = pod.spec().security_context.as_ref().and_then(|context| context.run_as_user);
    // Ephemeral containers come later, and must not change who may read the token.
    let lasting = pod.containers().filter(|(_, it)| pod.ephemeral(&it.name).is_none());
    let mut users = lasting.map(|(_, it)| it.security_context.as_ref().and_then(|own| own.run_as_user).or(shared));
    let first = users.next()??;
    users.all(|user| user == Some(first)).then_some(first)?.try_into().ok()
}

/// A path that stays below wherever it is joined to. It is empty for `.`.
pub fn path_below(path: &str) -> Option<PathBuf> {
    let parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Names that start with two dots are the volume's own.
fn file_path(path: &str) -> Result<PathBuf, String> {
    let is_free = |below: &PathBuf| below.to_str().is_some_and(|text| !text.is_empty() && !text.starts_with(".."));
    path_below(path).filter(is_free).ok_or_else(|| format!("invalid path {path:?}: it must name a file in the volume"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::supplies::Stock;
    use crate::supplies::need::{Named, Need};
    use crate::testing::pod_with;

    /// Each file as `PATH MODE OWNER CONTENT`.
    fn project(volume: Value, context: Value) -> Result<Vec<String>, String> {
        let containers = json!([{"name": "c", "resources": {"limits": {"memory": "2Mi"}}}]);
        let mut pod = pod_with(json!({"volumes": [volume], "securityContext": context, "containers": containers}));
        pod.metadata.annotations = Some([("b".into(), "two\n\"lines\"\u{1}é".into()), ("a".into(), "".into())].into());
        let named = |name| Named::beside(&pod, name);
        let stock = Stock::default()
            .with(Need::ConfigMap(named("c")), json!({"c": {"data": {"text": "t"}, "binaryData": {"raw": "cg=="}}}))
            .with(Need::Secret(named("s")), json!({"s": {"data": {"text": "aHVzaA=="}}}))
            .with(Need::Secret(named("absent")), json!({}))
            .with(Need::token(&pod, &ServiceAccountTokenProjection::default()), json!({"": "jwt"}));
        let allocatable = &Default::default();
        let around = Surroundings { pod: &pod, pod_address: "", host_address: "", allocatable, stock: &stock };
        let files = of(&pod.spec().volumes.as_ref().unwrap()[0]).unwrap().files(&around)?;
        let show = |(path, File { content, mode, owner }): (PathBuf, File)| {
            format!("{} {mode:o} {} {}", path.display(), owner.unwrap_or(0), String::from_utf8(content).unwrap())
        };
        Ok(files.into_iter().map(show).collect())
    }

    #[test]
    fn every_source_is_projected_with_its_mode() {
        let memory = json!({"containerName": "c", "resource": "limits.memory", "divisor": "1Mi"});
        let fields = json!([
            {"path": "./notes", "fieldRef": {"fieldPath": "metadata.annotations"}},
            {"path": "a/memory", "resourceFieldRef": memory, "mode": 0o755},
        ]);
        let sources = json!([
            {"configMap": {"name": "c"}},
            {"secret": {"name": "s"}},
            {"secret": {"name": "absent", "optional": true}},
            {"downwardAPI": {"items": fields}},
        ]);
        let files = project(json!({"projected": {"sources": sources, "defaultMode": 0o400}}), json!({})).unwrap();
        let notes = "notes 400 0 a=\"\"\nb=\"two\\n\\\"lines\\\"\\x01é\"";
        assert_eq!(files, ["a/memory 755 0 2", notes, "raw 400 0 r", "text 400 0 hush"]);
    }

    #[test]
    fn a_token_is_private_once_its_reader_is_known() {
        let volume = json!({"projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}});
        let seen = [json!({}), json!({"runAsUser": 7}), json!({"fsGroup": 9})];
        let seen = seen.map(|context| project(volume.clone(), context).unwrap().concat());
        assert_eq!(seen, ["t 644 0 jwt", "t 600 7 jwt", "t 640 0 jwt"]);
    }

    #[test]
    fn what_is_missing_or_leaves_the_volume_is_named() {
        let secret = |name, key, path, optional| {
            let source = json!({"secretName": name, "items": [{"key": key, "path": path}], "optional": optional});
            project(json!({"secret": source}), json!({}))
        };
        assert_eq!(secret("absent", "text", "p", false).unwrap_err(), r#"secret "absent" not found"#);
        assert_eq!(secret("s", "other", "p", false).unwrap_err(), "references non-existent secret key: other");
        assert_eq!(secret("s", "other", "p", true), Ok(vec![]));
        assert!(secret("unheard", "text", "p", true).unwrap_err().contains("the store has not answered"));
        for path in ["/etc/x", "a/../../x", "./..data", ".", ""] {
            assert!(secret("s", "text", path, false).unwrap_err().starts_with("invalid path"), "{path}");
        }
    }
}
