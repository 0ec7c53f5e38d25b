//! Other API versions of built-in resources. The objects are stored once, and converted on the way in and out.

mod autoscaler;
mod event;

use serde_json::Value;

use crate::Kind;
use crate::json::Edit;

pub struct Alias {
    /// What a write to the store names as its resource, such as `events.events.k8s.io/v1`.
    pub name: &'static str,
    /// It has the `resource` and the columns of the stored kind.
    pub kind: Kind,
    /// What its field selectors may name besides metadata, each with the stored kind's name for it.
    pub selectable_fields: &'static [(&'static str, &'static str)],
    show: fn(&mut Value),
    store: fn(&mut Value, &Value),
}

pub fn aliases() -> &'static [Alias] {
    static ALIASES: &[Alias] = &[autoscaler::ALIAS, event::ALIAS];
    ALIASES
}

impl Alias {
    pub fn named(name: &str) -> Option<&'static Self> {
        aliases().iter().find(|alias| alias.name == name)
    }

    /// `None` for a kind whose objects are stored as they are.
    pub fn of(kind: &Kind) -> Option<&'static Self> {
        aliases().iter().find(|alias| std::ptr::eq(&alias.kind, kind))
    }

    /// Turns a stored object into this version.
    pub fn show(&self, object: &mut Value) {
        (self.show)(object);
        object.set("apiVersion", self.kind.api_version);
    }

    /// The reverse, into the kind `stored`. What this version cannot express stays as in `old`, which is null for a
    /// new object.
    pub fn store(&self, object: &mut Value, old: &Value, stored: &Kind) {
        (self.store)(object, old);
        object.set("apiVersion", stored.api_version);
    }
}

fn take(object: &mut Value, name: &str) -> Value {
    object.as_object_mut().and_then(|members| members.remove(name)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edited(name: &str, stored: &Value, edit: impl FnOnce(&mut Value)) -> Value {
        let (alias, mut object) = (Alias::named(name).unwrap(), stored.clone());
        alias.show(&mut object);
        edit(&mut object);
        alias.store(&mut object, stored, crate::by_resource(alias.kind.resource).unwrap());
        object
    }

    #[test]
    fn an_event_comes_back_from_its_other_group_as_it_was() {
        let stored = json!({"apiVersion": "v1", "message": "m", "count": 2, "involvedObject": {"name": "a"}});
        let shown =
            json!({"apiVersion": "events.k8s.io/v1", "note": "m", "deprecatedCount": 2, "regarding": {"name": "a"}});
        assert_eq!(edited("events.events.k8s.io/v1", &stored, |object| assert_eq!(*object, shown)), stored);
    }

    #[test]
    fn an_autoscaler_keeps_what_its_first_version_cannot_show() {
        let metric = |name, percent| {
            let target = json!({"type": "Utilization", "averageUtilization": percent});
            json!({"type": "Resource", "resource": {"name": name, "target": target}})
        };
        let with = |metrics| {
            let spec = json!({"metrics": metrics, "behavior": {"scaleUp": {}}});
            json!({"apiVersion": "autoscaling/v2", "spec": spec, "status": {"conditions": [{"type": "A"}]}})
        };
        let (name, stored) = (autoscaler::ALIAS.name, with(json!([metric("cpu", 40), metric("memory", 50)])));
        let aim = |percent: Value| {
            edited(name, &stored, |shown| {
                assert_eq!(shown["spec"], json!({"targetCPUUtilizationPercentage": 40}));
                shown["spec"]["targetCPUUtilizationPercentage"] = percent;
            })
        };
        assert_eq!(aim(40.into()), stored);
        assert_eq!(aim(60.into()), with(json!([metric("cpu", 60), metric("memory", 50)])));
        assert_eq!(aim(Value::Null), with(json!([metric("memory", 50)])));
    }
}
