//! `muster join`: makes this machine a node of a server's cluster, and supervises its kubelet and proxy.

mod applicant;
mod leave;
mod membership;
mod retry;

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Uri;
use muster_rpc::credentials::Pems;
use muster_rpc::files::DirectoryLock;
use muster_rpc::token::Token;
use muster_telemetry::Logging;

pub use self::applicant::{Applicant, KUBELET_PORT, NodeFlags, PROXY_PORT};
use self::leave::withdraw;
pub use self::leave::{LeaveArgs, leave};
use self::membership::{Membership, credential_dirs};
use self::retry::{Failure, first_answer, persist};
use crate::console::warn;
use crate::machine;
use crate::supervisor::{Home, Pods, Roster, Stop, Supervisor};

pub const DEFAULT_PORT: u16 = 6444;
pub const DEFAULT_DATA_DIR: &str = "/var/lib/muster/node";
/// A member's pods go unsupervised while it waits for the server.
const MEMBER_PATIENCE: Duration = Duration::from_secs(5);

/// It has no `Debug`, since it holds the token.
#[derive(clap::Args)]
pub struct Args {
    /// The servers' join addresses, as `muster server` prints them. Only the first start needs them
    #[arg(value_name = "URL[,URL...]", value_parser = server_addresses)]
    server: Option<String>,
    /// From `muster server` or `muster token`. Only the first start needs it
    #[arg(long, value_name = "TOKEN")]
    token: Option<String>,
    /// File that holds the token, which keeps it out of the list of processes
    #[arg(long, value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    /// Folder for the node's certificates, logs, images and pods
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// How long to try a server that does not answer
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    timeout: humantime::Duration,
    #[command(flatten)]
    node: NodeFlags,
}

pub fn server_addresses(text: &str) -> Result<String, &'static str> {
    Ok(text.split(',').map(server_address).collect::<Result<Vec<_>, _>>()?.join(","))
}

/// Gives `HOST:PORT`.
fn server_address(text: &str) -> Result<String, &'static str> {
    let rest = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
    let address = if rest.contains(':') { rest.to_owned() } else { format!("{rest}:{DEFAULT_PORT}") };
    let url = format!("https://{address}").parse::<Uri>().ok();
    let is_plain = url.is_some_and(|url| {
        url.host().zip(url.port()).is_some_and(|(host, port)| !host.is_empty() && address == format!("{host}:{port}"))
    });
    if is_plain { Ok(address) } else { Err("expected https://HOST:PORT") }
}

pub async fn run(args: Args, logging: Logging) -> Result<()> {
    let mut stop = Stop::listen(Pods::Stay)?;
    let runtime = args.node.check()?;
    let earlier = Membership::load(&args.data_dir)?;
    let server = args.server.clone().or_else(|| Some(earlier.as_ref()?.server.clone()));
    let server = server.context("give the server's URL, as `muster server` prints it")?;
    let first_token = if earlier.is_none() { Some(args.token()?) } else { None };
    match first_token {
        Some(_) => stop.after_failure = Pods::Stop,
        None => args.check_same_cluster()?,
    }
    let _lock = DirectoryLock::take(&args.data_dir)?;
    let home = Home::new(&args.data_dir, logging)?;
    let [kubelet_credentials, _] = credential_dirs(&home.dir);

    let start = async |supervisor: &Supervisor| {
        let address = args.own_address(&server, earlier.as_ref()).await?;
        let applicant = Applicant::prepare(&args.node, runtime, home.dir.clone(), address).await?;
        let membership = match (earlier, applicant.needs_token()) {
            (Some(stored), None) => args.join_again(&applicant, &server).await.unwrap_or(stored),
            (_, why) => applicant.join(&server, &args.token().context(why.unwrap_or_default())?, *args.timeout).await?,
        };
        applicant.start(&home, supervisor, &membership.uplink).await?;
        supervisor.restart_from_now_on();
        Ok(())
    };
    let ended = Supervisor::run(&home, Roster::new(&home.dir, &kubelet_credentials), stop, start).await;
    if let (Err(_), Some(token)) = (&ended, first_token)
        && let Ok(Some(joined)) = Membership::load(&home.dir)
    {
        withdraw(&home.dir, &joined.name, &joined.server, &token).await;
    }
    ended
}

impl Args {
    fn token(&self) -> Result<Token> {
        match (&self.token, &self.token_file) {
            (Some(token), _) => token.parse(),
            (None, Some(file)) => fs::read_to_string(file).context("--token-file: cannot read it")?.parse(),
            (None, None) => anyhow::bail!("give --token, from `muster token` on the server"),
        }
    }

    /// With a token, a member gets a deleted Node back and learns what has changed. It runs on without.
    async fn join_again(&self, applicant: &Applicant<'_>, server: &str) -> Option<Membership> {
        if self.token.is_none() && self.token_file.is_none() {
            return None;
        }
        let joined = async { applicant.join(server, &self.token()?, MEMBER_PATIENCE.min(*self.timeout)).await };
        joined.await.inspect_err(|error| warn(&format!("going on with the earlier join: {error:#}"))).ok()
    }

    /// A member needs no token. But whoever gives another cluster's means to move, and must not think that it worked.
    fn check_same_cluster(&self) -> Result<()> {
        let [kubelet, _] = credential_dirs(&self.data_dir);
        let (Ok(token), Ok(own)) = (self.token(), Pems::load(&kubelet)) else { return Ok(()) };
        ensure!(
            token.is_from(&own.ca),
            "{} holds a node of another cluster than the token's: `muster leave` it, or give another --data-dir",
            self.data_dir.display()
        );
        Ok(())
    }

    async fn own_address(&self, servers: &str, earlier: Option<&Membership>) -> Result<Ipv4Addr> {
        let towards = async |server| machine::address_towards(server).await.map_err(Failure::Passing);
        match (self.node.node_ip, earlier) {
            (Some(given), _) => Ok(given),
            // A node runs its pods even while its server cannot be found.
            (None, Some(earlier)) if machine::has_address(earlier.node_ip)? => Ok(earlier.node_ip),
            (None, _) => persist(*self.timeout, async || first_answer(servers.split(',').map(&towards)).await).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_a_host_with_an_optional_scheme_and_port() {
        let read = ["https://a.test:1/", "a.test:1", "a.test"].map(|text| server_address(text).unwrap());
        assert_eq!(read, ["a.test:1", "a.test:1", "a.test:6444"]);
        for text in ["", "http://a.test", "a.test:x", "a.test:99999", "a.test:1/path", "me@a.test:1", "a b"] {
            assert!(server_address(text).is_err(), "{text}");
        }
    }
}
