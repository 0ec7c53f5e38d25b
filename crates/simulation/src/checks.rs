//! What must hold after each commit, and at the end. `docs/simulation.md` states each check in words.

use std::collections::BTreeSet;

use anyhow::Result;
use muster_store::simulated::Committed;

use crate::books::{Books, Pod, Set, WHOLE};
use crate::calls::Call;
use crate::network::Party;
use crate::processes::{NODE_CONTROLLER, REPLICATION_CONTROLLER, ROLES};
use crate::world::World;
use crate::{Check, Violation};

type Verdict = Result<(), Violation>;

impl World<'_> {
    /// Enters a change in the books, and judges it.
    pub fn audit(&mut self, call: &Call, change: Committed) -> Result<()> {
        let (resource, name, used) = (change.resource, change.key.name.clone(), self.books.usage());
        self.report.absorb(self.now, &change.json);
        self.count("changes");
        let old = self.books.enter(change)?;
        if self.report.trace.is_some() {
            let summary = self.summary(resource, &name);
            self.note(format_args!("{:?} writes {resource}/{name}: {summary}", call.from));
        }
        if resource != "pods" {
            return Ok(());
        }
        let new = self.books.pods.get(&name);
        if let Some(what) = classify(call.from, old.as_ref(), new) {
            self.report.count(self.now, what);
        }
        match (&old, new) {
            (None, Some(new)) if new.covers().is_some() => check_spare(&self.books, new)?,
            (None, Some(new)) => check_slots(&self.books, new, call.sets_seen)?,
            (Some(old), Some(new)) if old.spec.node_name != new.spec.node_name => {
                self.check_room(&new.spec.node_name)?
            }
            _ => {}
        }
        let (now, Some(quota)) = (self.books.usage(), &self.books.quota) else { return Ok(()) };
        // A user may lower a quota below what is used. Then nothing more may be used.
        let hard = quota.spec.hard;
        let is_within = now.pods <= hard.pods.max(used.pods) && now.cpu <= hard.cpu.max(used.cpu);
        Ok(Check::Quota
            .require(is_within, format_args!("{name} takes usage from {used:?} to {now:?}, past {hard:?}"))?)
    }

    fn check_room(&self, node: &str) -> Verdict {
        let pods = self.books.pods_on(node).filter(|pod| pod.is_active()).count();
        let fits = self.kubelets.iter().any(|kubelet| *kubelet.name == *node && pods <= kubelet.room);
        Check::Room.require(fits, format_args!("{node} has no room for {pods} pods"))
    }

    pub fn check_converged(&self) -> Verdict {
        let (books, mut has_room) = (&self.books, false);
        for (index, kubelet) in self.kubelets.iter().enumerate() {
            let (name, node) = (&kubelet.name, books.nodes.get(&kubelet.name));
            let is_alive = self.network.is_running(Party::Node(index));
            let is_shown = match is_alive {
                true => node.is_some_and(|node| node.is_ready() && node.spec.taints.is_empty()),
                false => node.is_none_or(|node| !node.is_ready() && !node.spec.taints.is_empty()),
            };
            Check::Convergence.require(is_shown, format_args!("{name} has the wrong readiness or taints"))?;
            for pod in books.pods_on(name).filter(|pod| !pod.is_finished()) {
                let is_settled =
                    if is_alive { pod.is_active() && pod.is_ready() && !pod.is_lost() } else { !pod.is_active() };
                Check::Convergence.require(is_settled, format_args!("{} on {name} is unsettled", pod.metadata.name))?;
            }
            has_room |= is_alive && books.pods_on(name).filter(|pod| !pod.is_finished()).count() < kubelet.room;
        }
        let is_waiting = books.pods_on("").any(Pod::is_active);
        Check::Convergence.require(!(is_waiting && has_room), format_args!("a pod waits, though a node has room"))?;
        books.sets.values().try_for_each(|set| check_whole(books, set))?;
        let is_shown = books.quota.as_ref().is_none_or(|quota| quota.status.used == books.usage());
        Check::Convergence.require(is_shown, format_args!("the quota does not show {:?}", books.usage()))
    }

    fn summary(&self, resource: &str, name: &str) -> String {
        let books = &self.books;
        let summary = match resource {
            "pods" => books.pods.get(name).map(Pod::summary),
            "nodes" => {
                books.nodes.get(name).map(|it| format!("ready {}, {} taints", it.is_ready(), it.spec.taints.len()))
            }
            "replicationcontrollers" => (books.sets.get(name)).map(|it| {
                format!("wants {}, has {}, {} ready", it.spec.replicas, it.status.replicas, it.status.ready_replicas)
            }),
            "resourcequotas" => books.quota.as_ref().map(|it| format!("{:?} of {:?}", it.status.used, it.spec.hard)),
            _ => Some("stored".into()),
        };
        summary.unwrap_or_else(|| "removed".into())
    }
}

