//! The `muster` binary. Each service is a subcommand, run as a process of its own.

mod backup;
mod bootstrap;
mod console;
mod control_plane;
mod health;
mod join;
mod machine;
mod node;
mod server;
mod spelling;
mod supervisor;
mod up;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use muster_rpc::{listener, process};
use muster_telemetry::Logging;

use crate::supervisor::Pods;

/// A small, fast cluster orchestrator that speaks the Kubernetes API
#[derive(Parser)]
#[command(version, after_help = "Start with: muster up -f examples/hello.yaml")]
struct Cli {
    #[command(flatten)]
    logging: Logging,
    /// Stop when this process, the parent, ends
    #[arg(long, hide = true, value_name = "PID")]
    supervisor: Option<i32>,
    /// Stop the pods, or remove the rules, when the supervisor ends
    #[arg(long, hide = true)]
    stop_pods_with_supervisor: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole cluster on this machine, until Ctrl-C
    Up(up::Args),
    /// Run a control plane that other machines can join
    Server(server::Args),
    /// Make this machine a node of a server's cluster, and run its kubelet and proxy
    Join(join::Args),
    /// Stop this machine's pods, and forget its cluster
    Leave(join::LeaveArgs),
    /// Print a token with which machines can join
    Token(server::TokenArgs),
    /// Save all of a running cluster's objects to a file
    Backup(backup::BackupArgs),
    /// Replace all of a running cluster's objects with those of a backup
    Restore(backup::RestoreArgs),
    /// Succeed if a service, kubelet or proxy is serving
    Health(health::Args),
    /// Make the certificates and kubeconfig of a compose cluster
    Bootstrap(bootstrap::Args),
    #[command(flatten)]
    Client(muster_client::Command),
    /// Service: keep the cluster's objects
    Store(muster_store::Args),
    /// Service: serve the Kubernetes API
    Gateway(muster_gateway::Args),
    /// Service: admit and probe the nodes, renew certificates, and evict the pods of dead ones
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
    let command = Cli::command();
    let words = spelling::with_hyphens(&command, std::env::args_os());
    let matches = command.get_matches_from(words);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(cli, matches.subcommand_name().unwrap_or_default()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "{}{error:#}", supervisor::ERROR_PREFIX);
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli, name: &str) -> Result<()> {
    if let Some(parent) = cli.supervisor {
        supervisor::follow_supervisor(parent, if cli.stop_pods_with_supervisor { Pods::Stop } else { Pods::Stay })?;
    }
    let logging = cli.logging;
    match cli.command {
        Command::Builtin(builtin) => muster_kubelet::run_builtin(builtin),
        Command::Client(command) => block_on(muster_client::run(command)),
        Command::Up(args) => serve(name, logging, up::run(args, logging)),
        Command::Server(args) => serve(name, logging, server::run(args, logging)),
        Command::Join(args) => serve(name, logging, join::run(args, logging)),
        Command::Leave(args) => block_on(join::leave(args)),
        Command::Token(args) => server::print_token(args),
        Command::Backup(args) => block_on(backup::backup(args)),
        Command::Restore(args) => block_on(backup::restore(args)),
        Command::Health(args) => block_on(health::run(args)),
        Command::Store(args) => serve(name, logging, muster_store::run(args)),
        Command::Gateway(args) => serve(name, logging, muster_gateway::run(args)),
        Command::NodeController(args) => serve(name, logging, muster_node_controller::run(args)),
        Command::ReplicationController(args) => serve(name, logging, muster_replication_controller::run(args)),
        Command::Controllers(args) => serve(name, logging, muster_controllers::run(args)),
        Command::Scheduler(args) => serve(name, logging, muster_scheduler::run(args)),
        Command::Kubelet(args) => serve(name, logging, muster_kubelet::run(args)),
        Command::Proxy(args) => serve(name, logging, muster_proxy::run(args)),
        Command::Bootstrap(args) => block_on(bootstrap::run(args)),
        Command::SimulatedNodes(args) => serve(name, logging, muster_kubelet::run_simulated(args)),
    }
}

fn serve(name: &str, logging: Logging, service: impl Future<Output = Result<()>>) -> Result<()> {
    listener::claim_inherited();
    // A supervisor does no traced work, and leaves the exports, and the port for metrics, to its children.
    let is_supervisor = ["up", "server", "join"].contains(&name);
    let _telemetry = muster_telemetry::start((!is_supervisor).then_some(name), logging)?;
    process::raise_open_file_limit();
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
