//! StatefulSets.

use jiff::Timestamp;
use muster_objects::{names, well_known};
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, storage, table, workload};

pub const KIND: Kind = Kind {
    resource: well_known::STATEFUL_SETS,
    group: "apps",
    version: "v1",
    api_version: "apps/v1",
    kind: "StatefulSet",
    plural: "statefulsets",
    singular: "statefulset",
    short_names: &["sts"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_scale: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Ready", "The number of ready pods, and the number wanted."),
        Column::AGE,
        workload::CONTAINERS,
        workload::IMAGES,
    ],
    rules: &StatefulSets,
    ..Kind::PLAIN
};

const RETENTION: &str = "persistentVolumeClaimRetentionPolicy";
const OCCASIONS: [&str; 2] = ["whenDeleted", "whenScaled"];
const CLAIMS: &str = "volumeClaimTemplates";
const MUTABLE: [&str; 7] =
    ["replicas", "ordinals", "template", "updateStrategy", "revisionHistoryLimit", RETENTION, "minReadySeconds"];

struct StatefulSets;

impl Rules for StatefulSets {
    /// It becomes part of each pod's host name.
    fn check_name(&self, name: &str) -> Result<(), &'static str> {
        names::check_dns_label(name)
    }

    fn fill_defaults(&self, set: &mut Value, _: Option<&Value>) {
        let spec = set.map_at("spec");
        workload::fill_template(spec);
        spec.fill("replicas", 1);
        spec.fill("serviceName", "");
        spec.fill("revisionHistoryLimit", 10);
        spec.fill("podManagementPolicy", "OrderedReady");
        OCCASIONS.iter().for_each(|occasion| spec.map_at(RETENTION).fill(occasion, "Retain"));
        let strategy = spec.map_at("updateStrategy");
        if strategy["type"].is_blank() {
            strategy.set("type", "RollingUpdate");
            strategy.map_at("rollingUpdate");
        }
        if strategy["type"] == "RollingUpdate"
            && let Some(rolling) = strategy.get_mut("rollingUpdate")
        {
            rolling.fill("partition", 0);
        }
        for claim in spec.items_at(CLAIMS) {
            claim.set("apiVersion", "v1");
            claim.set("kind", "PersistentVolumeClaim");
            claim.map_at("status").fill("phase", "Pending");
            storage::claim::fill_spec(claim.map_at("spec"));
        }
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({"availableReplicas": 0, "replicas": 0}))
    }

    fn validate(&self, set: &Value, old: Option<&Value>, root: &Field) {
        let (spec, at) = (&set["spec"], root.child("spec"));
        workload::check_selector(spec, None, &at);
        workload::check_lasting_template(&with_claim_volumes(spec), &at);
        workload::check_counts(spec, &["replicas", "minReadySeconds"], &[], &at);
        at.child("ordinals.start").not_negative(spec["ordinals"]["start"].as_i64());
        at.child("serviceName").spelled_unless_blank(&spec["serviceName"], names::check_dns_label);
        if !["OrderedReady", "Parallel"].contains(&spec["podManagementPolicy"].text()) {
            at.child("podManagementPolicy")
                .invalid(&spec["podManagementPolicy"], "must be 'OrderedReady' or 'Parallel'");
        }
        for occasion in OCCASIONS {
            at.child(RETENTION).child(occasion).one_of(spec[RETENTION][occasion].text(), &["Retain", "Delete"]);
        }
        check_strategy(&spec["updateStrategy"], &at.child("updateStrategy"));
        at.child(CLAIMS).each(spec[CLAIMS].items()).for_each(|(claim, at)| check_claim(claim, &at));
        if let Some(old) = old.map(|old| &old["spec"])
            && spec
                .entries()
                .chain(old.entries())
                .any(|(name, _)| !MUTABLE.contains(&&**name) && old[name] != spec[name])
        {
            let allowed = MUTABLE.join("', '");
            at.forbidden(format_args!("updates to statefulset spec for fields other than '{allowed}' are forbidden"));
        }
    }

    fn check_status(&self, status: &Value, at: &Field) {
        let parts = ["readyReplicas", "currentReplicas", "updatedReplicas", "availableReplicas"];
        workload::check_counts(status, &parts, &parts.map(|part| (part, "replicas")), at);
        let others = ["replicas", "observedGeneration", "collisionCount"];
        workload::check_counts(status, &others, &[("availableReplicas", "readyReplicas")], at);
    }

    fn warnings(&self, set: &Value, old: Option<&Value>) -> Vec<String> {
        workload::template_warnings(set, old)
    }

    fn scale_selector(&self, set: &Value) -> String {
        workload::selector_text(&set["spec"])
    }

    fn cells(&self, set: &Value, now: Timestamp) -> Vec<Value> {
        let ready = format!("{}/{}", set["status"]["readyReplicas"].integer(), set["spec"]["replicas"].integer());
        let [containers, images, _] = workload::wide_cells(&set["spec"]);
        vec![table::name(set), ready.into(), table::age(set, now), containers, images]
    }
}

/// The template as its pods get it: each claim template takes the place of the volume of its name.
fn with_claim_volumes(spec: &Value) -> Value {
    let mut template = spec["template"].clone();
    let claims = || spec[CLAIMS].items().iter().map(|claim| &claim["metadata"]["name"]).filter(|name| !name.is_blank());
    let own = template["spec"]["volumes"].items().iter().filter(|volume| claims().all(|name| volume["name"] != *name));
    let claimed = claims().map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    let volumes = Vec::from_iter(own.cloned().chain(claimed));
    template.map_at("spec").set("volumes", volumes);
    json!({"template": template})
}

fn check_strategy(strategy: &Value, at: &Field) {
    let rolling = &strategy["rollingUpdate"];
    match strategy["type"].text() {
        "OnDelete" if rolling.is_null() => {}
        "OnDelete" => at.child("rollingUpdate").invalid(rolling, "only allowed for updateStrategy 'RollingUpdate'"),
        "RollingUpdate" => {
            at.child("rollingUpdate.partition").not_negative(rolling["partition"].as_i64());
            let at = at.child("rollingUpdate.maxUnavailable");
            if let Some(bound) = rolling.get("maxUnavailable")
                && workload::check_partial_bound(bound, &at).is_some_and(|bound| bound.is_zero())
            {
                at.invalid(bound, "cannot be 0");
            }
        }
        _ => at.invalid(strategy, "must be 'RollingUpdate' or 'OnDelete'"),
    }
}

/// The templates can never change, so what no claim can do without is asked for now.
fn check_claim(claim: &Value, at: &Field) {
    at.child("metadata.name").present(claim["metadata"]["name"].text());
    storage::claim::check_spec(&claim["spec"], &at.child("spec"));
}
