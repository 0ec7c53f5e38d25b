//! The planner's part for spreading replicas out again: one move at a time, and the new pod first.
//!
//! It cannot loop. Only a change from outside starts a round, each move of a round makes the spread strictly more even,
//! and the first move that fails ends the round.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use muster_control::{Backoff, Cache};
use muster_objects::Key;
use muster_objects::placement::{NodeRules, NodeTraits};
use serde::Deserialize;

use crate::exemption;
use crate::host::Host;
use crate::plan::Member;
use crate::ranking::by_deletion_order;
use crate::set::Set;
use crate::slot::{Clock, Slot};

/// How long, beyond `minReadySeconds`, a new pod has to take over.
const PATIENCE: Duration = Duration::from_secs(300);
/// Before a round. The first wait lets the scheduler learn of the node, and the later ones damp a node that flaps.
const ROUNDS: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(1800) };
const FORGIVEN_AFTER: Duration = Duration::from_secs(3600);

/// If it is forgotten, the extra pod of a move is an ordinary surplus.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Since when a round has been called for.
    due_since: Option<Timestamp>,
    /// Whether that round has begun to move pods.
    is_under_way: bool,
    /// Whether something has called for another since the current move began.
    is_due_again: bool,
    /// The rounds that have moved pods lately, and when the last move began.
    rounds: u32,
    moved_at: Timestamp,
    current: Option<Move>,
}

#[derive(Clone, Debug, PartialEq)]
struct Move {
    old_uid: Box<str>,
    new_name: Box<str>,
    generation: i64,
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    /// Makes a pod to take over from this one.
    Start(Member<'a>),
    Finish {
        old: Member<'a>,
        new: Member<'a>,
    },
    GiveUp {
        new: Option<Member<'a>>,
        why: String,
    },
}

#[derive(Debug, Default, PartialEq)]
pub struct Rebalance<'a> {
    pub action: Option<Action<'a>>,
    /// Whether one pod more than `replicas` is accounted for.
    pub has_extra: bool,
    pub again_after: Option<Duration>,
    pub memory: Memory,
}

impl Memory {
    pub fn call_for_round(&mut self, now: Timestamp) {
        if self.current.is_some() {
            self.is_due_again = true;
        } else {
            self.due_since.get_or_insert(now);
        }
    }

    /// Takes note of the pod that an [`Action::Start`] makes.
    pub fn start(&mut self, set: &Set, (_, old): Member<'_>, new_name: &str, now: Timestamp) {
        if !std::mem::replace(&mut self.is_under_way, true) {
            self.rounds = self.recent_rounds(now).saturating_add(1);
        }
        let generation = set.metadata.generation;
        self.current = Some(Move { old_uid: old.uid.clone(), new_name: new_name.into(), generation });
        (self.moved_at, self.is_due_again) = (now, false);
    }

    /// The pod of an [`Action::Start`] was not made.
    pub fn refused(&mut self) {
        self.end_round(self.moved_at);
    }

    fn end_round(&mut self, now: Timestamp) {
        self.due_since = std::mem::take(&mut self.is_due_again).then_some(now);
        (self.is_under_way, self.current) = (false, None);
    }

    fn recent_rounds(&self, now: Timestamp) -> u32 {
        if since(self.moved_at, now) < FORGIVEN_AFTER { self.rounds } else { 0 }
    }
}

/// A clock that was set back ends a wait early and never stretches it.
fn since(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).unsigned_abs()
}

pub fn decide<'a>(
    set: &Set,
    slots: &[Slot<'a>],
    hosts: &Cache<Host>,
    memory: &Memory,
    eviction_timeout: Duration,
    clock: Clock,
) -> Rebalance<'a> {
    if !set.rebalances {
        return Rebalance::default();
    }
    let mut next = Rebalance { memory: memory.clone(), ..Rebalance::default() };
    let Some(due_since) = memory.due_since else { return next };
    let pods = Vec::from_iter(slots.iter().flat_map(|slot| slot.pods.iter().copied()));
    let is_whole = pods.len() == slots.len() && pods.iter().all(|(_, pod)| !pod.lost);
    if let Some(current) = next.memory.current.take() {
        let old = pods.iter().copied().find(|(_, pod)| pod.uid == current.old_uid);
        let (new, others): (Vec<_>, Vec<_>) = pods.iter().partition(|(key, _)| *key.name == *current.new_name);
        let is_undisturbed =
            is_whole && others.len() == set.spec.replicas && set.metadata.generation == current.generation;
        match (old, new.first()) {
            (_, None) => return next.give_up(None, "the new pod has ended".into(), clock),
            (Some(old), Some(&new)) if is_undisturbed => {
                next.memory.current = Some(current);
                return next.follow(old, new, &Spread::new(set, &others, hosts), clock);
            }
            // The move is done, or else the usual rules deal with the extra pod.
            _ => {}
        }
    }
    if !is_whole || pods.len() != set.spec.replicas || !pods.iter().all(|(_, pod)| clock.is_available(pod)) {
        return next;
    }
    let wait = ROUNDS.delay(memory.recent_rounds(clock.now) + 1).saturating_sub(since(due_since, clock.now));
    if !memory.is_under_way && !wait.is_zero() {
        return Rebalance { again_after: Some(wait), ..next };
    }
    let Some(old) = Spread::new(set, &pods, hosts).first_to_move(clock.now) else {
        next.memory.is_due_again = false;
        next.memory.end_round(clock.now);
        return next;
    };
    match exemption::of_set(set, eviction_timeout) {
        Some(why) => next.give_up(None, format!("a replica may need to be the only copy: {why}"), clock),
        None => Rebalance { action: Some(Action::Start(old)), ..next },
    }
}

