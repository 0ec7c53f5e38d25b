//! Limits on what a caller may put in an object that it has the right to write.

use std::net::IpAddr;

use muster_objects::well_known::{
    CLAIM_ANNOTATION, ENDPOINT_SLICES, ENDPOINTS, EVENTS, JOINED_AT_ANNOTATION, NODES, PROVIDER_ANNOTATION,
};
use muster_objects::{ApiError, Cause};
use muster_rpc::{Identity, Service};
use serde_json::Value;

use super::Draft;
use crate::record::{items, text};

/// The labels of Kubernetes' own domains that describe a machine. With the others, such as a role, a node could draw
/// pods that were not meant for it.
const KUBELET_LABELS: &[&str] = &[
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];
const KUBELET_DOMAINS: &[&str] = &["kubelet.kubernetes.io", "node.kubernetes.io"];
const RESERVED_DOMAINS: &[&str] = &["kubernetes.io", "k8s.io"];
/// What a kubelet may state when it creates its Node, and never change.
const SET_ONCE: &[(&str, &str)] = &[("spec", "taints"), ("spec", "podCIDRs"), ("spec", "unschedulable")];
/// With these it could have its Node deleted, or keep it from being deleted.
const NEVER_SET: &[(&str, &str)] = &[("metadata", "ownerReferences"), ("metadata", "finalizers")];
/// These say which machine the Node is, and where it came from.
const IDENTITY_ANNOTATIONS: &[&str] = &[CLAIM_ANNOTATION, JOINED_AT_ANNOTATION, PROVIDER_ANNOTATION];

pub(super) fn check(caller: &Identity, draft: &Draft) -> Result<(), ApiError> {
    let (kind, name, new) = (draft.address.kind, &*draft.address.key.name, &draft.object);
    let old = || draft.before.as_ref().map(|before| before.parse()).transpose();
    let refusal = match (kind.resource, caller.node_name().or(caller.proxy_node())) {
        (NODES, Some(_)) => node_refusal(new, old()?.as_ref()),
        (EVENTS, Some(node)) => {
            let is_own = |event: &Value| is_reported_by(event, node, caller.node_name().is_some());
            (!is_own(new) || old()?.is_some_and(|old| !is_own(&old))).then(|| "write an event of another source".into())
        }
        (ENDPOINTS | ENDPOINT_SLICES, _) if caller.service() != Some(Service::Controllers) => {
            let is_relabelled =
                |old: Value| ["subsets", "endpoints", "ports"].iter().all(|part| old[part] == new[part]);
            return match loopback_fault(new) {
                Some(fault) if !old()?.is_some_and(is_relabelled) => {
                    Err(ApiError::invalid(kind.kind, name, vec![fault]))
                }
                _ => Ok(()),
            };
        }
        _ => None,
    };
    let forbidden = |what| ApiError::forbidden(kind.resource, name, format!("User {:?} cannot {what}", caller.user()));
    refusal.map(forbidden).map_or(Ok(()), Err)
}

fn node_refusal(new: &Value, old: Option<&Value>) -> Option<String> {
    let mut fixed = NEVER_SET.iter().chain(if old.is_some() { SET_ONCE } else { &[] });
    let old = old.unwrap_or(&Value::Null);
    if let Some((part, name)) = fixed.find(|(part, name)| old[part][name] != new[part][name]) {
        return Some(format!("change {part}.{name}"));
    }
    let [before, after] = [old, new].map(|node| &node["metadata"]["annotations"]);
    if let Some(key) = IDENTITY_ANNOTATIONS.iter().find(|key| before[key] != after[key]) {
        return Some(format!("change the annotation {key:?}"));
    }
    let [old, new] = [old, new].map(|node| &node["metadata"]["labels"]);
    let mut keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(|labels| labels.keys());
    keys.find(|key| old[key] != new[key] && is_reserved(key)).map(|key| format!("change the label {key:?}"))
}

fn is_reserved(label: &str) -> bool {
    let Some((domain, _)) = label.split_once('/') else { return false };
    let is_under =
        |parent: &&str| domain.strip_suffix(*parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    RESERVED_DOMAINS.iter().any(is_under) && !KUBELET_DOMAINS.iter().any(is_under) && !KUBELET_LABELS.contains(&label)
}

/// An event names its source in two ways, and each one that is used must name this one.
fn is_reported_by(event: &Value, node: &str, is_kubelet: bool) -> bool {
    let sources = [
        (text(&event["source"]["component"]), text(&event["source"]["host"])),
        (text(&event["reportingComponent"]), text(&event["reportingInstance"])),
    ];
    let mut named = sources.into_iter().filter(|source| *source != ("", "")).peekable();
    named.peek().is_some() && named.all(|(component, host)| host == node && (component == "kubelet") == is_kubelet)
}

/// A loopback endpoint leads to whatever listens on each node. Only the controller writes one, for a pod that has it.
fn loopback_fault(object: &Value) -> Option<Cause> {
    let fault = |address: &Value, field: std::fmt::Arguments| {
        let is_loopback = text(address).parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback());
        is_loopback.then(|| Cause::invalid(field, address, "may not be a loopback address"))
    };
    let numbered = |list| items(list).iter().enumerate();
    let in_subsets = numbered(&object["subsets"]).find_map(|(outer, subset)| {
        ["addresses", "notReadyAddresses"].into_iter().find_map(|list| {
            numbered(&subset[list])
                .find_map(|(inner, it)| fault(&it["ip"], format_args!("subsets[{outer}].{list}[{inner}].ip")))
        })
    });
    in_subsets.or_else(|| {
        numbered(&object["endpoints"]).find_map(|(outer, endpoint)| {
            numbered(&endpoint["addresses"])
                .find_map(|(inner, it)| fault(it, format_args!("endpoints[{outer}].addresses[{inner}]")))
        })
    })
}
