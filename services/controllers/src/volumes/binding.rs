//! The planner for claims. A binding takes one write at a time: the volume names the claim, and once it shows `Bound`
//! the claim names the volume. So a volume never gets two claims, and any step can be taken up again.

use muster_control::Cache;
use muster_objects::Key;
use muster_objects::placement::NodeTraits;
use muster_objects::storage::{CLAIM_PROTECTION, LOCAL_PATH_PROVISIONER, NO_PROVISIONER};

use super::view::{Claim, ClaimStatus, Class, Phase, User, Volume};
use super::{Notice, has_finalizer};

pub type Named<'a> = (&'a str, &'a Volume);

/// What bears on one claim.
pub struct Surroundings<'a> {
    pub volumes: &'a Cache<Volume>,
    pub classes: &'a Cache<Class>,
    pub nodes: &'a Cache<NodeTraits>,
    /// The volumes whose `claimRef` has the claim's name.
    pub suitors: Vec<Named<'a>>,
    /// The pods that use the claim.
    pub users: Vec<(&'a Key, &'a User)>,
    /// Whether a free volume is on its way to another claim.
    pub is_promised: &'a dyn Fn(&str) -> bool,
}

#[derive(Debug)]
pub enum Step<'a> {
    Rest,
    Wait(Notice),
    Protect,
    /// Lets a deleted claim go.
    Unprotect,
    TakeClass(&'a str),
    Reserve(Named<'a>),
    Provision {
        class: &'a Class,
        node: &'a str,
    },
    AskProvisioner(&'a str),
    /// Has the scheduler choose another node.
    Deselect(Notice),
    Complete(&'a str),
    Grow(Named<'a>),
    Report(ClaimStatus, Option<Notice>),
}

pub fn decide<'a>(key: &Key, claim: &'a Claim, around: &Surroundings<'a>) -> Step<'a> {
    let is_protected = has_finalizer(claim.meta(), CLAIM_PROTECTION);
    if claim.meta().is_deleting() {
        // A pod that has no node yet will get none while its claim is being deleted.
        return match around.users.iter().find(|(_, pod)| !pod.node.is_empty()) {
            _ if !is_protected => Step::Rest,
            Some((pod, _)) => Step::Wait(Notice::normal("InUse", format!("waiting for pod {} to go", pod.name))),
            None => Step::Unprotect,
        };
    }
    if !is_protected {
        Step::Protect
    } else if claim.spec.volume_name.is_empty() {
        find_volume(claim, around)
    } else {
        follow_name(key, claim, around)
    }
}

/// Why a volume is too little for a claim, whatever their classes are.
fn shortfall(volume: &Volume, claim: &Claim) -> Option<&'static str> {
    let faults = [
        (volume.meta().is_deleting(), "it is being deleted"),
        (volume.spec.capacity.storage < claim.spec.resources.requests.storage, "it is too small"),
        (volume.spec.volume_mode != claim.spec.volume_mode, "its volumeMode differs"),
        (claim.spec.access_modes.iter().any(|it| !volume.spec.access_modes.contains(it)), "it lacks an access mode"),
    ];
    faults.into_iter().find_map(|(applies, why)| applies.then_some(why))
}

fn mismatch(volume: &Volume, claim: &Claim) -> Option<&'static str> {
    shortfall(volume, claim)
        .or((*volume.spec.storage_class_name != *claim.class()).then_some("its storageClassName differs"))
}

/// For a claim that names its volume, by a user's wish or the binder's.
fn follow_name<'a>(key: &Key, claim: &'a Claim, around: &Surroundings<'a>) -> Step<'a> {
    let name = &claim.spec.volume_name;
    let found = around.volumes.get(&Key::cluster_wide(name)).map(|volume| (&**name, &**volume));
    let (reason, if_bound, why) = match found {
        Some(named @ (_, volume)) if volume.is_bound_to(claim) => return settle(claim, named),
        Some(named @ (_, volume)) if volume.is_kept_for(key) && !volume.meta().is_deleting() => {
            return Step::Reserve(named);
        }
        Some(named @ (_, volume)) if volume.spec.claim_ref.is_none() => match mismatch(volume, claim) {
            Some(why) => ("VolumeMismatch", "ClaimLost", why),
            None => return Step::Reserve(named),
        },
        Some(_) => ("FailedBinding", "ClaimMisbound", "it belongs to another claim"),
        None => ("FailedBinding", "ClaimLost", "it does not exist"),
    };
    let notice = |reason| Notice::warning(reason, format!("cannot use volume {name:?}: {why}"));
    if claim.has_been_bound() {
        report(claim, ClaimStatus { phase: Phase::Lost, ..ClaimStatus::default() }, Some(notice(if_bound)))
    } else {
        Step::Wait(notice(reason))
    }
}

/// For a volume that has the claim's UID.
fn settle<'a>(claim: &Claim, named @ (name, volume): Named<'a>) -> Step<'a> {
    let is_outgrown = volume.spec.capacity.storage < claim.spec.resources.requests.storage;
    if volume.status.phase != Phase::Bound {
        Step::Rest
    } else if !claim.has_been_bound() {
        Step::Complete(name)
    } else if is_outgrown && volume.is_local_path() {
        Step::Grow(named)
    } else {
        let (access_modes, capacity) = (Some(volume.spec.access_modes.clone()), Some(volume.spec.capacity));
        match report(claim, ClaimStatus { phase: Phase::Bound, access_modes, capacity }, None) {
            Step::Rest if is_outgrown => {
                let message = format!("waiting for the capacity of volume {name:?} to be raised");
                Step::Wait(Notice::normal("ExternalExpanding", message))
            }
            step => step,
        }
    }
}

