//! The `muster` binary. Each service is a subcommand, run as a process of its own.

mod bootstrap;
mod up;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use muster_rpc::{listener, process};
use rustix::process::Signal;
use tracing::level_filters::LevelFilter;

/// A small, fast cluster orchestrator that speaks the Kubernetes API
#[derive(Parser)]
#[command(version, after_help = "Start with: muster up -f examples/hello.yaml")]
struct Cli {
    /// How much services log: error, warn, info, debug or trace
    #[arg(long, global = true, env = "MUSTER_LOG", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
    /// Stop when this process, the parent, ends
    #[arg(long, hide = true, value_name = "PID")]
    supervisor: Option<i32>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole cluster on this machine, until Ctrl-C
    Up(up::Args),
    /// Make the certificates and kubeconfig of a compose cluster
    Bootstrap(bootstrap::Args),
    #[command(flatten)]
    Client(muster_client::Command),
    /// Service: keep the cluster's objects
    Store(muster_store::Args),
    /// Service: serve the Kubernetes API
    Gateway(muster_gateway::Args),
    /// Service: probe the nodes, and evict the pods of dead ones
    NodeController(muster_node_controller::Args),
    /// Service: keep each ReplicationController at its number of pods
    ReplicationController(muster_replication_controller::Args),
    /// Service: collect garbage, empty deleted namespaces and expire events
    Controllers(muster_controllers::Args),
    /// Service: place pods on nodes
    Scheduler(muster_scheduler::Args),
    /// Service: report this machine's facts and run its pods
    Kubelet(muster_kubelet::Args),
    /// Service: program this machine's Service rules and pod routes, and answer its pods' DNS
    Proxy(muster_proxy::Args),
    /// Service: play many nodes that run nothing, for scale tests
    SimulatedNodes(muster_kubelet::SimulatedArgs),
    #[command(flatten)]
    Builtin(muster_kubelet::Builtin),
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "{}{error:#}", up::ERROR_PREFIX);
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    if let Some(parent) = cli.supervisor {
        let is_kubelet = matches!(cli.command, Command::Kubelet(_));
        up::follow_supervisor(parent, if is_kubelet { up::STOP_WITH_PODS } else { Signal::TERM })?;
    }
    let level = cli.log_level;
    match cli.command {
        Command::Builtin(builtin) => muster_kubelet::run_builtin(builtin),
        Command::Client(command) => block_on(muster_client::run(command)),
        Command::Up(args) => serve(level, up::run(args, level)),
        Command::Store(args) => serve(level, muster_store::run(args)),
        Command::Gateway(args) => serve(level, muster_gateway::run(args)),
        Command::NodeController(args) => serve(level, muster_node_controller::run(args)),
        Command::ReplicationController(args) => serve(level, muster_replication_controller::run(args)),
        Command::Controllers(args) => serve(level, muster_controllers::run(args)),
        Command::Scheduler(args) => serve(level, muster_scheduler::run(args)),
        Command::Kubelet(args) => serve(level, muster_kubelet::run(args)),
        Command::Proxy(args) => serve(level, muster_proxy::run(args)),
        Command::Bootstrap(args) => block_on(bootstrap::run(args)),
        Command::SimulatedNodes(args) => serve(level, muster_kubelet::run_simulated(args)),
    }
}

fn serve(log_level: LevelFilter, service: impl Future<Output = Result<()>>) -> Result<()> {
    process::init_logging(log_level);
    process::raise_open_file_limit();
    listener::claim_inherited();
    block_on(service)
}

/// One thread a process: the services already run side by side, and each further thread costs memory.
fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the runtime")?;
    let result = runtime.block_on(Box::pin(work));
    // Waiting for a blocked read, such as of standard input, could take for ever.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_clash() {
        super::Cli::command().debug_assert();
    }
}
