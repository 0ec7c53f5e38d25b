//! What a pod's PersistentVolumeClaims ask of its node.

mod views;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use muster_objects::Key;
use muster_objects::placement::NodeTraits;
use muster_objects::storage::{LOCAL_PATH_PROVISIONER, NO_PROVISIONER};

pub use self::views::{StorageClass, Volume, VolumeClaim};
use crate::hosts::Hosts;
use crate::pod::{ClaimName, Profile};

#[derive(Default)]
pub struct Storage {
    pub claims: HashMap<Key, Arc<VolumeClaim>>,
    pub volumes: HashMap<Key, Arc<Volume>>,
    pub classes: HashMap<Key, Arc<StorageClass>>,
    /// How many placed pods use each claim.
    users: HashMap<Key, usize>,
}

/// What one claim asks.
pub struct Need<'a> {
    pub claim: Key,
    pub version: &'a Arc<str>,
    pub place: Place<'a>,
    size: i128,
}

pub enum Place<'a> {
    Bound(&'a Volume),
    Selected(&'a str),
    /// A volume will be made on the pod's node.
    New(&'a StorageClass),
    /// The claim will get one of these volumes that users have made, the smallest first.
    OneOf(Vec<&'a Volume>),
}

/// How far a pod's claims have come, once it has a node. The last variant is the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// Each is bound, or is of the built-in provisioner, which cannot fail.
    Ready,
    Awaited,
    /// A claim has gone, or gets no volume on that node after all.
    Failed,
}

/// The needs that a node cannot meet. No two claims count on the same volume.
pub fn unmet<'n, 'a>(needs: &'n [Need<'a>], node: &NodeTraits) -> Vec<&'n Need<'a>> {
    let mut taken = Vec::<&Volume>::new();
    let mut is_met = |need: &Need<'a>| match &need.place {
        Place::Bound(volume) => volume.reaches(node),
        Place::Selected(name) => **name == *node.name,
        Place::New(class) => class.may_provision_on(node),
        Place::OneOf(volumes) => {
            let is_left = |volume: &Volume| !taken.iter().any(|other| std::ptr::eq(*other, volume));
            let found = volumes.iter().copied().find(|volume| volume.reaches(node) && is_left(volume));
            taken.extend(found);
            found.is_some()
        }
    };
    needs.iter().filter(|need| !is_met(need)).collect()
}

fn claim_keys(pod: &Profile) -> impl Iterator<Item = Key> {
    pod.volume_claims.iter().map(|claim| Key::new(&pod.namespace, &claim.name))
}

impl Storage {
    pub fn add_user(&mut self, pod: &Profile) {
        claim_keys(pod).for_each(|key| *self.users.entry(key).or_default() += 1);
    }

