//! Why a node refuses a pod: in Kubernetes' words, and with the numbers.

use std::borrow::Cow;
use std::collections::HashMap;

use muster_objects::Quantity;
use muster_objects::error::shortened;
use muster_objects::placement::Taint;
use muster_objects::resources::{CPU, EPHEMERAL_STORAGE, HUGE_PAGES, MEMORY, PODS};

use crate::pod::HostPort;

/// Nodes may have as many different taints as there are nodes.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub enum Refusal<'a> {
    NotReady,
    Lost,
    Cordoned,
    Tainted(&'a Taint),
    NotSelected,
    PortTaken(&'a HostPort),
    Insufficient { resource: &'a str, wanted: i128, taken: i128, allocatable: i128 },
    VolumeElsewhere { claim: &'a str },
    NoVolume { claim: &'a str },
    Unlabelled { key: &'a str },
    Skewed { key: &'a str, skew: i64, max_skew: i64 },
    NotNear { key: &'a str },
    NotApart { key: &'a str, pods: i64 },
    Repelled { key: &'a str, pods: i64 },
}

impl Refusal<'_> {
    pub fn reason(self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::NotReady => "node(s) were not ready",
            Self::Lost => "node(s) were lost",
            Self::Cordoned => "node(s) were unschedulable",
            Self::Tainted(Taint { key, value, .. }) => {
                return format!("node(s) had untolerated taint {{{key}: {value}}}").into();
            }
            Self::NotSelected => "node(s) didn't match Pod's node affinity/selector",
            Self::PortTaken(_) => "node(s) didn't have free ports for the requested pod ports",
            Self::Insufficient { resource: PODS, .. } => "Too many pods",
            Self::Insufficient { resource, .. } => return format!("Insufficient {resource}").into(),
            Self::VolumeElsewhere { .. } => "node(s) didn't match PersistentVolume's node affinity",
            Self::NoVolume { .. } => "node(s) didn't find available persistent volumes to bind",
            Self::Unlabelled { .. } => "node(s) didn't match pod topology spread constraints (missing required label)",
            Self::Skewed { .. } => "node(s) didn't match pod topology spread constraints",
            Self::NotNear { .. } => "node(s) didn't match pod affinity rules",
            Self::NotApart { .. } => "node(s) didn't match pod anti-affinity rules",
            Self::Repelled { .. } => "node(s) didn't satisfy existing pods anti-affinity rules",
        })
    }

    pub fn detail(self) -> String {
        match self {
            Self::NotReady | Self::Lost | Self::Cordoned | Self::NotSelected => String::new(),
            Self::Tainted(taint) => format!("its effect is {}", taint.effect),
            Self::PortTaken(port) => format!("{}/{} is taken", port.number, port.protocol),
            Self::Insufficient { resource, wanted, taken, allocatable } => {
                let free = amount(resource, (allocatable - taken).max(0), Round::Down);
                let (wanted, all) = (amount(resource, wanted, Round::Up), amount(resource, allocatable, Round::Down));
                format!("needs {wanted}, and {free} of {all} is free")
            }
            Self::VolumeElsewhere { claim } | Self::NoVolume { claim } => format!("for the claim {claim}"),
            Self::Unlabelled { key } => format!("it has no label {key}"),
            Self::Skewed { key, skew, max_skew } => format!("the skew by {key} would be {skew}, and may be {max_skew}"),
            Self::NotNear { key } => format!("no matching pod shares its {key}"),
            Self::NotApart { key, pods } => format!("{pods} matching pod(s) share its {key}"),
            Self::Repelled { key, pods } => format!("{pods} pod(s) that refuse this one share its {key}"),
        }
    }

    /// What would lift it, as an order in lower case.
    pub fn remedy(self) -> String {
        match self {
            Self::NotReady | Self::Lost => "bring the node back".into(),
            Self::Cordoned => "uncordon the node".into(),
            Self::Tainted(Taint { key, effect, .. }) => format!("tolerate the taint {key}:{effect}, or remove it"),
            Self::NotSelected => {
                "label the node as the pod's nodeSelector or node affinity asks, or loosen that".into()
            }
            Self::PortTaken(port) => format!("use another host port than {}", port.number),
            Self::Insufficient { resource: PODS, wanted, taken, allocatable } => {
                format!("take {} pod(s) off the node", wanted + taken - allocatable)
            }
            Self::Insufficient { resource, wanted, taken, allocatable } => {
                let (free, missing) = (allocatable - taken, amount(resource, wanted + taken - allocatable, Round::Up));
                let lower = format!("lower the pod's {resource} request to {}", amount(resource, free, Round::Down));
                match (free > 0, wanted <= allocatable) {
                    (true, true) => format!("{lower}, or free {missing} on the node"),
                    (true, false) => lower,
                    (false, true) => format!("free {missing} of {resource} on the node"),
                    (false, false) => format!("drop the pod's {resource} request, or give the node {missing} more"),
                }
            }
            Self::VolumeElsewhere { claim } => format!("give the claim {claim} a volume that this node can reach"),
            Self::NoVolume { claim } => format!("add a volume on this node that suits the claim {claim}"),
            Self::Unlabelled { key } => format!("give the node a label {key}"),
            Self::Skewed { key, skew, .. } => format!("raise the maxSkew for {key} to {skew}"),
            Self::NotNear { key } => format!("start a pod that the affinity selects in the same {key}"),
            Self::NotApart { key, .. } => format!("make the pod's anti-affinity by {key} preferred, and not required"),
            Self::Repelled { key, pods } => format!("move the {pods} pod(s) that refuse this one out of its {key}"),
        }
    }

    /// Roughly how large its remedy is, in thousandths of one change to the pod. A shortage counts the share of the
    /// request that is missing. What a node's keeper has decided, and what is broken, count for more.
    pub fn distance(self) -> i128 {
        match self {
            Self::Insufficient { wanted, taken, allocatable, .. } => {
                ((wanted + taken - allocatable).saturating_mul(1000) / wanted.max(1)).clamp(1, 1500)
            }
            Self::NotReady | Self::Lost | Self::VolumeElsewhere { .. } => 3000,
            Self::Cordoned | Self::Tainted(_) | Self::NotSelected => 1200,
            _ => 1000,
        }
    }

    /// Whether taking pods off the node could help.
    pub fn may_yield_to_preemption(self) -> bool {
        use Refusal::{Insufficient, NotApart, PortTaken, Repelled, Skewed};
        matches!(self, PortTaken(_) | Insufficient { .. } | Skewed { .. } | NotApart { .. } | Repelled { .. })
    }
}

#[derive(Clone, Copy)]
enum Round {
    Up,
    Down,
}

/// As a pod would ask for it. Sizes are rounded to whole mebibytes, the way that keeps advice true.
fn amount(resource: &str, amount: i128, round: Round) -> String {
    const MEBIBYTE: i128 = 1 << 20;
    let is_size = [MEMORY, EPHEMERAL_STORAGE].contains(&resource) || resource.starts_with(HUGE_PAGES);
    if !is_size || amount < MEBIBYTE {
        return format!("{amount}{}", if resource == CPU { "m" } else { "" });
    }
    let rounded =
        amount.saturating_add(if matches!(round, Round::Up) { MEBIBYTE - 1 } else { 0 }) / MEBIBYTE * MEBIBYTE;
    Quantity::from_bytes(rounded.try_into().unwrap_or(i64::MAX)).to_string()
}

/// Such as `0/3 nodes are available: 3 Insufficient cpu.`
pub fn summary(nodes: usize, reasons: HashMap<Cow<str>, usize>) -> String {
    if nodes == 0 {
        return "no nodes available to schedule pods".into();
    }
    let mut reasons = Vec::from_iter(reasons.iter().filter(|it| *it.1 > 0).map(|(reason, n)| format!("{n} {reason}")));
    reasons.sort();
    shortened(format!("0/{nodes} nodes are available: {}.", reasons.join(", ")), MAX_MESSAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_for_a_shortage_is_rounded_so_that_following_it_is_enough() {
        let short = |wanted, taken| Refusal::Insufficient { resource: MEMORY, wanted, taken, allocatable: 4 << 30 };
        let tight = short(2 << 30, (3 << 30) + 1);
        assert_eq!(tight.detail(), "needs 2Gi, and 1023Mi of 4Gi is free");
        assert_eq!(tight.remedy(), "lower the pod's memory request to 1023Mi, or free 1025Mi on the node");
        assert_eq!(short(5 << 30, 0).remedy(), "lower the pod's memory request to 4Gi");
        assert_eq!(short(1 << 30, 4 << 30).remedy(), "free 1Gi of memory on the node");
        assert!(short(5 << 30, 0).distance() < tight.distance() && tight.distance() < Refusal::Cordoned.distance());
    }
}
