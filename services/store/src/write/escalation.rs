//! Nobody grants a right that they do not hold, unless they may `escalate` the role or `bind` it.

use muster_objects::well_known::{CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, ROLE_BINDINGS, ROLES};
use muster_objects::{ApiError, Key};
use serde::Deserialize;
use serde_json::Value;

use super::{Context, Draft, kind_of};
use crate::access::Access;
use crate::access::builtin::everything;
use crate::access::grants::{Binding, Role, read};
use crate::access::rule::PolicyRule;

/// Comparisons of words for one write. A small role can list billions of combinations, and other writes wait.
const MAX_COMPARISONS: usize = 20_000_000;
const MAX_RIGHTS_SHOWN: usize = 5;

impl Context<'_> {
    pub(super) fn check_escalation(&self, draft: &Draft) -> Result<(), ApiError> {
        let (resource, key, object) = (draft.address.kind.resource, &draft.address.key, &draft.object);
        let is_role = match resource {
            ROLES | CLUSTER_ROLES => true,
            ROLE_BINDINGS | CLUSTER_ROLE_BINDINGS => false,
            _ => return Ok(()),
        };
        let old = draft.before.as_ref().map(|before| before.parse()).transpose()?;
        if old.as_ref().is_some_and(|old| grant_of(old) == grant_of(object)) {
            return Ok(());
        }
        let may = |verb, resource, name| {
            Access { verb, resource, namespace: &key.namespace, name, ..Access::default() }
                .is_open_to(self.caller, self.state)
        };
        let wanted = if is_role {
            if may("escalate", resource, &key.name) {
                return Ok(());
            }
            // A selector can gather any rule at all.
            if old.iter().chain([object]).any(|role| role["aggregationRule"].is_object()) {
                everything().into()
            } else {
                Role::deserialize(object).map_err(ApiError::bad_request)?.rules
            }
        } else {
            let role = Binding::deserialize(object).map_err(ApiError::bad_request)?.role(&key.namespace);
            let roles = if role.namespace.is_empty() { CLUSTER_ROLES } else { ROLES };
            let access = Access {
                verb: "bind",
                resource: roles,
                namespace: &key.namespace,
                name: &role.name,
                ..Access::default()
            };
            if access.is_open_to(self.caller, self.state) {
                return Ok(());
            }
            read::<Role>(self.get(kind_of(roles)?, &role).ok_or_else(|| ApiError::not_found(roles, &role.name))?).rules
        };
        self.check_held(&wanted, key).map_err(|why| ApiError::forbidden(resource, &key.name, why))
    }

    fn check_held(&self, wanted: &[PolicyRule], key: &Key) -> Result<(), String> {
        let held = Vec::from_iter(self.state.ledger().grants.rules(self.caller, &key.namespace));
        let affordable = MAX_COMPARISONS / held.iter().map(|rule| rule.size()).sum::<usize>().max(1);
        let mut rights = wanted.iter().flat_map(PolicyRule::rights);
        let lacking = rights.by_ref().take(affordable).filter(|right| !held.iter().any(|rule| rule.grants(*right)));
        let lacking = Vec::from_iter(lacking.take(MAX_RIGHTS_SHOWN).map(|right| right.to_string()));
        if !lacking.is_empty() {
            let (user, lacking) = (self.caller.user(), lacking.join(", "));
            return Err(format!("user {user:?} is attempting to grant RBAC permissions not currently held: {lacking}"));
        }
        match rights.next() {
            Some(_) => Err(format!("the role grants over {affordable} rights, too many to compare: split it up")),
            None => Ok(()),
        }
    }
}

/// All that decides who gets what. A role's labels choose the roles that gather it.
fn grant_of(object: &Value) -> [&Value; 5] {
    let labels = &object["metadata"]["labels"];
    [&object["rules"], &object["aggregationRule"], &object["roleRef"], &object["subjects"], labels]
}
