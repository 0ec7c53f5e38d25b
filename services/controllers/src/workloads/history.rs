//! The ControllerRevisions of a DaemonSet or StatefulSet, in the form that `kubectl rollout` reads.

use std::collections::HashSet;

use muster_control::{Cache, writes};
use muster_objects::well_known::CONTROLLER_REVISIONS;
use muster_objects::{Key, LabelSelector, Labels, Meta};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::blueprint::Blueprint;
use super::kind::{Kind, Member};
use super::pod::REVISION_LABEL;
use super::steps::{Creation, Dependents, Steps, as_seen};
use crate::deployments::template::Template;

/// A StatefulSet's pods carry the revision's name in a label, which holds 63 characters.
const MAX_LABEL_LENGTH: usize = 63;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Revision {
    pub metadata: Meta,
    pub revision: i64,
    #[serde(rename = "data", deserialize_with = "template_in_patch")]
    pub template: Template,
}

fn template_in_patch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Template, D::Error> {
    let mut template = Value::deserialize(deserializer)?["spec"]["template"].clone();
    template.as_object_mut().map(|fields| fields.remove("$patch"));
    serde_json::from_str(&template.to_string()).map_err(D::Error::custom)
}

pub struct History<'a> {
    pub revisions: Dependents<'a, Revision>,
    /// Any of them may hold a name.
    pub all: &'a Cache<Revision>,
}

/// What a workload says of its latest revision.
pub struct Wish<'a> {
    pub template: &'a Template,
    pub selector: &'a LabelSelector,
    pub annotations: &'a Labels,
    pub collisions: u32,
}

pub enum Latest<'a> {
    Found(Member<'a, Revision>),
    /// It is being adopted or made.
    Awaited,
    /// Its name is taken. A higher collision count gives it another.
    Collides,
}

impl<'a> History<'a> {
    /// The revision of the workload's template, which this makes the highest.
    pub fn latest(&self, wish: &Wish<'_>, steps: &mut Steps<'_>) -> Latest<'a> {
        let owned = || self.revisions.owned.iter().copied();
        let same = owned().filter(|(_, it)| it.template.digest == wish.template.digest);
        let same = same.max_by_key(|(_, it)| it.revision);
        if steps.meta.is_deleting() {
            return same.map_or(Latest::Awaited, Latest::Found);
        }
        let strays = self.revisions.strays.iter().filter(|(_, it)| wish.selector.matches(&it.metadata.labels));
        strays.for_each(|(key, it)| steps.adopt(CONTROLLER_REVISIONS, key, &it.metadata));
        if !steps.is_idle() {
            return Latest::Awaited;
        }
        let others = owned().filter(|(key, _)| same.is_none_or(|(same, _)| same != *key));
        let next = others.map(|(_, it)| it.revision).max().unwrap_or(0).saturating_add(1);
        let Some((key, revision)) = same else { return self.create(wish, next, steps) };
        if revision.revision < next {
            let patch = json!({"metadata": {"uid": revision.metadata.uid}, "revision": next});
            steps.write(writes::merge_patch(writes::target(CONTROLLER_REVISIONS, key), &patch), None);
        }
        Latest::Found((key, revision))
    }

    fn create(&self, wish: &Wish<'_>, number: i64, steps: &mut Steps<'_>) -> Latest<'a> {
        let (owner, hash) = (&*steps.key.name, wish.template.digest.hash(wish.collisions));
        let start = &owner[..owner.floor_char_boundary(MAX_LABEL_LENGTH - hash.len() - 1)];
        let name = format!("{}-{hash}", start.trim_end_matches('.'));
        if self.all.get(&Key::new(&steps.key.namespace, &name)).is_some() {
            return Latest::Collides;
        }
        let mut labels = Blueprint::of(wish.template).metadata.labels;
        let label = if steps.kind == Kind::DaemonSet { REVISION_LABEL } else { "controller.kubernetes.io/hash" };
        labels.insert(label.into(), hash);
        let mut template = wish.template.value();
        template["$patch"] = "replace".into();
        let owners = [steps.reference()];
        let revision = json!({
            "metadata": {"name": name, "labels": labels, "annotations": wish.annotations, "ownerReferences": owners},
            "data": {"spec": {"template": template}},
            "revision": number,
        });
        steps.create(CONTROLLER_REVISIONS, &revision, Creation::default(), None);
        Latest::Awaited
    }

    /// Keeps the latest `limit` revisions, beside those whose name or hash is `in_use`. A negative limit keeps all.
    pub fn prune<'p>(&self, limit: i64, in_use: impl Iterator<Item = &'p str>, steps: &mut Steps<'_>) {
        let Some(limit) = usize::try_from(limit).ok().filter(|limit| *limit < self.revisions.owned.len()) else {
            return;
        };
        let in_use = HashSet::<&str>::from_iter(in_use);
        let mut old = self.revisions.owned.clone();
        old.retain(|(key, it)| {
            let hash = it.metadata.labels.get(REVISION_LABEL);
            !it.metadata.is_deleting() && !in_use.contains(&*key.name) && hash.is_none_or(|it| !in_use.contains(it))
        });
        old.sort_by_key(|(_, it)| it.revision);
        for (key, it) in &old[..old.len().saturating_sub(limit)] {
            steps.write(writes::delete(writes::target(CONTROLLER_REVISIONS, key), as_seen(&it.metadata), None), None);
        }
    }
}
