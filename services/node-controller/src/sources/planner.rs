//! Which Nodes to register, update and remove. It does no I/O, and its times count from the start of the term.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use muster_control::{Cache, Change, Outcome, Plan, Severity, Subject, writes};
use muster_objects::resources::{CPU, MEMORY};
use muster_objects::well_known::NODES;
use muster_objects::{Key, Quantity, Reason};
use muster_proto::v1::Target;

use super::entry::{Entry, unchanged};
use super::flags::{ProviderName, SourceFlags};
use super::machine::Machine;
use super::view::{Node, Voice};
use crate::fleet::{Event, Name};

/// Stands for `--machines` where a provider's name would.
const STATIC: &str = "static";
/// A stored silence may be from before an election or a repaired link. This many give the kubelet time to end it.
const SILENCES_BEFORE_REMOVAL: u32 = 3;

#[derive(Clone)]
pub struct Policy {
    provider: Option<ProviderName>,
    pub capacity: [(&'static str, Quantity); 2],
    pub kubelet_port: u16,
    retries: u32,
    period: Duration,
    /// How many lists in a row must find a node gone. Counting them leaves out any time for which this process stood.
    pub lists_before_removal: u32,
}

impl Policy {
    pub fn new(flags: &SourceFlags, silence: Duration) -> Self {
        let periods = (SILENCES_BEFORE_REMOVAL * silence).div_duration_f64(flags.node_sync_period).ceil();
        Self {
            provider: flags.cloud_provider,
            capacity: [(CPU, Quantity::from_millis(flags.node_milli_cpu.into())), (MEMORY, flags.node_memory)],
            kubelet_port: flags.node_kubelet_port,
            retries: flags.register_retry_count,
            period: flags.node_sync_period,
            lists_before_removal: (periods as u32).saturating_add(1),
        }
    }

    pub fn source(&self) -> &'static str {
        self.provider.map_or(STATIC, ProviderName::as_str)
    }
}

enum Purpose {
    Register,
    Remove(Subject),
}

pub struct Planner {
    policy: Policy,
    /// From the last list that the provider gave.
    entries: BTreeMap<Name, Entry>,
    /// For how many lists in a row each node has been gone.
    gone: BTreeMap<Name, u32>,
    sent: HashMap<Name, Purpose>,
}

impl Planner {
    pub fn new(policy: Policy) -> Self {
        let (entries, gone, sent) = Default::default();
        Self { policy, entries, gone, sent }
    }

    pub fn changed(&mut self, Change { key, old, new }: Change<Node>, now: Duration) -> Name {
        if !old.zip(new.as_ref()).is_some_and(|(old, new)| old.uid == new.uid && old.voice == new.voice) {
            self.gone.remove(&key.name);
        }
        if let Some(entry) = self.entries.get_mut(&key.name) {
            // A deleted Node stays away for a period, in which its pods are removed.
            (entry.refusals, entry.register_at) = (0, now + self.policy.period);
        }
        key.name
    }

    /// Gives the nodes that need a plan.
    pub fn listed(&mut self, machines: BTreeMap<Name, Machine>, nodes: &Cache<Node>) -> Vec<Name> {
        let (mut earlier, mut concerned) = (std::mem::take(&mut self.entries), Vec::new());
        for (name, machine) in machines {
            let entry = match earlier.remove(&name) {
                Some(entry) if entry.machine == machine => entry,
                other => {
                    concerned.push(name.clone());
                    let register_at = other.map_or(Duration::ZERO, |entry| entry.register_at);
                    Entry { machine, resolved: Vec::new(), refusals: 0, register_at }
                }
            };
            self.entries.insert(name, entry);
        }
        let count = |name: &Name| self.gone.get(name).map_or(1, |lists| lists.saturating_add(1));
        self.gone = self.find_gone(nodes).map(|name| (name.clone(), count(name))).collect();
        concerned.extend(self.gone.keys().cloned());
        concerned
    }

    pub fn provider_failed(&mut self) {
        self.gone.clear();
    }

