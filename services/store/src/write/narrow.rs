//! The writes that controllers use. Each changes one thing, so none can drop a field that its sender does not know.

use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Cause, Key, names, time};
use muster_proto::v1::set_owner::Change;
use muster_proto::v1::{Bind, FieldValidation, Owner, SetOwner, SetStatus, Subresource};
use serde_json::{Map, Value, json};

use super::{Context, Draft, Part, decode, members, section, set, take_list};
use crate::access::OWNERS;
use crate::record::text;

const TRANSITION: &str = "lastTransitionTime";
/// Far more than any object has. It bounds the work of merging them.
const MAX_CONDITIONS: usize = 256;

impl Context<'_> {
    pub(super) fn bind(&self, request: Bind) -> Result<Draft, ApiError> {
        let address = self.address(request.target)?;
        if address.kind.resource != PODS {
            return Err(ApiError::bad_request("only pods can be bound"));
        }
        let (pod, name) = (self.existing(&address, "create", "binding")?, &*address.key.name);
        names::check_dns_subdomain(&request.node).map_err(|why| {
            ApiError::invalid("Binding", name, vec![Cause::invalid("target.name", &request.node, why)])
        })?;
        let mut draft = Draft::of(pod.clone(), request.preconditions)?;
        let obstacle = match pod.node() {
            Some(node) => Some(format!("the pod is already assigned to node {node:?}")),
            None if pod.is_deleting => Some("the pod is being deleted".into()),
            None => draft.object["spec"].get("schedulingGates").map(|_| "the pod has scheduling gates".into()),
        };
        if let Some(why) = obstacle {
            return Err(ApiError::conflict(PODS, name, why));
        }
        set(section(&mut draft.object, "spec"), "nodeName", request.node);
        self.merge_conditions(
            section(&mut draft.object, "status"),
            vec![json!({"type": "PodScheduled", "status": "True"})],
            &[],
        );
        Ok(draft)
    }

    pub(super) fn set_status(&self, request: SetStatus) -> Result<Draft, ApiError> {
        let address = self.address(request.target)?;
        let (kind, part) = (address.kind, Part::parse(address.kind, Subresource::Status.into())?);
        let mut draft = Draft::of(self.existing(&address, "patch", part.name())?, request.preconditions)?;
        let Value::Object(mut fields) = decode::parse(&request.json)? else {
            return Err(ApiError::bad_request("the status fields must be a JSON object"));
        };
        let conditions = match fields.remove("conditions") {
            None => Vec::new(),
            Some(Value::Array(conditions))
                if conditions.len() <= MAX_CONDITIONS && conditions.iter().all(|each| each["type"].is_string()) =>
            {
                conditions
            }
            Some(_) => {
                let message =
                    format!("conditions must be a list of at most {MAX_CONDITIONS} objects, each with a type");
                return Err(ApiError::bad_request(message));
            }
        };
        let status = members(&mut draft.object).entry("status").or_insert(Value::Null);
        members(status).extend(fields);
        self.merge_conditions(members(status), conditions, &request.remove_conditions);
        if kind.is_custom() {
            self.conform(&mut draft.object, kind, Part::Whole, FieldValidation::Strict)?;
            return Ok(draft);
        }
        let schema = decode::schema(kind.api_version, kind.kind)?.field("status");
        let schema = schema.ok_or_else(|| ApiError::internal(format_args!("a {} has no status", kind.kind)))?;
        decode::conform_part(status, schema, kind.kind, "status", FieldValidation::Strict)?;
        kind.check_status(status).map_err(|causes| ApiError::invalid(kind.kind, &address.key.name, causes))?;
        Ok(draft)
    }

    pub(super) fn merge_conditions(&self, status: &mut Map<String, Value>, news: Vec<Value>, removed: &[String]) {
        let mut conditions = take_list(status, "conditions");
        conditions.retain(|condition| !removed.iter().any(|kind| condition["type"] == **kind));
        for mut new in news {
            let stored = conditions.iter_mut().find(|stored| stored["type"] == new["type"]);
            if new[TRANSITION].is_null() {
                let kept = stored
                    .as_ref()
                    .filter(|stored| stored["status"] == new["status"])
                    .map(|stored| stored[TRANSITION].clone());
                set(members(&mut new), TRANSITION, kept.unwrap_or_else(|| time::format(self.now).into()));
            }
            match stored {
                Some(stored) => *stored = new,
                None => conditions.push(new),
            }
        }
        set(status, "conditions", conditions);
    }

    pub(super) fn set_owner(&self, request: SetOwner) -> Result<Draft, ApiError> {
        let address = self.address(request.target)?;
        let dependent = self.existing(&address, "patch", OWNERS)?;
        let mut draft = Draft::of(dependent.clone(), request.preconditions)?;
        let metadata = section(&mut draft.object, "metadata");
        let mut owners = take_list(metadata, "ownerReferences");
        match request.change.ok_or_else(|| ApiError::bad_request("adopt or release_uid is required"))? {
            Change::ReleaseUid(uid) => owners.retain(|owner| text(&owner["uid"]) != uid),
            Change::Adopt(owner) => {
                let conflict = |why| ApiError::conflict(address.kind.resource, &address.key.name, why);
                let reference =
                    self.reference_to(&owner, &address.key)?.ok_or_else(|| conflict("its new owner is gone"))?;
                if dependent.is_deleting {
                    return Err(conflict("it is being deleted"));
                }
                if owners.iter().any(|other| other["controller"] == true && other["uid"] != reference["uid"]) {
                    return Err(conflict("it has another controller"));
                }
                match owners.iter_mut().find(|other| other["uid"] == reference["uid"]) {
                    Some(earlier) => *earlier = reference,
                    None => owners.push(reference),
                }
            }
        }
        set(metadata, "ownerReferences", owners);
        Ok(draft)
    }

    /// `None` unless the owner is alive. A pod adopted by a deleted controller would be collected as garbage.
    fn reference_to(&self, owner: &Owner, dependent: &Key) -> Result<Option<Value>, ApiError> {
        let kind = self.kind(&owner.resource)?;
        let key = Key::new(if kind.namespaced { &dependent.namespace } else { "" }, &owner.name);
        let alive = self.get(kind, &key).is_some_and(|stored| *stored.uid == *owner.uid && !stored.is_deleting);
        Ok(alive.then(|| {
            json!({
                "apiVersion": kind.api_version, "kind": kind.kind, "name": owner.name, "uid": owner.uid,
                "controller": true, "blockOwnerDeletion": true,
            })
        }))
    }
}