    pub fn remove_user(&mut self, pod: &Profile) {
        for key in claim_keys(pod) {
            match self.users.get_mut(&key) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.users.remove(&key)),
            }
        }
    }

    /// The largest first. It fails if no node would do.
    pub fn needs(&self, pod: &Profile, hosts: &Hosts) -> Result<Vec<Need<'_>>, String> {
        let mut needs = Vec::<Need>::new();
        for (key, wanted) in claim_keys(pod).zip(&pod.volume_claims) {
            if needs.iter().all(|need| need.claim != key) {
                let claim = self.usable(&key, wanted)?;
                let place = self.place(&key, claim, hosts)?;
                needs.push(Need { claim: key, version: &claim.metadata.resource_version, place, size: claim.size() });
            }
        }
        needs.sort_by_key(|need| Reverse(need.size));
        Ok(needs)
    }

    pub fn progress(&self, pod: &Profile, node: &NodeTraits) -> Progress {
        let of_claim = |key: Key| {
            let VolumeClaim { metadata, spec } = &**self.claims.get(&key)?;
            if !spec.volume_name.is_empty() {
                return match self.volumes.get(&Key::cluster_wide(&spec.volume_name)) {
                    Some(volume) => volume.reaches(node).then_some(Progress::Ready),
                    None => Some(Progress::Awaited),
                };
            }
            match &*self.classes.get(&Key::cluster_wide(&spec.storage_class_name))?.provisioner {
                LOCAL_PATH_PROVISIONER => Some(Progress::Ready),
                _ => (metadata.annotations.selected_node == node.name).then_some(Progress::Awaited),
            }
        };
        claim_keys(pod).map(|key| of_claim(key).unwrap_or(Progress::Failed)).max().unwrap_or(Progress::Ready)
    }

    fn usable(&self, key: &Key, ClaimName { name, owner }: &ClaimName) -> Result<&VolumeClaim, String> {
        let claim = self.claims.get(key).ok_or_else(|| match owner {
            Some(_) => format!("waiting for ephemeral volume controller to create the persistentvolumeclaim {name:?}"),
            None => format!("persistentvolumeclaim {name:?} not found"),
        })?;
        let is_owned_by = |uid| claim.metadata.owner_references.iter().any(|it| it.controller && it.uid == uid);
        if claim.metadata.deletion_timestamp.is_some() {
            Err(format!("persistentvolumeclaim {name:?} is being deleted"))
        } else if !owner.clone().is_none_or(is_owned_by) {
            Err(format!("persistentvolumeclaim {name:?} was not created for this pod (pod is not owner)"))
        } else if claim.is_for_one_pod() && self.users.contains_key(key) {
            Err(format!("persistentvolumeclaim {name:?} has the ReadWriteOncePod access mode, and another pod uses it"))
        } else {
            Ok(claim)
        }
    }

    fn place<'a>(&'a self, key: &Key, claim: &'a VolumeClaim, hosts: &Hosts) -> Result<Place<'a>, String> {
        let (volume, selected) = (&claim.spec.volume_name, &claim.metadata.annotations.selected_node);
        if !volume.is_empty() {
            let found = self.volumes.get(&Key::cluster_wide(volume));
            return found.map(|it| Place::Bound(it)).ok_or_else(|| format!("persistentvolume {volume:?} not found"));
        }
        let class = self.classes.get(&Key::cluster_wide(&claim.spec.storage_class_name));
        let class = class.filter(|class| &*class.volume_binding_mode == "WaitForFirstConsumer");
        let class = class.ok_or("pod has unbound immediate PersistentVolumeClaims")?;
        if !selected.is_empty() {
            return Ok(Place::Selected(selected));
        }
        if let Some(reserved) = self.volumes.values().find(|it| it.is_reserved_for(key, claim) && it.suits(claim)) {
            return Ok(Place::OneOf(vec![reserved]));
        }
        if &*class.provisioner != NO_PROVISIONER {
            return Ok(Place::New(class));
        }
        Ok(Place::OneOf(self.unpromised(hosts).into_iter().filter(|volume| volume.suits(claim)).collect()))
    }

    /// The free volumes, the smallest first, less one for each claim that has its node and waits to be bound.
    fn unpromised(&self, hosts: &Hosts) -> Vec<&Volume> {
        let named = HashSet::<&str>::from_iter(self.claims.values().map(|claim| &*claim.spec.volume_name));
        let mut free =
            Vec::from_iter(self.volumes.iter().filter(|(key, it)| it.is_free() && !named.contains(&*key.name)));
        free.sort_by_key(|(key, volume)| (volume.size(), *key));
        for claim in self.claims.values().filter(|claim| claim.spec.volume_name.is_empty()) {
            if let Some(node) = hosts.get(&claim.metadata.annotations.selected_node).and_then(|it| it.node.as_ref())
                && let Some(index) = free.iter().position(|(_, it)| it.suits(claim) && it.reaches(&node.traits))
            {
                free.remove(index);
            }
        }
        free.into_iter().map(|(_, volume)| &**volume).collect()
    }
}
