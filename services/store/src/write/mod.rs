//! Decides one write: a synchronous function from the objects, the caller and the time to a change or a refusal.

mod accounts;
mod address;
mod alias;
mod allocate;
mod apply;
mod bulk;
mod cover;
mod create;
mod custom;
#[cfg(test)]
mod custom_tests;
mod decode;
mod delete;
mod duplicates;
mod escalation;
mod evict;
mod limits;
mod mirror;
mod narrow;
#[cfg(test)]
mod network_tests;
mod ownership;
mod part;
mod patch;
mod pod_account;
#[cfg(test)]
mod pod_tests;
mod priority;
mod quota;
#[cfg(test)]
mod quota_tests;
mod restrict;
mod staged;
mod storage;
#[cfg(test)]
mod tests;
mod update;

use std::sync::Arc;

use jiff::Timestamp;
use muster_kinds::Kind;
use muster_objects::well_known::{CONFIG_MAPS, RESOURCE_QUOTAS};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::write::Operation;
use muster_proto::v1::{Preconditions, Write, WriteOptions, WriteResult};
use muster_rpc::Identity;
use serde_json::{Map, Value};

pub use self::accounts::Accounts;
pub use self::address::{Address, kind_of};
pub use self::allocate::api_service;
pub use self::delete::SYSTEM_NAMESPACES;
pub use self::part::Part;
pub use self::staged::Staged;
use crate::policy::Policy;
use crate::record::{Change, Record};
use crate::state::State;

/// What a create, update or patch may grow an object to. It holds Kubernetes' 1 MiB of data with its metadata.
const MAX_OBJECT_BYTES: usize = 1280 * 1024;
/// An object of that size must still take a node and a status, and after those a deletion mark. With both, and with its
/// key, it fits one commit.
const STATUS_ROOM_BYTES: usize = 120 * 1024;
const DELETION_MARK_BYTES: usize = 1024;

pub struct Context<'a> {
    pub state: &'a State,
    pub staged: &'a Staged,
    pub policy: &'a Policy,
    pub caller: &'a Identity,
    pub now: Timestamp,
    pub random: &'a mut fastrand::Rng,
}

pub struct Decision {
    pub result: WriteResult,
    /// `None` for a dry run, and for a write that changes nothing.
    pub change: Option<Change>,
}

/// An object as a write would leave it.
struct Draft {
    address: Address,
    before: Option<Arc<Record>>,
    object: Value,
    warnings: Vec<String>,
    options: WriteOptions,
    /// What the answer shows.
    part: Part,
}

impl Draft {
    /// Starts from a stored object, if it meets the preconditions.
    fn of(before: Arc<Record>, preconditions: Option<Preconditions>) -> Result<Self, ApiError> {
        let preconditions = preconditions.unwrap_or_default();
        check_preconditions(&before, &preconditions.uid, preconditions.resource_version)?;
        let address = Address { kind: before.kind, key: before.key.clone() };
        Ok(Self {
            address,
            object: before.parse()?,
            before: Some(before),
            warnings: Vec::new(),
            options: WriteOptions::default(),
            part: Part::Whole,
        })
    }
}

