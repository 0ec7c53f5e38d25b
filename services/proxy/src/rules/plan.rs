//! Turns changed frontends into one nftables transaction. It does no I/O.
//!
//! A Service is only elements in a few maps. `nft` reads every chain and set before each command, and the kernel checks
//! every chain after it, so a chain for each Service would make a change cost as much as the cluster is large. Instead
//! all frontends with N back ends share a chain, which draws a number below N and looks the back end up.
//!
//! Scripts hold only addresses, numbers and hashes, never a user's text.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, SocketAddrV4};

use muster_objects::Key;
use muster_objects::network::Ipv4Net;

use super::table::Name;
use crate::frontends::{Backends, Change, Frontend, Kind, Route};
use crate::views::Protocol;

/// Values by their map's name and their key. A set's elements have no value.
type Elements = BTreeMap<(String, String), Option<String>>;

/// Something that frontends may share. It never changes: it is made for its first user and deleted after its last.
/// Each kind refers only to those above it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Shared {
    ClusterIp(Ipv4Addr),
    /// A chain that drops all other sources.
    Guard(Box<[Ipv4Net]>),
    Pick(Pick),
    /// The set of clients that stick to one back end.
    Clients(Affinity, SocketAddrV4),
    /// A chain that sends a client where it went before.
    Sticky(Affinity, Backends, Pick),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Pick {
    scope: &'static str,
    protocol: Protocol,
    count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Affinity {
    service: Key,
    protocol: Protocol,
    seconds: u32,
}

impl Shared {
    fn name(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        match self {
            Self::ClusterIp(address) => address.to_string(),
            Self::Pick(Pick { scope, protocol, count }) => format!("pick-{scope}-{protocol}-{count}"),
            Self::Guard(_) => format!("guard-{:016x}", hasher.finish()),
            Self::Clients(..) => format!("clients-{:016x}", hasher.finish()),
            Self::Sticky(..) => format!("sticky-{:016x}", hasher.finish()),
        }
    }

    fn creation(&self, table: &Name) -> String {
        let name = self.name();
        let rules: Vec<String> = match self {
            Self::ClusterIp(_) => return format!("add element {table} cluster-ips {{ {name} }}\n"),
            Self::Clients(Affinity { seconds, .. }, _) => {
                return format!(
                    "add set {table} {name} {{ type ipv4_addr; flags dynamic,timeout; timeout {seconds}s; }}\n"
                );
            }
            Self::Guard(ranges) => {
                ranges.iter().map(|range| format!("ip saddr {} return", range.trunc())).chain(["drop".into()]).collect()
            }
            Self::Pick(Pick { scope, protocol, count }) => {
                vec![format!(
                    "dnat ip to ip daddr . {protocol} dport . numgen random mod {count} map @{scope}-{protocol}"
                )]
            }
            Self::Sticky(affinity, backends, pick) => {
                let (mut known, mut new) = (Vec::new(), Vec::new());
                for (left, backend) in (1..=backends.len()).rev().zip(backends.iter()) {
                    let clients = Self::Clients(affinity.clone(), *backend).name();
                    let send =
                        format!("update @{clients} {{ ip saddr }} meta l4proto {} dnat to {backend}", pick.protocol);
                    known.push(format!("ip saddr @{clients} {send}"));
                    new.push(format!("numgen random mod {left} 0 {send}"));
                }
                // A client for whom the sets have no room is still served.
                [known, new, vec![format!("goto {}", Self::Pick(*pick).name())]].concat()
            }
        };
        let rules: String = rules.iter().map(|rule| format!("add rule {table} {name} {rule}\n")).collect();
        format!("add chain {table} {name}\n{rules}")
    }

    fn deletion(&self, table: &Name) -> String {
        let name = self.name();
        match self {
            Self::ClusterIp(_) => format!("delete element {table} cluster-ips {{ {name} }}\n"),
            Self::Clients(..) => format!("delete set {table} {name}\n"),
            _ => format!("flush chain {table} {name}\ndelete chain {table} {name}\n"),
        }
    }
}

/// All that one frontend puts in the table.
fn contents(Frontend { address, protocol }: Frontend, route: Option<&Route>) -> (Elements, Vec<Shared>) {
    let (mut elements, mut shared) = (Elements::new(), Vec::new());
    let Some(route) = route else { return (elements, shared) };
    let (ip, port) = (address.ip(), address.port());
    let in_map = |map: &str| (map.to_owned(), format!("{ip} . {} . {port}", protocol.number()));
    elements.insert(in_map("frontends"), None);
    if route.kind == Kind::ClusterIp {
        shared.push(Shared::ClusterIp(*ip));
    }
    if let Some(guard) = route.sources.clone().map(Shared::Guard) {
        elements.insert(in_map("guarded"), Some(format!("jump {}", guard.name())));
        shared.push(guard);
    }
    for (scope, backends) in [("inside", Some(&route.backends)), ("outside", route.outside.as_ref())] {
        let Some(backends) = backends else { continue };
        if backends.is_empty() {
            elements.insert(in_map(scope), Some("accept".into()));
            continue;
        }
        for (number, backend) in backends.iter().enumerate() {
            let key = (format!("{scope}-{protocol}"), format!("{ip} . {port} . {number}"));
            elements.insert(key, Some(format!("{} . {}", backend.ip(), backend.port())));
        }
        let pick = Pick { scope, protocol, count: backends.len() };
        let mut chain = Shared::Pick(pick);
        if let Some(seconds) = route.affinity_seconds {
            let affinity = Affinity { service: route.service.clone(), protocol, seconds };
            shared.extend(backends.iter().map(|backend| Shared::Clients(affinity.clone(), *backend)));
            shared.push(std::mem::replace(&mut chain, Shared::Sticky(affinity, backends.clone(), pick)));
        }
        elements.insert(in_map(scope), Some(format!("goto {}", chain.name())));
        shared.push(chain);
    }
    (elements, shared)
}

/// What a table holds beyond its frontends' own elements.
pub struct Planner {
    table: Name,
    users: BTreeMap<Shared, usize>,
}

impl Planner {
    /// For a table that knows no Service.
    pub fn new(table: Name) -> Self {
        Self { table, users: BTreeMap::new() }
    }

    /// The script that makes these changes. If it fails, start again with a new planner and an empty table.
    pub fn plan(&mut self, changes: &[Change]) -> String {
        let (mut deleted, mut added) = (Lists::default(), Lists::default());
        let mut gains = BTreeMap::<Shared, isize>::new();
        for Change { frontend, old, new } in changes {
            let [(old, released), (new, taken)] = [old, new].map(|route| contents(*frontend, route.as_deref()));
            for ((map, key), _) in old.iter().filter(|(key, value)| new.get(key) != Some(value)) {
                deleted.push(map, key, None);
            }
            for ((map, key), value) in new.iter().filter(|(key, value)| old.get(key) != Some(value)) {
                added.push(map, key, value.as_deref());
            }
            released.into_iter().for_each(|shared| *gains.entry(shared).or_default() -= 1);
            taken.into_iter().for_each(|shared| *gains.entry(shared).or_default() += 1);
        }
        let (mut script, mut unused) = (String::new(), Vec::new());
        for (shared, gain) in gains.into_iter().filter(|(_, gain)| *gain != 0) {
            let before = self.users.remove(&shared).unwrap_or(0);
            if before == 0 {
                script += &shared.creation(&self.table);
            }
            match before.saturating_add_signed(gain) {
                0 => unused.push(shared),
                users => _ = self.users.insert(shared, users),
            }
        }
        for (verb, Lists(lists)) in [("delete", deleted), ("add", added)] {
            script.extend(lists.iter().map(|(map, list)| format!("{verb} element {} {map} {{ {list}}}\n", self.table)));
        }
        script.extend(unused.iter().rev().map(|shared| shared.deletion(&self.table)));
        script
    }
}

/// Elements as `nft` lists them, by their map's name.
#[derive(Default)]
struct Lists(BTreeMap<String, String>);

impl Lists {
    fn push(&mut self, map: &str, key: &str, value: Option<&str>) {
        let list = self.0.entry(map.into()).or_default();
        list.push_str(key);
        list.extend(value.into_iter().flat_map(|value| [" : ", value]));
        list.push_str(", ");
    }
}

#[cfg(test)]
mod tests;
