//! Why a Service leads nowhere. Its EndpointSlices are the decision, and its pods the grounds.

use std::collections::BTreeMap;

use muster_objects::json::{is_deleting, items, text};
use muster_objects::pod::{Phase, endpoint_address};
use muster_objects::summary::{Pod, PodState};
use muster_objects::well_known::{API_SERVICE, DEFAULT_NAMESPACE, ENDPOINT_SLICES, SERVICE_NAME_LABEL};
use muster_objects::{ApiError, LabelSelector, Labels};
use serde::Deserialize;
use serde_json::Value;

use super::finding::{Finding, Names, counted};
use super::inquiry::Inquiry;
use super::workload::Laggards;
use crate::discovery::Resource;

const MAX_REASONS: usize = 5;

pub async fn explain(inquiry: Inquiry<'_>, service: &Value) -> Result<Finding, ApiError> {
    let (name, spec) = (text(&service["metadata"]["name"]), &service["spec"]);
    if spec["type"] == "ExternalName" {
        let alias = format!("service/{name} is a DNS alias of {}, and needs no endpoints", text(&spec["externalName"]));
        return Ok(Finding::fine("ExternalName", alias));
    }
    let (ready, unserved) = endpoints(inquiry, name, items(&spec["ports"])).await?;
    if ready == 0 && (inquiry.namespace, name) == (DEFAULT_NAMESPACE, API_SERVICE) {
        let relayed =
            "service/kubernetes has no endpoints while the API is on loopback. Each node's proxy relays to it";
        return Ok(Finding::fine("Relayed", relayed));
    }
    let finding = match &unserved[..] {
        _ if ready == 0 => Finding::wrong("NoEndpoints", format!("service/{name} has no ready endpoints")),
        [] => return Ok(Finding::fine("Ready", format!("service/{name} has {}", counted(ready, "ready endpoint")))),
        ports => Finding::wrong(
            "PortUnserved",
            format!("service/{name} has no ready endpoints for the port {}", ports.join(", ")),
        ),
    };
    let selector = Labels::deserialize(&spec["selector"]).unwrap_or_default();
    if selector.is_empty() {
        let manual = Finding::wrong("NoSelector", "It has no selector, so it follows no pods");
        return Ok(finding
            .because([manual
                .remedy("Give it a selector, or list ready addresses for its ports in Endpoints of the same name")]));
    }
    let mut survey = Survey {
        service,
        selector: &selector,
        selected: 0,
        laggards: Laggards::default(),
        left_out: BTreeMap::new(),
        near: BTreeMap::new(),
    };
    inquiry.each_pod("", |pod| survey.add(pod)).await?;
    let grouped = |reason, groups: BTreeMap<String, Names>| {
        groups.into_iter().map(move |(why, pods)| Finding::wrong(reason, format!("{pods}: {why}")))
    };
    if survey.selected == 0 {
        let (labels, namespace) = (LabelSelector::from(selector.clone()), inquiry.namespace);
        let nothing = Finding::wrong("NoPods", format!("No pod in the namespace {namespace} has the labels {labels}"));
        let nothing = nothing.because(grouped("LabelDiffers", survey.near));
        return Ok(finding.because([nothing.remedy("Start such pods, or correct the selector")]));
    }
    let finding = finding.because(grouped("LeftOut", survey.left_out)).because(survey.laggards.explain(inquiry).await);
    let lag = finding.because.is_empty().then(|| {
        Finding::wrong("Unobserved", "Its pods are Ready, and the controller has not listed them yet")
            .remedy("If that lasts, `muster status` shows whether the controllers are running")
    });
    Ok(finding.because(lag))
}

/// How many are ready, and the ports that none of those serves.
async fn endpoints(inquiry: Inquiry<'_>, name: &str, ports: &[Value]) -> Result<(usize, Vec<String>), ApiError> {
    let (mut ready, mut unserved) = (0, Vec::from_iter(ports));
    let visit = |slice: &Value| {
        let count = items(&slice["endpoints"]).iter().filter(|it| it["conditions"]["ready"] != false).count();
        let served = items(&slice["ports"]);
        ready += if served.is_empty() && !ports.is_empty() { 0 } else { count };
        unserved.retain(|port| count == 0 || !served.iter().any(|each| text(&each["name"]) == text(&port["name"])));
    };
    let slices = Resource::built_in(ENDPOINT_SLICES, "discovery.k8s.io/v1", "EndpointSlice");
    inquiry.each(&slices, &format!("{SERVICE_NAME_LABEL}={name}"), visit).await?;
    Ok((ready, unserved.into_iter().map(|port| port["port"].to_string()).collect()))
}

/// What the namespace's pods are to the Service.
struct Survey<'a> {
    service: &'a Value,
    selector: &'a Labels,
    selected: usize,
    laggards: Laggards,
    /// Selected pods that cannot serve, by the reason.
    left_out: BTreeMap<String, Names>,
    /// Pods that miss just one label, by what they have in its place.
    near: BTreeMap<String, Names>,
}

impl Survey<'_> {
    fn add(&mut self, pod: &Value) {
        let labels = Labels::deserialize(&pod["metadata"]["labels"]).unwrap_or_default();
        let note = |groups: &mut BTreeMap<String, Names>, why: String| {
            if groups.len() < MAX_REASONS || groups.contains_key(&why) {
                groups.entry(why).or_default().add(text(&pod["metadata"]["name"]));
            }
        };
        let missed = Vec::from_iter(self.selector.iter().filter(|(key, value)| labels.get(key) != Some(value)));
        match missed[..] {
            [] => self.selected += 1,
            [(key, _)] => {
                let lacks = (self.selector.iter().count() > 1).then(|| format!("only the label {key} is missing"));
                let differs = labels.get(key).map(|own| format!("the label {key} is {own:?}")).or(lacks);
                return differs.into_iter().for_each(|why| note(&mut self.near, why));
            }
            _ => return,
        }
        let (state, status) = (Pod::of(pod).state, &pod["status"]);
        let address =
            endpoint_address(Phase::deserialize(&status["phase"]).unwrap_or_default(), text(&status["podIP"]));
        if is_deleting(pod) {
            note(&mut self.left_out, "it is being deleted".into());
        } else if ![PodState::Ready, PodState::Finished].contains(&state) {
            self.laggards.add(state, pod);
        } else if let Err(why) = address {
            note(&mut self.left_out, why.into());
        }
        for port in items(&self.service["spec"]["ports"]).iter().filter(|port| !resolves(port, pod)) {
            let (target, protocol) = (text(&port["targetPort"]), text(&port["protocol"]));
            note(
                &mut self.left_out,
                format!("no container has a {protocol} port named {target}, which is the targetPort"),
            );
        }
    }
}

fn resolves(port: &Value, pod: &Value) -> bool {
    let sidecars =
        items(&pod["spec"]["initContainers"]).iter().filter(|container| !container["restartPolicy"].is_null());
    let mut own =
        items(&pod["spec"]["containers"]).iter().chain(sidecars).flat_map(|container| items(&container["ports"]));
    !port["targetPort"].is_string()
        || own.any(|own| own["name"] == port["targetPort"] && own["protocol"] == port["protocol"])
}