/// A planner cannot know of a scaling that it has not seen, so the highest count since its view is allowed.
fn check_slots(books: &Books, new: &Pod, sets_seen: u64) -> Verdict {
    let scales = books.scales.get(new.set()).map_or(&[][..], Vec::as_slice);
    let seen = scales.partition_point(|(version, _)| *version <= sets_seen).saturating_sub(1);
    let allowed = scales.iter().skip(seen).map(|(_, replicas)| *replicas).max().unwrap_or(0);
    let slots = books.active_pods_of(new.set()).map(Pod::slot).collect::<BTreeSet<_>>().len();
    Check::Slots.require(slots <= allowed, format_args!("{} makes {slots} slots of {allowed}", new.metadata.name))
}

fn check_spare(books: &Books, spare: &Pod) -> Verdict {
    let (name, covered) = (&spare.metadata.name, spare.covers().unwrap_or_default());
    Check::Slots.require(books.once_lost.contains(covered), format_args!("{name} covers {covered}, never lost"))?;
    let shares_slot = books.pods.get(covered).is_none_or(|pod| pod.slot() == spare.slot());
    Check::Slots.require(shares_slot, format_args!("{name} is not in the slot of {covered}"))?;
    let spares = books.active_pods_of(spare.set()).filter(|pod| pod.covers() == Some(covered)).count();
    Check::Slots.require(spares == 1, format_args!("{name} gives {covered} {spares} spares"))
}

/// It has its replicas or the quota holds it back, it has no spare, and its status says so.
fn check_whole(books: &Books, set: &Set) -> Verdict {
    let (name, wanted, used) = (&set.metadata.name, set.spec.replicas, books.usage());
    let pods: Vec<_> = books.active_pods_of(name).collect();
    let is_held_back = books.quota.as_ref().is_some_and(|quota| {
        used.pods + WHOLE > quota.spec.hard.pods || used.cpu + set.spec.template.spec.cpu() > quota.spec.hard.cpu
    });
    let (count, ready) = (pods.len(), pods.iter().filter(|pod| pod.is_ready()).count());
    let is_whole = count == wanted || (count < wanted && is_held_back);
    Check::Convergence.require(is_whole, format_args!("{name} has {count} pods of {wanted}"))?;
    Check::Convergence.require(pods.iter().all(|pod| pod.covers().is_none()), format_args!("{name} keeps a spare"))?;
    let is_shown = (set.status.replicas, set.status.ready_replicas) == (count, ready);
    Check::Convergence.require(is_shown, format_args!("{name} does not show {count} pods, {ready} of them ready"))
}

/// What a change to a pod is counted as.
fn classify(by: Party, old: Option<&Pod>, new: Option<&Pod>) -> Option<&'static str> {
    let Party::Process(process) = by else { return None };
    let Some(old) = old else { return Some(if new?.covers().is_some() { "covers" } else { "creations" }) };
    let staying = new.filter(|new| old.is_deleting() || !new.is_deleting());
    match (process % ROLES.len(), staying) {
        (NODE_CONTROLLER, None) => Some(if new.is_some() { "evictions" } else { "removals with a node" }),
        (NODE_CONTROLLER, Some(new)) if old.is_lost() != new.is_lost() => {
            Some(if new.is_lost() { "losses" } else { "returns" })
        }
        (REPLICATION_CONTROLLER, None) => Some(if old.covers().is_some() { "dismissals" } else { "deletions" }),
        (REPLICATION_CONTROLLER, Some(new)) if old.covers() != new.covers() => Some("promotions"),
        _ => None,
    }
}
