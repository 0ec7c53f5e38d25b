//! The `Scale` that a scale subresource shows. It is never stored, so it has only columns.

use jiff::Timestamp;
use serde_json::Value;

use crate::field::Field;
use crate::json::Read;
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub static SCALE: Kind = Kind {
    resource: "scales.autoscaling",
    group: "autoscaling",
    version: "v1",
    api_version: "autoscaling/v1",
    kind: "Scale",
    plural: "scales",
    singular: "scale",
    namespaced: true,
    columns: &[
        Column::NAME,
        Column::integer("Desired", "The replicas wanted."),
        Column::integer("Available", "The replicas that exist."),
        Column::AGE,
    ],
    rules: &Scales,
    ..Kind::PLAIN
};

struct Scales;

impl Rules for Scales {
    fn validate(&self, _: &Value, _: Option<&Value>, _: &Field) {}

    fn cells(&self, scale: &Value, now: Timestamp) -> Vec<Value> {
        let [wanted, observed] = ["spec", "status"].map(|part| scale[part]["replicas"].integer().into());
        vec![table::name(scale), wanted, observed, table::age(scale, now)]
    }
}
