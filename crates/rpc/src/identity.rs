//! Who is calling. A certificate's common name is the user, and its organizations are the groups.

use std::sync::Arc;

use muster_objects::ApiError;
use muster_objects::names::{check_dns_label, check_dns_subdomain};
use muster_proto::v1::Caller;
use prost::Message;
use tonic::metadata::{BinaryMetadataValue, MetadataMap};

use crate::authority::CLOCK_SKEW;

pub const ADMINISTRATORS: &str = "system:masters";
/// Every user is in one of these two groups, and in the first unless the second is named.
pub const AUTHENTICATED: &str = "system:authenticated";
pub const UNAUTHENTICATED: &str = "system:unauthenticated";
const ACCOUNTS: &str = "system:serviceaccounts";
const ACCOUNT_PREFIX: &str = "system:serviceaccount:";
const NODES: &str = "system:nodes";
const PROXIES: &str = "system:node-proxiers";
const SERVICES: &str = "system:muster-services";
const NODE_PREFIX: &str = "system:node:";
const PROXY_PREFIX: &str = "system:proxy:";
const SERVICE_PREFIX: &str = "system:muster:";
const ON_BEHALF_OF: &str = "muster-on-behalf-of-bin";

/// A service account's user name.
pub fn account_user(namespace: &str, name: &str) -> String {
    format!("{ACCOUNT_PREFIX}{namespace}:{name}")
}

/// The namespace and name of the service account that a user name stands for.
pub fn split_account_user(user: &str) -> Option<(&str, &str)> {
    let parts = user.strip_prefix(ACCOUNT_PREFIX)?.split_once(':');
    parts.filter(|(namespace, name)| check_dns_label(namespace).and(check_dns_subdomain(name)).is_ok())
}

/// A control-plane service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Store,
    Gateway,
    NodeController,
    ReplicationController,
    Controllers,
    Scheduler,
}

impl Service {
    pub const ALL: &[Self] = &[
        Self::Store,
        Self::Gateway,
        Self::NodeController,
        Self::ReplicationController,
        Self::Controllers,
        Self::Scheduler,
    ];

    /// Its subcommand.
    pub fn name(self) -> &'static str {
        match self {
            Self::Store => "store",
            Self::Gateway => "gateway",
            Self::NodeController => "node-controller",
            Self::ReplicationController => "replication-controller",
            Self::Controllers => "controllers",
            Self::Scheduler => "scheduler",
        }
    }

    pub fn identity(self) -> Identity {
        Identity::new(&format!("{SERVICE_PREFIX}{}", self.name()), &[SERVICES])
    }

    /// Whether it has an API of its own that it serves by calling the store for its caller, as a store that
    /// follows another does too.
    fn acts_for_callers(self) -> bool {
        matches!(self, Self::Store | Self::Gateway | Self::ReplicationController)
    }
}

/// An authenticated user. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Identity(Arc<Caller>);

/// A user stays the same from one certificate to the next.
impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.user() == other.user() && self.groups() == other.groups()
    }
}

impl Identity {
    pub fn new(user: &str, groups: &[&str]) -> Self {
        Self::certified(user, groups, 0)
    }

    fn certified(user: &str, groups: &[&str], certified_at: i64) -> Self {
        let groups = groups.iter().map(|group| (*group).into()).collect();
        Self(Arc::new(Caller { user: user.into(), groups, certified_at, ..Caller::default() }))
    }

    pub fn administrator() -> Self {
        Self::new("muster-admin", &[ADMINISTRATORS])
    }

    pub fn account(namespace: &str, name: &str) -> Self {
        Self::new(&account_user(namespace, name), &[ACCOUNTS, &format!("{ACCOUNTS}:{namespace}")])
    }

    /// A kubelet's.
    pub fn node(name: &str) -> Self {
        Self::new(&format!("{NODE_PREFIX}{name}"), &[NODES])
    }

    /// That of a node's proxy. It reads the whole network, which the node's kubelet may not.
    pub fn proxy(node: &str) -> Self {
        Self::new(&format!("{PROXY_PREFIX}{node}"), &[PROXIES])
    }

