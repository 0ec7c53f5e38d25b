//! The registry of kinds: each one's names, scope, defaults, validation and columns. It does no I/O.
//!
//! A kind is one module and one line in [`all`]. Routing, storage and watches are generic over the registry.

mod alias;
mod config_map;
mod controller_revision;
mod cron_job;
pub mod custom;
mod daemon_set;
mod definition;
mod deployment;
mod disruption_budget;
mod endpoint_slice;
mod endpoints;
mod event;
mod field;
mod indexes;
mod job;
mod json;
mod kind;
mod lease;
mod limit_range;
mod metadata;
mod namespace;
mod node;
mod pod;
mod pod_spec;
mod pod_template;
mod priority_class;
mod rbac;
mod replica_set;
mod replication_controller;
mod resource_quota;
mod scale;
mod secret;
mod service;
mod service_account;
mod signing_key;
mod stateful_set;
mod storage;
mod stored_only;
mod table;
mod unheeded;
mod workload;

pub use alias::{Alias, aliases};
pub use cron_job::{Schedule, time_zone};
pub use definition::{Names, settle_definition};
pub use indexes::Indexes;
pub use kind::{Kind, SelectableField};
pub use limit_range::{fill_from_limit_ranges, limit_range_violations};
pub use pod::{is_mirror, take_ephemeral_containers, tolerate_trouble};
pub use scale::SCALE;
pub use service::{needs_health_check_port, needs_node_ports};
pub use signing_key::SIGNING_KEY;
pub use table::Column;
pub use unheeded::{UnheededField, unheeded_fields};

/// Every kind, in the order that discovery lists them.
pub fn all() -> &'static [Kind] {
    static KINDS: &[Kind] = &[
        config_map::KIND,
        endpoints::KIND,
        event::KIND,
        limit_range::KIND,
        namespace::KIND,
        node::KIND,
        storage::claim::KIND,
        storage::volume::KIND,
        pod::KIND,
        pod_template::KIND,
        replication_controller::KIND,
        resource_quota::KIND,
        secret::KIND,
        service_account::KIND,
        service::KIND,
        controller_revision::KIND,
        daemon_set::KIND,
        deployment::KIND,
        replica_set::KIND,
        storage::class::KIND,
        definition::KIND,
        stateful_set::KIND,
        cron_job::KIND,
        job::KIND,
        endpoint_slice::KIND,
        lease::KIND,
        disruption_budget::KIND,
        priority_class::KIND,
        stored_only::autoscaler::KIND,
        stored_only::ingress::CLASS,
        stored_only::ingress::KIND,
        stored_only::network_policy::KIND,
        stored_only::webhooks::MUTATING,
        stored_only::admission_policy::KIND,
        stored_only::admission_policy::BINDING,
        stored_only::webhooks::VALIDATING,
        stored_only::runtime_class::KIND,
        stored_only::api_service::KIND,
        stored_only::csi_driver::KIND,
        rbac::CLUSTER_ROLE_BINDING,
        rbac::CLUSTER_ROLE,
        rbac::ROLE_BINDING,
        rbac::ROLE,
    ];
    KINDS
}

pub fn by_resource(resource: &str) -> Option<&'static Kind> {
    all().iter().chain([&SIGNING_KEY]).find(|kind| kind.resource == resource)
}
