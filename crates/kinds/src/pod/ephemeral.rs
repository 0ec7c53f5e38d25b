//! Ephemeral containers, which only a pod's `ephemeralcontainers` subresource can add.

use muster_objects::Cause;
use serde_json::Value;

use super::mirror;
use crate::field;
use crate::json::{Edit, Read};
use crate::pod_spec::{self, EPHEMERAL_CONTAINERS};

/// Gives a stored pod the ephemeral containers of a proposed one, and nothing else of it.
pub fn take_ephemeral_containers(pod: &mut Value, proposed: &Value) -> Result<(), Vec<Cause>> {
    let (is_mirror, spec) = (mirror::is_mirror(pod), pod.map_at("spec"));
    let before = spec[EPHEMERAL_CONTAINERS].clone();
    spec.set(EPHEMERAL_CONTAINERS, proposed["spec"][EPHEMERAL_CONTAINERS].clone());
    pod_spec::fill_defaults(spec);
    field::check(|root| {
        let at = root.child("spec");
        pod_spec::validate(spec, &at);
        let (now, at) = (spec[EPHEMERAL_CONTAINERS].items(), at.child(EPHEMERAL_CONTAINERS));
        if is_mirror && !now.is_empty() {
            at.forbidden("static pods do not support ephemeral containers");
        }
        for old in before.items() {
            let name = old["name"].text();
            match now.iter().find(|new| new["name"] == name) {
                None => at.forbidden(format_args!("existing ephemeral containers {name:?} may not be removed")),
                Some(new) if new != old => {
                    at.forbidden(format_args!("existing ephemeral containers {name:?} may not be changed"));
                }
                Some(_) => {}
            }
        }
    })
}