    /// Reads a certificate's subject. It verifies nothing: that is the TLS handshake's job.
    pub(crate) fn from_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let user = certificate.subject().iter_common_name().next()?.as_str().ok()?;
        let groups: Vec<_> =
            certificate.subject().iter_organization().filter_map(|group| group.as_str().ok()).collect();
        let issued = certificate.validity().not_before.timestamp().saturating_add_unsigned(CLOCK_SKEW.as_secs());
        Some(Self::certified(user, &groups, issued))
    }

    /// Whom a request to a [`crate::Server`] is for: the peer, or the user that a trusted peer acts for.
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, tonic::Status> {
        request.extensions().get().cloned().ok_or_else(|| tonic::Status::unauthenticated("the caller is unknown"))
    }

    pub fn user(&self) -> &str {
        &self.0.user
    }

    pub fn groups(&self) -> &[String] {
        &self.0.groups
    }

    /// With the one that goes without saying.
    pub fn all_groups(&self) -> impl Iterator<Item = &str> {
        let is_implied = !self.is_in(AUTHENTICATED) && !self.is_in(UNAUTHENTICATED);
        self.groups().iter().map(String::as_str).chain(is_implied.then_some(AUTHENTICATED))
    }

    /// The user who is posing as this one.
    pub fn impersonator(&self) -> Option<&str> {
        Some(self.0.impersonator.as_str()).filter(|user| !user.is_empty())
    }

    /// The same user, in a request with this Kubernetes verb, which the calls that serve it are judged by.
    pub fn asking_to(&self, verb: &str) -> Self {
        Caller { verb: verb.into(), ..self.into() }.into()
    }

    pub fn verb(&self) -> Option<&str> {
        Some(self.0.verb.as_str()).filter(|verb| !verb.is_empty())
    }

    /// When the certificate that it was read from was issued, in Unix seconds. It is passed on with the user.
    pub fn certified_at(&self) -> Option<i64> {
        Some(self.0.certified_at).filter(|time| *time != 0)
    }

    pub fn is_administrator(&self) -> bool {
        self.is_in(ADMINISTRATORS)
    }

    /// The node's name, if this is a kubelet.
    pub fn node_name(&self) -> Option<&str> {
        self.user().strip_prefix(NODE_PREFIX).filter(|_| self.is_in(NODES))
    }

    /// The node's name, if this is a proxy.
    pub fn proxy_node(&self) -> Option<&str> {
        self.user().strip_prefix(PROXY_PREFIX).filter(|_| self.is_in(PROXIES))
    }

    pub fn service(&self) -> Option<Service> {
        let name = self.user().strip_prefix(SERVICE_PREFIX).filter(|_| self.is_in(SERVICES))?;
        Service::ALL.iter().copied().find(|service| service.name() == name)
    }

    /// The name in its certificate that Muster's own clients check, whatever address they dial. It keeps one service
    /// or node from posing as another. Users serve nothing and have none.
    pub fn server_name(&self) -> Option<String> {
        let service = self.service().map(|service| format!("{}.muster.internal", service.name()));
        let kubelet = || self.node_name().map(|node| format!("{node}.node.muster.internal"));
        service.or_else(kubelet).or_else(|| self.proxy_node().map(|node| format!("{node}.proxy.muster.internal")))
    }

    /// Marks an outgoing request as made for this user.
    pub fn pass_on(&self, metadata: &mut MetadataMap) {
        metadata.insert_bin(ON_BEHALF_OF, BinaryMetadataValue::from_bytes(&self.0.encode_to_vec()));
    }

    /// Whom a request from this peer is for.
    pub(crate) fn acting_for(self, metadata: &MetadataMap) -> Result<Self, ApiError> {
        let Some(passed_on) = metadata.get_bin(ON_BEHALF_OF) else { return Ok(self) };
        if !self.is_administrator() && !self.service().is_some_and(Service::acts_for_callers) {
            return Err(ApiError::forbidden("users", "", format_args!("User {:?} cannot act for others", self.user())));
        }
        let caller = passed_on.to_bytes().ok().and_then(|bytes| Caller::decode(bytes).ok());
        let caller =
            caller.ok_or_else(|| ApiError::bad_request(format_args!("{ON_BEHALF_OF} is not a muster.v1.Caller")))?;
        Ok(caller.into())
    }

    fn is_in(&self, group: &str) -> bool {
        self.groups().iter().any(|each| each == group)
    }
}

impl From<Caller> for Identity {
    fn from(caller: Caller) -> Self {
        Self(Arc::new(caller))
    }
}

impl From<&Identity> for Caller {
    fn from(identity: &Identity) -> Self {
        Self::clone(&identity.0)
    }
}

#[cfg(test)]
mod tests {
    use muster_objects::Reason;

    use super::*;

    #[test]
    fn a_name_without_its_group_confers_nothing() {
        assert_eq!(Identity::new("system:node:a", &[]).node_name(), None);
        assert_eq!(Identity::new("system:muster:store", &[NODES]).service(), None);
        assert_eq!(Identity::node("a").node_name(), Some("a"));
    }

    #[test]
    fn each_organization_of_a_certificate_is_a_group() {
        let mut parameters = rcgen::CertificateParams::default();
        parameters.distinguished_name.push(rcgen::DnType::OrganizationName, "red");
        parameters.distinguished_name.push(rcgen::DnType::CustomDnType(vec![2, 5, 4, 10]), "blue");
        let certificate = parameters.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap();
        let user = Identity::from_certificate(certificate.der()).unwrap();
        assert_eq!(Vec::from_iter(user.all_groups()), ["red", "blue", AUTHENTICATED]);
    }

    #[test]
    fn only_trusted_peers_act_for_others() {
        let mut metadata = MetadataMap::new();
        Identity::administrator().pass_on(&mut metadata);
        assert_eq!(Service::Gateway.identity().acting_for(&metadata), Ok(Identity::administrator()));
        for peer in [Identity::node("a"), Service::Scheduler.identity(), Identity::new("someone", &[])] {
            assert_eq!(peer.acting_for(&metadata).unwrap_err().reason, Reason::Forbidden);
        }
    }
}
