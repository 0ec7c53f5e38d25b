//! The quotas, and what is used of each. Like the rest of the ledger it follows the objects, and is never stored.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use muster_objects::ApiError;
use muster_objects::quota::{Charge, Quota, Status, Tally};
use muster_objects::well_known::RESOURCE_QUOTAS;
use serde::Deserialize;

use crate::record::Record;
use crate::state::{Filter, State};

/// By namespace and name. A namespace without a quota has no entry, and costs a write one failed look-up.
#[derive(Default)]
pub struct Accounts(HashMap<Arc<str>, BTreeMap<Arc<str>, Account>>);

#[derive(Deserialize)]
pub(super) struct Account {
    #[serde(default, rename = "spec")]
    pub quota: Arc<Quota>,
    #[serde(default)]
    pub status: Status,
    #[serde(skip)]
    resources: Vec<Box<str>>,
    /// Counted when it is first needed, since objects load in any order and only the writing replica asks.
    #[serde(skip)]
    tally: OnceLock<Tally>,
}

impl Accounts {
    pub fn replace(&mut self, old: Option<&Record>, new: Option<&Record>) {
        let Some(record) = new.or(old) else { return };
        if record.kind.resource == RESOURCE_QUOTAS {
            self.replace_quota(record, new.is_some());
        }
        let mut charge = None;
        for account in self.0.get_mut(&record.key.namespace).into_iter().flat_map(BTreeMap::values_mut) {
            if account.counts(record.kind.resource)
                && let Some(tally) = account.tally.get_mut()
            {
                match charge.get_or_insert_with(|| charge_of(record, new.is_none())) {
                    Ok(charge) => tally.set(None, &account.quota, charge),
                    // The next count meets the same fault, and has a caller to tell.
                    Err(_) => account.tally = OnceLock::new(),
                }
            }
        }
    }

    fn replace_quota(&mut self, record: &Record, is_live: bool) {
        let accounts = self.0.entry(record.key.namespace.clone()).or_default();
        let old = accounts.remove(&record.key.name);
        match is_live.then(|| serde_json::from_slice::<Account>(&record.json)) {
            Some(Ok(mut account)) => {
                account.resources = account.quota.resources().into_iter().map(Box::from).collect();
                if let Some(old) = old.filter(|old| old.quota.measures_as(&account.quota)) {
                    account.tally = old.tally;
                }
                accounts.insert(record.key.name.clone(), account);
            }
            Some(Err(error)) => tracing::error!(key = %record.key, %error, "a quota is unreadable, and not enforced"),
            None => {}
        }
        if accounts.is_empty() {
            self.0.remove(&record.key.namespace);
        }
    }

    pub(super) fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = (&Arc<str>, &Account)> + use<'_> {
        self.0.get(namespace).into_iter().flatten()
    }

    /// The usage of the stored objects, if a stored quota of this name measures the same.
    pub(super) fn tally<'a>(
        state: &'a State,
        namespace: &str,
        name: &str,
        quota: &Quota,
    ) -> Result<Option<&'a Tally>, ApiError> {
        let stored = state.ledger().accounts.0.get(namespace).and_then(|accounts| accounts.get(name));
        let Some(account) = stored.filter(|account| account.quota.measures_as(quota)) else { return Ok(None) };
        if let Some(tally) = account.tally.get() {
            return Ok(Some(tally));
        }
        let tally = count(state, namespace, quota)?;
        Ok(Some(account.tally.get_or_init(|| tally)))
    }
}

impl Account {
    pub fn counts(&self, resource: &str) -> bool {
        self.resources.iter().any(|counted| **counted == *resource)
    }
}

/// Reads every stored object that the quota is about.
pub(super) fn count(state: &State, namespace: &str, quota: &Quota) -> Result<Tally, ApiError> {
    let mut tally = Tally::new(quota);
    for kind in quota.resources().into_iter().filter_map(|resource| state.kind(resource).ok()) {
        for record in state.select(&Filter::namespace(kind, namespace), None) {
            tally.set(None, quota, &charge_of(record, false)?);
        }
    }
    Ok(tally)
}

pub(super) fn charge_of(record: &Record, is_removed: bool) -> Result<Charge, ApiError> {
    let charge = Charge::of(record.kind.resource, &record.uid, &record.json).map_err(|error| {
        ApiError::internal(format_args!("cannot count {} {}: {error}", record.kind.resource, record.key))
    })?;
    Ok(if is_removed { charge.released() } else { charge })
}
