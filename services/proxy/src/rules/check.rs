//! Whether this machine can load the rules.

use std::process::Command;

use crate::program;

/// Each feature that the rules need, with the kernel option that provides it and a table's worth of use.
const FEATURES: [(&str, &str); 7] = [
    ("nftables for IPv4 (CONFIG_NF_TABLES_IPV4)", "chain c { }"),
    ("connection tracking in nftables (CONFIG_NFT_CT)", "chain c { ct state new accept; }"),
    ("NAT in nftables (CONFIG_NFT_NAT)", "chain c { type nat hook output priority -100; dnat to 192.0.2.1; }"),
    ("masquerading in nftables (CONFIG_NFT_MASQ)", "chain c { masquerade fully-random; }"),
    ("random numbers in nftables (CONFIG_NFT_NUMGEN)", "chain c { numgen random mod 2 0 accept; }"),
    ("rejecting in nftables (CONFIG_NFT_REJECT)", "chain c { reject; }"),
    ("route look-ups in nftables (CONFIG_NFT_FIB_IPV4)", "chain c { fib daddr type unicast accept; }"),
];
const TYPED_MAP: &str = "map m { typeof ip daddr . tcp dport . numgen random mod 1 : ip daddr . tcp dport; }";

/// Says why this machine cannot serve Services with nftables. It changes nothing.
pub fn check_nftables() -> Result<(), String> {
    let nft = program::find("nft").ok_or("Services need the program nft, which is in the package nftables")?;
    let try_out = |body: &str| {
        let table = format!("table ip muster_check {{\n{body}\n}}\n");
        match Command::new(&nft).args(["--check", &table]).env("LC_ALL", "C").output() {
            Ok(output) if output.status.success() => Ok(()),
            Ok(output) => Err(program::complaint(&output.stderr)),
            Err(error) => Err(format!("cannot start {}: {error}", nft.display())),
        }
    };
    // Each run takes a grace period of the kernel's, so the features are tried singly only to find the culprit.
    let all =
        FEATURES.iter().enumerate().map(|(number, (_, body))| body.replace("chain c", &format!("chain c{number}")));
    let Err(complaint) = try_out(&all.chain([TYPED_MAP.into()]).collect::<Vec<_>>().join("\n")) else { return Ok(()) };
    if complaint.contains("not permitted") {
        return Err("Services need root, or CAP_NET_ADMIN, to load nftables rules".into());
    }
    for (feature, body) in FEATURES {
        try_out(body).map_err(|complaint| format!("Services need {feature}, which this kernel lacks: {complaint}"))?;
    }
    Err(format!("Services need nft 1.0.6 or later: {complaint}"))
}
