//! `muster apply`.

use std::io::Write;
use std::path::PathBuf;

use super::{Cluster, DryRun};
use crate::output::Output;
use crate::results::Results;
use crate::{apply, read_manifests};

const EXAMPLES: &str = "\
Every object is checked before the first is written. A field that has left a file is removed from its object.

Examples:
  muster apply -f web.yaml
  muster apply -f manifests/ -n shop --dry-run
  cat web.json | muster apply -f -";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Apply {
    /// A YAML or JSON file, a folder of them, or - for standard input
    #[arg(short, long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    dry_run: DryRun,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

impl Apply {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let manifests = read_manifests(&self.files)?;
        let api = self.cluster.connect()?;
        let namespace = self.cluster.namespace.as_deref();
        let work = async |results: &mut Results| apply::apply(&api, &manifests, namespace, results).await;
        Results::of(out, self.output, self.dry_run.is_on(), work).await
    }
}
