//! What a pod needs from the store. It does no I/O.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Pod, ServiceAccountTokenProjection, Volume};
use muster_objects::well_known::{API_SERVICE, DEFAULT_NAMESPACE};
use serde::{Deserialize, Serialize};

use super::Stock;
use crate::pod::projection::{self, Source};
use crate::pod::spec::PodExt;

const DEFAULT_TOKEN_SECONDS: i64 = 3600;

/// One watch, or one token. Pods with the same need share it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Need {
    ConfigMap(Named),
    Secret(Named),
    Claim(Named),
    Service(Named),
    /// Every Service of a namespace.
    Services(String),
    Volume(String),
    Node(String),
    Token(Box<TokenOrder>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Named {
    pub namespace: String,
    pub name: String,
}

impl Named {
    /// An object in the pod's namespace.
    pub fn beside(pod: &Pod, name: &str) -> Self {
        Self { namespace: pod.namespace().into(), name: name.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TokenOrder {
    pub pod: Named,
    pub pod_uid: String,
    pub account: String,
    /// Unset for the API.
    pub audience: Option<String>,
    pub seconds: i64,
}

impl Need {
    pub fn api_service() -> Self {
        Self::Service(Named { namespace: DEFAULT_NAMESPACE.into(), name: API_SERVICE.into() })
    }

    pub fn linked_services(pod: &Pod) -> Option<Self> {
        (pod.spec().enable_service_links != Some(false)).then(|| Self::Services(pod.namespace().into()))
    }

    pub fn token(pod: &Pod, source: &ServiceAccountTokenProjection) -> Self {
        Self::Token(Box::new(TokenOrder {
            pod: Named::beside(pod, pod.name()),
            pod_uid: pod.metadata.uid.clone().unwrap_or_default(),
            account: pod.spec().service_account_name.clone().unwrap_or_else(|| "default".into()),
            audience: source.audience.clone().filter(|audience| !audience.is_empty()),
            seconds: source.expiration_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS),
        }))
    }

    pub fn node(pod: &Pod) -> Self {
        Self::Node(pod.spec().node_name.clone().unwrap_or_default())
    }

    pub fn pull_secrets(pod: &Pod) -> impl Iterator<Item = Self> {
        pull_secret_names(pod).map(|name| Self::Secret(Named::beside(pod, name)))
    }

    /// Such things are never written to the node's disk.
    pub fn is_secret(&self) -> bool {
        matches!(self, Self::Secret(_) | Self::Token(_))
    }

    /// Everything, as far as `stock` tells: only a claim can say which volume it needs.
    pub fn all_of(pod: &Pod, stock: &Stock) -> BTreeSet<Self> {
        let config_map = |name: &String| Self::ConfigMap(Named::beside(pod, name));
        let secret = |name: &String| Self::Secret(Named::beside(pod, name));
        let mut needs = BTreeSet::from([Self::api_service()]);
        needs.extend(Self::linked_services(pod).into_iter().chain(Self::pull_secrets(pod)));
        for (_, container) in pod.containers() {
            for whole in container.env_from.iter().flatten() {
                needs.extend(whole.config_map_ref.iter().map(|it| config_map(&it.name)));
                needs.extend(whole.secret_ref.iter().map(|it| secret(&it.name)));
            }
            for one in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
                needs.extend(one.config_map_key_ref.iter().map(|it| config_map(&it.name)));
                needs.extend(one.secret_key_ref.iter().map(|it| secret(&it.name)));
            }
        }
        for volume in mounted_volumes(pod) {
            needs.extend(projection::of(volume).iter().flat_map(|it| &it.sources).filter_map(|it| Self::of(pod, it)));
            if let Some(name) = claim_name(pod, volume) {
                let bound = stock.claim(pod, &name).ok().flatten().map(|claim| claim.spec.volume_name.clone());
                needs.extend(bound.filter(|volume| !volume.is_empty()).map(Self::Volume));
                needs.extend([Self::Claim(Named::beside(pod, &name)), Self::node(pod)]);
            }
        }
        needs
    }

    pub fn of(pod: &Pod, source: &Source) -> Option<Self> {
        match source {
            Source::ConfigMap(keys) => Some(Self::ConfigMap(Named::beside(pod, keys.object))),
            Source::Secret(keys) => Some(Self::Secret(Named::beside(pod, keys.object))),
            Source::Token(token) => Some(Self::token(pod, token)),
            Source::Fields(_) => None,
        }
    }
}

pub fn pull_secret_names(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.spec().image_pull_secrets.iter().flatten().map(|secret| &*secret.name).filter(|name| !name.is_empty())
}

/// As in Kubernetes, a volume that no container mounts is not set up.
pub fn mounted_volumes(pod: &Pod) -> Vec<&Volume> {
    let mounts = pod.containers().flat_map(|(_, container)| container.volume_mounts.iter().flatten());
    let names: BTreeSet<_> = mounts.map(|mount| &mount.name).collect();
    pod.spec().volumes.iter().flatten().filter(|volume| names.contains(&volume.name)).collect()
}

pub fn claim_name(pod: &Pod, volume: &Volume) -> Option<String> {
    let named = volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone());
    named.or_else(|| volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name(), volume.name)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn a_pod_needs_what_it_uses_and_a_claim_adds_its_volume() {
        let pod = pod_with(json!({
            "nodeName": "n",
            "enableServiceLinks": false,
            "imagePullSecrets": [{"name": "pull"}, {}],
            "volumes": [{"name": "unused", "secret": {"secretName": "unused"}}, {"name": "data", "ephemeral": {}}],
            "initContainers": [{"name": "i", "envFrom": [{"configMapRef": {"name": "settings"}}]}],
            "containers": [{"name": "c", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
        }));
        let named = |name| Named::beside(&pod, name);
        let mut wanted = BTreeSet::from([
            Need::api_service(),
            Need::Secret(named("pull")),
            Need::ConfigMap(named("settings")),
            Need::Claim(named("app-data")),
            Need::Node("n".into()),
        ]);
        assert_eq!(Need::all_of(&pod, &Stock::default()), wanted);
        wanted.insert(Need::Volume("pv".into()));
        let stock =
            Stock::default().with(Need::Claim(named("app-data")), json!({"app-data": {"spec": {"volumeName": "pv"}}}));
        assert_eq!(Need::all_of(&pod, &stock), wanted);
    }
}
