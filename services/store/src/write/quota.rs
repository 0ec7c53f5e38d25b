//! Refuses a write that would take a namespace past a quota, and keeps each quota's status true.
//!
//! Nothing is reserved. Usage is read from the stored and staged objects, so a refusal or a dry run leaves no trace.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use muster_objects::quota::{Charge, Quota, Tally};
use muster_objects::well_known::{RESOURCE_QUOTAS, SERVICES};
use muster_objects::{ApiError, Key};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{SetStatus, Target, Write};
use serde::Deserialize;
use serde_json::Value;

use super::accounts::{Account, Accounts, charge_of, count};
use super::{Context, Draft, Staged, api_service, section, set};
use crate::record::{Record, text, to_json};
use crate::state::State;

/// Each quota's usage with the staged changes, kept so that a write reads only those that are new since the last.
#[derive(Default)]
pub(super) struct Layers(Mutex<HashMap<Key, Layer>>);

struct Layer {
    quota: Arc<Quota>,
    /// The version of the state below it.
    version: u64,
    /// Over the stored quota's tally. If there is none that measures the same, it is a whole count.
    tally: Tally,
    changes_seen: usize,
}

impl Context<'_> {
    /// Any write can raise usage, such as a change of a Service's type or of a pod's phase.
    pub(super) fn check_quotas(&self, after: &Record, is_new: bool) -> Result<(), ApiError> {
        let (resource, key) = (after.kind.resource, &after.key);
        let mut accounts = self.staged.accounts(self.state, &key.namespace);
        accounts.retain(|(_, account)| account.counts(resource));
        // The store cannot start without that Service.
        if accounts.is_empty() || (resource == SERVICES && *key == api_service()) {
            return Ok(());
        }
        let charge = charge_of(after, false)?;
        let refuse = |why| Err(ApiError::forbidden(resource, &key.name, why));
        for (quota_key, Account { quota, .. }) in accounts {
            if is_new && let Some(open) = quota.unspecified(&charge) {
                return refuse(format!("failed quota: {}: must specify {open}", quota_key.name));
            }
            let excess =
                |tally: &Tally, base: Option<&Tally>| quota.excess(tally.used(), &tally.growth(base, quota, &charge));
            if let Some(excess) = self.staged.read_usage(self.state, &quota_key, quota, excess)? {
                return refuse(format!("exceeded quota: {}, {excess}", quota_key.name));
            }
        }
        Ok(())
    }

    /// A quota shows its limits and its usage from the write that sets them.
    pub(super) fn fill_quota_status(&self, draft: &mut Draft) -> Result<(), ApiError> {
        let quota =
            Option::<Arc<Quota>>::deserialize(&draft.object["spec"]).map_err(ApiError::internal)?.unwrap_or_default();
        // It may count quotas, and so itself.
        let own =
            Charge::of(RESOURCE_QUOTAS, text(&draft.object["metadata"]["uid"]), &[]).map_err(ApiError::internal)?;
        let used = self.staged.read_usage(self.state, &draft.address.key, &quota, |tally, base| {
            Vec::from_iter(tally.growth(base, &quota, &own).iter().zip(tally.used()).map(|(own, used)| own + used))
        })?;
        for (name, amounts) in quota.status(&used).fields() {
            set(section(&mut draft.object, "status"), name, amounts);
        }
        Ok(())
    }
}

impl Staged {
    /// The status writes that the changes since the last call make due. Staged next, they share those changes' commit.
    pub fn take_quota_writes(&mut self, state: &State) -> Vec<Write> {
        let touched = std::mem::take(&mut self.touched);
        let mut due = Vec::new();
        for (namespace, resource) in touched {
            due.extend(self.accounts(state, &namespace).into_iter().filter(|(_, account)| account.counts(resource)));
        }
        due.sort_by(|(one, _), (other, _)| one.cmp(other));
        due.dedup_by(|(one, _), (other, _)| one == other);
        let write = |(key, Account { quota, status, .. }): (Key, &Account)| {
            // A count that fails has already failed the write that needed it.
            let current = self.read_usage(state, &key, quota, |tally, _| quota.status(tally.used())).ok()?;
            let json = to_json(&Value::from_iter(current.fields())).into();
            let target = Some(Target::new(RESOURCE_QUOTAS, &key.namespace, &key.name));
            (current != *status)
                .then(|| Operation::SetStatus(SetStatus { target, json, ..SetStatus::default() }).into())
        };
        due.into_iter().filter_map(write).collect()
    }

    /// A namespace's quotas as the staged changes leave them.
    fn accounts<'a>(&'a self, state: &'a State, namespace: &Arc<str>) -> Vec<(Key, &'a Account)> {
        let keyed =
            |(name, account): (&Arc<str>, _)| (Key { namespace: namespace.clone(), name: name.clone() }, account);
        let stored = state.ledger().accounts.in_namespace(namespace).map(keyed);
        let unchanged = stored.filter(|(key, _)| self.position(RESOURCE_QUOTAS, key).is_none());
        unchanged.chain(self.ledger().accounts.in_namespace(namespace).map(keyed)).collect()
    }

    /// Lends a quota's tally over the stored and staged objects, with its base.
    fn read_usage<T>(
        &self,
        state: &State,
        key: &Key,
        quota: &Arc<Quota>,
        read: impl FnOnce(&Tally, Option<&Tally>) -> T,
    ) -> Result<T, ApiError> {
        let base = Accounts::tally(state, &key.namespace, &key.name, quota)?;
        let mut layers = self.layers.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kept =
            layers.remove(key).filter(|layer| layer.version == state.version() && layer.quota.measures_as(quota));
        let mut layer = match kept {
            Some(layer) => layer,
            None => {
                let tally = base.map_or_else(|| count(state, &key.namespace, quota), |base| Ok(base.layer()))?;
                Layer { quota: quota.clone(), version: state.version(), tally, changes_seen: 0 }
            }
        };
        for change in self.changes().iter().skip(layer.changes_seen) {
            if change.after.key.namespace == key.namespace && quota.resources().contains(&change.after.kind.resource) {
                layer.tally.set(base, quota, &charge_of(&change.after, change.removed)?);
            }
        }
        layer.changes_seen = self.len();
        let answer = read(&layer.tally, base);
        layers.insert(key.clone(), layer);
        Ok(answer)
    }
}