impl Context<'_> {
    pub fn decide(&mut self, write: Write) -> Result<Decision, ApiError> {
        let operation = write.operation.ok_or_else(|| ApiError::bad_request("the write has no operation"))?;
        let is_document = matches!(operation, Operation::Create(_) | Operation::Update(_) | Operation::Patch(_));
        let is_deletion = matches!(operation, Operation::Delete(_) | Operation::Evict(_));
        let mut draft = match operation {
            Operation::Create(request) => self.create_owned(request),
            Operation::Update(request) => self.update(request),
            Operation::Patch(request) => self.patch(request),
            Operation::Delete(request) => self.delete(request),
            Operation::Bind(request) => self.bind(request),
            Operation::SetStatus(request) => self.set_status(request),
            Operation::SetOwner(request) => self.set_owner(request),
            Operation::Evict(request) => self.evict(request),
        }?;
        self.resolve_alias(&mut draft)?;
        restrict::check(self.caller, &draft)?;
        self.check_escalation(&draft)?;
        self.check_claim_growth(&draft)?;
        cover::guard(self.caller, &mut draft, is_document)?;
        self.check_limit_ranges(&draft)?;
        self.guard_priority_class(&draft)?;
        self.allocate(&mut draft)?;
        if draft.address.kind.resource == RESOURCE_QUOTAS && is_document && draft.part == Part::Whole {
            self.fill_quota_status(&mut draft)?;
        }
        self.finish_custom(&mut draft)?;
        let max_bytes = match draft.address.kind.resource {
            _ if is_deletion => MAX_OBJECT_BYTES + STATUS_ROOM_BYTES + DELETION_MARK_BYTES,
            // It has no status, and base64 makes its binary data a third larger.
            CONFIG_MAPS => MAX_OBJECT_BYTES + STATUS_ROOM_BYTES,
            _ if is_document => MAX_OBJECT_BYTES,
            _ => MAX_OBJECT_BYTES + STATUS_ROOM_BYTES,
        };
        self.conclude(draft, max_bytes, Some(write.traceparent).filter(|parent| !parent.is_empty()).map(Arc::from))
    }

    /// The latest change to the write's resource, staged ones included.
    pub fn latest_version_for(&self, write: &Write) -> u64 {
        let latest = |kind| self.staged.latest_version_of(kind).unwrap_or_else(|| self.state.latest_version_of(kind));
        self.kind(write.resource()).map_or(0, latest)
    }

    fn get(&self, kind: &Kind, key: &Key) -> Option<&Arc<Record>> {
        self.staged.get(kind, key).map_or_else(|| self.state.get(kind, key), Change::live)
    }

    /// The stored object, if there is one and the caller may do this to it.
    fn existing(&self, address: &Address, verb: &str, subresource: &str) -> Result<Arc<Record>, ApiError> {
        let stored = address.authorized(
            self.caller,
            self.state,
            verb,
            subresource,
            self.get(address.kind, &address.key).cloned(),
        )?;
        self.as_requested(address.kind, stored)
    }

    fn conclude(&self, draft: Draft, max_bytes: usize, traceparent: Option<Arc<str>>) -> Result<Decision, ApiError> {
        let Draft { address: Address { kind, key }, before, mut object, warnings, options, part } = draft;
        let removed = self.is_due_for_removal(kind, &key, &object) && !self.holds_custom_objects(kind, &key);
        let version = match &before {
            _ if !options.dry_run => self.state.version() + self.staged.len() as u64 + 1,
            Some(before) => before.version,
            None => 0,
        };
        let after = Arc::new(Record::seal(kind, key, version, &mut object));
        if let Some(unchanged) = before.as_ref().filter(|before| !removed && before.is_repeated_by(&after)) {
            return Ok(Decision {
                result: WriteResult { object: Some(part.view(unchanged)?), warnings, removed, created: false },
                change: None,
            });
        }
        if after.json.len() > before.as_ref().map_or(0, |before| before.json.len()).max(max_bytes) {
            let message = format!("the object would take {} bytes, and the limit is {max_bytes}", after.json.len());
            return Err(ApiError::new(Reason::RequestEntityTooLarge, message).about(kind.resource, &after.key.name));
        }
        if !removed {
            self.check_quotas(&after, before.is_none())?;
        }
        let result = WriteResult { object: Some(part.view(&after)?), warnings, removed, created: before.is_none() };
        Ok(Decision { result, change: (!options.dry_run).then_some(Change { before, after, removed, traceparent }) })
    }
}

/// An empty UID and a zero version accept any.
fn check_preconditions(stored: &Record, uid: &str, version: u64) -> Result<(), ApiError> {
    let why = if !uid.is_empty() && uid != &*stored.uid {
        format!("Precondition failed: UID in precondition: {uid:?}, UID in object meta: {:?}", stored.uid)
    } else if version != 0 && version != stored.version {
        "the object has been modified; please apply your changes to the latest version and try again".to_owned()
    } else {
        return Ok(());
    };
    Err(ApiError::conflict(stored.kind.resource, &stored.key.name, why))
}

/// A value's members. Anything that is not an object becomes an empty one first, so no input can make this fail.
fn members(value: &mut Value) -> &mut Map<String, Value> {
    match value {
        Value::Object(members) => members,
        other => {
            *other = Value::Object(Map::new());
            members(other)
        }
    }
}

/// The members of a top-level part of an object, such as its `metadata`.
fn section<'a>(object: &'a mut Value, name: &str) -> &'a mut Map<String, Value> {
    members(members(object).entry(name).or_insert(Value::Null))
}

/// Sets a member, or removes it for a value that canonical form leaves out.
fn set(members: &mut Map<String, Value>, name: &str, value: impl Into<Value>) {
    match value.into() {
        Value::Null => members.remove(name),
        Value::Array(items) if items.is_empty() => members.remove(name),
        value => members.insert(name.into(), value),
    };
}

/// Takes a list out of its object, to be edited and [`set`] again.
fn take_list(members: &mut Map<String, Value>, name: &str) -> Vec<Value> {
    if let Some(Value::Array(items)) = members.remove(name) { items } else { Vec::new() }
}
