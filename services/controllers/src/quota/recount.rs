//! A fresh count of one namespace, and the writes that it calls for. It does no I/O.

use std::collections::BTreeSet;

use muster_control::writes;
use muster_objects::Meta;
use muster_objects::quota::{Charge, Quota, Status, Tally};
use muster_objects::well_known::RESOURCE_QUOTAS;
use muster_proto::v1::{Preconditions, Target, Write};
use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StoredQuota {
    metadata: NamedMeta,
    spec: Quota,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedMeta {
    namespace: String,
    name: String,
    #[serde(flatten)]
    meta: Meta,
}

impl StoredQuota {
    pub fn namespace(&self) -> &str {
        &self.metadata.namespace
    }
}

#[derive(Deserialize)]
struct Object {
    metadata: NamedMeta,
}

#[derive(Default)]
pub struct Recount {
    quotas: Vec<(StoredQuota, Tally)>,
}

impl Recount {
    pub fn add_quota(&mut self, quota: StoredQuota) {
        let tally = Tally::new(&quota.spec);
        self.quotas.push((quota, tally));
    }

    /// Of any of the quotas.
    pub fn latest_version(&self) -> u64 {
        self.quotas.iter().map(|(quota, _)| quota.metadata.meta.resource_version).max().unwrap_or(0)
    }

    /// Those that the quotas count, and that a namespace may hold. One with a group may be a custom resource.
    pub fn resources(&self) -> BTreeSet<String> {
        let named = self.quotas.iter().flat_map(|(quota, _)| quota.spec.resources());
        let may_be_held =
            |name: &&str| muster_kinds::by_resource(name).map_or(name.contains('.'), |kind| kind.namespaced);
        named.filter(may_be_held).map(Into::into).collect()
    }

    pub fn add_object(&mut self, resource: &str, json: &[u8]) -> serde_json::Result<()> {
        let Object { metadata } = serde_json::from_slice(json)?;
        if metadata.namespace.is_empty() {
            return Ok(());
        }
        let charge = Charge::of(resource, &metadata.meta.uid, json)?;
        self.quotas.iter_mut().for_each(|(quota, tally)| tally.set(None, &quota.spec, &charge));
        Ok(())
    }

    /// Each names the version that was read before the objects, so it cannot undo what the store has written since.
    pub fn corrections(&self) -> Vec<Write> {
        let correction = |(StoredQuota { metadata, spec, status }, tally): &(StoredQuota, Tally)| {
            let counted = Some(spec.status(tally.used())).filter(|counted| counted != status)?;
            let target = Target::new(RESOURCE_QUOTAS, &metadata.namespace, &metadata.name);
            let unchanged = Preconditions { uid: String::new(), resource_version: metadata.meta.resource_version };
            Some(writes::set_status(target, unchanged, &Value::from_iter(counted.fields()), &[]))
        };
        self.quotas.iter().filter_map(correction).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_difference_is_written() {
        let (mut recount, hard) = (Recount::default(), json!({"count/nodes": "1", "pods": "5", "secrets": "1"}));
        let status = |pods| json!({"hard": hard, "used": {"count/nodes": "0", "pods": pods, "secrets": "0"}});
        for (name, pods) in [("right", "1"), ("wrong", "2")] {
            let metadata = json!({"namespace": "a", "name": name, "resourceVersion": "7"});
            let quota = json!({"metadata": metadata, "spec": {"hard": hard}, "status": status(pods)});
            recount.add_quota(serde_json::from_str(&quota.to_string()).unwrap());
        }
        assert!(recount.resources().contains("pods") && !recount.resources().contains("nodes"));
        recount.add_object("pods", br#"{"metadata": {"namespace": "a", "uid": "1"}}"#).unwrap();
        let unchanged = Preconditions { uid: String::new(), resource_version: 7 };
        let correction = writes::set_status(Target::new(RESOURCE_QUOTAS, "a", "wrong"), unchanged, &status("1"), &[]);
        assert_eq!(recount.corrections(), [correction]);
    }
}
