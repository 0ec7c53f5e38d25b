//! A volume's side: its phase, its protection, and what becomes of it once its claim has gone.

use jiff::Timestamp;
use muster_control::{Controller, Index, Mirror, Plan, Store, writes};
use muster_objects::storage::VOLUME_PROTECTION;
use muster_objects::well_known::{PERSISTENT_VOLUME_CLAIMS, PERSISTENT_VOLUMES};
use muster_objects::{Key, time};
use muster_proto::v1::{Collection, Preconditions, Write};
use serde_json::json;

use super::horizon::Horizon;
use super::view::{BOUND_BY_CONTROLLER, Claim, Phase, Volume};
use super::{Notice, Notices, has_finalizer, patch_as_seen, set_finalizer};

#[derive(Debug, PartialEq)]
pub enum Step {
    Rest,
    Protect,
    Enter(Phase),
    Fail(Notice),
    /// Its claim has taken another volume.
    Unbind,
    /// The kubelet removes the folder once it finds the volume gone, so a node that is away holds nothing up.
    Delete,
    /// Lets a deleted volume go.
    Unprotect,
}

/// `claim` is whichever has the name in the volume's `claimRef`.
pub fn decide(name: &str, volume: &Volume, claim: Option<&Claim>) -> Step {
    let (is_deleting, is_protected) = (volume.meta().is_deleting(), has_finalizer(volume.meta(), VOLUME_PROTECTION));
    let enter = |phase| if volume.status.phase == phase { Step::Rest } else { Step::Enter(phase) };
    let let_go = if is_protected { Step::Unprotect } else { Step::Rest };
    if !is_deleting && !is_protected {
        return Step::Protect;
    }
    if volume.spec.claim_ref.as_ref().is_none_or(|held| held.uid.is_empty()) {
        return if is_deleting { let_go } else { enter(Phase::Available) };
    }
    let policy = &*volume.spec.persistent_volume_reclaim_policy;
    let is_provisioned = volume.metadata.annotations.provisioned_by.is_some();
    match claim.filter(|claim| volume.is_bound_to(claim)).map(|claim| &*claim.spec.volume_name) {
        Some(named) if named.is_empty() || named == name => return enter(Phase::Bound),
        Some(_) if !(is_provisioned && policy == "Delete") => return Step::Unbind,
        _ => {}
    }
    let (reason, why) = match policy {
        _ if is_deleting => return let_go,
        "Delete" if volume.is_local_path() => return Step::Delete,
        "Recycle" => ("VolumeFailedRecycle", "Recycle is not supported"),
        // Any other provisioner deletes its own volumes once they are released.
        "Delete" if !is_provisioned => ("VolumeFailedDelete", "only local-path volumes can be deleted"),
        _ => return enter(Phase::Released),
    };
    match volume.status.phase {
        Phase::Failed => Step::Rest,
        _ => Step::Fail(Notice::warning(reason, format!("{why}, so the data is kept"))),
    }
}

pub struct Reclaimer {
    volumes: Mirror<Volume>,
    claims: Mirror<Claim>,
    claims_horizon: Horizon,
    /// Volumes, by the claim that they name.
    suitors: Index<Key>,
    notices: Notices,
}

impl Reclaimer {
    pub fn new(store: &Store) -> Self {
        Self {
            volumes: Mirror::new(store, Collection::all(PERSISTENT_VOLUMES)),
            claims: Mirror::new(store, Collection::all(PERSISTENT_VOLUME_CLAIMS)),
            claims_horizon: Horizon::new(store, PERSISTENT_VOLUME_CLAIMS),
            suitors: Index::default(),
            notices: Notices::new(store, "PersistentVolume"),
        }
    }
}

impl Controller for Reclaimer {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        let claims_version = self.claims.version();
        tokio::select! {
            changes = self.claims.changed() => changes.iter().flat_map(|it| self.suitors.get(&it.key)).cloned().collect(),
            changes = self.volumes.changed() => {
                changes.iter().for_each(|change| self.suitors.follow(change, Volume::claim));
                changes.into_iter().map(|change| change.key).collect()
            }
            woken = self.claims_horizon.woken(claims_version) => woken,
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(PERSISTENT_VOLUMES, self.volumes.version()), (PERSISTENT_VOLUME_CLAIMS, self.claims.version())].into_iter()
    }

    fn plan(&mut self, key: &Key, now: Timestamp) -> Plan {
        let volume = self.volumes.get(key);
        if volume.is_none_or(|volume| volume.status.phase == Phase::Bound) {
            self.notices.forget(key);
        }
        let Some(volume) = volume else { return Plan::default() };
        let claim = volume.claim().and_then(|claim| self.claims.get(&claim)).map(|claim| &**claim);
        let step = decide(&key.name, volume, claim);
        // A claim is older than any volume that has its UID. So one that is absent at the volume's version is gone.
        let needs_no_claim = matches!(step, Step::Rest | Step::Enter(Phase::Available | Phase::Bound));
        if !needs_no_claim && !self.claims_horizon.covers(self.claims.version(), volume.meta().resource_version, key) {
            return Plan::default();
        }
        if let Step::Fail(notice) = &step {
            self.notices.tell(key, &volume.meta().uid, notice.clone());
        }
        Plan { writes: Vec::from_iter(write_for(key, volume, step, now)), again_after: None }
    }
}

fn write_for(key: &Key, volume: &Volume, step: Step, now: Timestamp) -> Option<Write> {
    let (meta, target) = (volume.meta(), writes::target(PERSISTENT_VOLUMES, key));
    let as_seen = Preconditions { uid: meta.uid.to_string(), resource_version: meta.resource_version };
    let enter = |phase: Phase, message: Option<String>| {
        let fields = json!({"phase": phase, "message": message, "lastPhaseTransitionTime": time::format(now)});
        writes::set_status(target.clone(), as_seen.clone(), &fields, &[])
    };
    let protect = |is_held| set_finalizer(PERSISTENT_VOLUMES, key, meta, VOLUME_PROTECTION, is_held);
    Some(match step {
        Step::Rest => return None,
        Step::Protect => protect(true),
        Step::Unprotect => protect(false),
        Step::Enter(phase) => enter(phase, None),
        Step::Fail(notice) => enter(Phase::Failed, Some(notice.message)),
        Step::Unbind => {
            // What a user wrote in `claimRef` stays.
            let held = volume.metadata.annotations.bound_by_controller.is_none().then(|| json!({"uid": null}));
            let patch = json!({"metadata": {"annotations": {BOUND_BY_CONTROLLER: null}}, "spec": {"claimRef": held}});
            patch_as_seen(PERSISTENT_VOLUMES, key, meta, patch)
        }
        Step::Delete => writes::delete(target, as_seen, None),
    })
}
