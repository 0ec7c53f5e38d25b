//! The replicas of the three controllers: their elections, their pauses, and the loop of a term.

use anyhow::{Context, Result};
use muster_control::Outcome;
use muster_objects::well_known::REPLICATION_CONTROLLERS;
use muster_proto::v1::Fence;
use muster_rpc::Service;
use muster_store::simulated;

use crate::Plant;
use crate::calls::Call;
use crate::network::{Party, Trouble};
use crate::planners::Planner;
use crate::probes::Probing;
use crate::watches::Link;
use crate::world::{Event, Millis, TICK, World};

/// Process `i` is a replica of role `i % 3`.
pub const ROLES: [Service; 3] = [Service::NodeController, Service::ReplicationController, Service::Scheduler];
pub const NODE_CONTROLLER: usize = 0;
pub const REPLICATION_CONTROLLER: usize = 1;
/// How long the store waits for a leader's answer while a rival waits.
const CHALLENGE: Millis = 2_000;

pub struct Process {
    role: usize,
    /// The term that it believes it has.
    term: Option<Box<Term>>,
    /// What has come for it while it is paused.
    backlog: Vec<(TermId, Input)>,
}

impl Process {
    pub fn new(role: usize) -> Self {
        Self { role, term: None, backlog: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct TermId {
    pub process: usize,
    serial: u64,
}

/// The store's side of a term.
pub struct Seat {
    pub holder: TermId,
    silent_for: Millis,
    _term: simulated::Term,
}

pub struct Term {
    pub id: TermId,
    pub planner: Planner,
    pub links: Vec<Link>,
    fence: Fence,
    /// The earliest [`Input::Plan`] on the agenda.
    plans_at: Option<Millis>,
}

impl Term {
    pub fn party(&self) -> Party {
        Party::Process(self.id.process)
    }
}

pub enum Input {
    Plan,
    /// A response is due on the link of this number.
    News(usize),
    Reply {
        batch: u64,
        outcomes: Vec<Outcome>,
    },
    /// The call's outcome is unknown.
    Repeat(Call),
    Probing(Probing),
}

impl World<'_> {
    /// Lends a process's term, if it has one.
    pub fn with_term<T>(&mut self, process: usize, work: impl FnOnce(&mut Self, &mut Term) -> T) -> Option<T> {
        let mut term = self.processes[process].term.take()?;
        let result = work(self, &mut term);
        self.processes[process].term = Some(term);
        Some(result)
    }

    pub fn tend_processes(&mut self) -> Result<()> {
        for index in 0..self.processes.len() {
            self.tend_process(index)?;
        }
        (0..ROLES.len()).try_for_each(|role| self.tend_seat(role))
    }

    fn tend_process(&mut self, index: usize) -> Result<()> {
        let (party, Process { role, term, .. }) = (Party::Process(index), &self.processes[index]);
        let Some(id) = term.as_ref().map(|term| term.id) else { return Ok(()) };
        let (role, is_running) = (*role, self.network.is_running(party));
        let is_deposed = self.seats[role].as_ref().is_none_or(|seat| seat.holder != id);
        // The news of its fall races with its other work.
        let learns = is_deposed && is_running && self.network.carries(Party::Store, party) && self.one_in(3);
        if learns || self.network.has(Trouble::Down(party)) {
            self.note(format_args!("{party:?} stops leading"));
            self.with_term(index, Self::disconnect);
            self.processes[index] = Process::new(role);
            self.seats[role].take_if(|seat| seat.holder == id);
            return Ok(());
        }
        self.with_term(index, Self::survey);
        if is_running {
            let mut backlog = std::mem::take(&mut self.processes[index].backlog);
            // As in the real loop, answers that have arrived count before a round judges.
            backlog.sort_by_key(|(_, input)| matches!(input, Input::Probing(Probing::Round)));
            backlog.into_iter().try_for_each(|(id, input)| self.deliver(id, input))?;
            self.with_term(index, Self::connect).transpose()?;
        }
        Ok(())
    }

    fn tend_seat(&mut self, role: usize) -> Result<()> {
        let answers = |index| {
            self.network.is_running(Party::Process(index)) && self.network.joins(Party::Process(index), Party::Store)
        };
        let mut replicas = (role..self.processes.len()).step_by(ROLES.len());
        let rival = replicas.find(|index| self.processes[*index].term.is_none() && answers(*index));
        if let Some(seat) = &mut self.seats[role] {
            let is_challenged_in_vain = rival.is_some() && !answers(seat.holder.process);
            seat.silent_for = if is_challenged_in_vain { seat.silent_for + TICK } else { 0 };
        }
        self.seats[role].take_if(|seat| seat.silent_for > CHALLENGE);
        match rival {
            Some(process) if self.seats[role].is_none() => self.elect(role, process),
            _ => Ok(()),
        }
    }

    fn elect(&mut self, role: usize, process: usize) -> Result<()> {
        let held = self.store.as_ref().context("a candidate reached a store that is down")?.lead(ROLES[role])?;
        let (id, fence) = (TermId { process, serial: self.serial() }, held.fence.clone());
        self.seats[role] = Some(Seat { holder: id, silent_for: 0, _term: held });
        let mut planner = Planner::new(role, self);
        let links = planner.driver().resources().iter().copied().map(Link::new).collect();
        let mut term = Box::new(Term { id, planner, links, fence, plans_at: None });
        self.note(format_args!("{:?} leads", term.party()));
        self.count("elections");
        self.connect(&mut term)?;
        self.processes[process].term = Some(term);
        if role == NODE_CONTROLLER {
            self.after(0, Event::For(id, Input::Probing(Probing::Round)));
        }
        Ok(())
    }

    pub fn deliver(&mut self, id: TermId, input: Input) -> Result<()> {
        let process = &mut self.processes[id.process];
        if process.term.as_ref().is_none_or(|term| term.id != id) {
            return Ok(());
        }
        if self.network.has(Trouble::Paused(Party::Process(id.process))) {
            process.backlog.push((id, input));
            return Ok(());
        }
        self.with_term(id.process, |world, term| world.take(term, input)).unwrap_or(Ok(()))
    }

    fn take(&mut self, term: &mut Term, input: Input) -> Result<()> {
        match input {
            Input::Plan => self.plan(term)?,
            Input::News(link) => self.take_news(term, link)?,
            Input::Reply { batch, mut outcomes } => {
                if self.plant == Some(Plant::NoCatchUp) {
                    outcomes.iter_mut().for_each(|outcome| outcome.catch_up_version = 0);
                }
                term.planner.driver().finish(batch, outcomes, self.instant());
            }
            Input::Repeat(call) => self.send(call),
            Input::Probing(probing) => self.probe(term, probing),
        }
        let Some(due) = term.planner.driver().next_due(self.instant()) else { return Ok(()) };
        let wait = Millis::try_from(due.duration_since(self.instant()).as_nanos().div_ceil(1_000_000))?;
        if term.plans_at.is_none_or(|set| self.now + wait + 2 < set) {
            // The real loop may take other news first.
            let wait = wait + self.random.u64(..=2);
            term.plans_at = Some(self.now + wait);
            self.after(wait, Event::For(term.id, Input::Plan));
        }
        Ok(())
    }

    fn plan(&mut self, term: &mut Term) -> Result<()> {
        let (party, now) = (term.party(), self.instant());
        term.plans_at.take_if(|set| *set <= self.now);
        if term.planner.driver().next_due(now).is_none_or(|due| due > now) {
            return Ok(());
        }
        self.notice_pause(term);
        let (batch, driver) = (self.serial(), term.planner.driver());
        let writes = driver.plan(batch, now, self.wall_clock(party));
        let sets_seen = driver.version_of(REPLICATION_CONTROLLERS).unwrap_or(0);
        self.check_evictions(term, &writes)?;
        if !writes.is_empty() {
            let fence = (self.plant != Some(Plant::NoFencing)).then(|| term.fence.clone());
            self.send(Call {
                from: party,
                writes,
                fence,
                reply_to: Some((term.id, batch)),
                sets_seen,
                is_repeat: false,
            });
        }
        Ok(())
    }

    fn send(&mut self, call: Call) {
        let latency = self.latency();
        self.after(latency, Event::Call(call));
    }
}
