//! The way from the store's watches to a term's mirrors: in order, late, and sometimes broken.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use muster_control::Update;
use muster_control::simulated::Progress;
use muster_objects::ApiError;
use muster_proto::v1::{Collection, Object, WatchResponse};
use muster_store::simulated::WatchId;

use crate::Plant;
use crate::network::{Party, Trouble};
use crate::processes::{Input, Term};
use crate::world::{Event, TICK, World};

pub struct Link {
    resource: &'static str,
    progress: Progress<Object>,
    watch: Option<WatchId>,
    under_way: VecDeque<WatchResponse>,
    /// Whether an [`Input::News`] for it is on the agenda.
    is_awaited: bool,
}

impl Link {
    pub fn new(resource: &'static str) -> Self {
        let progress = Progress::new(|object| Ok(object.clone()));
        Self { resource, progress, watch: None, under_way: VecDeque::new(), is_awaited: false }
    }
}

impl World<'_> {
    /// Opens the watches that a running term lacks.
    pub fn connect(&mut self, term: &mut Term) -> Result<()> {
        for index in 0..term.links.len() {
            if term.links[index].watch.is_some() || !self.network.joins(term.party(), Party::Store) {
                continue;
            }
            let (user, link) = (format!("{:?}", term.party()), &mut term.links[index]);
            let store = self.store.as_mut().context("a watch reached a store that is down")?;
            match store.watch(&user, link.progress.request(&Collection::all(link.resource))) {
                Ok(id) => {
                    link.watch = Some(id);
                    self.drain(term, index)?;
                }
                Err(error) => {
                    link.progress.interrupt(&error);
                    self.count("expired watches");
                }
            }
        }
        Ok(())
    }

    pub fn disconnect(&mut self, term: &mut Term) {
        for link in &mut term.links {
            if let Some((id, store)) = link.watch.take().zip(self.store.as_mut()) {
                store.unwatch(id);
                link.under_way.clear();
                link.progress.interrupt(&ApiError::unavailable("the watch broke"));
            }
        }
    }

    pub fn break_watches(&mut self) {
        self.note(format_args!("every watch breaks"));
        for index in 0..self.processes.len() {
            self.with_term(index, Self::disconnect);
        }
    }

    /// Sends out what a commit to these resources has left in the watches.
    pub fn feed_watches(&mut self, resources: &[&str]) -> Result<()> {
        for index in 0..self.processes.len() {
            let feed = |world: &mut Self, term: &mut Term| {
                (0..term.links.len()).try_for_each(|link| match resources.contains(&term.links[link].resource) {
                    true => world.drain(term, link),
                    false => Ok(()),
                })
            };
            self.with_term(index, feed).transpose()?;
        }
        Ok(())
    }

    fn drain(&mut self, term: &mut Term, index: usize) -> Result<()> {
        let link = &mut term.links[index];
        let Some((id, store)) = link.watch.zip(self.store.as_mut()) else { return Ok(()) };
        let mut response = store.drain(id)?;
        if self.plant == Some(Plant::WatchGaps) && self.one_in(10) {
            response.events.pop();
        }
        link.under_way.push_back(response);
        self.await_news(term, index);
        Ok(())
    }

    fn await_news(&mut self, term: &mut Term, index: usize) {
        let link = &mut term.links[index];
        if !link.under_way.is_empty() && !std::mem::replace(&mut link.is_awaited, true) {
            let latency = self.latency();
            self.after(latency, Event::For(term.id, Input::News(index)));
        }
    }

    pub fn take_news(&mut self, term: &mut Term, index: usize) -> Result<()> {
        let (party, link) = (term.party(), &mut term.links[index]);
        if !self.network.carries(Party::Store, party) || self.network.has(Trouble::Stale(party, link.resource)) {
            self.after(TICK, Event::For(term.id, Input::News(index)));
            return Ok(());
        }
        link.is_awaited = false;
        if let Some(update) = link.under_way.pop_front().and_then(|response| link.progress.take_in(response)) {
            if matches!(update, Update::Listed { .. }) {
                self.count("lists");
            }
            term.planner.driver().take_in(link.resource, update, self.wall_clock(party))?;
        }
        self.await_news(term, index);
        Ok(())
    }
}
