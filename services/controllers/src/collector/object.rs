//! What the collector needs to know of an object of any kind.

use muster_kinds::Kind;
use muster_objects::well_known::{EVENTS, FOREGROUND_FINALIZER, ORPHAN_FINALIZER};
use muster_objects::{Key, OwnerReference};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// A kind that the collector follows: any but events, which are many, and expire instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KindId(usize);

impl KindId {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..muster_kinds::all().len()).map(Self).filter(|id| id.kind().resource != EVENTS)
    }

    pub fn kind(self) -> &'static Kind {
        &muster_kinds::all()[self.0]
    }

    /// Any version of a group names the same objects.
    fn of(owner: &OwnerReference) -> Option<Self> {
        let group = owner.api_version.split_once('/').map_or("", |(group, _)| group);
        Self::all().find(|id| id.kind().kind == &*owner.kind && id.kind().group == group)
    }
}

pub type ObjectId = (KindId, Key);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Stored")]
pub struct Object {
    pub uid: Box<str>,
    pub version: u64,
    pub owners: Box<[Owner]>,
    /// It names an owner that cannot be looked up, and which therefore counts as present.
    pub has_unknown_owner: bool,
    pub deleting: bool,
    pub finalizers: Box<[Box<str>]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub kind: KindId,
    pub name: Box<str>,
    pub uid: Box<str>,
    /// Its foreground deletion waits for this dependent.
    pub blocked: bool,
}

/// What a deleted owner waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cascade {
    Orphan,
    Foreground,
}

impl Cascade {
    pub fn finalizer(self) -> &'static str {
        match self {
            Self::Orphan => ORPHAN_FINALIZER,
            Self::Foreground => FOREGROUND_FINALIZER,
        }
    }
}

impl Object {
    pub fn cascade(&self) -> Option<Cascade> {
        let holds = |cascade: &Cascade| self.deleting && self.finalizers.iter().any(|it| &**it == cascade.finalizer());
        [Cascade::Orphan, Cascade::Foreground].into_iter().find(holds)
    }
}

impl Owner {
    pub fn id(&self, dependent: &Key) -> ObjectId {
        (self.kind, Key::new(if self.kind.kind().namespaced { &dependent.namespace } else { "" }, &self.name))
    }
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    uid: Box<str>,
    resource_version: String,
    owner_references: Vec<OwnerReference>,
    finalizers: Box<[Box<str>]>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl From<Stored> for Object {
    fn from(Stored { metadata }: Stored) -> Self {
        let (named, is_namespaced) = (metadata.owner_references.len(), !metadata.namespace.is_empty());
        let owners: Box<[_]> = (metadata.owner_references.into_iter())
            .filter_map(|owner| {
                let kind = KindId::of(&owner).filter(|id| is_namespaced || !id.kind().namespaced)?;
                Some(Owner { kind, name: owner.name, uid: owner.uid, blocked: owner.block_owner_deletion })
            })
            .collect();
        Self {
            uid: metadata.uid,
            // No mirror ever reaches this, so nothing is done on the strength of a version that cannot be read.
            version: metadata.resource_version.parse().unwrap_or(u64::MAX),
            has_unknown_owner: owners.len() < named,
            owners,
            deleting: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers,
        }
    }
}
