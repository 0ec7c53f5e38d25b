//! Partitions and packet loss: an nftables table inside a node's or a machine's own network namespace.

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Replicated, docker};

const TABLE: &str = "inet faults";

/// Of those that came in on a host's faulty links.
#[derive(Clone, Copy)]
pub struct Packets {
    pub seen: u64,
    pub dropped: u64,
}

impl Replicated {
    /// Drops every packet to and from a host, on all its networks. No peer is told.
    pub fn isolate(&self, host: &str) -> Result<()> {
        self.drop_packets(host, r#"iifname "eth*""#, "", r#"oifname "eth*" drop;"#)
    }

    /// Drops every packet between a host and some others.
    pub fn separate(&self, host: &str, from: &[&str]) -> Result<()> {
        let others = self.addresses(from);
        self.drop_packets(host, &format!("ip saddr {others}"), "", &format!("ip daddr {others} drop;"))
    }

    /// Drops what some others send to one of a host's ports.
    pub fn close_port(&self, host: &str, port: u16, from: &[&str]) -> Result<()> {
        self.drop_packets(host, &format!("ip saddr {} tcp dport {port}", self.addresses(from)), "", "")
    }

    /// Drops a random share of what some others send to a host.
    pub fn lose_packets(&self, host: &str, percent: u8, from: &[&str]) -> Result<()> {
        let chance = format!("numgen random mod 100 < {percent}");
        self.drop_packets(host, &format!("ip saddr {}", self.addresses(from)), &chance, "")
    }

    pub fn heal(&self, host: &str) -> Result<()> {
        self.nft(host, &[&format!("delete table {TABLE}")]).map(drop)
    }

    pub fn packets(&self, host: &str) -> Result<Packets> {
        let listed: Value = serde_json::from_str(&self.nft(host, &["--json", &format!("list table {TABLE}")])?)?;
        let count = |name: &str| {
            let mut counters = listed["nftables"].as_array().into_iter().flatten().map(|entry| &entry["counter"]);
            let packets = counters.find(|counter| counter["name"] == name).and_then(|found| found["packets"].as_u64());
            packets.with_context(|| format!("{host} has no counter of packets {name}"))
        };
        Ok(Packets { seen: count("seen")?, dropped: count("dropped")? })
    }

    /// The hooks are those that pods' forwarded packets pass too.
    fn drop_packets(&self, host: &str, incoming: &str, chance: &str, outgoing_rule: &str) -> Result<()> {
        let table = format!(
            "table {TABLE} {{
                counter seen {{ }}
                counter dropped {{ }}
                chain incoming {{
                    type filter hook prerouting priority raw
                    {incoming} counter name seen {chance} counter name dropped drop
                }}
                chain outgoing {{ type filter hook postrouting priority raw; {outgoing_rule} }}
            }}"
        );
        self.nft(host, &[&table]).map(drop)
    }

    fn nft(&self, host: &str, words: &[&str]) -> Result<String> {
        docker(&[&["exec", &self.project.container(host), "nft"], words].concat())
    }

    /// As an nftables set.
    fn addresses(&self, hosts: &[&str]) -> String {
        let last_part = |host: &str| host.replace("node-", "1").replace("machine-", "2");
        let addresses = hosts.iter().map(|host| format!("{}.{}", self.project.subnet, last_part(host)));
        format!("{{ {} }}", addresses.collect::<Vec<_>>().join(", "))
    }
}
