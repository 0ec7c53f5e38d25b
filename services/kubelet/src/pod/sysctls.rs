//! Which kernel parameters a pod may set.

use k8s_openapi::api::core::v1::Pod;

use super::plan::Bar;
use super::spec::PodExt;

pub const FORBIDDEN: &str = "SysctlForbidden";
/// Those that Kubernetes lets any pod set, since they affect no other.
const SAFE: [&str; 12] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];
/// The kernel keeps only these apart for each pod.
const NAMESPACED: [&str; 5] = ["fs.mqueue.", "kernel.msg", "kernel.sem", "kernel.shm", "net."];

/// Each name, in its dotted form, with its value.
pub fn of(pod: &Pod) -> impl Iterator<Item = (String, String)> {
    let all = pod.spec().security_context.iter().flat_map(|context| context.sysctls.iter().flatten());
    all.map(|sysctl| (dotted(&sysctl.name), sysctl.value.clone()))
}

/// The first separator tells the form. The other one is part of a name, as in `net/ipv4/conf/eth0.7/rp_filter`.
fn dotted(name: &str) -> String {
    if name.matches(['.', '/']).next() != Some("/") {
        return name.into();
    }
    let swap = |each| match each {
        '/' => '.',
        '.' => '/',
        other => other,
    };
    name.chars().map(swap).collect()
}

/// Reads a name, or a prefix that ends in `*`.
pub fn pattern(text: &str) -> Result<String, String> {
    let pattern = dotted(text);
    if pattern.trim_end_matches('*').contains('*') || pattern.ends_with("**") {
        Err("only a final * is allowed".into())
    } else if NAMESPACED.iter().any(|prefix| pattern.starts_with(prefix)) {
        Ok(pattern)
    } else {
        Err(format!("it would change the whole machine: it must start with one of {}", NAMESPACED.join(", ")))
    }
}

/// `allowed` holds patterns.
pub fn objection(pod: &Pod, allowed: &[String]) -> Option<Bar> {
    let why = of(pod).find_map(|(name, _)| {
        let covers = |pattern: &str| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start));
        let is_hosts = if name.starts_with("net.") { pod.on_host_network() } else { pod.spec().host_ipc == Some(true) };
        if !SAFE.into_iter().chain(allowed.iter().map(String::as_str)).any(covers) {
            Some(format!("{name:?} not allowlisted"))
        } else {
            is_hosts.then(|| format!("{name:?} not allowed in a namespace of the host"))
        }
    })?;
    Some(Bar::Rejected { reason: FORBIDDEN.into(), message: format!("Pod was rejected: forbidden sysctl: {why}") })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn a_sysctl_must_be_safe_or_allowed_and_stay_within_the_pod() {
        let passes = |name: &str, host: bool| {
            let context = json!({"sysctls": [{"name": name, "value": "1"}]});
            let allowed = ["kernel.msg*", "net/core/somaxconn"].map(|text| pattern(text).unwrap());
            objection(&pod_with(json!({"hostNetwork": host, "securityContext": context})), &allowed).is_none()
        };
        assert!(passes("net/ipv4/tcp_syncookies", false) && passes("net.core.somaxconn", false));
        assert!(passes("kernel.msgmax", true) && !passes("net.ipv4.tcp_syncookies", true));
        assert!(!passes("kernel.shmmax", false) && !passes("net.core.somaxconn2", false));
        assert_eq!(dotted("net/ipv4/conf/eth0.7/rp_filter"), "net.ipv4.conf.eth0/7.rp_filter");
        assert!(["*", "kernel.*", "vm.swappiness", "net.*.x"].iter().all(|text| pattern(text).is_err()));
    }
}
