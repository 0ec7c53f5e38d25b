//! CSIDrivers.

use jiff::Timestamp;
use serde_json::Value;

use super::{one_of_if_set, warning};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

const fn switch(name: &'static str, description: &'static str) -> Column {
    Column { r#type: "boolean", ..Column::text(name, description) }
}

pub const KIND: Kind = Kind {
    resource: "csidrivers.storage.k8s.io",
    group: "storage.k8s.io",
    version: "v1",
    api_version: "storage.k8s.io/v1",
    kind: "CSIDriver",
    plural: "csidrivers",
    singular: "csidriver",
    namespaced: false,
    columns: &[
        Column::NAME,
        switch("AttachRequired", "Whether its volumes are attached before they are mounted."),
        switch("PodInfoOnMount", "Whether it is told which pod mounts a volume."),
        switch("StorageCapacity", "Whether it reports its capacity."),
        Column::text("TokenRequests", "The audiences of the tokens that it wants."),
        switch("RequiresRepublish", "Whether its volumes are mounted again from time to time."),
        Column::text("Modes", "Whether its volumes are persistent or ephemeral."),
        Column::AGE,
    ],
    rules: &Drivers,
    ..Kind::PLAIN
};

struct Drivers;

impl Rules for Drivers {
    fn fill_defaults(&self, driver: &mut Value, _: Option<&Value>) {
        let spec = driver.map_at("spec");
        spec.fill("attachRequired", true);
        for name in ["podInfoOnMount", "requiresRepublish", "seLinuxMount", "storageCapacity"] {
            spec.fill(name, false);
        }
        spec.fill("fsGroupPolicy", "ReadWriteOnceWithFSType");
        spec.fill("volumeLifecycleModes", ["Persistent"]);
    }

    fn validate(&self, driver: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&driver["spec"], root.child("spec"));
        one_of_if_set(&spec["fsGroupPolicy"], &["File", "None", "ReadWriteOnceWithFSType"], &at.child("fsGroupPolicy"));
        for mode in spec["volumeLifecycleModes"].items() {
            at.child("volumeLifecycleModes").one_of(mode.text(), &["Ephemeral", "Persistent"]);
        }
        for name in ["attachRequired", "volumeLifecycleModes"] {
            if old.is_some_and(|old| old["spec"][name] != spec[name]) {
                at.child(name).invalid(&spec[name], "field is immutable");
            }
        }
    }

    fn warnings(&self, driver: &Value, old: Option<&Value>) -> Vec<String> {
        warning(&KIND, "CSI drivers are never called", driver, old)
    }

    fn cells(&self, driver: &Value, now: Timestamp) -> Vec<Value> {
        let spec = &driver["spec"];
        let audiences = Vec::from_iter(spec["tokenRequests"].items().iter().map(|it| it["audience"].text()));
        vec![
            table::name(driver),
            spec["attachRequired"].clone(),
            spec["podInfoOnMount"].clone(),
            spec["storageCapacity"].clone(),
            table::text_or(&audiences.join(","), "<unset>"),
            spec["requiresRepublish"].clone(),
            Vec::from_iter(spec["volumeLifecycleModes"].items().iter().map(Read::text)).join(",").into(),
            table::age(driver, now),
        ]
    }
}
