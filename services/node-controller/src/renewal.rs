//! `CertificateService`.

use std::sync::Arc;
use std::time::SystemTime;

use jiff::Timestamp;
use muster_control::Store;
use muster_objects::well_known::{JOINED_AT_ANNOTATION, NODES};
use muster_objects::{ApiError, Reason};
use muster_proto::v1::certificate_service_server::CertificateService;
use muster_proto::v1::{RenewRequest, RenewResponse, Subresource, Target};
use muster_rpc::status::to_status;
use muster_rpc::{Authority, Certificate};
use serde_json::Value;
use tonic::{Request, Response, Status};

pub struct Renewer {
    /// Without one, every call is refused.
    pub authority: Option<Arc<Authority>>,
    pub store: Store,
}

#[tonic::async_trait]
impl CertificateService for Renewer {
    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        let current = Certificate::of(&request).ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
        let certificate = self.successor(&current, &request.get_ref().public_key).await.map_err(to_status)?;
        Ok(Response::new(RenewResponse { certificate }))
    }
}

impl Renewer {
    async fn successor(&self, current: &Certificate, public_key: &[u8]) -> Result<String, ApiError> {
        let Certificate { identity, hosts, .. } = current;
        let authority = self.authority.as_ref().ok_or_else(|| refusal("this node controller has no --ca-dir"))?;
        if identity.server_name().is_none() {
            return Err(refusal("only the certificates of services and nodes are renewed"));
        }
        if let Some(node) = identity.node_name().or(identity.proxy_node()) {
            self.check_node(node, current.issued).await?;
        }
        // A connection can outlive the certificate that opened it.
        if current.has_expired() {
            return Err(refusal("the certificate has expired"));
        }
        authority.certify(identity, hosts, public_key).map_err(ApiError::bad_request)
    }

    async fn check_node(&self, name: &str, issued: SystemTime) -> Result<(), ApiError> {
        let node = match self.store.get(Target::new(NODES, "", name), Subresource::Unspecified).await {
            Err(error) if error.reason == Reason::NotFound => return Err(refusal("the Node was deleted")),
            found => serde_json::from_slice::<Value>(&found?.json).map_err(ApiError::internal)?,
        };
        let joined = node["metadata"]["annotations"][JOINED_AT_ANNOTATION].as_str();
        match joined.and_then(|time| time.parse::<Timestamp>().ok()) {
            Some(joined) if issued < SystemTime::from(joined) => {
                Err(refusal("another machine has joined as this Node"))
            }
            _ => Ok(()),
        }
    }
}

fn refusal(why: &str) -> ApiError {
    ApiError::new(Reason::Forbidden, why)
}
