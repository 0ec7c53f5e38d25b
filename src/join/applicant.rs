//! A machine on its way to being a node: checked, then admitted, then started.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use muster_kubelet::{RuntimeChoice, default_capacity};
use muster_objects::names::check_dns_subdomain;
use muster_proto::v1::join_service_client::JoinServiceClient;
use muster_proto::v1::{JoinRequest, JoinResponse};
use muster_rpc::authority::NewKey;
use muster_rpc::status::from_status;
use muster_rpc::token::Token;
use muster_rpc::{Credentials, Identity, files, joining};
use serde_json::json;

use super::leave::withdraw;
use super::membership::{Membership, claim, credential_dirs};
use super::retry::{Failure, first_answer, persist};
use crate::console::{say, warn};
use crate::machine;
use crate::node::{self, ImageFlags, Runtime, Uplink};
use crate::supervisor::{Home, KUBELET, PROXY, Supervisor, listen, wait_for_release};

pub const KUBELET_PORT: u16 = 10250;
pub const PROXY_PORT: u16 = 10249;

#[derive(Debug, clap::Args)]
pub struct NodeFlags {
    /// The node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Address under which the server and other nodes reach this one [default: the one that leads to the server]
    #[arg(long, value_name = "IP")]
    pub node_ip: Option<Ipv4Addr>,
    /// What runs the pods
    #[arg(long, value_enum, default_value = "cri")]
    runtime: RuntimeChoice,
    #[command(flatten)]
    images: ImageFlags,
    /// Port of the kubelet, or 0 for a free one
    #[arg(long, value_name = "N", default_value_t = KUBELET_PORT)]
    kubelet_port: u16,
    /// Port of the proxy's health check, or 0 for a free one
    #[arg(long, value_name = "N", default_value_t = PROXY_PORT)]
    proxy_port: u16,
}

impl NodeFlags {
    /// Everything that needs neither a folder nor a port.
    pub fn check(&self) -> Result<Runtime> {
        self.images.check()?;
        Runtime::settle(self.runtime)
    }
}

pub struct Applicant<'a> {
    images: &'a ImageFlags,
    runtime: Runtime,
    dir: PathBuf,
    name: String,
    address: Ipv4Addr,
    /// The kubelet's, and the proxy's.
    ports: [TcpListener; 2],
    has_joined: bool,
}

impl<'a> Applicant<'a> {
    /// Settles the name and takes the ports, so that neither can fail once the Node exists.
    pub async fn prepare(flags: &'a NodeFlags, runtime: Runtime, dir: PathBuf, address: Ipv4Addr) -> Result<Self> {
        let earlier = Membership::load(&dir)?.map(|membership| membership.name);
        let name = flags.name.clone().or(earlier.clone()).unwrap_or_else(machine::host_name);
        check_dns_subdomain(&name).map_err(|why| anyhow!("--name: {name:?} {why}"))?;
        if let Some(earlier) = &earlier {
            ensure!(*earlier == name, "--name: {} belongs to the node {earlier}", dir.display());
        }
        ensure!(machine::has_address(address)?, "--node-ip: {address} is not an address of this machine");
        files::create_private_dir(&dir)?;
        wait_for_release(&dir.join(KUBELET)).await?;
        let bound = if address.is_loopback() { address } else { Ipv4Addr::UNSPECIFIED };
        let ports = [listen((bound, flags.kubelet_port).into())?, listen((bound, flags.proxy_port).into())?];
        Ok(Self { images: &flags.images, runtime, dir, name, address, ports, has_joined: earlier.is_some() })
    }

    /// Why the machine must join, if it must.
    pub fn needs_token(&self) -> Option<String> {
        if !self.has_joined {
            return Some("this machine has not joined a cluster".into());
        }
        credential_dirs(&self.dir).iter().find_map(|folder| {
            match Credentials::load(folder).and_then(|credentials| credentials.certificate()) {
                Ok(certificate) => certificate.has_expired().then(|| "this node's certificate has expired".into()),
                Err(error) => Some(format!("{error:#}")),
            }
        })
    }

