//! The resources that are only ever created, and never stored: the reviews, and `serviceaccounts/token`.

use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use muster_control::Store;
use muster_objects::well_known::{NODES, PODS, SECRETS};
use muster_objects::{ApiError, time};
use muster_proto::v1::{CreateTokenRequest, Owner, ReviewRequest};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::body;
use crate::reply::{self, Response};

pub struct Review {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub kind: &'static str,
    pub namespaced: bool,
}

pub const AUTHENTICATION: &str = "authentication.k8s.io/v1";
const AUTHORIZATION: &str = "authorization.k8s.io/v1";

const fn review(api_version: &'static str, plural: &'static str, kind: &'static str) -> Review {
    Review { api_version, plural, kind, namespaced: false }
}

pub const REVIEWS: &[Review] = &[
    review(AUTHENTICATION, "selfsubjectreviews", "SelfSubjectReview"),
    review(AUTHENTICATION, "tokenreviews", "TokenReview"),
    Review { namespaced: true, ..review(AUTHORIZATION, "localsubjectaccessreviews", "LocalSubjectAccessReview") },
    review(AUTHORIZATION, "selfsubjectaccessreviews", "SelfSubjectAccessReview"),
    review(AUTHORIZATION, "selfsubjectrulesreviews", "SelfSubjectRulesReview"),
    review(AUTHORIZATION, "subjectaccessreviews", "SubjectAccessReview"),
];

pub enum Question<'a> {
    Review { review: &'static Review, namespace: &'a str },
    Token { namespace: &'a str, account: &'a str },
}

impl<'a> Question<'a> {
    pub fn at(path: &'a str) -> Option<Self> {
        let segments = Vec::from_iter(path.trim_matches('/').split('/'));
        let (group, version, namespace, plural) = match segments[..] {
            ["api", "v1", "namespaces", namespace, "serviceaccounts", account, "token"] => {
                return Some(Self::Token { namespace, account });
            }
            ["apis", group, version, plural] => (group, version, "", plural),
            ["apis", group, version, "namespaces", namespace, plural] => (group, version, namespace, plural),
            _ => return None,
        };
        let is_meant = |it: &&Review| {
            it.plural == plural
                && it.api_version.split('/').eq([group, version])
                && it.namespaced != namespace.is_empty()
        };
        REVIEWS.iter().find(is_meant).map(|review| Self::Review { review, namespace })
    }

    /// `store` acts for the caller.
    pub async fn answer(self, store: &Store, content_type: &str, body: Bytes) -> Result<Response, ApiError> {
        let json = body::to_json(content_type, body).await?;
        let answer = match self {
            Self::Token { namespace, account } => token(store, namespace, account, &json).await?,
            Self::Review { review, namespace } => {
                let resource = format!("{}.{}", review.plural, review.api_version.trim_end_matches("/v1"));
                let asked = store.review(ReviewRequest { resource, namespace: namespace.into(), json }).await;
                asked.map_err(|error| if error.kind.is_empty() { error.about(review.kind, "") } else { error })?
            }
        };
        Ok(reply::json(StatusCode::CREATED, answer))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenRequest {
    spec: Spec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    audiences: Option<Vec<String>>,
    expiration_seconds: Option<i64>,
    bound_object_ref: Option<Reference>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
}

async fn token(store: &Store, namespace: &str, account: &str, json: &[u8]) -> Result<Bytes, ApiError> {
    let TokenRequest { mut spec } = serde_json::from_slice(json)
        .map_err(|error| ApiError::bad_request(format_args!("the body is not a TokenRequest: {error}")))?;
    let owner = |Reference { kind, name, uid, .. }: &Reference| {
        let resource = match &**kind {
            "Pod" => PODS,
            "Secret" => SECRETS,
            "Node" => NODES,
            _ => return Err(ApiError::bad_request("spec.boundObjectRef.kind must be Pod, Secret or Node")),
        };
        Ok(Owner { resource: resource.into(), name: name.clone(), uid: uid.clone() })
    };
    let request = CreateTokenRequest {
        namespace: namespace.into(),
        service_account: account.into(),
        audiences: spec.audiences.take().unwrap_or_default(),
        expiration_seconds: Some(*spec.expiration_seconds.get_or_insert(3600)),
        bound_to: spec.bound_object_ref.as_ref().map(owner).transpose()?,
    };
    let issued = store.token(request).await?;
    spec.audiences = Some(issued.audiences);
    let expires = Timestamp::from_second(issued.expires_at).map_err(ApiError::internal)?;
    let answer = json!({
        "apiVersion": AUTHENTICATION, "kind": "TokenRequest", "spec": spec,
        "metadata": {"namespace": namespace, "name": account, "creationTimestamp": time::format(Timestamp::now())},
        "status": {"token": issued.token, "expirationTimestamp": time::format(expires)},
    });
    Ok(answer.to_string().into())
}
