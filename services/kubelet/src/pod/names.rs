//! The names that a pod has and can look up: its host name, `/etc/hosts` and `/etc/resolv.conf`.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::api::core::v1::Pod;
use muster_objects::network::CLUSTER_DOMAIN;

use super::spec::PodExt;

/// The limits of glibc's resolver, which Kubernetes keeps to.
const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;
/// The kernel's limit.
const MAX_KERNEL_HOSTNAME_BYTES: usize = 64;

/// What a `resolv.conf` says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolver {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

impl Resolver {
    pub fn parse(text: &str) -> Self {
        let mut found = Self::default();
        for line in text.lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace().map(str::to_owned);
            match words.next().as_deref() {
                Some("nameserver") => found.servers.extend(words.next()),
                Some("search" | "domain") => found.searches = words.filter(|domain| domain != ".").collect(),
                Some("options") => found.options.extend(words),
                _ => {}
            }
        }
        found
    }

    /// `self` is the node's own, and `cluster` is where the node answers for the cluster's names.
    pub fn for_pod(mut self, pod: &Pod, cluster: Ipv4Addr) -> Self {
        match (pod.spec().dns_policy.as_deref(), pod.on_host_network()) {
            (Some("None"), _) => self = Self::default(),
            (Some("Default"), false) => {
                // Inside a pod, loopback is the pod's own. The node's name server forwards to the same place.
                self.servers.retain(|server| !server.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()));
                if self.servers.is_empty() {
                    self.servers.push(cluster.to_string());
                }
            }
            (Some("ClusterFirstWithHostNet"), _) | (_, false) => {
                let own = [format!("{}.svc.", pod.namespace()), "svc.".into(), String::new()];
                self.searches.splice(..0, own.map(|start| start + CLUSTER_DOMAIN));
                (self.servers, self.options) = (vec![cluster.to_string()], vec!["ndots:5".into()]);
            }
            (_, true) => {}
        }
        if let Some(config) = &pod.spec().dns_config {
            self.servers.extend(config.nameservers.iter().flatten().cloned());
            self.searches.extend(config.searches.iter().flatten().cloned());
            for option in config.options.iter().flatten() {
                let name = option.name.as_deref().unwrap_or_default();
                self.options.retain(|each| each.split(':').next() != Some(name));
                self.options.push(option.value.as_ref().map_or(name.into(), |value| format!("{name}:{value}")));
            }
        }
        self.tidied()
    }

    fn tidied(mut self) -> Self {
        for list in [&mut self.servers, &mut self.searches, &mut self.options] {
            let mut seen = HashSet::new();
            list.retain(|word| is_word(word) && seen.insert(word.clone()));
        }
        self.servers.truncate(MAX_SERVERS);
        self.searches.truncate(MAX_SEARCHES);
        while self.searches.join(" ").len() > MAX_SEARCH_BYTES {
            self.searches.pop();
        }
        self
    }
}

/// Anything else would spill into the next field or line of a file.
fn is_word(text: &str) -> bool {
    !text.is_empty() && !text.contains(|each: char| each.is_whitespace() || each.is_control())
}

/// Only a pod with a subdomain has one.
fn full_name(pod: &Pod) -> Option<String> {
    let subdomain = pod.spec().subdomain.as_deref().filter(|subdomain| is_word(subdomain))?;
    Some(format!("{}.{subdomain}.{}.svc.{CLUSTER_DOMAIN}", pod.hostname(), pod.namespace()))
}

/// What `hostname` prints in the pod. Empty for the node's own.
pub fn kernel_hostname(pod: &Pod) -> Result<String, String> {
    match full_name(pod).filter(|_| pod.spec().set_hostname_as_fqdn == Some(true)) {
        _ if pod.on_host_network() => Ok(String::new()),
        Some(name) if name.len() > MAX_KERNEL_HOSTNAME_BYTES => Err(format!(
            "FQDN {name} is too long ({MAX_KERNEL_HOSTNAME_BYTES} characters is the max, {} characters requested)",
            name.len()
        )),
        name => Ok(name.unwrap_or_else(|| pod.hostname().into())),
    }
}

/// A pod on the host's network that adds no alias has the node's.
pub fn has_own_hosts_file(pod: &Pod) -> bool {
    !pod.on_host_network() || pod.spec().host_aliases.iter().flatten().next().is_some()
}

