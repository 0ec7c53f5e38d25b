//! Names that more than one service must spell alike.

pub const ENDPOINTS: &str = "endpoints";
pub const ENDPOINT_SLICES: &str = "endpointslices.discovery.k8s.io";
pub const EVENTS: &str = "events";
pub const NAMESPACES: &str = "namespaces";
pub const NODES: &str = "nodes";
pub const PODS: &str = "pods";
pub const REPLICATION_CONTROLLERS: &str = "replicationcontrollers";
pub const SERVICES: &str = "services";

pub const DEFAULT_NAMESPACE: &str = "default";
/// The Service in the default namespace that leads to the API, and the name of its one port.
pub const API_SERVICE: &str = "kubernetes";
pub const API_PORT_NAME: &str = "https";

/// The Kubernetes release whose API Muster speaks, with Muster's own version as build metadata.
pub const KUBERNETES_VERSION: &str = concat!("v1.34.0+muster-", env!("CARGO_PKG_VERSION"));

/// A Node annotation: the `IP:PORT` of its kubelet's gRPC server. Nothing else on a Node is ever dialled.
pub const KUBELET_ADDRESS_ANNOTATION: &str = "muster.io/kubelet-address";

/// A Node annotation, set to "true" by nodes that only pretend to run pods. They get no pod range and no route.
pub const SIMULATED_ANNOTATION: &str = "muster.io/simulated";
/// An EndpointSlice label: the name of its Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// Holds an owner until its dependents are deleted.
pub const FOREGROUND_FINALIZER: &str = "foregroundDeletion";
/// Holds an owner until its dependents have been released.
pub const ORPHAN_FINALIZER: &str = "orphan";

/// On a Node that was joined: the hash of the claim that its machine keeps.
pub const CLAIM_ANNOTATION: &str = "muster.io/join-claim";
/// On a Node that was joined. Certificates from before then are those of an earlier machine of its name.
pub const JOINED_AT_ANNOTATION: &str = "muster.io/joined-at";
