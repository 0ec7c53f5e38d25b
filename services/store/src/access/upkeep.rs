//! The objects that the store keeps for access: the signing key, the built-in and aggregated roles, each namespace's
//! account and authority, and the tokens in Secrets. It plans writes, and does no I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use muster_kinds::SIGNING_KEY;
use muster_objects::Key;
use muster_objects::well_known::{
    CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, CONFIG_MAPS, NAMESPACES, RESOURCE_QUOTAS, SECRETS, SERVICE_ACCOUNTS,
};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{CreateRequest, DeleteRequest, PatchRequest, PatchType, Preconditions, Target, Write};
use serde_json::{Value, json};

use super::{aggregate, builtin, find};
use crate::record::{Record, items, text};
use crate::state::{Filter, State};
use crate::tokens;
use crate::write::kind_of;

pub const DEFAULT_ACCOUNT: &str = "default";
pub const ROOT_CA: &str = "kube-root-ca.crt";
const TOKEN_TYPE: &str = "kubernetes.io/service-account-token";
const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";

/// What may be out of date.
#[derive(Clone, Default)]
pub struct Due {
    everything: bool,
    aggregates: bool,
    namespaces: BTreeSet<Arc<str>>,
}

impl Due {
    pub fn everything() -> Self {
        Self { everything: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        !self.everything && !self.aggregates && self.namespaces.is_empty()
    }

    /// Takes note of an object that was written or removed.
    pub fn note(&mut self, record: &Record) {
        let Key { namespace, name } = &record.key;
        match record.kind.resource {
            CLUSTER_ROLES => self.aggregates = true,
            NAMESPACES => self.namespaces.extend([name.clone()]),
            CONFIG_MAPS if **name != *ROOT_CA => {}
            SECRETS if !holds_token(record) => {}
            // A quota may have stood in the way.
            CONFIG_MAPS | SECRETS | SERVICE_ACCOUNTS | RESOURCE_QUOTAS => {
                self.namespaces.insert(namespace.clone());
            }
            resource => self.everything |= resource == SIGNING_KEY.resource,
        }
    }

    /// The writes may make more due. `authority` is the certificate with which clients check the API.
    pub fn plan(&self, state: &State, authority: &str, now: Timestamp) -> Vec<Write> {
        let mut writes = Vec::new();
        if self.everything {
            if find(state, SIGNING_KEY.resource, &Key::cluster_wide(tokens::KEY_NAME)).is_none() {
                writes.extend(tokens::new_key().map(|key| create(SIGNING_KEY.resource, "", &key)));
            }
            let roles = builtin::cluster_roles().into_iter().map(|role| (CLUSTER_ROLES, "rules", role));
            let bindings = builtin::cluster_role_bindings().map(|it| (CLUSTER_ROLE_BINDINGS, "subjects", it));
            writes.extend(roles.chain(bindings).filter_map(|(resource, list, it)| top_up(state, resource, list, &it)));
        }
        if self.everything || self.aggregates {
            let roles = all(state, CLUSTER_ROLES, "");
            let outdated = aggregate::outdated(&Vec::from_iter(&roles));
            writes.extend(outdated.into_iter().map(|(role, rules)| patch(role, &json!({"rules": rules}))));
        }
        let namespaces = if self.everything {
            all(state, NAMESPACES, "")
        } else {
            self.namespaces
                .iter()
                .filter_map(|name| find(state, NAMESPACES, &Key::cluster_wide(name)))
                .cloned()
                .collect()
        };
        for namespace in namespaces.iter().filter(|it| !it.is_deleting).map(|it| &*it.key.name) {
            furnish(state, namespace, authority, &mut writes);
            let secrets = all(state, SECRETS, namespace).into_iter().filter(|secret| holds_token(secret));
            writes.extend(secrets.filter_map(|secret| fill_secret(state, &secret, authority, now)));
        }
        writes
    }
}

fn all(state: &State, resource: &str, namespace: &str) -> Vec<Arc<Record>> {
    let Ok(kind) = kind_of(resource) else { return Vec::new() };
    state.select(&Filter::namespace(kind, namespace), None).cloned().collect()
}

fn holds_token(secret: &Record) -> bool {
    secret.field("type") == Some(TOKEN_TYPE)
}

/// Makes a built-in object, or adds to its list what that lacks. What an administrator has added stays.
fn top_up(state: &State, resource: &str, list: &str, wanted: &Value) -> Option<Write> {
    let Some(record) = find(state, resource, &Key::cluster_wide(text(&wanted["metadata"]["name"]))) else {
        return Some(create(resource, "", wanted));
    };
    let stored = record.parse().ok().filter(|it| it["metadata"]["annotations"][builtin::AUTO_UPDATE] != "false")?;
    let held = items(&stored[list]);
    let whole = Vec::from_iter(held.iter().chain(items(&wanted[list]).iter().filter(|entry| !held.contains(entry))));
    // With another role, a binding of this name is not the built-in one, and must not be widened.
    let is_built_in = stored["roleRef"]["name"] == wanted["roleRef"]["name"];
    (is_built_in && whole.len() > held.len()).then(|| patch(record, &json!({list: whole})))
}

fn furnish(state: &State, namespace: &str, authority: &str, writes: &mut Vec<Write>) {
    if find(state, SERVICE_ACCOUNTS, &Key::new(namespace, DEFAULT_ACCOUNT)).is_none() {
        writes.push(create(SERVICE_ACCOUNTS, namespace, &json!({"metadata": {"name": DEFAULT_ACCOUNT}})));
    }
    let wanted = json!({"metadata": {"name": ROOT_CA}, "data": {"ca.crt": authority}});
    match find(state, CONFIG_MAPS, &Key::new(namespace, ROOT_CA)) {
        None => writes.push(create(CONFIG_MAPS, namespace, &wanted)),
        Some(stored) if stored.parse().is_ok_and(|it| it["data"]["ca.crt"] == authority) => {}
        Some(stored) => writes.push(patch(stored, &wanted)),
    }
}

/// A Secret waits for its account, is filled in, and goes when that account does.
fn fill_secret(state: &State, record: &Record, authority: &str, now: Timestamp) -> Option<Write> {
    let secret = record.parse().ok().filter(|_| !record.is_deleting)?;
    let (annotations, namespace) = (&secret["metadata"]["annotations"], &*record.key.namespace);
    let account = find(state, SERVICE_ACCOUNTS, &Key::new(namespace, text(&annotations[ACCOUNT_NAME])));
    let uid = text(&annotations[ACCOUNT_UID]);
    if !uid.is_empty() && account.is_none_or(|account| *account.uid != *uid) {
        let (target, preconditions) = (Some(target(record)), Some(Preconditions::uid(&record.uid)));
        return Some(Operation::Delete(DeleteRequest { target, preconditions, ..DeleteRequest::default() }).into());
    }
    let (account, stored) = (account?, &secret["data"]);
    let mut data = json!({"ca.crt": STANDARD.encode(authority), "namespace": STANDARD.encode(namespace)});
    if text(&stored["token"]).is_empty() {
        data["token"] = STANDARD.encode(tokens::for_secret(state, account, record, now).ok()?).into();
    } else if !uid.is_empty() && ["ca.crt", "namespace"].iter().all(|key| stored[key] == data[key]) {
        return None;
    }
    Some(patch(record, &json!({"metadata": {"annotations": {ACCOUNT_UID: account.uid}}, "data": data})))
}

fn target(record: &Record) -> Target {
    Target::new(record.kind.resource, &record.key.namespace, &record.key.name)
}

fn create(resource: &str, namespace: &str, object: &Value) -> Write {
    let (resource, namespace, json) = (resource.into(), namespace.into(), object.to_string().into());
    Operation::Create(CreateRequest { resource, namespace, json, options: None }).into()
}

fn patch(record: &Record, patch: &Value) -> Write {
    let (target, patch_type, json) = (Some(target(record)), PatchType::Merge.into(), patch.to_string().into());
    Operation::Patch(PatchRequest { target, patch_type, json, ..PatchRequest::default() }).into()
}
