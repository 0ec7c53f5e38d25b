//! `JoinService`. Of a request's keys it takes nothing but the keys: subjects and names are decided here.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use muster_control::Store;
use muster_objects::names::{check_dns_label, check_dns_subdomain};
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, MEMORY, PODS};
use muster_objects::well_known::{CLAIM_ANNOTATION, JOINED_AT_ANNOTATION, KUBELET_ADDRESS_ANNOTATION, NODES};
use muster_objects::{ApiError, Quantity, Reason, time};
use muster_proto::v1::join_service_server::JoinService;
use muster_proto::v1::{
    DeleteRequest, JoinRequest, JoinResponse, Preconditions, Subresource, Target, WithdrawRequest, WithdrawResponse,
};
use muster_rpc::status::to_status;
use muster_rpc::token::fingerprint;
use muster_rpc::{Authority, Identity};
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status};

use crate::RangeFlags;
use crate::registry::{Application, Holder};

/// A request takes under a kilobyte.
pub const MAX_REQUEST_BYTES: usize = 4096;
const CLAIM_BYTES: usize = 32;
/// Leaves room in a DNS name for the suffix that a certificate adds.
const MAX_NAME_LENGTH: usize = 230;
/// Shorter than a connection to the join port lives, so that the machine hears why.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Door {
    pub authority: Arc<Authority>,
    pub store: Store,
    pub ranges: RangeFlags,
    pub store_addresses: Vec<String>,
    /// One or more, separated by commas.
    pub renewal_address: String,
    pub applications: mpsc::Sender<Application>,
}

#[tonic::async_trait]
impl JoinService for Door {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let request = request.into_inner();
        self.check_token(&request.token)?;
        let answer = self.admit(&request).await;
        match &answer {
            Ok(_) => tracing::info!(node = ?request.name, address = ?request.kubelet_address, "joined"),
            Err(error) => tracing::warn!(node = ?request.name, error = ?error.message, "refused a join"),
        }
        answer.map(Response::new).map_err(to_status)
    }

    async fn withdraw(&self, request: Request<WithdrawRequest>) -> Result<Response<WithdrawResponse>, Status> {
        let WithdrawRequest { token, name, claim } = request.into_inner();
        self.check_token(&token)?;
        match self.delete_node(&name, &fingerprint(&claim)).await {
            Err(error) if error.reason != Reason::NotFound => Err(to_status(error)),
            _ => Ok(Response::new(WithdrawResponse {})),
        }
    }
}

impl Door {
    /// Strangers get no line in the log, or they could fill it.
    fn check_token(&self, token: &str) -> Result<(), Status> {
        let checked = token.parse().and_then(|token| self.authority.check_token(&token));
        checked.map_err(|why| to_status(ApiError::new(Reason::Unauthorized, why)))
    }

    async fn delete_node(&self, name: &str, claim: &str) -> Result<(), ApiError> {
        let target = Target::new(NODES, "", name);
        let stored = self.store.get(target.clone(), Subresource::Unspecified).await?;
        let node: Holder = serde_json::from_slice(&stored.json).map_err(ApiError::internal)?;
        if node.claim.as_deref() != Some(claim) {
            return Err(ApiError::forbidden(NODES, name, "it is another machine's"));
        }
        let (target, preconditions) = (Some(target), Some(Preconditions::uid(&node.uid)));
        self.store.delete(DeleteRequest { target, preconditions, ..DeleteRequest::default() }).await?;
        tracing::info!(node = ?name, "withdrew its join");
        Ok(())
    }

    /// The Node comes last, when nothing else can fail.
    async fn admit(&self, request: &JoinRequest) -> Result<JoinResponse, ApiError> {
        let (verdict, outcome) = oneshot::channel();
        let application = self.application(request, verdict).map_err(ApiError::bad_request)?;
        let response = self.certify(request).map_err(ApiError::bad_request)?;
        let decided = async {
            self.applications.send(application).await.ok()?;
            outcome.await.ok()
        };
        let silence = || ApiError::unavailable("this node controller is not the leader, or cannot reach the store");
        tokio::time::timeout(PATIENCE, decided).await.ok().flatten().ok_or_else(silence)?.map(|()| response)
    }

    fn application(
        &self,
        request: &JoinRequest,
        verdict: oneshot::Sender<Result<(), ApiError>>,
    ) -> Result<Application> {
        let name = request.name.as_str();
        let spelled = check_dns_subdomain(name).and_then(|()| name.split('.').try_for_each(check_dns_label));
        spelled.map_err(|why| anyhow!("the name {name:?} {why}"))?;
        ensure!(name.len() <= MAX_NAME_LENGTH, "the name must be no more than {MAX_NAME_LENGTH} characters");
        ensure!(request.claim.len() == CLAIM_BYTES, "the claim must be {CLAIM_BYTES} bytes");
        let address: SocketAddrV4 =
            request.kubelet_address.parse().context("the kubelet's address is not IPv4:PORT")?;
        self.ranges.check_machine(*address.ip())?;

        let claim = fingerprint(&request.claim);
        let annotations = json!({
            KUBELET_ADDRESS_ANNOTATION: address,
            CLAIM_ANNOTATION: claim,
            JOINED_AT_ANNOTATION: time::format(Timestamp::now()),
        });
        let status = json!({
            "capacity": capacity(request)?,
            "addresses": [{"type": "InternalIP", "address": address.ip()}, {"type": "Hostname", "address": name}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": address.port()}},
        });
        let metadata = json!({"name": name, "annotations": annotations});
        Ok(Application { name: name.into(), claim, metadata, status, verdict })
    }

    /// The certificates hold no address. A machine could give the server's, and then pose as the server to kubectl.
    fn certify(&self, request: &JoinRequest) -> Result<JoinResponse> {
        let JoinRequest { name, kubelet_public_key, proxy_public_key, .. } = request;
        let renewal_addresses: Vec<_> = self.renewal_address.split(',').map(String::from).collect();
        Ok(JoinResponse {
            ca_certificate: self.authority.certificate().into(),
            kubelet_certificate: self.authority.certify(&Identity::node(name), &[], kubelet_public_key)?,
            proxy_certificate: self.authority.certify(&Identity::proxy(name), &[], proxy_public_key)?,
            store_addresses: self.store_addresses.clone(),
            renewal_address: renewal_addresses.first().cloned().unwrap_or_default(),
            renewal_addresses,
            cluster_cidr: self.ranges.cluster_cidr.to_string(),
            service_cidr: self.ranges.service_cluster_ip_range.to_string(),
        })
    }
}

fn capacity(request: &JoinRequest) -> Result<Map<String, Value>> {
    let amount = |resource: &str| {
        let amount = request.capacity.get(resource).and_then(|text| text.parse::<Quantity>().ok());
        let amount = amount.filter(|amount| amount.millis() > 0);
        let amount = amount.with_context(|| format!("the machine's capacity lacks {resource}"))?;
        Ok((resource.to_owned(), amount.rounded_to_millis().to_string().into()))
    };
    [CPU, MEMORY, EPHEMERAL_STORAGE, PODS].into_iter().map(amount).collect()
}
