//! The clock, the agenda, and the course of a run: a storm of faults, and then calm until the cluster has converged.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use muster_store::simulated::Core;
use tokio::time::Instant;

use crate::books::Books;
use crate::calls::Call;
use crate::faults::Fault;
use crate::kubelets::Kubelet;
use crate::network::{Network, Party};
use crate::processes::{Input, Process, ROLES, Seat, TermId};
use crate::{Check, Plant, Report};

/// Virtual time.
pub type Millis = u64;

/// Troubles begin and end only on a tick, so what is sampled then holds until the next.
pub const TICK: Millis = 250;
pub const STORM_ENDS: Millis = 40_000;
pub const EVICTION_TIMEOUT: Duration = Duration::from_secs(10);
/// It outlasts the longest back-off and the wait for a returned pod, one after the other.
const CONVERGES_BY: Millis = STORM_ENDS + 360_000;
/// A converged cluster is sent no write for this long.
const QUIET: Millis = 5_000;
/// Far more than any run that ends takes.
const MAX_EVENTS: u64 = 200_000;
const START: SignedDuration = SignedDuration::from_secs(1_800_000_000);

pub enum Event {
    Tick,
    /// It reaches the store.
    Call(Call),
    For(TermId, Input),
}

pub struct World<'a> {
    pub now: Millis,
    pub random: Rng,
    pub plant: Option<Plant>,
    pub report: &'a mut Report,
    pub network: Network,
    /// The kinds of fault that this run has. Leaving some out lets the others run their course.
    pub faults: Vec<Fault>,
    /// On average. A fierce storm keeps the brakes on, so only a mild one gets as far as evictions.
    pub ticks_a_fault: u32,
    /// Nothing while it is down.
    pub store: Option<Core>,
    pub store_starts: u64,
    pub books: Books,
    pub last_call_at: Millis,
    /// By role.
    pub seats: [Option<Seat>; ROLES.len()],
    pub processes: Vec<Process>,
    pub kubelets: Vec<Kubelet>,
    /// How far each wall clock is off.
    pub skews: BTreeMap<Party, SignedDuration>,
    /// Only differences from it are ever used.
    pub origin: Instant,
    agenda: BTreeMap<(Millis, u64), Event>,
    last_serial: u64,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, plant: Option<Plant>, report: &'a mut Report) -> Result<Self> {
        let mut random = Rng::with_seed(seed);
        let replicas = if random.u8(..4) == 0 { 1 } else { 2 };
        let mut world = Self {
            now: 0,
            plant,
            report,
            network: Network::default(),
            faults: Fault::ALL.into_iter().filter(|_| random.bool()).collect(),
            ticks_a_fault: 6 << random.u32(..4),
            store: None,
            store_starts: 0,
            books: Books::default(),
            last_call_at: 0,
            seats: Default::default(),
            processes: (0..ROLES.len() * replicas).map(|index| Process::new(index % ROLES.len())).collect(),
            kubelets: (0..random.usize(3..=5)).map(|index| Kubelet::new(index, random.usize(2..=6))).collect(),
            skews: BTreeMap::new(),
            origin: Instant::now(),
            agenda: BTreeMap::new(),
            last_serial: 0,
            random,
        };
        world.tend_store()?;
        world.install_workloads()?;
        world.after(0, Event::Tick);
        Ok(world)
    }

    pub fn run(&mut self) -> Result<()> {
        while let Some(((time, _), event)) = self.agenda.pop_first() {
            self.now = time;
            Check::Convergence.require(self.last_serial < MAX_EVENTS, format_args!("the work never ends"))?;
            match event {
                Event::Tick if self.has_converged()? => break,
                Event::Tick => self.tick()?,
                Event::Call(call) => self.serve(call)?,
                Event::For(term, input) => self.deliver(term, input)?,
            }
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<()> {
        if self.now < STORM_ENDS {
            self.stir()?;
        } else if self.now == STORM_ENDS {
            self.calm();
        }
        for (trouble, verb) in self.network.advance(self.now) {
            self.note(format_args!("{trouble:?} {verb}"));
        }
        self.tend_store()?;
        self.tend_processes()?;
        self.tend_kubelets();
        self.after(TICK, Event::Tick);
        Ok(())
    }

    fn has_converged(&self) -> Result<bool> {
        let is_quiet = self.now >= self.last_call_at.max(STORM_ENDS) + QUIET;
        if self.now < CONVERGES_BY {
            return Ok(is_quiet && self.check_converged().is_ok());
        }
        self.check_converged()?;
        Check::Convergence.require(is_quiet, format_args!("writes are still being sent"))?;
        Ok(true)
    }

    pub fn after(&mut self, delay: Millis, event: Event) {
        let serial = self.serial();
        self.agenda.insert((self.now + delay, serial), event);
    }

    pub fn serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// How long a message takes.
    pub fn latency(&mut self) -> Millis {
        self.random.u64(1..20)
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    pub fn instant(&self) -> Instant {
        self.origin + Duration::from_millis(self.now)
    }

    pub fn wall_clock(&self, party: Party) -> Timestamp {
        let skew = self.skews.get(&party).copied().unwrap_or_default();
        Timestamp::UNIX_EPOCH + START + skew + Duration::from_millis(self.now)
    }

    pub fn count(&mut self, what: &'static str) {
        self.report.count(self.now, what);
    }

    pub fn note(&mut self, line: Arguments<'_>) {
        self.report.note(self.now, line);
    }
}
