//! Objects in a map. They get their kinds' real defaults and validation.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use muster_kinds::by_resource;
use muster_objects::well_known::PODS;
use muster_objects::{ApiError, Key, time};
use muster_proto::v1::set_owner::Change;
use muster_proto::v1::write::Operation;
use muster_proto::v1::{PatchType, Preconditions, Write};
use muster_schema::Schema;
use serde_json::{Value, from_slice, json};

use super::is_deleting;

#[derive(Default)]
pub struct Storage {
    pub objects: BTreeMap<String, BTreeMap<Key, Value>>,
    pub version: u64,
    /// By resource: the version of its last change, and the changes that its mirror has yet to see.
    pub latest: BTreeMap<String, u64>,
    pub backlog: BTreeMap<String, VecDeque<(Key, Option<Value>, u64)>>,
    pub now: Timestamp,
    pub pod_quota: Option<usize>,
    pub pods_made: usize,
}

fn schema(resource: &str) -> Schema {
    by_resource(resource).and_then(|kind| Schema::of(kind.api_version, kind.kind)).unwrap()
}

fn list(value: &Value) -> Vec<Value> {
    value.as_array().cloned().unwrap_or_default()
}

impl Storage {
    fn put(&mut self, resource: &str, key: Key, mut object: Value) {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        assert_eq!(schema(resource).conform(&mut object, ""), Ok(Vec::new()), "{object}");
        let is_held =
            object["metadata"]["deletionGracePeriodSeconds"] != 0 || object["metadata"]["finalizers"].is_array();
        let objects = self.objects.entry(resource.into()).or_default();
        objects.remove(&key);
        objects.extend(is_held.then(|| (key.clone(), object.clone())));
        self.latest.insert(resource.into(), self.version);
        self.backlog.entry(resource.into()).or_default().push_back((key, is_held.then_some(object), self.version));
    }

    fn find(&self, resource: &str, key: &Key) -> Result<Value, ApiError> {
        let found = self.objects.get(resource).and_then(|objects| objects.get(key));
        found.cloned().ok_or_else(|| ApiError::not_found(resource, &key.name))
    }

    fn create(&mut self, resource: &str, namespace: &str, mut object: Value) -> Result<(), ApiError> {
        let (kind, key) = (by_resource(resource).unwrap(), Key::new(namespace, super::name(&object)));
        if self.find(resource, &key).is_ok() {
            return Err(ApiError::already_exists(resource, &key.name));
        }
        if resource == PODS && self.pod_quota.is_some_and(|most| self.objects[PODS].len() >= most) {
            return Err(ApiError::forbidden(PODS, &key.name, "exceeded quota"));
        }
        let system = json!({
            "namespace": kind.namespaced.then_some(namespace), "uid": format!("uid-{}", self.version), "generation": 1,
            "creationTimestamp": time::format(self.now),
        });
        json_patch::merge(&mut object["metadata"], &system);
        assert_eq!(schema(resource).conform(&mut object, ""), Ok(Vec::new()), "{object}");
        kind.prepare_create(&mut object).unwrap();
        self.pods_made += usize::from(resource == PODS);
        self.put(resource, key, object);
        Ok(())
    }

    pub fn apply(&mut self, write: &Write) -> Result<(), ApiError> {
        let (resource, operation) = (write.resource(), write.operation.clone().unwrap());
        if let Operation::Create(create) = &operation {
            return self.create(resource, &create.namespace, from_slice(&create.json).unwrap());
        }
        let key = write.target().map(|target| Key::new(&target.namespace, &target.name)).unwrap();
        let old = self.find(resource, &key)?;
        let (mut object, now) = (old.clone(), time::format(self.now));
        let preconditions = match operation {
            Operation::Patch(patch) => {
                let body = from_slice(&patch.json).unwrap();
                match patch.patch_type() {
                    PatchType::Merge => json_patch::merge(&mut object, &body),
                    _ => schema(resource).strategic_merge(&mut object, body)?,
                }
                schema(resource).conform(&mut object, "").unwrap();
                if object["spec"] != old["spec"] && resource != PODS {
                    by_resource(resource).unwrap().prepare_update(&mut object, &old).unwrap();
                    object["metadata"]["generation"] = (old["metadata"]["generation"].as_i64().unwrap() + 1).into();
                }
                let [uid, version] = ["uid", "resourceVersion"].map(|name| object["metadata"][name].as_str().unwrap());
                Some(Preconditions { uid: uid.into(), resource_version: version.parse().unwrap() })
            }
            Operation::Delete(delete) => {
                let grace = by_resource(resource).unwrap().grace_period(&old, delete.grace_period_seconds);
                let mark = json!({"deletionTimestamp": now, "deletionGracePeriodSeconds": grace});
                if !is_deleting(&old) || grace == 0 {
                    json_patch::merge(&mut object["metadata"], &mark);
                }
                delete.preconditions
            }
            Operation::SetStatus(status) => {
                let mut fields: Value = from_slice(&status.json).unwrap();
                let (mut all, mut news) = (list(&old["status"]["conditions"]), list(&fields["conditions"]));
                all.retain(|it| status.remove_conditions.iter().all(|kind| it["type"] != **kind));
                all.retain(|it| news.iter().all(|new| new["type"] != it["type"]));
                news.iter_mut().for_each(|new| new["lastTransitionTime"] = now.clone().into());
                if !(all.is_empty() && news.is_empty() && old["status"]["conditions"].is_null()) {
                    fields["conditions"] = [all, news].concat().into();
                }
                fields.as_object().unwrap().iter().for_each(|(name, value)| object["status"][name] = value.clone());
                by_resource(resource).unwrap().check_status(&object["status"]).unwrap();
                status.preconditions
            }
            Operation::SetOwner(change) => {
                object["metadata"]["ownerReferences"] = match change.change.unwrap() {
                    Change::ReleaseUid(_) => Value::Null,
                    Change::Adopt(owner) => by_resource(&owner.resource).map_or(Value::Null, |kind| {
                        let (version, kind) = (kind.api_version, kind.kind);
                        json!([{"apiVersion": version, "kind": kind, "name": owner.name, "uid": owner.uid, "controller": true}])
                    }),
                };
                change.preconditions
            }
            other => panic!("{other:?}"),
        };
        let (Preconditions { uid, resource_version }, metadata) = (preconditions.unwrap_or_default(), &old["metadata"]);
        if (!uid.is_empty() && metadata["uid"] != uid)
            || (resource_version != 0 && metadata["resourceVersion"].as_str() != Some(&resource_version.to_string()))
        {
            return Err(ApiError::conflict(resource, &key.name, "it has changed"));
        }
        self.put(resource, key, object);
        Ok(())
    }
}