/// `of_node` is the node's own `/etc/hosts`, which a pod on the host's network starts from.
pub fn hosts_file(pod: &Pod, address: Option<&str>, of_node: &str) -> String {
    let mut text = match pod.on_host_network() {
        true => format!("{}\n", of_node.trim_end()),
        false => "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n".into(),
    };
    let own_names = full_name(pod).into_iter().chain([pod.hostname().into()]).collect();
    let own = address.filter(|_| !pod.on_host_network()).map(|address| (address, own_names));
    let aliases = pod.spec().host_aliases.iter().flatten();
    let aliases = aliases.map(|alias| (alias.ip.as_str(), alias.hostnames.clone().unwrap_or_default()));
    for (address, mut names) in own.into_iter().chain(aliases) {
        names.retain(|name| is_word(name));
        if is_word(address) && !names.is_empty() {
            text += &format!("{address}\t{}\n", names.join("\t"));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::pod_with;

    const NODE: &str =
        "# ours\nnameserver 127.0.0.53\nnameserver 192.0.2.1 # second\nsearch old\nsearch lan\noptions edns0";

    fn lines(node: &str, spec: Value) -> [String; 3] {
        let found = Resolver::parse(node).for_pod(&pod_with(spec), Ipv4Addr::new(10, 244, 1, 1));
        [found.servers, found.searches, found.options].map(|list| list.join(" "))
    }

    #[test]
    fn the_policy_and_the_network_choose_the_name_servers() {
        let cluster = ["10.244.1.1", "shop.svc.cluster.local svc.cluster.local cluster.local lan", "ndots:5"];
        let node = ["127.0.0.53 192.0.2.1", "lan", "edns0"];
        let table = [
            ("ClusterFirst", false, cluster),
            ("ClusterFirst", true, node),
            ("ClusterFirstWithHostNet", true, cluster),
            ("Default", true, node),
            ("Default", false, ["192.0.2.1", "lan", "edns0"]),
            ("None", false, ["", "", ""]),
        ];
        for (policy, on_host, expected) in table {
            assert_eq!(lines(NODE, json!({"dnsPolicy": policy, "hostNetwork": on_host})), expected, "{policy}");
        }
    }

    #[test]
    fn a_node_with_only_a_loopback_name_server_forwards_for_its_pods() {
        assert_eq!(lines("nameserver 127.0.0.11\nnameserver ::1", json!({"dnsPolicy": "Default"}))[0], "10.244.1.1");
    }

    #[test]
    fn a_dns_config_is_merged_within_the_resolvers_limits() {
        let config = json!({
            "nameservers": ["192.0.2.7", "192.0.2.7", "192.0.2.8", "192.0.2.9"],
            "searches": ["cluster.local", "two words", "extra"],
            "options": [{"name": "ndots", "value": "2"}, {"name": "rotate"}],
        });
        let searches = "shop.svc.cluster.local svc.cluster.local cluster.local extra";
        assert_eq!(
            lines("", json!({"dnsConfig": config})),
            ["10.244.1.1 192.0.2.7 192.0.2.8", searches, "ndots:2 rotate"]
        );
    }

    #[test]
    fn the_hosts_file_names_the_pod_and_its_aliases() {
        let aliases = json!([{"ip": "192.0.2.5", "hostnames": ["db", "a\nb", "db.lan"]}]);
        let own = hosts_file(&pod_with(json!({"subdomain": "set", "hostAliases": aliases})), Some("10.0.0.2"), "node");
        assert!(own.ends_with("10.0.0.2\tapp.set.shop.svc.cluster.local\tapp\n192.0.2.5\tdb\tdb.lan\n"), "{own}");
        let shared = hosts_file(&pod_with(json!({"hostNetwork": true, "hostAliases": aliases})), None, "::1 node");
        assert_eq!(shared, "::1 node\n192.0.2.5\tdb\tdb.lan\n");
    }

    #[test]
    fn the_full_name_is_the_host_name_on_request_if_it_fits() {
        let name =
            |subdomain: &str| kernel_hostname(&pod_with(json!({"subdomain": subdomain, "setHostnameAsFQDN": true})));
        assert_eq!((name("set").unwrap(), name("").unwrap()), ("app.set.shop.svc.cluster.local".into(), "app".into()));
        assert!(name(&"x".repeat(50)).unwrap_err().contains("too long"));
    }
}
