//! The `muster` binary. Each service is a subcommand, run as a process of its own.

mod backup;
mod bootstrap;
mod cli;
mod console;
mod control_plane;
mod doctor;
mod health;
mod join;
mod machine;
mod node;
mod server;
mod supervisor;
mod up;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use muster_client::output::{Unhealthy, printable_lines, remark};
use muster_rpc::{listener, process};
use muster_telemetry::Logging;

use crate::cli::{Command, Invocation};
use crate::supervisor::Pods;

fn main() -> ExitCode {
    let mut settings = Vec::new();
    let ended = cli::parse().and_then(|mut invocation| {
        settings = std::mem::take(&mut invocation.settings);
        run(invocation)
    });
    match ended {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<Unhealthy>() => Unhealthy::EXIT_CODE.into(),
        Err(error) => {
            let _ =
                writeln!(std::io::stderr(), "{}{}", supervisor::ERROR_PREFIX, printable_lines(&format!("{error:#}")));
            // The cause may be a flag that the user does not see.
            if !settings.is_empty() {
                let sources = Vec::from_iter(settings.into_iter().map(|(_, source)| source));
                remark(format_args!("note: these were in effect: {}", sources.join(", ")));
            }
            ExitCode::FAILURE
        }
    }
}

fn run(Invocation { cli, name, output, .. }: Invocation) -> Result<()> {
    console::set_output(output);
    if let Some(parent) = cli.supervisor {
        supervisor::follow_supervisor(parent, if cli.stop_pods_with_supervisor { Pods::Stop } else { Pods::Stay })?;
    }
    let (name, logging) = (&*name, if output.is_json() { cli.logging.as_json() } else { cli.logging });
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
        Command::Doctor(args) => block_on(doctor::run(args)),
        Command::Completions(args) => cli::generate::completions(args),
        Command::Man(args) => cli::generate::man(args),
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