    /// A machine that was no member, and is admitted but cannot become one, leaves no Node behind.
    pub async fn join(&self, server: &str, token: &Token, patience: Duration) -> Result<Membership> {
        let keys = [NewKey::generate()?, NewKey::generate()?];
        let request = JoinRequest {
            token: token.reveal(),
            name: self.name.clone(),
            claim: claim(&self.dir)?.into(),
            kubelet_public_key: keys[0].public().into(),
            proxy_public_key: keys[1].public().into(),
            kubelet_address: SocketAddr::from((self.address, self.ports[0].local_addr()?.port())).to_string(),
            capacity: default_capacity(&self.dir),
        };
        let call_one = async |server: &str| {
            let channel = joining::channel(server, token).map_err(Failure::Final)?;
            let error = match JoinServiceClient::new(channel).join(request.clone()).await {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) => from_status(status),
            };
            Err(match joining::distrust(&error.message) {
                Some(why) => Failure::Final(anyhow!("the server is not to be trusted: {why}")),
                None if error.is_transient() => Failure::Passing(anyhow!(error.message)),
                None => Failure::Final(anyhow!(error.message)),
            })
        };
        let answer = persist(patience, async || first_answer(server.split(',').map(&call_one)).await)
            .await
            .with_context(|| format!("cannot join {server}"))?;
        let settled = self.settle(server, keys, answer);
        if settled.is_err() && !self.has_joined {
            withdraw(&self.dir, &self.name, server, token).await;
        }
        settled
    }

    fn settle(&self, server: &str, keys: [NewKey; 2], answer: JoinResponse) -> Result<Membership> {
        let cluster_cidr = answer.cluster_cidr.parse().context("the server's pod range is not IPv4")?;
        let service_cidr = answer.service_cidr.parse().context("the server's Service range is not IPv4")?;
        match machine::check_networks(&machine::networks()?, cluster_cidr, service_cidr) {
            // Its pods are running, and need their kubelet.
            Err(overlap) if self.has_joined => warn(&overlap.to_string()),
            checked => checked?,
        }
        let certificates = [answer.kubelet_certificate, answer.proxy_certificate];
        for ((key, certificate), folder) in keys.into_iter().zip(certificates).zip(credential_dirs(&self.dir)) {
            key.with(answer.ca_certificate.clone(), certificate).save_durably(&folder)?;
        }
        let uplink = Uplink {
            store_addresses: answer.store_addresses,
            renewal_address: if answer.renewal_addresses.is_empty() {
                answer.renewal_address
            } else {
                answer.renewal_addresses.join(",")
            },
            cluster_cidr,
            relayed_api: None,
        };
        let membership = Membership { name: self.name.clone(), server: server.into(), node_ip: self.address, uplink };
        membership.save(&self.dir).map(|()| membership)
    }

    /// Returns once the kubelet and the proxy answer.
    pub async fn start(self, home: &Home, supervisor: &Supervisor, uplink: &Uplink) -> Result<()> {
        let (name, [kubelet_port, proxy_port], folders) = (&self.name, self.ports, credential_dirs(&self.dir));
        let mut kubelet = home.child(KUBELET, name, Identity::node(name), kubelet_port)?;
        kubelet.flag("--node-ip", self.address.to_string());
        kubelet.switch("--joined");
        let mut pair = [kubelet, home.child(PROXY, name, Identity::proxy(name), proxy_port)?];
        node::configure(&mut pair, &self.runtime, self.images, uplink, &self.dir.join(KUBELET))?;
        pair.iter_mut().zip(&folders).for_each(|(child, folder)| child.flag("--credentials", folder));

        let pair = pair.map(Arc::new);
        supervisor.start(&pair)?;
        supervisor.until_healthy(&pair, &folders[0]).await?;
        let line = format!("This machine is the node {name}, at {}. {}", self.address, self.runtime.describe());
        say("joined", &line, json!({"name": name, "address": self.address}));
        Ok(())
    }
}