fn report<'a>(claim: &Claim, status: ClaimStatus, notice: Option<Notice>) -> Step<'a> {
    if claim.status == status { Step::Rest } else { Step::Report(status, notice) }
}

/// Of several defaults, the newest.
fn default_class(classes: &Cache<Class>) -> Option<&str> {
    let defaults = classes.iter().filter(|(_, class)| &*class.metadata.annotations.is_default_class == "true");
    let newest = defaults.min_by_key(|(_, class)| std::cmp::Reverse(class.metadata.meta.creation_timestamp));
    newest.map(|(key, _)| &*key.name)
}

fn find_volume<'a>(claim: &'a Claim, around: &Surroundings<'a>) -> Step<'a> {
    let suitors = || around.suitors.iter().copied();
    if let Some(own) = suitors().find(|(_, volume)| volume.is_bound_to(claim)) {
        return settle(claim, own);
    }
    let is_kept = |volume: &Volume| volume.spec.claim_ref.as_ref().is_some_and(|held| held.uid.is_empty());
    if let Some(kept) = suitors().find(|(_, volume)| is_kept(volume) && shortfall(volume, claim).is_none()) {
        return Step::Reserve(kept);
    }
    let class = around.classes.get(&Key::cluster_wide(claim.class())).map(|class| &**class);
    let mut node = None;
    if class.is_some_and(Class::binds_at_first_use) {
        match first_use(claim, around) {
            Ok(chosen) => node = Some(chosen),
            Err(step) => return step,
        }
    }
    let fits = |(name, volume): Named<'_>| {
        volume.is_free()
            && mismatch(volume, claim).is_none()
            && claim.spec.selector.as_ref().is_none_or(|selector| selector.matches(&volume.meta().labels))
            && node.is_none_or(|node| volume.reaches(node))
            && !(around.is_promised)(name)
    };
    // The volume that leaves most for other claims.
    let waste = |(_, volume): &Named<'_>| {
        (volume.spec.access_modes.len(), volume.spec.capacity.storage.map(|size| size.wide_millis()))
    };
    let all = around.volumes.iter().map(|(key, volume)| (&*key.name, &**volume));
    if let Some(best) = all.filter(|named| fits(*named)).min_by_key(waste) {
        return Step::Reserve(best);
    }
    match (class, default_class(around.classes)) {
        (Some(class), _) => provision(claim, class, node, around),
        (_, Some(default)) if claim.spec.storage_class_name.is_none() => Step::TakeClass(default),
        _ if claim.class().is_empty() => {
            Step::Wait(Notice::normal("FailedBinding", "no free volume fits this claim, and it has no storage class"))
        }
        _ => {
            let message = format!("no free volume fits, and storageclass.storage.k8s.io {:?} not found", claim.class());
            Step::Wait(Notice::warning("ProvisioningFailed", message))
        }
    }
}

fn is_placed(around: &Surroundings<'_>) -> bool {
    around.users.iter().any(|(_, pod)| !pod.node.is_empty())
}

/// The node of the claim's first pod. A pod that sets `nodeName` passes the scheduler by, so it counts too.
fn first_use<'a>(claim: &Claim, around: &Surroundings<'a>) -> Result<&'a NodeTraits, Step<'a>> {
    let placed = around.users.iter().map(|(_, pod)| &*pod.node).find(|node| !node.is_empty());
    let Some(name) = placed.or(claim.metadata.annotations.selected_node.as_deref()) else {
        return Err(Step::Wait(match around.users.first() {
            Some((pod, _)) => {
                Notice::normal("WaitForPodScheduled", format!("waiting for pod {} to be scheduled", pod.name))
            }
            None => Notice::normal("WaitForFirstConsumer", "waiting for first consumer to be created before binding"),
        }));
    };
    around.nodes.get(&Key::cluster_wide(name)).map(|node| &**node).ok_or_else(|| {
        let notice = Notice::warning("ProvisioningFailed", format!("node {name:?} does not exist"));
        if placed.is_some() { Step::Wait(notice) } else { Step::Deselect(notice) }
    })
}

fn provision<'a>(claim: &Claim, class: &'a Class, node: Option<&'a NodeTraits>, around: &Surroundings<'_>) -> Step<'a> {
    let spec = &claim.spec;
    let obstacle = match (&*class.provisioner, node) {
        (NO_PROVISIONER, _) => {
            let place = node.map_or(String::new(), |node| format!(" on node {}", node.name));
            let message = format!("no free volume{place} fits this claim, and its class makes none");
            let notice = Notice::warning("FailedBinding", message);
            return if node.is_some() && !is_placed(around) { Step::Deselect(notice) } else { Step::Wait(notice) };
        }
        (LOCAL_PATH_PROVISIONER, None) => "its class must have volumeBindingMode: WaitForFirstConsumer",
        (LOCAL_PATH_PROVISIONER, _) if spec.selector.is_some() => "it has a selector",
        (LOCAL_PATH_PROVISIONER, _) if &*spec.volume_mode == "Block" => "its volumeMode is Block",
        (LOCAL_PATH_PROVISIONER, _) if spec.data_source.or(spec.data_source_ref).is_some() => "it has a data source",
        (LOCAL_PATH_PROVISIONER, Some(node)) => return Step::Provision { class, node: &node.name },
        (other, _) if *claim.metadata.annotations.provisioner != *other => return Step::AskProvisioner(other),
        (other, _) => {
            let message = format!("waiting for a volume from the provisioner {other:?}, which is not part of Muster");
            return Step::Wait(Notice::normal("ExternalProvisioning", message));
        }
    };
    let message = format!("no local-path volume can be made for this claim: {obstacle}");
    Step::Wait(Notice::warning("ProvisioningFailed", message))
}
