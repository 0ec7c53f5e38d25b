//! PersistentVolumes, their claims and their classes.

pub mod claim;
pub mod class;
pub mod volume;

use muster_objects::Quantity;
use serde_json::Value;

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::{Column, table};

const ACCESS_MODES: [&str; 4] = ["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"];
const SHORT_MODES: [&str; 4] = ["RWO", "ROX", "RWX", "RWOP"];

const STATUS: Column = Column::text("Status", "The phase of the binding.");
const CAPACITY: Column = Column::text("Capacity", "The size of the volume.");
const MODES: Column = Column::text("Access Modes", "The ways in which the volume can be mounted.");
const CLASS: Column = Column::text("StorageClass", "The class of storage.");
const ATTRIBUTES: Column = Column::text("VolumeAttributesClass", "The class of the volume's attributes.");
const VOLUME_MODE: Column = Column::text("VolumeMode", "Whether it is a file system or a block device.").wide();

/// Gives a new object the finalizer that keeps it while it is in use.
fn protect(object: &mut Value, old: Option<&Value>, finalizer: &str) {
    if old.is_none() && !object["metadata"]["finalizers"].items().iter().any(|held| held == finalizer) {
        object.map_at("metadata").push_at("finalizers", finalizer.into());
    }
}

/// The fields that the specs of a volume and a claim have in common.
fn check_shared(spec: &Value, at: &Field) {
    let (modes, place) = (spec["accessModes"].items(), at.child("accessModes"));
    if modes.is_empty() {
        place.required("give at least one access mode");
    }
    modes.iter().for_each(|mode| place.one_of(mode.text(), &ACCESS_MODES));
    if modes.iter().any(|mode| mode == "ReadWriteOncePod") && modes.iter().any(|mode| mode != "ReadWriteOncePod") {
        place.forbidden("ReadWriteOncePod cannot be combined with other access modes");
    }
    for class in ["storageClassName", "volumeAttributesClassName"] {
        at.child(class).spelled_unless_blank(&spec[class], muster_objects::names::check_dns_subdomain);
    }
    if let Some(mode) = spec["volumeMode"].as_str() {
        at.child("volumeMode").one_of(mode, &["Block", "Filesystem"]);
    }
}

fn size(amount: &Value) -> Option<Quantity> {
    amount.as_str()?.parse().ok()
}

fn check_size(amount: &Value, at: &Field) {
    if size(amount).is_none_or(|size| size.wide_millis() <= 0) {
        at.invalid(amount, "must be greater than zero");
    }
}

fn phase_cell(object: &Value) -> Value {
    let is_deleted = !object["metadata"]["deletionTimestamp"].is_null();
    if is_deleted { "Terminating" } else { object["status"]["phase"].text() }.into()
}

fn modes_cell(modes: &Value) -> Value {
    let held = ACCESS_MODES.iter().zip(SHORT_MODES).filter(|(mode, _)| modes.items().iter().any(|it| it == **mode));
    Vec::from_iter(held.map(|(_, short)| short)).join(",").into()
}

fn or_unset(text: &Value) -> Value {
    table::text_or(text.text(), "<unset>")
}
