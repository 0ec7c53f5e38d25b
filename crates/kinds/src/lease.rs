//! Leases, with which users' own controllers elect a leader. Muster's services need none.

use jiff::Timestamp;
use muster_objects::names;
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: "leases.coordination.k8s.io",
    group: "coordination.k8s.io",
    version: "v1",
    api_version: "coordination.k8s.io/v1",
    kind: "Lease",
    plural: "leases",
    singular: "lease",
    namespaced: true,
    columns: &[Column::NAME, Column::text("Holder", "Who holds it."), Column::AGE],
    rules: &Leases,
    ..Kind::PLAIN
};

struct Leases;

impl Rules for Leases {
    fn fill_defaults(&self, lease: &mut Value, _: Option<&Value>) {
        lease.map_at("spec");
    }

    fn validate(&self, lease: &Value, _: Option<&Value>, root: &Field) {
        let (spec, at) = (&lease["spec"], root.child("spec"));
        at.child("leaseDurationSeconds").within(spec["leaseDurationSeconds"].as_i64(), 1..=i32::MAX.into());
        at.child("leaseTransitions").not_negative(spec["leaseTransitions"].as_i64());
        at.child("strategy").spelled_unless_blank(&spec["strategy"], names::check_qualified_name);
    }

    fn cells(&self, lease: &Value, now: Timestamp) -> Vec<Value> {
        vec![table::name(lease), lease["spec"]["holderIdentity"].text().into(), table::age(lease, now)]
    }
}
