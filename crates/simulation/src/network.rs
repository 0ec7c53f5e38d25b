//! The truth about what is down, paused or cut off.

use std::fmt;
use std::ops::Range;

use crate::processes::ROLES;
use crate::world::Millis;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Store,
    Process(usize),
    Node(usize),
    User,
}

impl fmt::Debug for Party {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store => write!(out, "store"),
            Self::Process(index) => write!(out, "{}-{}", ROLES[index % ROLES.len()].name(), index / ROLES.len()),
            Self::Node(index) => write!(out, "node-{index}"),
            Self::User => write!(out, "user"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Down(Party),
    Paused(Party),
    /// Nothing gets from the first to the second.
    Cut(Party, Party),
    /// Nothing gets to or from it.
    Isolated(Party),
    /// Its watch of the resource delivers nothing.
    Stale(Party, &'static str),
    /// Half of the calls to the store fail, at any stage.
    Lossy,
}

#[derive(Default)]
pub struct Network {
    planned: Vec<(Trouble, Range<Millis>)>,
    current: Vec<Trouble>,
}

impl Network {
    pub fn plan(&mut self, trouble: Trouble, during: Range<Millis>) {
        self.planned.push((trouble, during));
    }

    pub fn mend_all(&mut self) {
        self.planned.clear();
    }

    /// Gives what begins and ends.
    pub fn advance(&mut self, now: Millis) -> Vec<(Trouble, &'static str)> {
        self.planned.retain(|(_, during)| now < during.end);
        let current = self.planned.iter().filter(|(_, during)| during.start <= now).map(|(trouble, _)| *trouble);
        let before = std::mem::replace(&mut self.current, current.collect());
        let ended = before.iter().filter(|trouble| !self.has(**trouble)).map(|trouble| (*trouble, "ends"));
        let begun = self.current.iter().filter(|trouble| !before.contains(trouble));
        ended.chain(begun.map(|trouble| (*trouble, "begins"))).collect()
    }

    pub fn has(&self, trouble: Trouble) -> bool {
        self.current.contains(&trouble)
    }

    pub fn is_running(&self, party: Party) -> bool {
        !self.has(Trouble::Down(party)) && !self.has(Trouble::Paused(party))
    }

    pub fn carries(&self, from: Party, to: Party) -> bool {
        !self.current.iter().any(|trouble| match *trouble {
            Trouble::Down(party) | Trouble::Isolated(party) => party == from || party == to,
            Trouble::Cut(source, destination) => source == from && destination == to,
            Trouble::Paused(_) | Trouble::Stale(..) | Trouble::Lossy => false,
        })
    }

    /// Whether a call gets there and its answer gets back.
    pub fn joins(&self, one: Party, other: Party) -> bool {
        self.carries(one, other) && self.carries(other, one)
    }
}