impl<'a> Rebalance<'a> {
    fn follow(mut self, old: Member<'a>, new: Member<'a>, spread: &Spread<'_, 'a>, clock: Clock) -> Self {
        let (from, to) = (&*old.1.node, &*new.1.node);
        let left = PATIENCE.saturating_add(clock.min_ready).saturating_sub(since(self.memory.moved_at, clock.now));
        let why = if to.is_empty() && new.1.is_unschedulable {
            "the new pod fits on no node".into()
        } else if !to.is_empty() && !spread.is_better(from, to) {
            format!("the new pod was placed on {to}, which is no better than {from}")
        } else if left.is_zero() && clock.is_available(new.1) {
            format!("{} could not be evicted in time, as when a disruption budget forbids it", old.0.name)
        } else if left.is_zero() {
            "the new pod did not become available in time".into()
        } else {
            self.action = clock.is_available(new.1).then_some(Action::Finish { old, new });
            return Self { has_extra: true, again_after: Some(left), ..self };
        };
        self.give_up(Some(new), why, clock)
    }

    fn give_up(mut self, new: Option<Member<'a>>, why: String, clock: Clock) -> Self {
        self.memory.end_round(clock.now);
        let again_after = self.memory.due_since.map(|_| ROUNDS.first);
        Self { has_extra: new.is_some(), action: Some(Action::GiveUp { new, why }), again_after, ..self }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Constraints {
    topology_spread_constraints: Vec<Constraint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Constraint {
    topology_key: Box<str>,
}

/// The replicas under each value of a node label.
struct Domains<'h> {
    label: Box<str>,
    counts: HashMap<Option<&'h str>, usize>,
}

/// Where the replicas are, and where the template would have them.
struct Spread<'h, 'a> {
    hosts: &'h Cache<Host>,
    rules: NodeRules,
    on_node: BTreeMap<&'a str, Vec<Member<'a>>>,
    /// One for each spread constraint.
    domains: Vec<Domains<'h>>,
}

impl<'h, 'a> Spread<'h, 'a> {
    fn new(set: &Set, pods: &[Member<'a>], hosts: &'h Cache<Host>) -> Self {
        let template = set.spec.template.spec.as_ref().map_or("{}", |raw| raw.get());
        let rules = serde_json::from_str(template).unwrap_or_default();
        let mut spread = Self { hosts, rules, on_node: BTreeMap::new(), domains: Vec::new() };
        pods.iter().for_each(|&member @ (_, pod)| spread.on_node.entry(&pod.node).or_default().push(member));
        let constraints: Constraints = serde_json::from_str(template).unwrap_or_default();
        for Constraint { topology_key } in constraints.topology_spread_constraints {
            let mut counts = HashMap::new();
            for (node, pods) in &spread.on_node {
                let value = spread.traits(node).and_then(|node| node.labels.get(&topology_key));
                *counts.entry(value).or_default() += pods.len();
            }
            spread.domains.push(Domains { label: topology_key, counts });
        }
        spread
    }

    fn traits(&self, node: &str) -> Option<&'h NodeTraits> {
        self.hosts.get(&Key::cluster_wide(node)).map(|host| &host.traits)
    }

    fn count(&self, node: &str) -> usize {
        self.on_node.get(node).map_or(0, Vec::len)
    }

    fn is_better(&self, from: &str, to: &str) -> bool {
        self.traits(from).zip(self.traits(to)).is_some_and(|(from, to)| self.gains(from, to))
    }

    /// Whether a move evens the nodes out, at no cost to what the template prefers or to its other spreads.
    fn gains(&self, from: &NodeTraits, to: &NodeTraits) -> bool {
        let appeal = |node| (Reverse(self.rules.untolerated(node).count()), self.rules.liking(node));
        let keeps_even = |Domains { label, counts }: &Domains<'_>| {
            let (from, to) = (from.labels.get(label), to.labels.get(label));
            from == to || (to.is_some() && counts.get(&from) > counts.get(&to))
        };
        self.count(&from.name) >= self.count(&to.name) + 2
            && appeal(to) >= appeal(from)
            && self.domains.iter().all(keeps_even)
    }

    /// Of the fullest node that has somewhere better for a pod, the pod that is cheapest to lose.
    fn first_to_move(&self, now: Timestamp) -> Option<Member<'a>> {
        let open = self.hosts.iter().map(|(_, host)| host).filter(|host| host.is_open && !host.is_under_pressure);
        let mut targets = Vec::from_iter(open.map(|host| &host.traits).filter(|node| self.rules.may_start_on(node)));
        targets.sort_by_key(|node| self.count(&node.name));
        let mut sources = Vec::from_iter(&self.on_node);
        sources.sort_by_key(|(_, pods)| Reverse(pods.len()));
        sources.into_iter().find_map(|(node, pods)| {
            let from = self.traits(node)?;
            let mut emptier = targets.iter().take_while(|to| self.count(&to.name) + 2 <= pods.len());
            let ranked = emptier.any(|to| self.gains(from, to)).then(|| by_deletion_order(pods.clone(), now))?;
            ranked.into_iter().find(|(_, pod)| exemption::of_pod(pod).is_none())
        })
    }
}

#[cfg(test)]
mod tests;
