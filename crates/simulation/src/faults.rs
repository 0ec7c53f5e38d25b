//! What goes wrong, and when.

use anyhow::Result;
use jiff::SignedDuration;
use muster_objects::well_known::{NODES, PODS, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS};

use crate::network::{Party, Trouble};
use crate::processes::{NODE_CONTROLLER, ROLES};
use crate::world::{Millis, STORM_ENDS, TICK, World};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    NodeDies,
    NodeIsCutOff,
    NodeFlaps,
    ControllerLosesNode,
    ControllerLosesAllNodes,
    OneWayCuts,
    LeaderCrashes,
    LeaderPauses,
    LeaderLosesStore,
    StoreCrashes,
    WatchStalls,
    WatchesBreak,
    CallsAreLost,
    ClockSteps,
}

impl Fault {
    pub const ALL: [Self; 14] = [
        Self::NodeDies,
        Self::NodeIsCutOff,
        Self::NodeFlaps,
        Self::ControllerLosesNode,
        Self::ControllerLosesAllNodes,
        Self::OneWayCuts,
        Self::LeaderCrashes,
        Self::LeaderPauses,
        Self::LeaderLosesStore,
        Self::StoreCrashes,
        Self::WatchStalls,
        Self::WatchesBreak,
        Self::CallsAreLost,
        Self::ClockSteps,
    ];
}

impl World<'_> {
    /// One tick of the storm.
    pub fn stir(&mut self) -> Result<()> {
        // Whatever else a run has, it may lose a node. Without that, most faults have little to disturb.
        if self.one_in(160) {
            self.strike(Fault::NodeDies);
        }
        if self.one_in(self.ticks_a_fault)
            && let Some(&fault) = self.random.choice(&self.faults)
        {
            self.strike(fault);
        }
        if self.one_in(10) { self.act_as_user() } else { Ok(()) }
    }

    /// Mends everything, except that one node may be dead for good.
    pub fn calm(&mut self) {
        self.note(format_args!("the storm ends"));
        self.network.mend_all();
        self.skews.clear();
        if self.one_in(4) {
            let node = self.any_node();
            self.network.plan(Trouble::Down(node), STORM_ENDS..Millis::MAX);
        }
    }

    fn strike(&mut self, fault: Fault) {
        let role = self.random.usize(..ROLES.len());
        let (node, leader, controller) = (self.any_node(), self.leader_of(role), self.leader_of(NODE_CONTROLLER));
        match fault {
            Fault::NodeDies => self.suffer(Trouble::Down(node), 30_000),
            Fault::NodeIsCutOff => self.suffer(Trouble::Isolated(node), 30_000),
            Fault::NodeFlaps => {
                let mut from = self.now;
                for _ in 0..4 {
                    let until = from + self.random.u64(1_000..5_000);
                    self.network.plan(Trouble::Isolated(node), from..until);
                    from = until + self.random.u64(TICK..4_000);
                }
            }
            Fault::ControllerLosesNode => self.cut_one_way(controller, node, 30_000),
            Fault::ControllerLosesAllNodes => {
                let during = self.now..self.now + self.random.u64(TICK..15_000);
                for index in 0..self.kubelets.len() {
                    self.network.plan(Trouble::Cut(controller, Party::Node(index)), during.clone());
                }
            }
            Fault::OneWayCuts => {
                for other in (0..self.kubelets.len()).map(Party::Node).chain([controller, Party::Store]) {
                    if other != node && !self.one_in(3) {
                        self.cut_one_way(node, other, 30_000);
                    }
                }
            }
            Fault::LeaderCrashes => self.suffer(Trouble::Down(leader), 4_000),
            Fault::LeaderPauses => self.suffer(Trouble::Paused(leader), 10_000),
            Fault::LeaderLosesStore => self.cut_one_way(leader, Party::Store, 10_000),
            Fault::StoreCrashes => self.suffer(Trouble::Down(Party::Store), 4_000),
            Fault::WatchStalls => {
                let resources = [PODS, PODS, NODES, REPLICATION_CONTROLLERS, RESOURCE_QUOTAS];
                let resource = resources[self.random.usize(..resources.len())];
                self.suffer(Trouble::Stale(leader, resource), 10_000);
            }
            Fault::WatchesBreak => self.break_watches(),
            Fault::CallsAreLost => self.suffer(Trouble::Lossy, 10_000),
            Fault::ClockSteps => {
                let party = if self.one_in(3) { Party::Store } else { leader };
                let most = if self.random.bool() { 20 } else { 7200 };
                let skew = SignedDuration::from_secs(self.random.i64(-most..=most));
                self.skews.insert(party, skew);
                self.note(format_args!("the wall clock of {party:?} is off by {skew:#}"));
                self.count("clock steps");
            }
        }
    }

    fn suffer(&mut self, trouble: Trouble, longest: Millis) {
        self.network.plan(trouble, self.now..self.now + self.random.u64(TICK..longest));
    }

    fn cut_one_way(&mut self, one: Party, other: Party, longest: Millis) {
        let trouble = if self.random.bool() { Trouble::Cut(one, other) } else { Trouble::Cut(other, one) };
        self.suffer(trouble, longest);
    }

    /// Those with pods are chosen more often.
    fn any_node(&mut self) -> Party {
        let busy = self.random.choice(self.books.pods.values()).and_then(|pod| self.node_named(&pod.spec.node_name));
        Party::Node(busy.filter(|_| self.random.bool()).unwrap_or_else(|| self.random.usize(..self.kubelets.len())))
    }

    /// The role's first replica stands in while it has no leader.
    fn leader_of(&self, role: usize) -> Party {
        Party::Process(self.seats[role].as_ref().map_or(role, |seat| seat.holder.process))
    }
}
