//! What the collector needs to know of an object of any kind.

use muster_kinds::Kind;
use muster_objects::well_known::{EVENTS, FOREGROUND_FINALIZER, ORPHAN_FINALIZER};
use muster_objects::{Key, OwnerReference};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// A kind that the collector follows: any but events, which are many, and expire instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KindId {
    /// A built-in kind's place in the registry. Each definition gets a higher number, which no other ever has.
    pub number: usize,
    pub namespaced: bool,
}

impl KindId {
    pub fn built_in() -> impl Iterator<Item = (Self, &'static Kind)> {
        let kinds = muster_kinds::all().iter().enumerate().filter(|(_, kind)| kind.plural != EVENTS);
        kinds.map(|(number, kind)| (Self { number, namespaced: kind.namespaced }, kind))
    }

    pub fn of(resource: &str) -> Option<Self> {
        Self::built_in().find(|(_, kind)| kind.resource == resource).map(|(id, _)| id)
    }

    pub fn is_custom(self) -> bool {
        self.number >= muster_kinds::all().len()
    }
}

/// Any version of a group names the same objects.
pub fn group_of(owner: &OwnerReference) -> &str {
    owner.api_version.split_once('/').map_or("", |(group, _)| group)
}

pub type GroupKind = (Box<str>, Box<str>);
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
    pub custom: Option<Box<Custom>>,
}

/// What few objects have.
#[derive(Clone, Debug, Default)]
pub struct Custom {
    /// The owners that are of no built-in kind which could own it.
    pub owners: Vec<OwnerReference>,
    /// Of an established definition: the group and kind of its objects, and whether they are namespaced.
    pub defines: Option<(GroupKind, bool)>,
    /// Of a definition: another holds a name that it wants.
    pub wants_names: bool,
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
    pub fn read_definition(json: &[u8]) -> serde_json::Result<Self> {
        let (mut object, Definition { spec, status }) =
            (serde_json::from_slice::<Self>(json)?, serde_json::from_slice(json)?);
        let holds = |kind: &str| status.conditions.iter().any(|it| it["type"] == kind && it["status"] == "True");
        let custom = object.custom.get_or_insert_default();
        let kind = status.accepted_names["kind"].as_str().unwrap_or_default();
        custom.defines = holds("Established").then(|| ((spec.group, kind.into()), spec.scope == "Namespaced"));
        custom.wants_names = !holds("NamesAccepted");
        Ok(object)
    }

    pub fn cascade(&self) -> Option<Cascade> {
        let holds = |cascade: &Cascade| self.deleting && self.finalizers.iter().any(|it| &**it == cascade.finalizer());
        [Cascade::Orphan, Cascade::Foreground].into_iter().find(holds)
    }
}

impl Owner {
    /// `None` if that kind cannot own such a dependent.
    pub fn new(kind: KindId, owner: &OwnerReference, is_namespaced: bool) -> Option<Self> {
        let OwnerReference { name, uid, block_owner_deletion: blocked, .. } = owner.clone();
        (is_namespaced || !kind.namespaced).then_some(Self { kind, name, uid, blocked })
    }

    pub fn id(&self, dependent: &Key) -> ObjectId {
        (self.kind, Key::new(if self.kind.namespaced { &dependent.namespace } else { "" }, &self.name))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Definition {
    spec: DefinitionSpec,
    status: DefinitionStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DefinitionSpec {
    group: Box<str>,
    scope: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DefinitionStatus {
    accepted_names: Value,
    conditions: Vec<Value>,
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
        let (mut owners, mut others) = (Vec::new(), Vec::new());
        for owner in metadata.owner_references {
            let kind = KindId::built_in().find(|(_, kind)| kind.kind == &*owner.kind && kind.group == group_of(&owner));
            match kind.and_then(|(kind, _)| Owner::new(kind, &owner, !metadata.namespace.is_empty())) {
                Some(owner) => owners.push(owner),
                None => others.push(owner),
            }
        }
        Self {
            uid: metadata.uid,
            // No mirror ever reaches this, so nothing is done on the strength of a version that cannot be read.
            version: metadata.resource_version.parse().unwrap_or(u64::MAX),
            has_unknown_owner: !others.is_empty(),
            owners: owners.into(),
            custom: (!others.is_empty()).then(|| Box::new(Custom { owners: others, ..Custom::default() })),
            deleting: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers,
        }
    }
}
