//! Who may do what. Administrators may do anything, each service, kubelet and proxy what its job needs, and everyone what
//! their roles allow. What they may put in an object is limited further by `write::restrict` and `write::escalation`.

mod aggregate;
pub mod builtin;
pub mod grants;
mod node;
pub mod review;
#[cfg(test)]
mod role_tests;
pub mod rule;
pub mod upkeep;

use std::sync::Arc;

use muster_kinds::SIGNING_KEY;
use muster_objects::well_known::{
    COMPONENT_STATUSES, CONTROLLER_REVISIONS, CRON_JOBS, CUSTOM_RESOURCE_DEFINITIONS, DAEMON_SETS, DEPLOYMENTS,
    ENDPOINT_SLICES, ENDPOINTS, EVENTS, JOBS, LIMIT_RANGES, NAMESPACES, NODES, PERSISTENT_VOLUME_CLAIMS,
    PERSISTENT_VOLUMES, POD_DISRUPTION_BUDGETS, PODS, REPLICA_SETS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS, SECRETS,
    SERVICE_ACCOUNTS, SERVICES, STATEFUL_SETS, STORAGE_CLASSES,
};
use muster_objects::{ApiError, Key};
use muster_rpc::{Identity, Service};

use crate::record::Record;
use crate::state::State;

/// Something that a caller wants to do. Parts that do not apply are empty.
#[derive(Clone, Copy, Default)]
pub struct Access<'a> {
    pub verb: &'a str,
    pub resource: &'a str,
    pub subresource: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    /// The node that the pod is bound to, or that the selector pins.
    pub node: &'a str,
}

/// The subresource under which adopting and releasing are judged, so that they need no right to patch anything else.
pub const OWNERS: &str = "owners";
/// The same for a kubelet's creation of a mirror pod.
pub const MIRROR: &str = "mirror";

pub const TOKEN_REVIEWS: &str = "tokenreviews.authentication.k8s.io";

/// Verbs, resource, subresource.
type Rule = (&'static [&'static str], &'static str, &'static str);

const ANY: &str = "*";
const READ: &[&str] = &["get", "list", "watch"];
const PATCH: &[&str] = &["patch"];
const RECORD_EVENTS: Rule = (&["create", "patch"], EVENTS, "");

fn rules_of(service: Service) -> &'static [Rule] {
    match service {
        Service::Store => &[],
        // To find the kubelets that have logs and stats, to route, and to learn who is calling. All else it does as its caller.
        Service::Gateway => &[
            (&["get", "list"], PODS, ""),
            (&["get", "list"], NODES, ""),
            (READ, CUSTOM_RESOURCE_DEFINITIONS, ""),
            (&["create"], TOKEN_REVIEWS, ""),
            // To find the scheduler that leads.
            (&["list"], COMPONENT_STATUSES, ""),
        ],
        Service::NodeController => &[
            // It reserves a joining machine's name by creating its Node, and gives it back if the join fails.
            (&["get", "list", "watch", "create", "patch", "delete"], NODES, ""),
            (PATCH, NODES, "status"),
            (&["get", "list", "watch", "delete"], PODS, ""),
            (PATCH, PODS, "status"),
            RECORD_EVENTS,
        ],
        Service::ReplicationController => &[
            (READ, REPLICATION_CONTROLLERS, ""),
            (PATCH, REPLICATION_CONTROLLERS, "status"),
            (READ, REPLICA_SETS, ""),
            (PATCH, REPLICA_SETS, "status"),
            // `write::cover` lets its patches do nothing but end a cover.
            (&["get", "list", "watch", "create", "patch", "delete"], PODS, ""),
            (PATCH, PODS, OWNERS),
            // To spread replicas out again.
            (READ, NODES, ""),
            (&["create"], PODS, "eviction"),
            // To learn when a refused pod is worth another try.
            (READ, RESOURCE_QUOTAS, ""),
            (READ, LIMIT_RANGES, ""),
            RECORD_EVENTS,
        ],
        Service::Controllers => &[
            (&["get", "list", "watch", "patch", "delete"], ANY, ""),
            (PATCH, ANY, OWNERS),
            (&["create"], PODS, ""),
            (&["create"], CONTROLLER_REVISIONS, ""),
            (&["create"], JOBS, ""),
            (PATCH, DAEMON_SETS, "status"),
            (PATCH, STATEFUL_SETS, "status"),
            (PATCH, JOBS, "status"),
            (PATCH, CRON_JOBS, "status"),
            // The key for digests of configuration.
            (&["create"], SECRETS, ""),
            (&["create"], PERSISTENT_VOLUMES, ""),
            (&["create"], PERSISTENT_VOLUME_CLAIMS, ""),
            (PATCH, PERSISTENT_VOLUMES, "status"),
            (PATCH, PERSISTENT_VOLUME_CLAIMS, "status"),
            (&["create", "update"], ENDPOINTS, ""),
            (&["create", "update"], ENDPOINT_SLICES, ""),
            (&["create"], REPLICA_SETS, ""),
            (PATCH, DEPLOYMENTS, "status"),
            (PATCH, SERVICES, "status"),
            (PATCH, POD_DISRUPTION_BUDGETS, "status"),
            (PATCH, RESOURCE_QUOTAS, "status"),
            RECORD_EVENTS,
        ],
        Service::Scheduler => &[
            (READ, NODES, ""),
            (READ, PODS, ""),
            (&["create"], PODS, "binding"),
            // To preempt.
            (&["delete"], PODS, ""),
            (READ, POD_DISRUPTION_BUDGETS, ""),
            (READ, NAMESPACES, ""),
            (READ, STORAGE_CLASSES, ""),
            (READ, PERSISTENT_VOLUMES, ""),
            (&["get", "list", "watch", "patch"], PERSISTENT_VOLUME_CLAIMS, ""),
            (PATCH, PODS, "status"),
            RECORD_EVENTS,
        ],
    }
}

