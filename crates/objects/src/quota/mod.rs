//! What a ResourceQuota measures. The store enforces it and a controller checks it, so both count by these rules.

mod charge;
mod scope;
mod tally;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

pub use self::charge::Charge;
use self::scope::Scopes;
pub use self::tally::Tally;
use crate::Quantity;
use crate::resources::{CPU, EPHEMERAL_STORAGE, HUGE_PAGES, MEMORY};
use crate::well_known::{
    CONFIG_MAPS, PERSISTENT_VOLUME_CLAIMS, PODS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS, SERVICES,
};

pub const NODE_PORTS: &str = "services.nodeports";
pub const LOAD_BALANCERS: &str = "services.loadbalancers";
pub const REQUESTED_STORAGE: &str = "requests.storage";
/// The resources that a quota can count by their bare names, as well as with `count/`.
pub const COUNTED: [&str; 7] =
    [CONFIG_MAPS, PERSISTENT_VOLUME_CLAIMS, PODS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS, "secrets", SERVICES];
const COMPUTE: [&str; 3] = [CPU, MEMORY, EPHEMERAL_STORAGE];
/// Stands between a storage class and what is limited of it.
const OF_CLASS: &str = ".storageclass.storage.k8s.io/";

/// A ResourceQuota's `spec`.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Quota {
    hard: BTreeMap<Box<str>, Quantity>,
    #[serde(flatten)]
    scopes: Scopes,
}

/// The resource whose objects use up this name in a quota, if any does.
pub fn resource_of(name: &str) -> Option<&str> {
    let is_of_claims = |name: &str| [PERSISTENT_VOLUME_CLAIMS, REQUESTED_STORAGE].contains(&name);
    let requested = name.strip_prefix("requests.");
    let is_of_pods = COMPUTE.contains(&requested.or(name.strip_prefix("limits.")).unwrap_or(name))
        || requested.unwrap_or(name).starts_with(HUGE_PAGES)
        || requested.is_some_and(|extended| extended.contains('/'));
    match name {
        NODE_PORTS | LOAD_BALANCERS => Some(SERVICES),
        _ if COUNTED.contains(&name) => Some(name),
        _ if is_of_claims(name.split_once(OF_CLASS).map_or(name, |(_, rest)| rest)) => Some(PERSISTENT_VOLUME_CLAIMS),
        _ if is_of_pods => Some(PODS),
        _ => name.strip_prefix("count/"),
    }
}

impl Quota {
    /// The resources whose objects it counts, in order and each once.
    pub fn resources(&self) -> Vec<&str> {
        let mut resources = Vec::from_iter(self.hard.keys().filter_map(|name| resource_of(name)));
        resources.sort_unstable();
        resources.dedup();
        resources
    }

    /// Whether the two count the same things, whatever their limits.
    pub fn measures_as(&self, other: &Self) -> bool {
        self.scopes == other.scopes && self.hard.keys().eq(other.hard.keys())
    }

    /// What an object takes of each limit, in thousandths and in the order of their names. Empty if it takes nothing.
    pub fn share_of(&self, charge: &Charge) -> Box<[i128]> {
        let share: Box<[_]> = self.hard.keys().map(|name| charge.amount(name)).collect();
        if self.scopes.admit(&charge.traits) && share.iter().any(|amount| *amount != 0) {
            share
        } else {
            Box::default()
        }
    }

    /// Each limited amount of CPU or memory that a pod leaves open, with the containers that do.
    pub fn unspecified(&self, charge: &Charge) -> Option<String> {
        let open = self.hard.keys().map(|name| (name, charge.containers_without(name)));
        let open = open.filter(|(_, containers)| !containers.is_empty());
        let open = Vec::from_iter(open.map(|(name, containers)| format!("{name} for: {}", containers.join(","))));
        (!open.is_empty() && self.scopes.admit(&charge.traits)).then(|| open.join("; "))
    }

    /// Describes the limits that usage would pass if it grew so. What does not grow may already be past its limit.
    pub fn excess(&self, used: &[i128], growth: &[i128]) -> Option<String> {
        let rows = self.hard.iter().zip(used).zip(growth);
        let passed = rows
            .filter(|(((_, hard), used), growth)| **growth > 0 && used.saturating_add(**growth) > hard.wide_millis());
        let cells = passed.map(|(((name, hard), used), growth)| {
            [shown(name, *growth), shown(name, *used), *hard].map(|amount| format!("{name}={amount}"))
        });
        let cells = Vec::from_iter(cells);
        let [requested, used, limited] =
            [0, 1, 2].map(|column| Vec::from_iter(cells.iter().map(|row| row[column].as_str())).join(","));
        (!cells.is_empty()).then(|| format!("requested: {requested}, used: {used}, limited: {limited}"))
    }

    /// The `status` that shows this usage.
    pub fn status(&self, used: &[i128]) -> Status {
        let used = self.hard.keys().zip(used).map(|(name, used)| (name.clone(), shown(name, *used)));
        Status { hard: self.hard.clone(), used: used.collect() }
    }
}

/// A sum has no notation of its own. Sizes take the shorter one, which is mostly how their parts were written.
fn shown(name: &str, millis: i128) -> Quantity {
    let decimal = Quantity::from_wide_millis(millis);
    let is_size = name.ends_with(MEMORY) || name.ends_with("storage") || name.contains(HUGE_PAGES);
    let binary = Quantity::from_bytes(decimal.units());
    let is_shorter = is_size && binary == decimal && binary.to_string().len() <= decimal.to_string().len();
    if is_shorter && decimal.units() % 1024 == 0 { binary } else { decimal }
}

/// A ResourceQuota's `status`.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Status {
    hard: BTreeMap<Box<str>, Quantity>,
    used: BTreeMap<Box<str>, Quantity>,
}

impl Status {
    /// Both members, with null for an empty one.
    pub fn fields(&self) -> [(&'static str, Value); 2] {
        [("hard", &self.hard), ("used", &self.used)].map(|(field, amounts)| {
            let entries = amounts.iter().map(|(name, amount)| (&**name, amount.to_string()));
            (field, if amounts.is_empty() { Value::Null } else { entries.collect() })
        })
    }
}

#[cfg(test)]
mod tests;
