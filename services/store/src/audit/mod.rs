//! The audit log: a line for each write, with who asked, for what, and how it ended. It never holds a body.

mod file;

use std::path::PathBuf;

use jiff::Timestamp;
use muster_objects::ApiError;
use muster_objects::error::shortened;
use muster_proto::v1::write::Operation;
use muster_proto::v1::{Subresource, Target, Write, WriteOptions};
use muster_rpc::Identity;
use serde::Deserialize;
use serde_json::{Value, json};

use self::file::Log;
use crate::access::OWNERS;
use crate::writer::Answer;

/// Longer than any real name. A refused write can name anything.
const MAX_NAME_BYTES: usize = 512;

#[derive(Default)]
pub struct Audit(Option<Log>);

/// The writes of a call under way. If the caller goes away, they are logged with an unknown outcome.
pub struct Pending<'a> {
    log: Option<&'a Log>,
    lines: Vec<Value>,
}

impl Audit {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self(path.map(Log::open))
    }

    pub fn begin(&self, caller: &Identity, writes: &[Write]) -> Pending<'_> {
        let lines = self.0.iter().flat_map(|_| writes).map(|write| describe(caller, write));
        Pending { log: self.0.as_ref(), lines: lines.collect() }
    }

    pub fn token(&self, caller: &Identity, account: &Target, refusal: Option<&ApiError>) {
        let Some(log) = &self.0 else { return };
        let mut line = line(caller, "create", account, "token");
        conclude(&mut line, refusal);
        log.append(&line);
    }
}

impl Pending<'_> {
    pub fn end(mut self, answers: &Result<Vec<Answer>, ApiError>) {
        for (index, line) in self.lines.iter_mut().enumerate() {
            match answers.as_ref().map(|answers| answers.get(index).map(|answer| &answer.result)) {
                Ok(Some(Ok(done))) => {
                    conclude(line, None);
                    let Some(object) = &done.object else { continue };
                    line["resourceVersion"] = object.resource_version.to_string().into();
                    if line["name"] == "" {
                        line["name"] = metadata(&object.json).name.into();
                    }
                }
                Err(error) | Ok(Some(Err(error))) => conclude(line, Some(error)),
                Ok(None) => {}
            }
        }
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.log.iter().for_each(|log| self.lines.iter().for_each(|line| log.append(line)));
    }
}

/// An error's message can quote a value, so only its reason is kept.
fn conclude(line: &mut Value, error: Option<&ApiError>) {
    line["outcome"] = error.map_or("Success", |error| error.reason.as_str()).into();
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    namespace: String,
    name: String,
}

fn metadata(json: &[u8]) -> Metadata {
    #[derive(Deserialize)]
    struct Object {
        metadata: Metadata,
    }
    serde_json::from_slice(json).map(|Object { metadata }| metadata).unwrap_or_default()
}

fn describe(caller: &Identity, write: &Write) -> Value {
    let part = |subresource: Subresource| match subresource.as_str_name().trim_start_matches("SUBRESOURCE_") {
        "UNSPECIFIED" => String::new(),
        name => name.to_lowercase().replace('_', ""),
    };
    let mut target = write.target().cloned().unwrap_or_default();
    let (verb, subresource, options): (_, String, Option<&WriteOptions>) = match &write.operation {
        Some(Operation::Create(create)) => {
            let Metadata { namespace, name } = metadata(&create.json);
            let namespace = if create.namespace.is_empty() { &namespace } else { &create.namespace };
            target = Target::new(&create.resource, namespace, &name);
            ("create", String::new(), create.options.as_ref())
        }
        Some(Operation::Update(update)) => ("update", part(update.subresource()), update.options.as_ref()),
        Some(Operation::Patch(patch)) => ("patch", part(patch.subresource()), patch.options.as_ref()),
        Some(Operation::Delete(delete)) => (caller.verb().unwrap_or("delete"), String::new(), delete.options.as_ref()),
        Some(Operation::Bind(_)) => ("create", "binding".into(), None),
        Some(Operation::SetStatus(_)) => ("patch", "status".into(), None),
        Some(Operation::SetOwner(_)) => ("patch", OWNERS.into(), None),
        _ => (write.verb(), String::new(), None),
    };
    let mut line = line(caller, verb, &target, &subresource);
    if options.is_some_and(|options| options.dry_run) {
        line["dryRun"] = true.into();
    }
    line
}

fn line(caller: &Identity, verb: &str, target: &Target, subresource: &str) -> Value {
    let [resource, namespace, name] =
        [&target.resource, &target.namespace, &target.name].map(|text| shortened(text.clone(), MAX_NAME_BYTES));
    let mut line = json!({
        "time": Timestamp::now().to_string(), "user": caller.user(), "groups": caller.groups(), "verb": verb,
        "resource": resource, "subresource": subresource, "namespace": namespace, "name": name, "outcome": "Unknown",
    });
    if let Some(user) = caller.impersonator() {
        line["impersonatedBy"] = user.into();
    }
    line
}
