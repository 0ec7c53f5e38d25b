//! What keeps a deleted object in place.

use muster_objects::deletion::{Hold, holds_on};
use muster_objects::json::{is_deleting, items, text};
use muster_objects::storage::{CLAIM_PROTECTION, VOLUME_PROTECTION};
use muster_objects::summary::{Pod, PodState};
use muster_objects::well_known::{FOREGROUND_FINALIZER, JOB_TRACKING_FINALIZER, ORPHAN_FINALIZER};
use serde_json::Value;

use super::finding::{Finding, Names};
use super::inquiry::Inquiry;
use crate::commands::selection::Listing;
use crate::discovery::{Discovery, Resource};

/// Of the objects that it waits for, this many are explained in turn.
const MAX_FOLLOWED: usize = 3;

pub async fn explain(inquiry: Inquiry<'_>, resource: &Resource, object: &Value) -> anyhow::Result<Finding> {
    let (metadata, mut finding) = (&object["metadata"], own_holds(inquiry, resource, object).await);
    let (name, namespace) = (text(&metadata["name"]), metadata["namespace"].as_str());
    let is_foreground = items(&metadata["finalizers"]).iter().any(|each| each == FOREGROUND_FINALIZER);
    if is_foreground {
        let blocks = |owner: &Value| owner["uid"] == metadata["uid"] && owner["blockOwnerDeletion"] == true;
        let is_dependent = |it: &Value| items(&it["metadata"]["ownerReferences"]).iter().any(blocks);
        let search = Search { inquiry, namespace, reason: "Dependents", intro: "These dependents are left" };
        finding = finding.because(search.run(|each| each.namespaced || namespace.is_none(), is_dependent).await?);
    }
    let contents = match (resource.group(), &*resource.kind) {
        ("", "Namespace") => {
            let search = Search {
                inquiry,
                namespace: Some(name),
                reason: "Contents",
                intro: "It goes once it is empty, and still holds",
            };
            search.run(|each| each.namespaced, |_| true).await?
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => {
            let search = Search {
                inquiry,
                namespace: None,
                reason: "Contents",
                intro: "It goes after its objects, and these are left",
            };
            search.run(|each| format!("{}.{}", each.plural, each.group()) == name, |_| true).await?
        }
        _ => None,
    };
    Ok(finding.because(contents))
}

async fn own_holds(inquiry: Inquiry<'_>, resource: &Resource, object: &Value) -> Finding {
    let (metadata, mut because) = (&object["metadata"], Vec::new());
    let (name, namespace) = (text(&metadata["name"]), metadata["namespace"].as_str());
    let (label, inquiry) = (resource.label(name), Inquiry { namespace: namespace.unwrap_or_default(), ..inquiry });
    let place = format!("{label}{}", namespace.map(|namespace| format!(" -n {namespace}")).unwrap_or_default());
    for hold in holds_on(object).into_iter().flatten() {
        let finalizer = |name, why: &str| Finding::wrong("Finalizer", format!("The finalizer {name} holds it {why}"));
        because.push(match hold {
            Hold::GracePeriod => {
                let (node, until) = (text(&object["spec"]["nodeName"]), text(&metadata["deletionTimestamp"]));
                let wait = format!(
                    "The kubelet of {node} has yet to say that it has stopped. Its grace period ends at {until}"
                );
                match inquiry.node_trouble(object).await {
                    None => Finding::wrong("GracePeriod", wait),
                    trouble => Finding::wrong("GracePeriod", wait).because(trouble).remedy(format!(
                        "`muster delete {place} --force` removes it at once, though it may still be running"
                    )),
                }
            }
            Hold::Finalizer(own @ FOREGROUND_FINALIZER) => finalizer(own, "until its dependents are gone"),
            Hold::Finalizer(own @ ORPHAN_FINALIZER) => finalizer(own, "until its dependents have been released"),
            Hold::Finalizer(own @ JOB_TRACKING_FINALIZER) => finalizer(own, "until its Job has counted it"),
            Hold::Finalizer(own @ VOLUME_PROTECTION) => {
                let [namespace, claim] = ["namespace", "name"].map(|field| text(&object["spec"]["claimRef"][field]));
                finalizer(own, &format!("while it is bound to the claim {namespace}/{claim}"))
                    .remedy("Delete the claim")
            }
            Hold::Finalizer(own @ CLAIM_PROTECTION) => {
                let mut users = Names::default();
                let note = |pod: &Value| {
                    if uses(pod, name) {
                        users.add(text(&pod["metadata"]["name"]));
                    }
                };
                // Without the right to list pods, the answer only lacks their names.
                let _ = inquiry.each_pod("", note).await;
                finalizer(own, &format!("while pods use it: {users}")).remedy("Delete those pods")
            }
            Hold::Finalizer(other) => finalizer(other, "until the controller that added it removes it").remedy(
                format!("If that controller is gone for good, remove the finalizer with `kubectl edit {place}`"),
            ),
        });
    }
    Finding::wrong("Deleting", format!("{label} is being deleted")).because(because)
}

fn uses(pod: &Value, claim: &str) -> bool {
    let is_it = |volume: &Value| {
        let own = || format!("{}-{}", text(&pod["metadata"]["name"]), text(&volume["name"]));
        volume["persistentVolumeClaim"]["claimName"] == claim || (!volume["ephemeral"].is_null() && own() == claim)
    };
    Pod::of(pod).state != PodState::Finished && items(&pod["spec"]["volumes"]).iter().any(is_it)
}

/// A look through every kind for the objects that another waits for.
struct Search<'a> {
    inquiry: Inquiry<'a>,
    namespace: Option<&'a str>,
    reason: &'static str,
    intro: &'static str,
}

impl Search<'_> {
    async fn run(
        self,
        is_searched: impl Fn(&Resource) -> bool,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> anyhow::Result<Option<Finding>> {
        let (api, namespace) = (self.inquiry.api, self.namespace);
        let (mut found, mut stuck, mut unread) = (Names::default(), Vec::new(), Names::default());
        let resources = Discovery::new(api).all().await?;
        // Events are listed under two groups, and never hold anything up for long.
        for resource in
            resources.iter().filter(|it| it.can("list") && it.can("delete") && it.kind != "Event" && is_searched(it))
        {
            let visit = |object: &Value| {
                if is_wanted(object) {
                    found.add(resource.label(text(&object["metadata"]["name"])));
                    stuck.extend(
                        (is_deleting(object) && stuck.len() < MAX_FOLLOWED).then(|| (resource, object.clone())),
                    );
                }
            };
            if (Listing { api, resource, namespace, labels: "", fields: "" }).each(visit).await.is_err() {
                unread.add(&resource.plural);
            }
        }
        let mut finding = match (found.count, unread.count) {
            (0, 0) => return Ok(None),
            (0, _) => {
                Finding::wrong(self.reason, format!("It may be waiting for objects that you cannot list: {unread}"))
            }
            _ => Finding::wrong(self.reason, format!("{}: {found}", self.intro)),
        };
        for (resource, object) in stuck {
            finding.because.push(own_holds(self.inquiry, resource, &object).await);
        }
        Ok(Some(finding))
    }
}
