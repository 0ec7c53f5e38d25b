//! `muster doctor`: asks of a machine what `muster join` or `muster server` will, with the same code where there is any.

mod containers;
mod disk;
mod network;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Result;
use muster_client::output::{Tone, Unhealthy, printable};
use muster_kubelet::RuntimeChoice;
use muster_objects::network::{DEFAULT_CLUSTER_CIDR, DEFAULT_SERVICE_RANGE, Ipv4Net, parse_range};
use serde::Serialize;
use serde_json::json;

use crate::{console, join, server};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The join addresses of the servers, to see whether they can be reached
    #[arg(value_name = "URL[,URL...]", value_parser = join::server_addresses)]
    server: Option<String>,
    /// What the machine is to be
    #[arg(long, value_enum, default_value = "node")]
    role: Role,
    /// What is to run the pods
    #[arg(long, value_enum, default_value = "cri")]
    runtime: RuntimeChoice,
    /// Folder for its data [default: that of `muster join` or `muster server`]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Port of the kubelet
    #[arg(long, value_name = "N", default_value_t = join::KUBELET_PORT)]
    kubelet_port: u16,
    /// Port of the proxy's health check
    #[arg(long, value_name = "N", default_value_t = join::PROXY_PORT)]
    proxy_port: u16,
    /// The cluster's range of pod addresses
    #[arg(long, value_name = "CIDR", default_value = DEFAULT_CLUSTER_CIDR, value_parser = parse_range)]
    cluster_cidr: Ipv4Net,
    /// The cluster's range of Service addresses
    #[arg(long, value_name = "CIDR", default_value = DEFAULT_SERVICE_RANGE, value_parser = parse_range)]
    service_cluster_ip_range: Ipv4Net,
    #[command(flatten, next_help_heading = "For a server")]
    server_ports: server::PortFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Role {
    Node,
    Server,
    /// As for `muster server --node`
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Ok,
    /// It will work, but not well, or it could not be checked.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
struct Check {
    name: String,
    outcome: Outcome,
    found: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    remedy: String,
}

impl Check {
    fn of(name: impl Display, found: Result<impl Display, impl Display>, remedy: impl Display) -> Self {
        let (outcome, found, remedy) = match found {
            Ok(found) => (Outcome::Ok, found.to_string(), String::new()),
            Err(fault) => (Outcome::Failed, fault.to_string(), remedy.to_string()),
        };
        Self { name: name.to_string(), outcome, found, remedy }
    }

    fn only_a_warning(self) -> Self {
        Self { outcome: if self.outcome == Outcome::Ok { Outcome::Ok } else { Outcome::Warning }, ..self }
    }

    fn lines(&self) -> String {
        let mark = match self.outcome {
            Outcome::Ok => Tone::Good.paint("ok     "),
            Outcome::Warning => Tone::Doubtful.paint("warning"),
            Outcome::Failed => Tone::Bad.paint("FAILED "),
        };
        let remedy =
            if self.remedy.is_empty() { String::new() } else { format!("{:26}{}\n", "", printable(&self.remedy)) };
        format!("{mark}  {:16} {}\n{remedy}", self.name, printable(&self.found))
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (is_node, is_server) = (args.role != Role::Server, args.role != Role::Node);
    let has_containers = is_node && args.runtime != RuntimeChoice::Process;
    let usual = if is_server { server::DEFAULT_DATA_DIR } else { join::DEFAULT_DATA_DIR };
    let data_dir = std::path::absolute(args.data_dir.unwrap_or(usual.into()))?;

    let mut checks = Vec::new();
    if has_containers {
        // `auto` does without them.
        let weigh = |check: Check| if args.runtime == RuntimeChoice::Auto { check.only_a_warning() } else { check };
        checks.extend(containers::check(&data_dir).into_iter().map(weigh));
        checks.push(network::tunnel_port());
    }
    let node_ports = [("--kubelet-port", args.kubelet_port), ("--proxy-port", args.proxy_port)];
    let ports =
        node_ports.into_iter().filter(|_| is_node).chain(args.server_ports.by_flag().into_iter().filter(|_| is_server));
    checks.extend(ports.map(|(flag, port)| network::port(flag, port)));
    checks.push(network::ranges(args.cluster_cidr, args.service_cluster_ip_range));
    for server in args.server.iter().flat_map(|servers| servers.split(',')) {
        checks.push(network::server(server).await);
    }
    checks.extend(disk::check(&data_dir));

    let failed = checks.iter().filter(|check| check.outcome == Outcome::Failed).count();
    let verdict = match failed {
        0 => "This machine is fit.".into(),
        _ => format!("{failed} of {} checks failed.", checks.len()),
    };
    let text = format!("{}\n{verdict}", String::from_iter(checks.iter().map(Check::lines)));
    console::answer(&text, json!({"healthy": failed == 0, "checks": checks}))?;
    if failed == 0 { Ok(()) } else { Err(Unhealthy.into()) }
}
