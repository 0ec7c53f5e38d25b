//! The defaults that a pod gets and a template does not, and a pod's first status.

use muster_objects::Quantity;
use muster_objects::resources::{CPU, MEMORY};
use muster_objects::well_known::{NOT_READY_TAINT, UNREACHABLE_TAINT};
use serde_json::{Value, json};

use crate::json::{Edit, Read};
use crate::pod_spec::{self, CONTAINER_LISTS};

/// The taints of a node in trouble, which every pod tolerates for a while.
const TROUBLE_TAINTS: [&str; 2] = [NOT_READY_TAINT, UNREACHABLE_TAINT];
/// Kubernetes' default, for a pod that has not been through [`tolerate_trouble`].
const TOLERATION_SECONDS: i64 = 300;

pub fn fill(pod: &mut Value, old: Option<&Value>) {
    let spec = pod.map_at("spec");
    pod_spec::fill_defaults(spec);
    spec.fill("enableServiceLinks", true);
    if spec["terminationGracePeriodSeconds"].integer() < 0 {
        spec.set("terminationGracePeriodSeconds", 1);
    }
    if let Some(old) = old {
        spec.fill("priority", old["spec"]["priority"].clone());
        spec.fill("preemptionPolicy", old["spec"]["preemptionPolicy"].clone());
    }
    spec.fill("priority", 0);
    spec.fill("preemptionPolicy", "PreemptLowerPriority");
    add_tolerations(spec, |taint| {
        let stored = old.map_or(&[][..], |old| old["spec"]["tolerations"].items());
        let seconds = stored.iter().find(|toleration| toleration["key"] == taint).map(|it| &it["tolerationSeconds"]);
        seconds.and_then(Value::as_i64).unwrap_or(TOLERATION_SECONDS)
    });
    let host_network = spec["hostNetwork"] == true;
    for list in CONTAINER_LISTS {
        for container in spec.items_at(list) {
            request_the_limits(container.map_at("resources"));
            for port in container.items_at("ports").filter(|port| host_network && port["hostPort"].integer() == 0) {
                port.set("hostPort", port["containerPort"].clone());
            }
        }
    }
}

fn request_the_limits(resources: &mut Value) {
    for (name, limit) in resources["limits"].clone().entries() {
        resources.map_at("requests").fill(name, limit.clone());
    }
}

/// Has a new pod tolerate a node in trouble for this long, unless it says otherwise.
pub fn tolerate_trouble(pod: &mut Value, seconds: i64) {
    add_tolerations(pod.map_at("spec"), |_| seconds);
}

fn add_tolerations(spec: &mut Value, seconds_for: impl Fn(&str) -> i64) {
    for taint in TROUBLE_TAINTS {
        let covers = |toleration: &Value| {
            [taint, ""].contains(&toleration["key"].text()) && ["NoExecute", ""].contains(&toleration["effect"].text())
        };
        if !spec["tolerations"].items().iter().any(covers) {
            let toleration = json!({
                "key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds_for(taint),
            });
            spec.push_at("tolerations", toleration);
        }
    }
}

pub fn initial_status(spec: &Value) -> Value {
    let mut status = json!({"phase": "Pending", "qosClass": quality_of_service(spec)});
    if !spec["schedulingGates"].is_blank() {
        let gated = json!({
            "type": "PodScheduled",
            "status": "False",
            "reason": "SchedulingGated",
            "message": "The pod waits for its scheduling gates to be removed",
        });
        status.push_at("conditions", gated);
    }
    status
}

fn quality_of_service(spec: &Value) -> &'static str {
    let amount = |amount: &Value| amount.as_str()?.parse::<Quantity>().ok().filter(|amount| amount.millis() > 0);
    let (mut asks_for_any, mut all_are_exact) = (false, true);
    for container in CONTAINER_LISTS.iter().flat_map(|list| spec[list].items()) {
        for name in [CPU, MEMORY] {
            let [request, limit] = ["requests", "limits"].map(|list| amount(&container["resources"][list][name]));
            asks_for_any |= request.is_some() || limit.is_some();
            all_are_exact &= limit.is_some() && request == limit;
        }
    }
    match (asks_for_any, all_are_exact) {
        (false, _) => "BestEffort",
        (true, false) => "Burstable",
        (true, true) => "Guaranteed",
    }
}
