//! What clients asked and saw. Every write carries a value that no other does.

use std::collections::BTreeMap;

pub type Key = usize;
pub type Value = u64;
pub type Version = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub value: Value,
    pub version: Version,
}

pub type Objects = BTreeMap<Key, Stored>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    Create(Key, Value),
    /// With the version that the object must have, if any.
    Update(Key, Value, Option<Version>),
    Delete(Key, Option<Version>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    AlreadyExists,
    NotFound,
    Conflict,
}

/// A key's new value, or its removal.
pub type Change = (Key, Option<Value>);

impl Write {
    pub fn change(self) -> Change {
        match self {
            Self::Create(key, value) | Self::Update(key, value, _) => (key, Some(value)),
            Self::Delete(key, _) => (key, None),
        }
    }

    /// Why a store that holds `objects` must refuse it.
    pub fn refusal(self, objects: &Objects) -> Option<Refusal> {
        match (self, objects.get(&self.change().0)) {
            (Self::Create(..), found) => found.map(|_| Refusal::AlreadyExists),
            (_, None) => Some(Refusal::NotFound),
            (Self::Update(.., wanted) | Self::Delete(_, wanted), Some(found)) => {
                wanted.filter(|wanted| *wanted != found.version).map(|_| Refusal::Conflict)
            }
        }
    }
}

/// A read that failed says nothing, and is not recorded.
#[derive(Clone, Debug)]
pub enum Outcome {
    Got(Key, Option<Stored>),
    Listed(Objects, Version),
    Wrote(Write, Version),
    Refused(Write, Refusal),
    /// It may take effect at any time after its call, or never.
    Unknown(Write),
}

/// The times are those of one clock, which all clients share.
#[derive(Clone, Debug)]
pub struct Operation {
    pub called: u64,
    pub returned: u64,
    pub outcome: Outcome,
}

/// One stream of changes to all the objects.
#[derive(Clone, Debug)]
pub struct Watch {
    pub after: Version,
    pub seen: Vec<Seen>,
}

#[derive(Clone, Copy, Debug)]
pub enum Seen {
    Event(Version, Change),
    /// The store claims to have sent every change up to this version.
    Progress(Version),
}

/// Nothing else writes to the store meanwhile, so each version after `start` is one write of these.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The store's version at first, when none of the objects exists.
    pub start: Version,
    pub operations: Vec<Operation>,
    pub watches: Vec<Watch>,
}
