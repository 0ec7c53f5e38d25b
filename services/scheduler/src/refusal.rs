//! Why a node refuses a pod: in Kubernetes' words, and with the numbers.

use std::borrow::Cow;
use std::collections::HashMap;

use muster_objects::error::shortened;
use muster_objects::placement::Taint;
use muster_objects::resources::{CPU, PODS};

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
                let (unit, free) = (if resource == CPU { "m" } else { "" }, (allocatable - taken).max(0));
                format!("needs {wanted}{unit}, and {free}{unit} of {allocatable}{unit} is free")
            }
            Self::VolumeElsewhere { claim } | Self::NoVolume { claim } => format!("for the claim {claim}"),
            Self::Unlabelled { key } => format!("it has no label {key}"),
            Self::Skewed { key, skew, max_skew } => format!("the skew by {key} would be {skew}, and may be {max_skew}"),
            Self::NotNear { key } => format!("no matching pod shares its {key}"),
            Self::NotApart { key, pods } => format!("{pods} matching pod(s) share its {key}"),
            Self::Repelled { key, pods } => format!("{pods} pod(s) that refuse this one share its {key}"),
        }
    }

    /// Whether taking pods off the node could help.
    pub fn may_yield_to_preemption(self) -> bool {
        use Refusal::{Insufficient, NotApart, PortTaken, Repelled, Skewed};
        matches!(self, PortTaken(_) | Insufficient { .. } | Skewed { .. } | NotApart { .. } | Repelled { .. })
    }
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
