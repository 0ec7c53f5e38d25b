//! What a claim owes to its StorageClass: having one by default, and growing only if that allows it.

use std::cmp::Reverse;

use muster_objects::storage::{DEFAULT_CLASS_ANNOTATION, OLD_CLASS_ANNOTATION};
use muster_objects::well_known::{PERSISTENT_VOLUME_CLAIMS, STORAGE_CLASSES};
use muster_objects::{ApiError, Key, Quantity};
use serde_json::Value;

use super::{Context, Draft, kind_of, section, set};
use crate::record::text;

impl Context<'_> {
    /// Of several defaults, the newest. It is given here, so that a quota on the class is exact.
    pub(super) fn fill_storage_class(&self, claim: &mut Value) -> Result<(), ApiError> {
        if !claim["spec"]["storageClassName"].is_null() {
            return Ok(());
        }
        if let Some(class) = claim["metadata"]["annotations"].get(OLD_CLASS_ANNOTATION).cloned() {
            set(section(claim, "spec"), "storageClassName", class);
            return Ok(());
        }
        let marked = self.all_current(STORAGE_CLASSES, "", |class| class.mentions(DEFAULT_CLASS_ANNOTATION))?;
        let classes = marked.iter().map(|class| class.parse()).collect::<Result<Vec<_>, _>>()?;
        let all = classes.iter().map(|class| &class["metadata"]);
        let defaults = all.filter(|metadata| metadata["annotations"][DEFAULT_CLASS_ANNOTATION] == "true");
        let newest = defaults.map(|it| (Reverse(text(&it["creationTimestamp"])), text(&it["name"]))).min();
        set(section(claim, "spec"), "storageClassName", newest.map(|(_, name)| name));
        Ok(())
    }

    pub(super) fn check_claim_growth(&self, draft: &Draft) -> Result<(), ApiError> {
        let Some(before) = draft.before.as_ref().filter(|it| it.kind.resource == PERSISTENT_VOLUME_CLAIMS) else {
            return Ok(());
        };
        let size = |claim: &Value| text(&claim["spec"]["resources"]["requests"]["storage"]).parse::<Quantity>().ok();
        if size(&draft.object) <= size(&before.parse()?) {
            return Ok(());
        }
        let name = text(&draft.object["spec"]["storageClassName"]);
        let class = self.get(kind_of(STORAGE_CLASSES)?, &Key::cluster_wide(name)).map(|it| it.parse()).transpose()?;
        if class.is_some_and(|class| class["allowVolumeExpansion"] == true) {
            return Ok(());
        }
        let why = "only a claim whose StorageClass has allowVolumeExpansion can be resized";
        Err(ApiError::forbidden(PERSISTENT_VOLUME_CLAIMS, &before.key.name, why))
    }
}

#[cfg(test)]
mod tests {
    use muster_control::writes::set_status;
    use muster_objects::Reason;
    use muster_proto::v1::{Preconditions, Target, Write};
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    fn class(name: &str, is_default: &str, may_grow: bool) -> Write {
        let metadata = json!({"name": name, "annotations": {DEFAULT_CLASS_ANNOTATION: is_default}});
        create(
            STORAGE_CLASSES,
            &json!({"metadata": metadata, "provisioner": "a.b/c", "allowVolumeExpansion": may_grow}),
        )
    }

    fn claim(name: &str, class: Option<&str>) -> Write {
        let resources = json!({"requests": {"storage": "1Gi"}});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": resources, "storageClassName": class});
        create(PERSISTENT_VOLUME_CLAIMS, &json!({"metadata": {"name": name}, "spec": spec}))
    }

    #[test]
    fn a_claim_without_a_class_gets_the_newest_default() {
        let mut bench = Bench::new();
        let given = |bench: &Bench, class| {
            let made = bench.decide(claim("data", class)).unwrap().change.unwrap().after.parse().unwrap();
            made["spec"]["storageClassName"].clone()
        };
        assert_eq!(given(&bench, None), Value::Null);
        for (name, is_default) in [("a", "true"), ("b", "true"), ("c", "false")] {
            bench.now += std::time::Duration::from_secs(1);
            bench.write(class(name, is_default, false)).unwrap();
        }
        assert_eq!([None, Some(""), Some("c")].map(|class| given(&bench, class)), ["b", "", "c"]);

        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let old = json!({"metadata": {"name": "old", "annotations": {OLD_CLASS_ANNOTATION: "c"}}, "spec": spec});
        assert_eq!(bench.write(create(PERSISTENT_VOLUME_CLAIMS, &old)).unwrap()["spec"]["storageClassName"], "c");
    }

    #[test]
    fn a_claim_grows_only_if_its_class_allows_it() {
        let mut bench = Bench::new();
        for (name, refusal) in [("elastic", None), ("fixed", Some(Reason::Forbidden))] {
            let target = Target::new(PERSISTENT_VOLUME_CLAIMS, "default", name);
            let bind = set_status(target.clone(), Preconditions::default(), &json!({"phase": "Bound"}), &[]);
            for write in [class(name, "false", refusal.is_none()), claim(name, Some(name)), bind] {
                bench.write(write).unwrap();
            }
            let grown = bench.write(patch(&target, &json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})));
            assert_eq!(grown.err().map(|error| error.reason), refusal);
        }
    }
}
