//! Validation of requests, limits and resource claims.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as QuantityText;
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, HUGE_PAGES, MEMORY, PODS};
use muster_objects::{Quantity, names};

use super::container_lists;
use crate::field::{Field, list_of};

type Amounts = Option<BTreeMap<String, QuantityText>>;

pub fn check_pod(spec: &PodSpec, at: &Field) {
    check_amounts(&spec.overhead, &at.child("overhead"));
    if let Some(requirements) = &spec.resources {
        check_requirements(requirements, &at.child("resources"));
    }
    let mut claims = BTreeSet::new();
    for (claim, at) in at.child("resourceClaims").each(list_of(&spec.resource_claims)) {
        at.child("name").present_and_spelled(&claim.name, names::check_dns_label);
        if !claims.insert(&claim.name) {
            at.child("name").duplicate(&claim.name);
        }
        if claim.resource_claim_name.is_some() == claim.resource_claim_template_name.is_some() {
            at.invalid(&claim.name, "needs either resourceClaimName or resourceClaimTemplateName");
        }
    }
    for (list, containers) in container_lists(spec) {
        for (container, at) in at.child(list).each(containers) {
            let used = container.resources.iter().flat_map(|resources| list_of(&resources.claims));
            for (claim, at) in at.child("resources.claims").each(used) {
                if !claims.contains(&claim.name) {
                    at.not_found(&claim.name);
                }
            }
        }
    }
}

pub fn check_container(container: &Container, at: &Field) {
    if let Some(requirements) = &container.resources {
        check_requirements(requirements, &at.child("resources"));
    }
    for policy in list_of(&container.resize_policy) {
        at.child("resizePolicy").one_of(&policy.resource_name, &[CPU, MEMORY]);
        at.child("resizePolicy").one_of(&policy.restart_policy, &["NotRequired", "RestartContainer"]);
    }
}

fn check_requirements(ResourceRequirements { limits, requests, .. }: &ResourceRequirements, at: &Field) {
    check_amounts(limits, &at.child("limits"));
    check_amounts(requests, &at.child("requests"));
    for (name, QuantityText(request)) in requests.iter().flatten() {
        // What cannot be shared or taken back cannot be promised twice.
        let exact = is_extended(name) || name.starts_with(HUGE_PAGES);
        let Some(QuantityText(limit)) = limits.as_ref().and_then(|limits| limits.get(name)) else {
            if exact {
                at.child("limits").required(&format!("{name:?} needs a limit equal to its request"));
            }
            continue;
        };
        let [requested, allowed] = [request, limit].map(|amount| amount.parse::<Quantity>().ok());
        if requested > allowed || (exact && requested != allowed) {
            let relation = if exact { "equal to" } else { "less than or equal to" };
            at.child("requests").invalid(request, format_args!("must be {relation} {name} limit of {limit}"));
        }
    }
    let names = || limits.iter().chain(requests).flat_map(BTreeMap::keys);
    if names().any(|name| name.starts_with(HUGE_PAGES)) && !names().any(|name| name == CPU || name == MEMORY) {
        at.forbidden("huge pages need an amount of cpu or memory beside them");
    }
}

fn check_amounts(amounts: &Amounts, at: &Field) {
    for (name, QuantityText(amount)) in amounts.iter().flatten() {
        let at = at.key(name);
        at.spelled(name, check_resource_name);
        check_amount(name, amount, &at);
        if let Some(page) = name.strip_prefix(HUGE_PAGES) {
            let [page, total] = [page, amount].map(|size| size.parse().map_or(0, Quantity::units));
            if page <= 0 || total % page != 0 {
                at.invalid(amount, "must be a whole number of pages");
            }
        }
    }
}

pub fn check_resource_name(name: &str) -> Result<(), &'static str> {
    names::check_qualified_name(name)?;
    let standard = [CPU, MEMORY, EPHEMERAL_STORAGE].contains(&name) || name.starts_with(HUGE_PAGES);
    if standard || (name.contains('/') && !name.starts_with("requests.")) {
        Ok(())
    } else {
        Err("must be cpu, memory, ephemeral-storage, hugepages-SIZE or a name with a domain, as in example.com/gpu")
    }
}

/// An amount of a resource that a pod asks for or a node has.
pub fn check_amount(resource: &str, text: &str, at: &Field) {
    match text.parse::<Quantity>() {
        Err(why) => at.invalid(text, why),
        Ok(amount) if amount.is_negative() => at.invalid(text, "must be greater than or equal to 0"),
        Ok(amount) if (resource == PODS || is_extended(resource)) && amount != Quantity::from_units(amount.units()) => {
            at.invalid(text, "must be a whole number");
        }
        Ok(_) => {}
    }
}

/// A resource that a third party defines, such as a GPU.
fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}
