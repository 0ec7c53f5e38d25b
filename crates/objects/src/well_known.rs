//! Names that more than one service must spell alike.

pub const CLUSTER_ROLES: &str = "clusterroles.rbac.authorization.k8s.io";
pub const CLUSTER_ROLE_BINDINGS: &str = "clusterrolebindings.rbac.authorization.k8s.io";
/// No such objects are stored. The right to list them is the right to see the state of the control plane.
pub const COMPONENT_STATUSES: &str = "componentstatuses";
pub const CONFIG_MAPS: &str = "configmaps";
pub const CONTROLLER_REVISIONS: &str = "controllerrevisions.apps";
pub const CRON_JOBS: &str = "cronjobs.batch";
pub const CUSTOM_RESOURCE_DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";
pub const DAEMON_SETS: &str = "daemonsets.apps";
pub const DEPLOYMENTS: &str = "deployments.apps";
pub const ENDPOINTS: &str = "endpoints";
pub const ENDPOINT_SLICES: &str = "endpointslices.discovery.k8s.io";
pub const EVENTS: &str = "events";
pub const JOBS: &str = "jobs.batch";
pub const LIMIT_RANGES: &str = "limitranges";
pub const NAMESPACES: &str = "namespaces";
pub const NODES: &str = "nodes";
pub const PERSISTENT_VOLUMES: &str = "persistentvolumes";
pub const PERSISTENT_VOLUME_CLAIMS: &str = "persistentvolumeclaims";
pub const PODS: &str = "pods";
pub const POD_DISRUPTION_BUDGETS: &str = "poddisruptionbudgets.policy";
pub const PRIORITY_CLASSES: &str = "priorityclasses.scheduling.k8s.io";
pub const REPLICATION_CONTROLLERS: &str = "replicationcontrollers";
pub const REPLICA_SETS: &str = "replicasets.apps";
pub const RESOURCE_QUOTAS: &str = "resourcequotas";
pub const ROLES: &str = "roles.rbac.authorization.k8s.io";
pub const ROLE_BINDINGS: &str = "rolebindings.rbac.authorization.k8s.io";
pub const SECRETS: &str = "secrets";
pub const SERVICES: &str = "services";
pub const SERVICE_ACCOUNTS: &str = "serviceaccounts";
pub const STATEFUL_SETS: &str = "statefulsets.apps";
pub const STORAGE_CLASSES: &str = "storageclasses.storage.k8s.io";

pub const DEFAULT_NAMESPACE: &str = "default";
/// The Service in the default namespace that leads to the API, and the name of its one port.
pub const API_SERVICE: &str = "kubernetes";
pub const API_PORT_NAME: &str = "https";

/// The Kubernetes release whose API Muster speaks, with Muster's own version as build metadata.
pub const KUBERNETES_VERSION: &str = concat!("v1.34.0+muster-", env!("CARGO_PKG_VERSION"));

/// A Node annotation: the `IP:PORT` of its kubelet's gRPC server.
pub const KUBELET_ADDRESS_ANNOTATION: &str = "muster.io/kubelet-address";

/// A Node annotation: the `IP:PORT` of its proxy's gRPC server, which other proxies dial to drain a pod.
pub const PROXY_ADDRESS_ANNOTATION: &str = "muster.io/proxy-address";

/// A Node annotation, set to "true" by nodes that only pretend to run pods. They get no pod range and no route.
pub const SIMULATED_ANNOTATION: &str = "muster.io/simulated";
/// An EndpointSlice label: the name of its Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// Holds an owner until its dependents are deleted.
pub const FOREGROUND_FINALIZER: &str = "foregroundDeletion";
/// Holds an owner until its dependents have been released.
pub const ORPHAN_FINALIZER: &str = "orphan";
/// Holds a Job's pod until the Job has counted it.
pub const JOB_TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

/// On a Node that was joined: the hash of the claim that its machine keeps.
pub const CLAIM_ANNOTATION: &str = "muster.io/join-claim";
/// On a Node that was joined. Certificates from before then are those of an earlier machine of its name.
pub const JOINED_AT_ANNOTATION: &str = "muster.io/joined-at";

/// A taint on a Node that is confirmed lost.
pub const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
/// A taint on a Node that answers but cannot run pods.
pub const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";
/// A Node condition, present while reservations leave nothing of a resource for pods.
pub const OVER_RESERVED_CONDITION: &str = "ReservationExceedsCapacity";
/// A pod condition, True from when the pod's node is confirmed lost until that node is back and steady.
pub const NODE_LOST_CONDITION: &str = "muster.io/NodeLost";
/// On a spare: the name of the lost pod that it covers. It is removed when the spare becomes an ordinary pod.
pub const COVERS_ANNOTATION: &str = "muster.io/covers";
/// On a pod that was made as a spare, for life: the slot that it shares. Any other pod's slot is its own UID.
pub const SLOT_ANNOTATION: &str = "muster.io/slot";
/// Set to "false" on a workload, its template or a pod that must never run beside a spare.
pub const COVER_ANNOTATION: &str = "muster.io/cover";

/// On a Node that a provider made: the provider's name.
pub const PROVIDER_ANNOTATION: &str = "muster.io/provider";
