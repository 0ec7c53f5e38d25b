//! The fields that are stored but not acted on, and the warnings that say so.

use serde_json::Value;

use crate::field::{self, Field};
use crate::json::Read;
use crate::{pod, pod_spec};

/// Enough to be noticed. Each warning is a header of the reply, and headers are bounded.
const MAX_WARNINGS: usize = 16;

#[derive(Debug)]
pub struct UnheededField {
    pub kind: &'static str,
    /// Such as `spec.containers[*].livenessProbe`. `containers` stands for `initContainers` too.
    pub path: &'static str,
    /// What happens instead.
    pub consequence: &'static str,
    /// Whether a value of the field asks for anything. A default does not.
    asks: fn(&Value) -> bool,
}

/// Every field that draws a warning. A pod's fields draw it in a template too.
pub fn unheeded_fields() -> impl Iterator<Item = &'static UnheededField> {
    POD.iter().chain(NODE)
}

const fn pod(path: &'static str, consequence: &'static str) -> UnheededField {
    UnheededField { kind: "Pod", path, consequence, asks: |value| !value.is_blank() && *value != false }
}

const fn node(path: &'static str, consequence: &'static str) -> UnheededField {
    UnheededField { kind: "Node", ..pod(path, consequence) }
}

impl UnheededField {
    const fn when(self, asks: fn(&Value) -> bool) -> Self {
        Self { asks, ..self }
    }
}

const NO_PROBES: &str = "probes are not run, so a running container counts as healthy and ready";
const NO_PRIORITIES: &str = "pods are scheduled without priorities or preemption";
const NO_ACCOUNTS: &str = "there are no service accounts, so the pod gets no token";
const NO_MESSAGES: &str = "termination messages are not collected";
const NO_CONFIG: &str = "there are no ConfigMaps or Secrets, so the pod will not start";
const NO_SUBPATHS: &str = "parts of volumes cannot be mounted, so the pod will not start";

pub(crate) const POD: &[UnheededField] = &[
    // Those that stop a pod come first, so that the limit on warnings never hides them.
    pod("spec.volumes[*]", "only emptyDir and hostPath volumes are supported, so the pod will not start")
        .when(|volume| volume["emptyDir"].is_null() && volume["hostPath"].is_null()),
    pod("spec.containers[*].volumeMounts[*].subPath", NO_SUBPATHS),
    pod("spec.containers[*].volumeMounts[*].subPathExpr", NO_SUBPATHS),
    pod("spec.containers[*].envFrom", NO_CONFIG),
    pod("spec.containers[*].env[*].valueFrom.configMapKeyRef", NO_CONFIG),
    pod("spec.containers[*].env[*].valueFrom.secretKeyRef", NO_CONFIG),
    pod("spec.runtimeClassName", "there are no runtime classes, so the pod will not start"),
    pod("spec.hostUsers", "user namespaces are not supported, so the pod will not start").when(|users| *users == false),
    pod("spec.os.name", "only Linux is supported, so the pod will not start").when(|name| name != "linux"),
    pod("spec.resourceClaims", "resource claims are not allocated, so the pod will not start"),
    pod("spec.resources.limits", "only containers can have limits, so the pod will not start"),
    pod("spec.securityContext.supplementalGroupsPolicy", "Strict is not supported, so the pod will not start")
        .when(|policy| policy == "Strict"),
    pod("spec.volumes[*].emptyDir.medium", "only disk and Memory are supported, so the pod will not start")
        .when(|medium| medium != "Memory"),
    pod("spec.containers[*].volumeMounts[*].recursiveReadOnly", "Enabled is not supported, so the pod will not start")
        .when(|mode| mode == "Enabled"),
    pod("spec.containers[*].livenessProbe", NO_PROBES),
    pod("spec.containers[*].readinessProbe", NO_PROBES),
    pod("spec.containers[*].startupProbe", NO_PROBES),
    pod("spec.containers[*].lifecycle", "hooks are not run"),
    pod("spec.containers[*].resizePolicy", "running containers are not resized"),
    pod("spec.containers[*].terminationMessagePath", NO_MESSAGES).when(|path| path != pod_spec::TERMINATION_LOG),
    pod("spec.containers[*].terminationMessagePolicy", NO_MESSAGES).when(|policy| policy != "File"),
    pod("spec.affinity", "the scheduler does not consider affinity"),
    pod("spec.topologySpreadConstraints", "the scheduler spreads replicas over nodes, but not by these rules"),
    pod("spec.priorityClassName", NO_PRIORITIES),
    pod("spec.priority", NO_PRIORITIES).when(|priority| *priority != 0),
    pod("spec.tolerations[*]", "taints evict no pods, so tolerationSeconds has no effect")
        .when(|toleration| !toleration["tolerationSeconds"].is_null() && !pod::is_default_toleration(toleration)),
    pod("spec.activeDeadlineSeconds", "the pod is not stopped at its deadline"),
    pod("spec.readinessGates", "readiness depends on the containers alone"),
    pod("spec.hostAliases", "the pod's hosts file is not extended"),
    pod("spec.dnsConfig", "the pod's resolver is not configured"),
    pod("spec.subdomain", "pods have no DNS names"),
    pod("spec.setHostnameAsFQDN", "pods have no DNS names"),
    pod("spec.imagePullSecrets", "images are pulled without credentials"),
    pod("spec.serviceAccountName", NO_ACCOUNTS),
    pod("spec.automountServiceAccountToken", NO_ACCOUNTS),
    pod("spec.resources.requests", "only the containers' own requests count"),
    pod("spec.volumes[*].emptyDir.sizeLimit", "the volume's size is not limited"),
];

pub(crate) const NODE: &[UnheededField] = &[
    node("spec.taints[*]", "NoExecute keeps new pods away but evicts none")
        .when(|taint| taint["effect"] == "NoExecute"),
    node("spec.podCIDRs", "a kubelet takes its pods' addresses from its own configuration"),
    node("spec.configSource", "a kubelet is configured by its flags alone"),
];

/// The warnings for an object, or for the template at `prefix`. A write that leaves the spec alone draws none.
pub(crate) fn warnings(table: &[UnheededField], prefix: &str, object: &Value, old: Option<&Value>) -> Vec<String> {
    let mut warnings = Vec::new();
    if old.is_some_and(|old| old["spec"] == object["spec"]) {
        return warnings;
    }
    field::at_root(prefix, |root| {
        for entry in table {
            visit(object, entry.path, root, &mut |value, at| {
                if warnings.len() < MAX_WARNINGS && (entry.asks)(value) {
                    warnings.push(format!("{at}: stored but not acted on: {}", entry.consequence));
                }
            });
        }
    });
    warnings
}

/// Calls `found` with each value that `path` leads to.
fn visit(value: &Value, path: &str, at: &Field, found: &mut dyn FnMut(&Value, &Field)) {
    if path.is_empty() {
        return found(value, at);
    }
    let (step, rest) = path.split_once('.').unwrap_or((path, ""));
    if let Some(list) = step.strip_suffix("[*]") {
        for list in [list].into_iter().chain((list == "containers").then_some("initContainers")) {
            for (item, at) in at.child(list).each(value[list].items()) {
                visit(item, rest, &at, found);
            }
        }
    } else if let Some(child) = value.get(step) {
        visit(child, rest, &at.child(step), found);
    }
}
