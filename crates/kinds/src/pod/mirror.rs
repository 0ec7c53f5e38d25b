//! Mirror pods, which show a node's static pods. A node writes them, so they may name nothing that it could then read.

use muster_objects::pod::MIRROR_ANNOTATION;
use serde_json::Value;

use crate::field::Field;
use crate::json::Read;
use crate::pod_spec::CONTAINER_LISTS;

const NO_REFERENCES: &str = "a static pod may not refer to other objects";

pub fn is_mirror(pod: &Value) -> bool {
    pod["metadata"]["annotations"][MIRROR_ANNOTATION].is_string()
}

pub(super) fn validate(pod: &Value, old: Option<&Value>, root: &Field) {
    let (mark, annotations) = (&pod["metadata"]["annotations"][MIRROR_ANNOTATION], root.child("metadata.annotations"));
    match old {
        Some(old) if old["metadata"]["annotations"][MIRROR_ANNOTATION] != *mark => {
            annotations.key(MIRROR_ANNOTATION).forbidden("may not be added, changed or removed");
        }
        None if is_mirror(pod) => {
            if pod["spec"]["nodeName"].is_blank() {
                annotations
                    .key(MIRROR_ANNOTATION)
                    .invalid(mark, "must set spec.nodeName if mirror pod annotation is set");
            }
            check_references(&pod["spec"], &root.child("spec"));
        }
        _ => {}
    }
}

fn check_references(spec: &Value, at: &Field) {
    for name in ["serviceAccountName", "imagePullSecrets", "resourceClaims"] {
        if !spec[name].is_blank() {
            at.child(name).forbidden(NO_REFERENCES);
        }
    }
    for (volume, at) in at.child("volumes").each(spec["volumes"].items()) {
        allow_only(volume, &["name", "emptyDir", "hostPath", "downwardAPI", "projected"], &at);
        for (source, at) in at.child("projected.sources").each(volume["projected"]["sources"].items()) {
            allow_only(source, &["downwardAPI"], &at);
        }
    }
    for list in CONTAINER_LISTS {
        for (container, at) in at.child(list).each(spec[list].items()) {
            if !container["envFrom"].is_blank() {
                at.child("envFrom").forbidden(NO_REFERENCES);
            }
            for (variable, at) in at.child("env").each(container["env"].items()) {
                allow_only(&variable["valueFrom"], &["fieldRef", "resourceFieldRef"], &at.child("valueFrom"));
            }
        }
    }
}

fn allow_only(union: &Value, harmless: &[&str], at: &Field) {
    for (name, _) in union.entries().filter(|(name, _)| !harmless.contains(&name.as_str())) {
        at.child(name).forbidden(NO_REFERENCES);
    }
}
