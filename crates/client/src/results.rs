//! What a command did to each object: a line at once, or one JSON document at the end.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::discovery::Resource;
use crate::output::{self, Output, report};

pub struct Results<'a> {
    out: &'a mut dyn Write,
    is_dry_run: bool,
    /// `None` for text.
    items: Option<Vec<Value>>,
}

impl<'a> Results<'a> {
    /// The document is printed after a failure too, since it says what was done before that.
    pub async fn of(
        out: &'a mut dyn Write,
        output: Output,
        is_dry_run: bool,
        work: impl AsyncFnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut results = Self { out, is_dry_run, items: output.is_json().then(Vec::new) };
        let outcome = work(&mut results).await;
        if let Some(items) = results.items {
            output::print(results.out, &output::json(&json!({"dryRun": is_dry_run, "items": items})))?;
        }
        outcome
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// `result` is a word such as `created`.
    pub fn add(&mut self, resource: &Resource, namespace: &str, name: &str, result: &str) -> io::Result<()> {
        let Some(items) = &mut self.items else {
            let suffix = if self.is_dry_run { " (dry run)" } else { "" };
            return report(self.out, format_args!("{} {result}{suffix}", resource.label(name)));
        };
        let (Resource { api_version, kind, .. }, namespace) = (resource, resource.namespaced.then_some(namespace));
        items.push(
            json!({"apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "result": result}),
        );
        Ok(())
    }
}