    /// Gives the node if it needs a plan.
    pub fn resolved(&mut self, name: Name, mut addresses: Vec<IpAddr>) -> Option<Name> {
        let entry = self.entries.get_mut(&name).filter(|_| !addresses.is_empty())?;
        // Servers rotate their answers.
        addresses.sort_unstable_by_key(|ip| (ip.is_loopback(), *ip));
        (std::mem::replace(&mut entry.resolved, addresses) != entry.resolved).then_some(name)
    }

    /// `nodes` must show the outcome of the previous plan for this name.
    pub fn plan(&mut self, name: &Name, nodes: &Cache<Node>, now: Duration) -> Plan {
        let key = Key::cluster_wide(name);
        let is_gone = self.gone.get(name).is_some_and(|lists| *lists >= self.policy.lists_before_removal);
        let write = match (self.entries.get(name), nodes.get(&key)) {
            (Some(entry), None) if entry.refusals > self.policy.retries => None,
            (Some(entry), None) if now < entry.register_at => {
                return Plan { writes: Vec::new(), again_after: Some(entry.register_at - now) };
            }
            (Some(entry), None) => {
                self.sent.insert(name.clone(), Purpose::Register);
                Some(entry.creation(name, &self.policy))
            }
            (Some(entry), Some(node)) if node.provider.is_some() => {
                entry.redirection(name, node, &self.policy).or_else(|| entry.status_update(name, node, &self.policy))
            }
            (None, Some(node)) if is_gone => {
                self.sent.insert(name.clone(), Purpose::Remove(Subject::new("Node", &key, &node.uid)));
                Some(writes::delete(Target::new(NODES, "", name), unchanged(node), None))
            }
            _ => None,
        };
        Plan { writes: Vec::from_iter(write), again_after: None }
    }

    pub fn applied(&mut self, name: &Name, outcomes: &[Outcome], now: Duration) -> Option<Event> {
        match (self.sent.remove(name)?, &outcomes.first()?.result) {
            (Purpose::Register, Err(error)) if !matches!(error.reason, Reason::AlreadyExists | Reason::NotLeader) => {
                let entry = self.entries.get_mut(name)?;
                (entry.refusals, entry.register_at) = (entry.refusals.saturating_add(1), now + self.policy.period);
                (entry.refusals > self.policy.retries).then(|| Event {
                    subject: Subject::new("Node", &Key::cluster_wide(name), ""),
                    severity: Severity::Warning,
                    reason: "RegistrationFailed",
                    message: format!("Giving up after {} retries: {error}", self.policy.retries),
                })
            }
            (Purpose::Remove(subject), Ok(_)) => {
                let message =
                    format!("The provider {} no longer lists the node, and it is silent", self.policy.source());
                Some(Event { subject, severity: Severity::Normal, reason: "DeletingNode", message })
            }
            _ => None,
        }
    }

    /// The nodes that the provider made and no longer lists, and whose silence is their own.
    ///
    /// To a controller that is cut off all nodes are silent, and the same fault may empty the provider's list. So
    /// either witnesses have confirmed the loss, or most of the nodes that are still listed answer.
    fn find_gone<'a>(&'a self, nodes: &'a Cache<Node>) -> impl Iterator<Item = &'a Name> {
        let listed_with = |voice| {
            nodes.iter().filter(|(key, node)| node.voice == voice && self.entries.contains_key(&key.name)).count()
        };
        let is_in_touch = listed_with(Voice::Answering) > listed_with(Voice::Silent);
        let is_silent = move |node: &Node| match node.voice {
            Voice::NeverHeard => true,
            Voice::Answering => false,
            Voice::Silent => node.is_confirmed_lost || is_in_touch,
        };
        let provider = self.policy.provider.map(ProviderName::as_str);
        let own = nodes.iter().filter(move |(_, node)| provider.is_some() && node.provider.as_deref() == provider);
        own.filter(move |(key, node)| !self.entries.contains_key(&key.name) && !node.is_deleting && is_silent(node))
            .map(|(key, _)| &key.name)
    }
}
