//! ControllerRevisions: the past templates of DaemonSets and StatefulSets.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::CONTROLLER_REVISIONS,
    group: "apps",
    version: "v1",
    api_version: "apps/v1",
    kind: "ControllerRevision",
    plural: "controllerrevisions",
    singular: "controllerrevision",
    namespaced: true,
    columns: &[
        Column::NAME,
        Column::text("Controller", "The workload whose template it holds."),
        Column::integer("Revision", "Its place in that workload's history."),
        Column::AGE,
    ],
    rules: &ControllerRevisions,
    ..Kind::PLAIN
};

struct ControllerRevisions;

impl Rules for ControllerRevisions {
    fn fill_defaults(&self, revision: &mut Value, _: Option<&Value>) {
        revision.fill("revision", 0);
    }

    fn validate(&self, revision: &Value, old: Option<&Value>, root: &Field) {
        match &revision["data"] {
            Value::Null => root.child("data").required(""),
            Value::Object(_) => workload::check_unchanged(revision, old, "data", root),
            other => root.child("data").invalid(other, "must be a JSON object"),
        }
        root.child("revision").not_negative(revision["revision"].as_i64());
    }

    fn cells(&self, revision: &Value, now: Timestamp) -> Vec<Value> {
        let owner = revision["metadata"]["ownerReferences"].items().iter().find(|owner| owner["controller"] == true);
        let controller = owner.map_or(table::NONE.into(), |owner| {
            let group = owner["apiVersion"].text().split_once('/').map(|(group, _)| format!(".{group}"));
            format!("{}{}/{}", owner["kind"].text().to_lowercase(), group.unwrap_or_default(), owner["name"].text())
        });
        vec![table::name(revision), controller.into(), revision["revision"].integer().into(), table::age(revision, now)]
    }
}
