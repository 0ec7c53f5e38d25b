//! Gets pods' packets past the machine's own firewall. A packet must pass every table, so accepting it in the node's
//! own would not help.

use muster_objects::network::Ipv4Net;

use super::table::Name;
use crate::program;
use crate::trouble::Alarm;

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// Docker sets the policy of iptables' FORWARD chain to DROP, perhaps only later. The rules go last in that chain, so
/// whatever an administrator drops there stays dropped.
pub async fn open(table: &Name, cluster: Ipv4Net, alarm: &Alarm) {
    if tokio::fs::read(FORWARDING).await.is_ok_and(|value| value.starts_with(b"0"))
        && let Err(error) = tokio::fs::write(FORWARDING, "1").await
    {
        alarm.raise(format!("pods cannot reach other machines: cannot set net.ipv4.ip_forward to 1: {error}"));
    }
    let mut is_open = program::find("iptables").is_some();
    for side in ["-s", "-d"] {
        if is_open
            && iptables("-C", side, table, cluster).await.is_err()
            && let Err(error) = iptables("-A", side, table, cluster).await
        {
            alarm
                .raise(format!("cannot let {cluster} through iptables' FORWARD chain, which Docker closes: {error:#}"));
            is_open = false;
        }
    }
    let chains = program::run("nft", &["list", "chains"], "").await.unwrap_or_default();
    for (table, chain) in dropping(&chains).into_iter().filter(|found| !(is_open && *found == ("ip filter", "FORWARD")))
    {
        alarm.raise(format!("chain {chain:?} of table {table:?} drops forwarded packets: it must accept {cluster}"));
    }
}

pub async fn close(table: &Name, cluster: Ipv4Net) {
    for side in ["-s", "-d"] {
        // The rule may never have been added.
        let _ = iptables("-D", side, table, cluster).await;
    }
}

async fn iptables(verb: &str, side: &str, table: &Name, cluster: Ipv4Net) -> anyhow::Result<String> {
    let (range, comment) = (cluster.to_string(), table.as_str());
    let rule = ["-w", "5", verb, "FORWARD", side, &range, "-m", "comment", "--comment", comment, "-j", "ACCEPT"];
    program::run("iptables", &rule, "").await
}

/// The tables and chains, in the output of `nft list chains`, that drop forwarded IPv4 packets by default.
fn dropping(listing: &str) -> Vec<(&str, &str)> {
    let (mut table, mut chain, mut found) = ("", "", Vec::new());
    for line in listing.lines().map(|line| line.trim().trim_end_matches(" {")) {
        table = line.strip_prefix("table ").unwrap_or(table);
        chain = line.strip_prefix("chain ").unwrap_or(chain);
        let is_ipv4 = table.starts_with("ip ") || table.starts_with("inet ");
        if is_ipv4 && line.contains("hook forward") && line.contains("policy drop") {
            found.push((table, chain));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_ipv4_forward_chains_that_drop_are_reported() {
        let chain = |name, hook, policy| {
            format!("\tchain {name} {{\n\t\ttype filter hook {hook} priority 0; policy {policy};\n\t}}\n")
        };
        let (input, forward, open) =
            (chain("a", "input", "drop"), chain("b", "forward", "drop"), chain("c", "forward", "accept"));
        let listing = format!("table inet wall {{\n{input}{forward}{open}}}\ntable ip6 wall {{\n{forward}}}\n");
        assert_eq!(super::dropping(&listing), [("inet wall", "b")]);
    }
}
