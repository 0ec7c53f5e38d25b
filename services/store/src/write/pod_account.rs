//! Gives a new pod its service account, and a volume with that account's token.

use muster_objects::pod::TOKEN_VOLUME_PREFIX;
use muster_objects::well_known::{PODS, SERVICE_ACCOUNTS};
use muster_objects::{ApiError, Key, names};
use serde_json::{Value, json};

use super::{Context, kind_of, members, section, set, take_list};
use crate::access::upkeep::{DEFAULT_ACCOUNT, ROOT_CA};
use crate::record::{items, text};

const MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const AUTOMOUNT: &str = "automountServiceAccountToken";

impl Context<'_> {
    pub(super) fn give_account(&mut self, key: &Key, pod: &mut Value) -> Result<(), ApiError> {
        if muster_kinds::is_mirror(pod) {
            return Ok(());
        }
        let named = ["serviceAccountName", "serviceAccount"].map(|field| text(&pod["spec"][field]));
        let name = named.into_iter().find(|name| !name.is_empty()).unwrap_or(DEFAULT_ACCOUNT).to_owned();
        let account = match self.get(kind_of(SERVICE_ACCOUNTS)?, &Key::new(&key.namespace, &name)) {
            Some(account) => account.parse()?,
            // The store is about to make it.
            None if name == DEFAULT_ACCOUNT => Value::Null,
            None => {
                let missing = ApiError::not_found("serviceaccount", &name);
                let why = format!("error looking up service account {}/{name}: {missing}", key.namespace);
                return Err(ApiError::forbidden(PODS, &key.name, why));
            }
        };
        let wants_token = pod["spec"][AUTOMOUNT].as_bool().or(account[AUTOMOUNT].as_bool()).unwrap_or(true);
        let mut volumes = items(&pod["spec"]["volumes"]).iter().map(|volume| text(&volume["name"]));
        let own_volume = volumes.find(|name| name.starts_with(TOKEN_VOLUME_PREFIX)).map(str::to_owned);

        let spec = section(pod, "spec");
        set(spec, "serviceAccountName", name);
        if !spec.contains_key("imagePullSecrets") {
            set(spec, "imagePullSecrets", account["imagePullSecrets"].clone());
        }
        if !wants_token {
            return Ok(());
        }
        let volume = own_volume.clone().unwrap_or_else(|| names::generate(TOKEN_VOLUME_PREFIX, self.random));
        let mut is_mounted = false;
        for (_, list) in spec.iter_mut().filter(|(name, _)| ["containers", "initContainers"].contains(&name.as_str())) {
            for container in list.as_array_mut().into_iter().flatten().map(members) {
                let mut mounts = take_list(container, "volumeMounts");
                if !mounts.iter().any(|mount| mount["mountPath"] == MOUNT_PATH) {
                    mounts.push(json!({"name": volume, "mountPath": MOUNT_PATH, "readOnly": true}));
                    is_mounted = true;
                }
                set(container, "volumeMounts", mounts);
            }
        }
        if is_mounted && own_volume.is_none() {
            let mut volumes = take_list(spec, "volumes");
            volumes.push(token_volume(&volume));
            set(spec, "volumes", volumes);
        }
        Ok(())
    }
}

fn token_volume(name: &str) -> Value {
    let namespace = json!({"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}});
    let sources = json!([
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": ROOT_CA, "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [namespace]}},
    ]);
    json!({"name": name, "projected": {"defaultMode": 0o644, "sources": sources}})
}
