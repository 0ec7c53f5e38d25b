//! Applies a namespace's LimitRanges to a pod or a claim. The messages are those that Kubernetes' users know.

use muster_objects::Quantity;
use muster_objects::demand::{Amounts, Requirements, SpecDemand};
use muster_objects::resources::CPU;
use muster_objects::well_known::{PERSISTENT_VOLUME_CLAIMS, PODS};
use serde::Deserialize;
use serde_json::Value;

use super::{CLAIM, CONTAINER, POD, RATIO, compare_ratio, quantity};
use crate::json::{Edit, Read};

/// Says which amounts are not the author's own.
const ANNOTATION: &str = "kubernetes.io/limit-ranger";
const MAX_VIOLATIONS: usize = 16;

fn items<'a>(ranges: &'a [Value], subject: &'a str) -> impl Iterator<Item = &'a Value> {
    ranges.iter().flat_map(|range| range["spec"]["limits"].items()).filter(move |item| item["type"] == subject)
}

/// Gives a new pod's containers the requests and limits that they leave open. The first range with a default wins.
pub fn fill_from_limit_ranges(pod: &mut Value, ranges: &[Value]) {
    let mut notes = Vec::new();
    for item in items(ranges, CONTAINER) {
        for (list, noun) in [("containers", "container"), ("initContainers", "init container")] {
            for container in pod.map_at("spec").items_at(list) {
                let name = container["name"].text().to_owned();
                let resources = container.map_at("resources");
                // A container's own limit is its request too, before any default.
                for (resource, limit) in resources["limits"].clone().entries() {
                    resources.map_at("requests").fill(resource, limit.clone());
                }
                for (list, source, word) in [("requests", "defaultRequest", "request"), ("limits", "default", "limit")]
                {
                    let open = item[source].entries().filter(|(resource, _)| resources[list][resource].is_null());
                    let open = Vec::from_iter(open);
                    open.iter().for_each(|(resource, amount)| resources.map_at(list).set(resource, (*amount).clone()));
                    if !open.is_empty() {
                        let filled = Vec::from_iter(open.iter().map(|(resource, _)| resource.as_str())).join(", ");
                        notes.push(format!("{filled} {word} for {noun} {name}"));
                    }
                }
            }
        }
    }
    if !notes.is_empty() {
        let note = format!("LimitRanger plugin set: {}", notes.join("; "));
        pod.map_at("metadata").map_at("annotations").set(ANNOTATION, note);
    }
}

/// The first bounds that a valid object breaks.
pub fn limit_range_violations(resource: &str, object: &Value, ranges: &[Value]) -> serde_json::Result<Vec<String>> {
    let mut found = Vec::new();
    let mut check = |subject, stated: &Requirements| {
        let room = MAX_VIOLATIONS - found.len();
        found.extend(items(ranges, subject).flat_map(|item| violations(item, stated)).take(room));
    };
    match resource {
        PODS => {
            let demand = SpecDemand::deserialize(&object["spec"])?;
            demand.containers().for_each(|container| check(CONTAINER, &container.resources));
            let (requests, limits) = (total(&demand, |it| &it.requests), total(&demand, |it| &it.limits));
            check(POD, &Requirements { requests, limits });
        }
        PERSISTENT_VOLUME_CLAIMS => {
            let stated = Option::<Requirements>::deserialize(&object["spec"]["resources"])?.unwrap_or_default();
            check(CLAIM, &Requirements { limits: Amounts::new(), ..stated });
        }
        _ => {}
    }
    Ok(found)
}

/// The whole pod's amount of each resource that any container states.
fn total(demand: &SpecDemand, list: fn(&Requirements) -> &Amounts) -> Amounts {
    let peak = demand.peak(list);
    let stated = demand.containers().flat_map(|container| list(&container.resources));
    let total = |(name, like): (&str, &Quantity)| {
        let millis = peak.get(name).saturating_mul(if name == CPU { 1 } else { 1000 });
        (name.into(), Quantity::from_wide_millis(millis).in_notation_of(*like))
    };
    stated.map(|(name, like)| (&**name, like)).map(total).collect()
}

fn violations<'a>(item: &'a Value, stated: &'a Requirements) -> impl Iterator<Item = String> {
    let subject = item["type"].text();
    let bounds = ["min", "max", RATIO].into_iter().flat_map(move |list| {
        item[list].entries().filter_map(move |(name, bound)| Some((list, name.as_str(), quantity(bound)?)))
    });
    bounds.filter_map(move |(list, name, bound)| {
        let (request, limit) = (stated.requests.get(name).copied(), stated.limits.get(name).copied());
        let (request, limit) = (("request", request), ("limit", limit));
        match list {
            "min" => breach([request, limit], |amount| amount < bound)
                .map(|how| format!("minimum {name} usage per {subject} is {bound}{how}")),
            // A claim has no limit, so its request is what is bounded.
            "max" => {
                breach(if subject == CLAIM { [request, limit] } else { [limit, request] }, |amount| amount > bound)
                    .map(|how| format!("maximum {name} usage per {subject} is {bound}{how}"))
            }
            _ if subject == CLAIM => None,
            _ => ratio_breach(request.1, limit.1, bound)
                .map(|how| format!("{name} max limit to request ratio per {subject} is {bound}, but {how}")),
        }
    })
}

/// The first amount must be stated, and neither may be beyond the bound.
fn breach(amounts: [(&str, Option<Quantity>); 2], is_beyond: impl Fn(Quantity) -> bool) -> Option<String> {
    if let [(word, None), _] = amounts {
        return Some(format!(".  No {word} is specified"));
    }
    let mut stated = amounts.into_iter().filter_map(|(word, amount)| Some((word, amount?)));
    stated.find(|(_, amount)| is_beyond(*amount)).map(|(word, amount)| format!(", but {word} is {amount}"))
}

fn ratio_breach(request: Option<Quantity>, limit: Option<Quantity>, bound: Quantity) -> Option<String> {
    match [request, limit].map(|amount| amount.filter(|amount| amount.millis() > 0)) {
        [None, _] => Some("no request is specified or request is 0".into()),
        [_, None] => Some("no limit is specified or limit is 0".into()),
        [Some(request), Some(limit)] => compare_ratio(limit, request, bound)
            .is_gt()
            .then(|| format!("provided ratio is {:.6}", limit.wide_millis() as f64 / request.wide_millis() as f64)),
    }
}
