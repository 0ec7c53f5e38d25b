//! `muster scale`.

use std::io::Write;

use anyhow::ensure;
use http::Method;
use serde_json::json;

use super::selection::{self, Selection};
use super::{Cluster, DryRun};
use crate::discovery::with_query;
use crate::output::{Faults, Output};
use crate::results::Results;

const EXAMPLES: &str = "\
Examples:
  muster scale rc web --replicas 5
  muster scale rc/web rc/cache --replicas 0";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Scale {
    /// TYPE NAME..., or TYPE/NAME...
    #[arg(value_name = "OBJECTS", required = true)]
    words: Vec<String>,
    /// The number of pods wanted
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(0..))]
    replicas: i32,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

impl Scale {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        Results::of(out, self.output, self.dry_run.is_on(), async |results| self.scale(results).await).await
    }

    async fn scale(&self, results: &mut Results<'_>) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        let selections = selection::resolve(&api, &self.words).await?;
        for Selection { resource, names } in &selections {
            ensure!(resource.can_scale, "{} cannot be scaled", resource.plural);
            ensure!(!names.is_empty(), "name the {} to scale", resource.plural);
        }
        let (patch, mut faults) = (json!({"spec": {"replicas": self.replicas}}), Vec::new());
        for Selection { resource, names } in &selections {
            for name in names {
                let path = resource.object(self.cluster.namespace(&api), name) + "/scale";
                let path = with_query(&path, &[("dryRun", self.dry_run.parameter())]);
                match api.request(Method::PATCH, &path, Some(&patch)).await {
                    Ok(_) => results.add(resource, self.cluster.namespace(&api), name, "scaled")?,
                    Err(error) => faults.push(error.message),
                }
            }
        }
        Faults::check(faults)
    }
}
