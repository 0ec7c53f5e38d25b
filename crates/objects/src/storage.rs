//! The names that the store, the scheduler, the volume controller and kubelets share about persistent storage.

/// The class that a new cluster has as its default.
pub const LOCAL_PATH_CLASS: &str = "local-path";
/// The provisioner that is built in. It is also the `csi.driver` of its volumes, whose handle names a folder that a
/// kubelet keeps. They hold no path, so no edit of one can lead anywhere else.
pub const LOCAL_PATH_PROVISIONER: &str = "local-path.muster.io";
/// The provisioner of a class whose volumes are all made by hand.
pub const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

/// On a StorageClass: "true" if claims that name no class get this one.
pub const DEFAULT_CLASS_ANNOTATION: &str = "storageclass.kubernetes.io/is-default-class";
/// How manifests from before `storageClassName` name the class of a claim.
pub const OLD_CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";
/// On a claim: the node that the scheduler chose for its first pod.
pub const SELECTED_NODE_ANNOTATION: &str = "volume.kubernetes.io/selected-node";
/// On a claim that has been bound. It is never given another volume.
pub const BIND_COMPLETED_ANNOTATION: &str = "pv.kubernetes.io/bind-completed";
pub const PROVISIONED_BY_ANNOTATION: &str = "pv.kubernetes.io/provisioned-by";

/// Holds a claim while a pod uses it.
pub const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";
/// Holds a volume while it is bound, and until a folder that must go with it has gone.
pub const VOLUME_PROTECTION: &str = "kubernetes.io/pv-protection";
