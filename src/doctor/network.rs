//! Whether the ports are free, the cluster's ranges are unused, and the servers are within reach.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::Duration;

use muster_objects::network::Ipv4Net;
use muster_proxy::VXLAN_PORT;
use tokio::net::TcpStream;

use super::Check;
use crate::machine;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn port(flag: &str, port: u16) -> Check {
    let remedy = format!("Stop the program that `ss -tlnp sport = {port}` names, or give another {flag}.");
    Check::of(format_args!("port {port}"), vacancy(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))), remedy)
}

pub fn tunnel_port() -> Check {
    let remedy = "Nodes in different subnets need it for VXLAN. `ip -d link show type vxlan` lists the devices that may hold it.";
    let found = vacancy(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, VXLAN_PORT)));
    Check::of(format_args!("UDP port {VXLAN_PORT}"), found, remedy).only_a_warning()
}

fn vacancy<T>(bound: io::Result<T>) -> Result<&'static str, String> {
    bound.map(|_| "free").map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => "taken, by another program or by a Muster that is running".into(),
        _ => format!("cannot be used: {error}"),
    })
}

pub fn ranges(pods: Ipv4Net, services: Ipv4Net) -> Check {
    let found = machine::networks().and_then(|networks| machine::check_networks(&networks, pods, services));
    let found = found.map(|()| format!("no network here overlaps {pods} or {services}"));
    Check::of("address ranges", found, "Start the server with another range, or move that network.")
}

pub async fn server(address: &str) -> Check {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
    let found = match connected.unwrap_or_else(|late| Err(late.into())) {
        Ok(_) => Ok(format!("{address} takes connections")),
        Err(error) => Err(format!("cannot reach {address}: {error}")),
    };
    Check::of("server", found, "Check that `muster server` runs there, and that no firewall is in the way.")
}
