//! Gives each new pod the priority of its class, and guards the classes.

use std::sync::Arc;

use muster_objects::placement::SYSTEM_PRIORITY_CLASSES;
use muster_objects::well_known::{PODS, PRIORITY_CLASSES};
use muster_objects::{ApiError, Key};
use serde_json::{Value, json};

use super::{Context, Draft, kind_of, section, set};
use crate::record::{Record, text};

impl Context<'_> {
    /// What the pod states must agree with its class, or anyone could outrank everyone.
    pub(super) fn fill_priority(&self, name: &str, pod: &mut Value) -> Result<(), ApiError> {
        let forbidden = |why| ApiError::forbidden(PODS, name, why);
        let class = match text(&pod["spec"]["priorityClassName"]) {
            "" => self.default_class()?,
            wanted => {
                let found = self.get(kind_of(PRIORITY_CLASSES)?, &Key::cluster_wide(wanted)).cloned();
                Some(found.ok_or_else(|| forbidden(format!("no PriorityClass with name {wanted} was found")))?)
            }
        };
        let (spec, mut given) = (section(pod, "spec"), [json!(0), json!("PreemptLowerPriority")]);
        if let Some(class) = class {
            set(spec, "priorityClassName", &*class.key.name);
            let class = class.parse()?;
            given = [class["value"].as_i64().unwrap_or(0).into(), class["preemptionPolicy"].clone()];
        }
        for (field, value) in ["priority", "preemptionPolicy"].into_iter().zip(given) {
            if let Some(stated) = spec.get(field).filter(|stated| **stated != value) {
                let why =
                    format!("spec.{field} is {stated}, but must be left to the PriorityClass, which gives {value}");
                return Err(forbidden(why));
            }
            set(spec, field, value);
        }
        Ok(())
    }

    pub(super) fn guard_priority_class(&self, draft: &Draft) -> Result<(), ApiError> {
        let (class, name) = (&draft.object, &draft.address.key.name);
        if draft.address.kind.resource != PRIORITY_CLASSES {
            return Ok(());
        }
        let is_system = SYSTEM_PRIORITY_CLASSES.iter().any(|(system, _)| **system == **name);
        let why = match self.default_class()? {
            _ if is_system && !class["metadata"]["deletionTimestamp"].is_null() => {
                "this is a system priority class and cannot be deleted".to_owned()
            }
            Some(other) if class["globalDefault"] == true && other.key.name != *name => {
                format!("PriorityClass {} is already marked as default. Only one default can exist", other.key.name)
            }
            _ => return Ok(()),
        };
        Err(ApiError::forbidden(PRIORITY_CLASSES, name, why))
    }

    fn default_class(&self) -> Result<Option<Arc<Record>>, ApiError> {
        // Quotes inside a text are escaped, so only the field itself reads like this.
        Ok(self.all_current(PRIORITY_CLASSES, "", |class| class.mentions(r#""globalDefault":true"#))?.pop())
    }
}

#[cfg(test)]
mod tests {
    use muster_objects::Reason;
    use muster_proto::v1::{Target, Write};
    use muster_testkit::objects::pod;

    use super::*;
    use crate::testing::*;

    fn class(name: &str, value: i32, is_default: bool) -> Write {
        create(PRIORITY_CLASSES, &json!({"metadata": {"name": name}, "value": value, "globalDefault": is_default}))
    }

    #[test]
    fn a_pod_gets_the_priority_of_its_class_and_no_other() {
        let mut bench = Bench::new();
        bench.write(class("usual", 5, true)).unwrap();
        bench.write(class("high", 9, false)).unwrap();
        for (index, (field, value, expected)) in [
            ("hostname", json!("a"), Ok(json!(["usual", 5]))),
            ("priorityClassName", json!("high"), Ok(json!(["high", 9]))),
            ("priorityClassName", json!("missing"), Err(Reason::Forbidden)),
            ("priority", json!(9), Err(Reason::Forbidden)),
            ("preemptionPolicy", json!("Never"), Err(Reason::Forbidden)),
        ]
        .into_iter()
        .enumerate()
        {
            let mut pod = pod(&format!("p{index}"));
            pod["spec"][field] = value;
            let made = bench.write(create(PODS, &pod)).map_err(|error| error.reason);
            assert_eq!(made.map(|it| json!([it["spec"]["priorityClassName"], it["spec"]["priority"]])), expected);
        }
    }

    #[test]
    fn there_is_one_default_and_the_system_classes_stay() {
        let (mut bench, (system, value)) = (Bench::new(), SYSTEM_PRIORITY_CLASSES[0]);
        bench.write(class("usual", 5, true)).unwrap();
        bench.write(class(system, value, false)).unwrap();
        for write in [class("second", 6, true), delete(&Target::new(PRIORITY_CLASSES, "", system), None)] {
            assert_eq!(bench.write(write).unwrap_err().reason, Reason::Forbidden);
        }
        bench.write(delete(&Target::new(PRIORITY_CLASSES, "", "usual"), None)).unwrap();
        bench.write(class("second", 6, true)).unwrap();
    }
}