const PROXY: &[Rule] = &[(READ, NODES, ""), (READ, SERVICES, ""), (READ, ENDPOINT_SLICES, ""), RECORD_EVENTS];
const OWN_NODE: &[Rule] = &[(&["get", "list", "watch", "create", "patch"], NODES, "")];
const OWN_PODS: &[Rule] = &[
    (&["get", "list", "watch", "delete"], PODS, ""),
    (PATCH, PODS, "status"),
    (&["create"], PODS, MIRROR),
    (&["create"], SERVICE_ACCOUNTS, "token"),
];

/// The durable object, if this release has its kind.
pub fn find<'a>(state: &'a State, resource: &str, key: &Key) -> Option<&'a Arc<Record>> {
    state.get(muster_kinds::by_resource(resource)?, key)
}

impl Access<'_> {
    /// Judges a call as part of the request that it serves.
    pub fn check(&self, caller: &Identity, state: &State) -> Result<(), ApiError> {
        let asked = match (self.verb, caller.verb()) {
            ("watch", Some("list")) => Access { verb: "list", ..*self },
            ("list" | "delete", Some(verb @ "deletecollection")) => Access { verb, name: "", ..*self },
            // A new object's name is in the body, where `resourceNames` do not reach, unless it is applied.
            ("create", verb) if self.subresource.is_empty() && verb != Some("patch") => Access { name: "", ..*self },
            _ => *self,
        };
        // A kubelet may create just the Node of its own name.
        let is_own_node = || self.verb == "create" && caller.node_name().is_some_and(|it| self.is_for_node(it, state));
        if asked.is_open_to(caller, state) || is_own_node() { Ok(()) } else { Err(asked.refusal(caller)) }
    }

    pub fn is_open_to(&self, user: &Identity, state: &State) -> bool {
        if user.is_administrator() || self.resource == SIGNING_KEY.resource {
            return user.is_administrator();
        }
        // A namespace counts as being inside itself.
        let is_namespace = self.resource == NAMESPACES && !["list", "watch", "create"].contains(&self.verb);
        let scope = if is_namespace && !self.name.is_empty() { self.name } else { self.namespace };
        user.service().is_some_and(|service| self.is_among(rules_of(service)))
            || user.node_name().is_some_and(|node| self.is_for_node(node, state))
            || (user.proxy_node().is_some() && self.is_among(PROXY))
            || state.ledger().grants.rules(user, scope).any(|rule| rule.allows(self))
    }

    /// As [`Self::check`] for `subject`, on the question of a server that `subject` has called.
    pub fn review(&self, caller: &Identity, subject: Option<Identity>, state: &State) -> Result<(), ApiError> {
        if subject.is_some() && !caller.is_administrator() && caller.server_name().is_none() {
            let why = format!("User {:?} cannot ask about others", caller.user());
            return Err(ApiError::forbidden("users", "", why));
        }
        self.check(subject.as_ref().unwrap_or(caller), state)
    }

    fn is_for_node(&self, node: &str, state: &State) -> bool {
        self.is_among(&[RECORD_EVENTS, (READ, SERVICES, "")])
            || (self.name == node && self.is_among(OWN_NODE))
            || (self.node == node && self.is_among(OWN_PODS))
            || node::is_needed_on(node, self, state)
    }

    fn is_among(&self, rules: &[Rule]) -> bool {
        rules.iter().any(|(verbs, resource, subresource)| {
            verbs.contains(&self.verb) && [ANY, self.resource].contains(resource) && *subresource == self.subresource
        })
    }

    fn refusal(&self, caller: &Identity) -> ApiError {
        let (plural, group) = self.resource.split_once('.').unwrap_or((self.resource, ""));
        let what =
            if self.subresource.is_empty() { plural.to_owned() } else { format!("{plural}/{}", self.subresource) };
        let scope = match self.namespace {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        let (user, verb) = (caller.user(), self.verb.escape_debug());
        let why = format!("User {user:?} cannot {verb} resource {what:?} in API group {group:?} {scope}");
        ApiError::forbidden(self.resource, self.name, why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn may(caller: &Identity, verb: &str, resource: &str, subresource: &str, name: &str, node: &str) -> bool {
        Access { verb, resource, subresource, namespace: "", name, node }.check(caller, &State::new(0)).is_ok()
    }

    #[test]
    fn a_kubelet_reaches_only_its_own_node_and_pods() {
        let kubelet = Identity::node("a");
        assert!(may(&kubelet, "patch", NODES, "", "a", "") && may(&kubelet, "patch", PODS, "status", "web", "a"));
        assert!(!may(&kubelet, "patch", NODES, "", "b", "") && !may(&kubelet, "patch", NODES, "status", "a", ""));
        assert!(!may(&kubelet, "watch", PODS, "", "", "") && !may(&kubelet, "delete", PODS, "", "a", "b"));
        assert!(!may(&kubelet, "create", PODS, "", "web", "a"));
    }

    #[test]
    fn a_service_has_only_the_rights_of_its_job() {
        let scheduler = Service::Scheduler.identity();
        assert!(may(&scheduler, "create", PODS, "binding", "web", ""));
        assert!(
            !may(&scheduler, "create", PODS, "", "web", "")
                && !may(&scheduler, "get", REPLICATION_CONTROLLERS, "", "web", "")
        );
        assert!(!may(&Service::Gateway.identity(), "watch", PODS, "", "", ""));
    }

    #[test]
    fn a_proxy_reads_the_network_and_a_kubelet_does_not() {
        let (proxy, kubelet) = (Identity::proxy("a"), Identity::node("a"));
        for resource in [NODES, ENDPOINT_SLICES] {
            assert!(may(&proxy, "watch", resource, "", "", "") && !may(&kubelet, "watch", resource, "", "", ""));
            assert!(!may(&proxy, "patch", resource, "", "a", ""));
        }
        assert!(!may(&proxy, "get", PODS, "", "web", "a"));
    }

    #[test]
    fn only_servers_ask_about_others() {
        let (access, stranger) =
            (Access { verb: "get", resource: PODS, ..Access::default() }, Identity::new("someone", &[]));
        assert!(access.review(&Identity::node("a"), Some(Service::Gateway.identity()), &State::new(0)).is_ok());
        assert!(access.review(&Identity::administrator(), Some(stranger.clone()), &State::new(0)).is_err());
        assert!(access.review(&stranger, Some(Service::Gateway.identity()), &State::new(0)).is_err());
    }

    #[test]
    fn a_stranger_is_told_what_was_refused() {
        let access =
            Access { verb: "get", resource: PODS, subresource: "log", namespace: "default", name: "web", node: "" };
        assert_eq!(
            access.check(&Identity::new("someone", &[]), &State::new(0)).unwrap_err().message,
            r#"pods "web" is forbidden: User "someone" cannot get resource "pods/log" in API group "" in the namespace "default""#
        );
    }
}
