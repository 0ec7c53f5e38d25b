//! The subcommands, and the flags that they share.

mod apply;
mod bench;
mod delete;
mod get;
mod logs;
mod scale;
mod selection;
mod status;
mod ui;
mod why;

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use muster_objects::names;

use crate::Api;
use crate::output::{Faults, Unhealthy};

/// Where `muster up` keeps its data unless it is told otherwise.
const DEFAULT_DATA_DIR: &str = ".muster";

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Create or update the objects in files
    Apply(apply::Apply),
    /// Show objects
    Get(get::Get),
    /// Set the number of replicas
    Scale(scale::Scale),
    /// Print a container's output
    Logs(logs::Logs),
    /// Delete objects
    Delete(delete::Delete),
    /// Show the state of the services, the store, the nodes and the workloads
    Status(status::Status),
    /// Explain why a pod waits or restarts, a node is not Ready, a workload is short, or a deletion hangs
    Why(why::Why),
    /// Open the status page in a browser
    Ui(ui::Ui),
    /// Measure how fast a cluster, Muster's or any other, reacts and scales
    Bench(bench::Bench),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let out = &mut io::stdout();
    let outcome = match command {
        Command::Apply(command) => command.run(out).await,
        Command::Get(command) => command.run(out).await,
        Command::Scale(command) => command.run(out).await,
        Command::Logs(command) => command.run(out).await,
        Command::Delete(command) => command.run(out).await,
        Command::Status(command) => command.run(out).await,
        Command::Why(command) => command.run(out).await,
        Command::Ui(command) => command.run(out).await,
        Command::Bench(command) => command.run(out).await,
    };
    outcome.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        // The reader, such as `head`, has seen enough.
        Some(ErrorKind::BrokenPipe) => Ok(()),
        _ if error.is::<Unhealthy>() => Err(error),
        _ => Err(Faults::from_error(error).into()),
    })
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
struct Cluster {
    /// The kubeconfig to use [default: the one in --data-dir, else $KUBECONFIG, else ./.muster/kubeconfig]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The data directory of a running `muster up`
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The namespace to work in [default: the kubeconfig's]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
}

impl Cluster {
    fn connect(&self) -> anyhow::Result<Api> {
        Api::from_kubeconfig(&self.kubeconfig_path()?)
    }

    fn namespace<'a>(&'a self, api: &'a Api) -> &'a str {
        self.namespace.as_deref().unwrap_or(&api.namespace)
    }

    /// Never `~/.kube/config`: a command meant for a trial cluster must not reach a real one by default.
    fn kubeconfig_path(&self) -> anyhow::Result<PathBuf> {
        if let Some(path) = self.kubeconfig.clone().or(self.data_dir.as_ref().map(|folder| folder.join("kubeconfig"))) {
            return Ok(path);
        }
        let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
        let listed: Vec<_> = std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
        match listed.as_slice() {
            [path] => Ok(path.clone()),
            [_, _, ..] => bail!("$KUBECONFIG lists several files: choose one with --kubeconfig"),
            [] => {
                let path = PathBuf::from(DEFAULT_DATA_DIR).join("kubeconfig");
                ensure!(
                    path.try_exists().unwrap_or(true),
                    "there is no {}: run `muster up` here, or give --data-dir, --kubeconfig or $KUBECONFIG",
                    path.display()
                );
                Ok(path)
            }
        }
    }
}

fn parse_namespace(name: &str) -> Result<String, &'static str> {
    names::check_dns_label(name).map(|()| name.into())
}

#[derive(Debug, Args)]
struct DryRun {
    /// Have the server check the change, but store nothing
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "server")]
    dry_run: Option<DryRunMode>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum DryRunMode {
    #[value(alias = "client")]
    Server,
    None,
}

impl DryRun {
    fn is_on(&self) -> bool {
        self.dry_run == Some(DryRunMode::Server)
    }

    /// The value of a request's `dryRun` parameter.
    fn parameter(&self) -> &'static str {
        if self.is_on() { "All" } else { "" }
    }
}
