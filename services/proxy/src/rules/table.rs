//! The part of a node's nftables table that no Service changes.

use std::fmt;

use muster_objects::network::{Ipv4Net, first_address};

use crate::routes::TUNNEL;
use crate::views::Protocol;

/// Marks a connection's first packet for masquerading. It is the bit that other software leaves to kube-proxy.
const MARK: &str = "0x4000";
const FRONTEND: &str = "ip daddr . meta l4proto . th dport";
const FRONTEND_TYPE: &str = "ipv4_addr . inet_proto . inet_service";

/// Names a node's table, apart from that of a namesake in a cluster with another range. It holds nothing that `nft`
/// could take for syntax.
#[derive(Clone)]
pub struct Name(String);

impl Name {
    pub fn of(node: &str, cluster: Ipv4Net) -> Self {
        let plain = |letter: char| if letter.is_ascii_alphanumeric() || "-.".contains(letter) { letter } else { '_' };
        // The kernel takes 255 bytes.
        Self(format!("muster-{}-", cluster.network()).chars().chain(node.chars().map(plain)).take(255).collect())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Succeeds whether or not the table exists.
    pub fn deletion(&self) -> String {
        format!("add table {self}\ndelete table {self}\n")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "ip {}", self.0)
    }
}

pub struct Networks<'a> {
    pub cluster: Ipv4Net,
    pub own: Ipv4Net,
    /// Their pods are left to their own proxies, which know what is local to them.
    pub siblings: &'a [Ipv4Net],
    /// Whether packets between the pods of one bridge pass through netfilter.
    pub bridge_is_filtered: bool,
}

/// Replaces the table with one that knows no Service.
///
/// NAT hooks see only a connection's first packet. One that still bears a Service's address after them has no endpoint,
/// and is refused. Refusing that late lets a sibling's table translate it first.
pub fn empty(name: &Name, Networks { cluster, own, siblings, bridge_is_filtered }: &Networks) -> String {
    // One map for each protocol, since nft 1.0.6 cannot read back a map's type that holds `th dport`.
    let backends = ["inside", "outside"].into_iter().flat_map(|scope| {
        Protocol::ALL.map(|protocol| {
            let port = format!("ip daddr . {protocol} dport");
            format!("map {scope}-{protocol} {{ typeof {port} . numgen random mod 1 : {port}; }}\n")
        })
    });
    let backends: String = backends.collect();
    let siblings: String = siblings.iter().map(|range| format!("ip saddr {range} return\n")).collect();
    // A reply must come back through the node to be translated. From a pod to itself it never would, and across an
    // unfiltered bridge neither.
    let (hairpins, shortcut) = if *bridge_is_filtered && own.prefix_len() >= 16 {
        let pairs: Vec<_> = own.hosts().map(|host| format!("{host} . {host}")).collect();
        let set = format!("set hairpins {{ type ipv4_addr . ipv4_addr; elements = {{ {} }}; }}", pairs.join(", "));
        (set, "ip saddr . ip daddr @hairpins".to_owned())
    } else {
        (String::new(), format!("ip saddr {own} ip daddr {own}"))
    };
    let (gateway, deletion) = (first_address(*own), name.deletion());
    format!(
        r#"{deletion}table {name} {{
        set cluster-ips {{ type ipv4_addr; }}
        set frontends {{ type {FRONTEND_TYPE}; }}
        map guarded {{ type {FRONTEND_TYPE} : verdict; }}
        map inside {{ type {FRONTEND_TYPE} : verdict; }}
        map outside {{ type {FRONTEND_TYPE} : verdict; }}
        {backends}{hairpins}
        chain services {{
            ip saddr != {own} {FRONTEND} @frontends meta mark set meta mark | {MARK}
            {FRONTEND} vmap @inside
        }}
        chain prerouting {{
            type nat hook prerouting priority -100;
            {siblings}{FRONTEND} vmap @guarded
            ip saddr != {cluster} ip saddr != {own} {FRONTEND} vmap @outside
            goto services
        }}
        chain output {{
            type nat hook output priority -100;
            {FRONTEND} vmap @guarded
            goto services
        }}
        chain postrouting {{
            type nat hook postrouting priority 100;
            meta mark & {MARK} != 0 meta mark set meta mark ^ {MARK} goto disguise
            ct status dnat {shortcut} goto disguise
            ip saddr {own} ip daddr != {cluster} ip daddr != {own} fib daddr type unicast goto disguise
            oifname "{TUNNEL}" ip saddr != {cluster} goto disguise
        }}
        chain disguise {{
            oifname "{TUNNEL}" snat to {gateway} fully-random
            masquerade fully-random
        }}
        chain refuse {{
            meta l4proto tcp reject with tcp reset
            reject
        }}
        chain unserved {{
            ct status dnat return
            {FRONTEND} @frontends goto refuse
            ip daddr @cluster-ips goto refuse
        }}
        chain filter-input {{ type filter hook input priority -10; ct state new goto unserved; }}
        chain filter-forward {{ type filter hook forward priority -10; ct state new goto unserved; }}
        chain filter-output {{ type filter hook output priority -10; ct state new goto unserved; }}
        }}
        "#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_name_cannot_carry_syntax_into_a_command() {
        let cluster = "10.244.0.0/14".parse().unwrap();
        assert_eq!(Name::of("a.b-1; flush\n\"{", cluster).to_string(), "ip muster-10.244.0.0-a.b-1__flush___");
        assert_eq!(Name::of(&"n".repeat(253), cluster).as_str().len(), 255);
    }
}
