//! Kubernetes' reviews: questions about users and their rights, put as objects that are answered and never stored.

use jiff::Timestamp;
use muster_objects::{ApiError, Cause, Reason};
use muster_proto::v1::{Caller, ReviewRequest};
use muster_rpc::Identity;
use muster_rpc::identity::UNAUTHENTICATED;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::rule::{PolicyRule, Right};
use super::{Access, builtin};
use crate::state::State;
use crate::tokens;

const MAX_BYTES: usize = 256 * 1024;

/// The fields of all the reviews together.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    token: String,
    audiences: Option<Vec<String>>,
    user: String,
    groups: Option<Vec<String>>,
    namespace: String,
    resource_attributes: Option<Attributes>,
    non_resource_attributes: Option<Attributes>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attributes {
    verb: String,
    group: String,
    resource: String,
    subresource: String,
    namespace: String,
    name: String,
    path: String,
}

/// Gives the review with its status.
pub fn answer(state: &State, caller: &Identity, request: &ReviewRequest, now: Timestamp) -> Result<Value, ApiError> {
    let ReviewRequest { resource, namespace, json } = request;
    let (plural, group) = resource.split_once('.').unwrap_or_default();
    let kind = match (group, plural) {
        ("authentication.k8s.io", "selfsubjectreviews") => "SelfSubjectReview",
        ("authentication.k8s.io", "tokenreviews") => "TokenReview",
        ("authorization.k8s.io", "localsubjectaccessreviews") => "LocalSubjectAccessReview",
        ("authorization.k8s.io", "selfsubjectaccessreviews") => "SelfSubjectAccessReview",
        ("authorization.k8s.io", "selfsubjectrulesreviews") => "SelfSubjectRulesReview",
        ("authorization.k8s.io", "subjectaccessreviews") => "SubjectAccessReview",
        _ => return Err(ApiError::new(Reason::NotFound, format_args!("the resource {resource:?} is no review"))),
    };
    let is_local = kind == "LocalSubjectAccessReview";
    let namespace = if is_local { namespace.as_str() } else { "" };
    Access { verb: "create", resource, namespace, ..Access::default() }.check(caller, state)?;
    if json.len() > MAX_BYTES {
        return Err(ApiError::new(
            Reason::RequestEntityTooLarge,
            format_args!("a review takes at most {MAX_BYTES} bytes"),
        ));
    }
    let unreadable = |error| ApiError::bad_request(format_args!("the body is not a {kind}: {error}"));
    let mut review = Value::Object(serde_json::from_slice(json).map_err(unreadable)?);
    if review["kind"].as_str().is_some_and(|given| !given.is_empty() && given != kind) {
        return Err(ApiError::bad_request(format_args!("kind must be {kind:?} here")));
    }
    let mut spec = Option::<Spec>::deserialize(&review["spec"]).map_err(unreadable)?.unwrap_or_default();
    let invalid = |cause| ApiError::invalid(kind, "", vec![cause]);
    review["status"] = match kind {
        "SelfSubjectReview" => json!({"userInfo": user_info(caller)}),
        "TokenReview" if spec.token.is_empty() => return Err(ApiError::bad_request("spec.token is required")),
        "TokenReview" => match tokens::authenticate(state, &spec.token, &spec.audiences.unwrap_or_default(), now) {
            Ok((user, audiences)) => {
                json!({"authenticated": true, "user": user_info(&user.into()), "audiences": audiences})
            }
            Err(error) if error.reason == Reason::Unauthorized => json!({"user": {}, "error": error.message}),
            Err(error) => return Err(error),
        },
        "SelfSubjectRulesReview" if spec.namespace.is_empty() => {
            return Err(ApiError::bad_request("spec.namespace is required"));
        }
        "SelfSubjectRulesReview" => rules(state, caller, &spec.namespace),
        "SelfSubjectAccessReview" => verdict(state, caller, &spec).map_err(invalid)?,
        _ => {
            if is_local && spec.resource_attributes.as_ref().is_none_or(|asked| asked.namespace != namespace) {
                return Err(invalid(Cause::forbidden("spec.resourceAttributes.namespace", "must be the review's own")));
            }
            let mut groups = spec.groups.take().unwrap_or_default();
            if spec.user.is_empty() && groups.is_empty() {
                return Err(invalid(Cause::required("spec.user", "a user or a group must be named")));
            }
            // The subject has just the groups that the question names.
            groups.push(UNAUTHENTICATED.into());
            let subject = Caller { user: std::mem::take(&mut spec.user), groups, ..Caller::default() };
            verdict(state, &subject.into(), &spec).map_err(invalid)?
        }
    };
    (review["apiVersion"], review["kind"]) = (format!("{group}/v1").into(), kind.into());
    if review["metadata"].is_null() {
        review["metadata"] = json!({});
    }
    Ok(review)
}

fn verdict(state: &State, subject: &Identity, spec: &Spec) -> Result<Value, Cause> {
    let allowed = match (&spec.resource_attributes, &spec.non_resource_attributes) {
        (Some(Attributes { verb, group, resource, subresource, namespace, name, .. }), None) => {
            let resource = if group.is_empty() { resource.clone() } else { format!("{resource}.{group}") };
            Access { verb, resource: &resource, subresource, namespace, name, node: "" }.is_open_to(subject, state)
        }
        (None, Some(Attributes { verb, path, .. })) => {
            let mut rules = state.ledger().grants.rules(subject, "");
            subject.is_administrator() || rules.any(|rule| rule.grants(Right::Url { verb, path }))
        }
        _ => return Err(Cause::required("spec.resourceAttributes", "give either it or nonResourceAttributes")),
    };
    Ok(json!({"allowed": allowed}))
}

fn rules(state: &State, user: &Identity, namespace: &str) -> Value {
    let (grants, everything) = (&state.ledger().grants, builtin::everything());
    let held = |scope, about_urls: bool| {
        let rules = grants.rules(user, scope).chain(everything.iter().filter(|_| user.is_administrator()));
        let mut seen = std::collections::HashSet::new();
        rules.filter(|rule| rule.urls.is_empty() != about_urls && seen.insert(*rule)).collect::<Vec<&PolicyRule>>()
    };
    // A service's or a node's own rights are not roles.
    let incomplete = user.server_name().is_some();
    json!({"resourceRules": held(namespace, false), "nonResourceRules": held("", true), "incomplete": incomplete})
}

fn user_info(user: &Identity) -> Value {
    let Caller { uid, extra, .. } = user.into();
    let mut info = json!({"username": user.user(), "groups": Vec::from_iter(user.all_groups())});
    if !uid.is_empty() {
        info["uid"] = uid.into();
    }
    if !extra.is_empty() {
        info["extra"] = Map::from_iter(extra.into_iter().map(|extra| (extra.key, extra.values.into()))).into();
    }
    info
}
