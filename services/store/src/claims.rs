//! What only one object may hold: cluster IPs, node ports and pod ranges.
//!
//! Nothing is stored about them but the objects themselves. A [`Ledger`] is an index that follows the objects, so it
//! cannot leak a claim or disagree with them after a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use muster_kinds::Kind;
use muster_objects::Key;
use muster_objects::network::{DEFAULT_SERVICE_RANGE, Ipv4Net, Span, parse_range};
use muster_objects::well_known::{NODES, SERVICES};
use serde_json::Value;

use crate::access::grants::Grants;
use crate::record::{Record, items, text};
use crate::tokens::Keyring;
use crate::write::Accounts;

#[derive(Clone, Debug, clap::Args)]
pub struct Ranges {
    /// The addresses that Services get. Stored Services outside it keep theirs
    #[arg(
        long = "service-cluster-ip-range", visible_alias = "portal-net", value_name = "CIDR",
        default_value = DEFAULT_SERVICE_RANGE, value_parser = parse_range
    )]
    pub cluster_ips: Ipv4Net,
    /// The node ports that Services get. Stored Services outside it keep theirs
    #[arg(
        long = "service-node-port-range", value_name = "FIRST-LAST",
        default_value = "30000-32767", value_parser = parse_ports
    )]
    pub node_ports: RangeInclusive<u32>,
}

pub fn parse_ports(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let port = |text: &str| text.parse::<u16>().ok().filter(|port| *port > 0).map(u32::from);
    let range = text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?));
    range.filter(|range| !range.is_empty()).ok_or("expected a rising pair of ports, such as 30000-32767")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    ClusterIps,
    NodePorts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// A Service's.
    Number(Pool, u32),
    /// A Node's.
    PodRange(Span),
}

/// In order, and each once.
pub fn claims_of(kind: &Kind, object: &Value) -> Box<[Claim]> {
    let spec = &object["spec"];
    let claims: BTreeSet<_> = match kind.resource {
        SERVICES => {
            let address = text(&spec["clusterIP"]).parse().ok().map(Ipv4Addr::to_bits);
            let ports = items(&spec["ports"]).iter().map(|port| &port["nodePort"]);
            let ports = ports.chain([&spec["healthCheckNodePort"]]).filter_map(port_number);
            let ports = ports.map(|port| Claim::Number(Pool::NodePorts, port));
            address.map(|address| Claim::Number(Pool::ClusterIps, address)).into_iter().chain(ports).collect()
        }
        NODES => items(&spec["podCIDRs"]).iter().filter_map(|it| Span::parse(text(it))).map(Claim::PodRange).collect(),
        _ => return Box::default(),
    };
    claims.into_iter().collect()
}

pub fn port_number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// Who holds what, how much of each quota is used, and who has which rights.
#[derive(Default)]
pub struct Ledger {
    numbers: BTreeMap<(Pool, u32), Key>,
    /// The taken numbers whose successors are free. They make a free one a single look-up, however full the pool.
    run_ends: BTreeSet<(Pool, u32)>,
    /// By their first address, with their last.
    pod_ranges: BTreeMap<(IpAddr, Key), IpAddr>,
    pub accounts: Accounts,
    pub grants: Grants,
    pub keyring: Keyring,
}

impl Ledger {
    pub fn replace(&mut self, old: Option<&Record>, new: Option<&Record>) {
        self.accounts.replace(old, new);
        self.grants.replace(old, new);
        self.keyring.replace(old, new);
        if old.map(|old| &old.claims) == new.map(|new| &new.claims) {
            return;
        }
        if let Some(old) = old {
            old.claims.iter().for_each(|claim| self.release(*claim, &old.key));
        }
        if let Some(new) = new {
            new.claims.iter().for_each(|claim| self.take(*claim, &new.key));
        }
    }

    fn take(&mut self, claim: Claim, holder: &Key) {
        match claim {
            Claim::PodRange(span) => drop(self.pod_ranges.insert((span.first, holder.clone()), span.last)),
            Claim::Number(pool, number) => {
                self.numbers.insert((pool, number), holder.clone());
                self.mend_runs(pool, number);
            }
        }
    }

    fn release(&mut self, claim: Claim, holder: &Key) {
        match claim {
            Claim::PodRange(span) => drop(self.pod_ranges.remove(&(span.first, holder.clone()))),
            Claim::Number(pool, number) => {
                self.numbers.remove(&(pool, number));
                self.mend_runs(pool, number);
            }
        }
    }

    fn mend_runs(&mut self, pool: Pool, changed: u32) {
        for number in changed.saturating_sub(1)..=changed {
            let is_taken = |number| self.numbers.contains_key(&(pool, number));
            if is_taken(number) && !number.checked_add(1).is_some_and(is_taken) {
                self.run_ends.insert((pool, number));
            } else {
                self.run_ends.remove(&(pool, number));
            }
        }
    }

    pub fn holder(&self, pool: Pool, number: u32) -> Option<&Key> {
        self.numbers.get(&(pool, number))
    }

    /// The first free number from this one on.
    pub fn next_free(&self, pool: Pool, from: u32) -> Option<u32> {
        if self.holder(pool, from).is_none() {
            return Some(from);
        }
        self.run_ends.range((pool, from)..).next()?.1.checked_add(1)
    }

    /// The Nodes whose ranges share an address with this one.
    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &Key> {
        // No two held ranges overlap, so of those that start earlier only the last can reach into it.
        let start = (span.first, Key::cluster_wide(""));
        let earlier = self.pod_ranges.range(..&start).next_back().filter(|(_, last)| **last >= span.first);
        let later = self.pod_ranges.range(start..).take_while(move |((first, _), _)| *first <= span.last);
        earlier.into_iter().chain(later).map(|((_, holder), _)| holder)
    }
}
