//! The roles and bindings, parsed when they change and indexed by subject.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use muster_objects::Key;
use muster_objects::well_known::{CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, ROLE_BINDINGS, ROLES};
use muster_rpc::Identity;
use muster_rpc::identity::account_user;
use serde::Deserialize;

use super::rule::PolicyRule;
use crate::record::Record;

/// A key without a namespace is that of a ClusterRole or a ClusterRoleBinding.
#[derive(Default)]
pub struct Grants {
    roles: BTreeMap<Key, Vec<PolicyRule>>,
    users: Holders,
    groups: Holders,
}

/// For each subject, its bindings with their roles.
type Holders = HashMap<String, BTreeSet<(Key, Key)>>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Role {
    pub rules: Vec<PolicyRule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Binding {
    role_ref: Reference,
    subjects: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: String,
    namespace: String,
    name: String,
}

impl Binding {
    /// The role of a binding in this namespace.
    pub fn role(&self, namespace: &str) -> Key {
        Key::new(if self.role_ref.kind == "Role" { namespace } else { "" }, &self.role_ref.name)
    }
}

/// What cannot be read grants nothing.
pub fn read<T: Default + serde::de::DeserializeOwned>(record: &Record) -> T {
    serde_json::from_slice(&record.json).unwrap_or_default()
}

impl Grants {
    pub fn replace(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let Some(record) = new.or(old) else { return };
        match record.kind.resource {
            ROLES | CLUSTER_ROLES => match new {
                Some(new) => drop(self.roles.insert(new.key.clone(), read::<Role>(new).rules)),
                None => drop(self.roles.remove(&record.key)),
            },
            ROLE_BINDINGS | CLUSTER_ROLE_BINDINGS => {
                old.into_iter().for_each(|old| self.index(old, false));
                new.into_iter().for_each(|new| self.index(new, true));
            }
            _ => {}
        }
    }

    fn index(&mut self, record: &Record, holds: bool) {
        let (binding, namespace) = (read::<Binding>(record), &*record.key.namespace);
        let entry = (record.key.clone(), binding.role(namespace));
        for subject in binding.subjects {
            let (holders, name) = match &*subject.kind {
                "Group" => (&mut self.groups, subject.name),
                "User" => (&mut self.users, subject.name),
                "ServiceAccount" => {
                    let home = if subject.namespace.is_empty() { namespace } else { &subject.namespace };
                    (&mut self.users, account_user(home, &subject.name))
                }
                _ => continue,
            };
            if holds {
                holders.entry(name).or_default().insert(entry.clone());
            } else if holders.get_mut(&name).is_some_and(|held| held.remove(&entry) && held.is_empty()) {
                holders.remove(&name);
            }
        }
    }

    /// The rules that a user holds throughout the cluster, and in this namespace if it is not empty.
    pub fn rules<'a>(&'a self, user: &'a Identity, namespace: &'a str) -> impl Iterator<Item = &'a PolicyRule> {
        let through_groups = user.all_groups().filter_map(|group| self.groups.get(group));
        let bindings = self.users.get(user.user()).into_iter().chain(through_groups).flat_map(move |held| {
            let within = move |scope: &'a str| {
                let first = (Key::new(scope, ""), Key::new("", ""));
                held.range(first..).take_while(move |(binding, _)| *binding.namespace == *scope)
            };
            std::iter::once("").chain(Some(namespace).filter(|it| !it.is_empty())).flat_map(within)
        });
        bindings.filter_map(|(_, role)| self.roles.get(role)).flatten()
    }
}
