//! CronJobs.

mod schedule;

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

pub use self::schedule::{Schedule, time_zone};
use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, job, table, unheeded, workload};

pub const KIND: Kind = Kind {
    resource: well_known::CRON_JOBS,
    group: "batch",
    version: "v1",
    api_version: "batch/v1",
    kind: "CronJob",
    plural: "cronjobs",
    singular: "cronjob",
    short_names: &["cj"],
    categories: &["all"],
    namespaced: true,
    has_status: true,
    has_generation: true,
    columns: &[
        Column::NAME,
        Column::text("Schedule", "When it runs."),
        Column::text("Timezone", "The time zone of the schedule."),
        Column { r#type: "boolean", ..Column::text("Suspend", "Whether new runs are held back.") },
        Column::integer("Active", "The number of its Jobs that have not finished."),
        Column::text("Last Schedule", "The time since its last run was due."),
        Column::AGE,
        workload::CONTAINERS,
        workload::IMAGES,
        workload::SELECTOR,
    ],
    rules: &CronJobs,
    ..Kind::PLAIN
};

/// A Job's name adds 11 characters, and must fit in a label.
const MAX_NAME: usize = 52;

struct CronJobs;

impl Rules for CronJobs {
    fn fill_defaults(&self, cron_job: &mut Value, _: Option<&Value>) {
        let spec = cron_job.map_at("spec");
        spec.fill("concurrencyPolicy", "Allow");
        spec.fill("suspend", false);
        spec.fill("successfulJobsHistoryLimit", 3);
        spec.fill("failedJobsHistoryLimit", 1);
        let template = spec.map_at("jobTemplate");
        template.map_at("metadata");
        job::spec::fill_nested(template.map_at("spec"));
    }

    fn initial_status(&self, _: &Value) -> Option<Value> {
        Some(json!({}))
    }

    fn validate(&self, cron_job: &Value, _: Option<&Value>, root: &Field) {
        let (name, spec, at) = (cron_job["metadata"]["name"].text(), &cron_job["spec"], root.child("spec"));
        if name.len() > MAX_NAME {
            root.child("metadata.name").invalid(name, format_args!("must be no more than {MAX_NAME} characters"));
        }
        if at.child("schedule").present(spec["schedule"].text())
            && let Err(why) = spec["schedule"].text().parse::<Schedule>()
        {
            at.child("schedule").invalid(&spec["schedule"], why);
        }
        if let Some(zone) = spec["timeZone"].as_str().filter(|zone| time_zone(zone).is_none()) {
            at.child("timeZone").invalid(zone, "unknown time zone: use a name such as Europe/Berlin");
        }
        at.child("concurrencyPolicy").one_of(spec["concurrencyPolicy"].text(), &["Allow", "Forbid", "Replace"]);
        let amounts = ["startingDeadlineSeconds", "successfulJobsHistoryLimit", "failedJobsHistoryLimit"];
        workload::check_counts(spec, &amounts, &[], &at);
        let (job, at) = (&spec["jobTemplate"]["spec"], at.child("jobTemplate.spec"));
        job::spec::check(job, &at);
        if let Some(selector) = job.get("selector") {
            at.child("selector").invalid(selector, "`selector` will be auto-generated");
        }
        if job["manualSelector"] == true {
            at.child("manualSelector").unsupported("true", &["nil", "false"]);
        }
    }

    fn warnings(&self, cron_job: &Value, old: Option<&Value>) -> Vec<String> {
        fn template(cron_job: &Value) -> &Value {
            &cron_job["spec"]["jobTemplate"]["spec"]["template"]
        }
        unheeded::warnings(unheeded::POD, "spec.jobTemplate.spec.template", template(cron_job), old.map(template))
    }

    fn cells(&self, cron_job: &Value, now: Timestamp) -> Vec<Value> {
        let (spec, status) = (&cron_job["spec"], &cron_job["status"]);
        let last = status["lastScheduleTime"].time().map_or(table::NONE.into(), |time| table::since(Some(time), now));
        let mut cells = vec![
            table::name(cron_job),
            spec["schedule"].text().into(),
            table::text_or(spec["timeZone"].text(), table::NONE),
            if spec["suspend"] == true { "True" } else { "False" }.into(),
            status["active"].items().len().into(),
            last.into(),
            table::age(cron_job, now),
        ];
        cells.extend(workload::wide_cells(&spec["jobTemplate"]["spec"]));
        cells
    }
}
