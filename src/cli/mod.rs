//! The command line.

mod examples;
pub mod generate;
mod settings;
mod spelling;

use std::ffi::OsString;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use muster_client::output::{Output, remark};
use muster_telemetry::Logging;

use crate::{backup, bootstrap, doctor, health, join, server, up};

/// A small, fast cluster orchestrator that speaks the Kubernetes API
#[derive(Parser)]
#[command(version, after_help = examples::MUSTER)]
pub struct Cli {
    #[command(flatten)]
    pub logging: Logging,
    /// YAML file of flags. Each flag is also read from a variable, such as MUSTER_DATA_DIR
    #[arg(long, global = true, env = "MUSTER_CONFIG", value_name = "FILE")]
    config: Option<OsString>,
    /// Stop when this process, the parent, ends
    #[arg(long, hide = true, value_name = "PID")]
    pub supervisor: Option<i32>,
    /// Stop the pods, or remove the rules, when the supervisor ends
    #[arg(long, hide = true)]
    pub stop_pods_with_supervisor: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a whole cluster on this machine, until Ctrl-C
    Up(up::Args),
    /// Run a control plane that other machines can join
    #[command(after_help = examples::SERVER)]
    Server(server::Args),
    /// Make this machine a node of a server's cluster, and run its kubelet and proxy
    #[command(after_help = examples::JOIN)]
    Join(join::Args),
    /// Stop this machine's pods, and forget its cluster
    #[command(after_help = examples::LEAVE)]
    Leave(join::LeaveArgs),
    /// Print a token with which machines can join
    #[command(after_help = examples::TOKEN)]
    Token(server::TokenArgs),
    /// Save all of a running cluster's objects to a file
    #[command(after_help = examples::BACKUP)]
    Backup(backup::BackupArgs),
    /// Replace all of a running cluster's objects with those of a backup
    #[command(after_help = examples::RESTORE)]
    Restore(backup::RestoreArgs),
    /// Check whether this machine can be a node or a server, and say how to mend it
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Args),
    /// Print the script that makes a shell complete muster's commands and flags
    #[command(after_help = examples::COMPLETIONS)]
    Completions(generate::CompletionsArgs),
    /// Write the manual pages
    #[command(hide = true)]
    Man(generate::ManArgs),
    /// Succeed if a service, kubelet or proxy is serving
    #[command(after_help = examples::HEALTH)]
    Health(health::Args),
    /// Make the certificates and kubeconfig of a compose cluster
    #[command(after_help = examples::BOOTSTRAP)]
    Bootstrap(bootstrap::Args),
    #[command(flatten)]
    Client(muster_client::Command),
    /// Service: keep the cluster's objects
    #[command(after_help = examples::STORE)]
    Store(muster_store::Args),
    /// Service: serve the Kubernetes API
    #[command(after_help = examples::GATEWAY)]
    Gateway(muster_gateway::Args),
    /// Service: admit and probe the nodes, renew certificates, and evict the pods of dead ones
    #[command(after_help = examples::NODE_CONTROLLER)]
    NodeController(muster_node_controller::Args),
    /// Service: keep each ReplicationController at its number of pods
    #[command(after_help = examples::REPLICATION_CONTROLLER)]
    ReplicationController(muster_replication_controller::Args),
    /// Service: run Deployments and the other workloads, keep endpoints, and collect garbage
    #[command(after_help = examples::CONTROLLERS)]
    Controllers(muster_controllers::Args),
    /// Service: place pods on nodes
    #[command(after_help = examples::SCHEDULER)]
    Scheduler(muster_scheduler::Args),
    /// Service: report this machine's facts and run its pods
    #[command(after_help = examples::KUBELET)]
    Kubelet(muster_kubelet::Args),
    /// Service: program this machine's Service rules and pod routes, and answer its pods' DNS
    #[command(after_help = examples::PROXY)]
    Proxy(muster_proxy::Args),
    /// Service: play many nodes that run nothing, for scale tests
    #[command(after_help = examples::SIMULATED_NODES)]
    SimulatedNodes(muster_kubelet::SimulatedArgs),
    #[command(flatten)]
    Builtin(muster_kubelet::Builtin),
}

pub struct Invocation {
    pub cli: Cli,
    /// The subcommand's.
    pub name: String,
    pub output: Output,
    /// Each flag that was not on the command line, with its source.
    pub settings: Vec<(String, String)>,
}

/// The client's commands have an `-o` of their own. The others print through `console`, and get theirs here.
fn command() -> clap::Command {
    Cli::command().mut_subcommands(|command| match has_console(command.get_name()) {
        true => command.args(Output::augment_args(clap::Command::new("")).get_arguments()),
        false => command,
    })
}

fn has_console(name: &str) -> bool {
    !muster_client::Command::has_subcommand(name) && !muster_kubelet::Builtin::has_subcommand(name)
}

/// It ends the process for `--help`, and for a wrong command line.
pub fn parse() -> Result<Invocation> {
    let command = command();
    let mut words = spelling::with_hyphens(&command, std::env::args_os());
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let added = settings::add(&command, &mut words, variables)?;
    let matches = command.try_get_matches_from(words).unwrap_or_else(|error| {
        let complaint = error.to_string();
        for (flag, source) in added.iter().filter(|(flag, _)| error.use_stderr() && complaint.contains(flag)) {
            remark(format_args!("note: {flag} is set by {source}"));
        }
        error.exit()
    });
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let own = matches.subcommand().filter(|(name, _)| has_console(name));
    let output = own.map(|(_, own)| Output::from_arg_matches(own)).transpose()?.unwrap_or_default();
    Ok(Invocation { cli, name: matches.subcommand_name().unwrap_or_default().into(), output, settings: added })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        command().debug_assert();
    }

    #[test]
    fn every_command_takes_json_and_has_examples_that_parse() {
        for own in command().get_subcommands().filter(|own| !own.is_hide_set()) {
            let (name, help) = (own.get_name(), own.get_after_help().map(ToString::to_string).unwrap_or_default());
            let help = help.replace("\\\n", "");
            let (_, examples) = help.split_once("Examples:\n").unwrap_or_else(|| panic!("{name} has no examples"));
            let calls = examples.split(['\n', '|']).map(|call| call.split(['>', '&']).next().unwrap().trim());
            let calls =
                Vec::from_iter(calls.filter(|call| call.starts_with("muster ")).map(|it| shlex::split(it).unwrap()));
            for call in &calls {
                command().try_get_matches_from(call).unwrap_or_else(|error| panic!("{call:?}: {error}"));
            }
            let plain = calls.iter().find(|call| call[1] == name && !call.contains(&"-o".into())).expect(name);
            command().try_get_matches_from([plain.clone(), vec!["-o".into(), "json".into()]].concat()).unwrap();
        }
    }
}
