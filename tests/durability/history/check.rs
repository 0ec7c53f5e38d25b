//! Decides whether one store, doing one thing at a time, could have given a history.
//!
//! A general checker searches all orders, a key at a time. Here the versions give the order of the writes, so the
//! whole store can be checked at once, lists included. Only a version that nobody saw needs a search, among the writes
//! of unknown outcome.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{Change, History, Objects, Operation, Outcome, Seen, Stored, Version, Write};

/// Only a history that has no order comes near this many guesses.
const MAX_GUESSES: usize = 20_000;

pub fn check(history: &History) -> Result<(), String> {
    check_watch_order(history)?;
    let known = known_changes(history)?;
    let mut operations: Vec<_> = history.operations.iter().collect();
    operations.sort_by_key(|operation| operation.called);
    let seen_values: BTreeSet<_> = known.values().filter_map(|(_, value)| *value).collect();
    let mut search = Search { operations, known, seen_values, guesses: 0, furthest: (0, String::new()) };
    let start =
        Point { version: history.start, objects: Objects::new(), called: 0, open: Vec::new(), maybe: Vec::new() };
    if search.finishes(start) { Ok(()) } else { Err(search.furthest.1) }
}

fn check_watch_order(history: &History) -> Result<(), String> {
    for watch in &history.watches {
        let mut last = watch.after;
        for seen in &watch.seen {
            match *seen {
                Seen::Event(version, _) if version == last + 1 => last = version,
                Seen::Progress(version) if version <= last => {}
                Seen::Event(version, _) if version <= last => {
                    return Err(format!("a watch is out of order: {seen:?} follows version {last}"));
                }
                _ => return Err(format!("a watch has a gap: {seen:?} follows version {last}")),
            }
        }
    }
    Ok(())
}

/// What each version changed, by all who saw it.
fn known_changes(history: &History) -> Result<BTreeMap<Version, Change>, String> {
    let of_object = |key: &usize, stored: &Stored| (stored.version, (*key, Some(stored.value)));
    let answers = history.operations.iter().flat_map(|operation| match &operation.outcome {
        Outcome::Wrote(write, version) => vec![(*version, write.change())],
        Outcome::Got(key, found) => found.iter().map(|stored| of_object(key, stored)).collect(),
        Outcome::Listed(objects, _) => objects.iter().map(|(key, stored)| of_object(key, stored)).collect(),
        Outcome::Refused(..) | Outcome::Unknown(_) => Vec::new(),
    });
    let events = history.watches.iter().flat_map(|watch| &watch.seen).filter_map(|seen| match *seen {
        Seen::Event(version, change) => Some((version, change)),
        Seen::Progress(_) => None,
    });
    let mut known = BTreeMap::new();
    for (version, change) in answers.chain(events) {
        if let Some(other) = known.insert(version, change).filter(|other| *other != change) {
            return Err(format!("clients disagree on version {version}: {other:?} and {change:?}"));
        }
    }
    Ok(known)
}

struct Search<'a> {
    /// In the order of their calls.
    operations: Vec<&'a Operation>,
    known: BTreeMap<Version, Change>,
    seen_values: BTreeSet<u64>,
    guesses: usize,
    /// The latest version at which the search got stuck, and why.
    furthest: (Version, String),
}

/// The store at one version, and the operations that may come next.
#[derive(Clone)]
struct Point<'a> {
    version: Version,
    objects: Objects,
    /// How many of the operations have been taken up.
    called: usize,
    /// Called and not yet placed. No operation is taken up that was called after one of these returned.
    open: Vec<&'a Operation>,
    /// Called, of unknown outcome, and not placed.
    maybe: Vec<Write>,
}

impl Point<'_> {
    /// Whether it changes nothing, and gives just that answer here. To place such a one at once never hurts.
    fn explains(&self, outcome: &Outcome) -> bool {
        match outcome {
            Outcome::Got(key, found) => self.objects.get(key) == found.as_ref(),
            Outcome::Listed(objects, version) => (objects, *version) == (&self.objects, self.version),
            Outcome::Refused(write, refusal) => write.refusal(&self.objects) == Some(*refusal),
            Outcome::Wrote(..) | Outcome::Unknown(_) => false,
        }
    }

    fn apply(&mut self, write: Write) {
        self.version += 1;
        match write.change() {
            (key, Some(value)) => self.objects.insert(key, Stored { value, version: self.version }),
            (key, None) => self.objects.remove(&key),
        };
    }
}

impl<'a> Search<'a> {
    fn finishes(&mut self, mut point: Point<'a>) -> bool {
        loop {
            self.take_up_calls(&mut point);
            let next = point.version + 1;
            if point.open.is_empty() && self.known.range(next..).next().is_none() {
                return true;
            }
            let acknowledged = point.open.iter().enumerate().find_map(|(index, operation)| match operation.outcome {
                Outcome::Wrote(write, version) if version == next => Some((index, write)),
                _ => None,
            });
            match acknowledged {
                Some((index, write)) if write.refusal(&point.objects).is_none() => {
                    point.open.swap_remove(index);
                    point.apply(write);
                }
                Some(_) => return self.stuck(&point),
                None => return self.guess(&point) || self.stuck(&point),
            }
        }
    }

    fn take_up_calls(&self, point: &mut Point<'a>) {
        let open = std::mem::take(&mut point.open);
        point.open = open.into_iter().filter(|operation| !point.explains(&operation.outcome)).collect();
        while let Some(operation) = self.operations.get(point.called)
            && point.open.iter().all(|open| operation.called < open.returned)
        {
            point.called += 1;
            match &operation.outcome {
                Outcome::Unknown(write) => point.maybe.push(*write),
                outcome if point.explains(outcome) => {}
                _ => point.open.push(operation),
            }
        }
    }

    /// Tries the writes of unknown outcome as the next version.
    fn guess(&mut self, point: &Point<'a>) -> bool {
        let known = self.known.get(&(point.version + 1)).copied();
        // Writes whose values nobody saw differ only in what they do.
        let mut tried = BTreeSet::new();
        // One with a precondition can land only now, so it goes before its like, which may be needed later.
        let mut candidates: Vec<_> = point.maybe.iter().copied().enumerate().collect();
        candidates.sort_by_key(|(_, write)| !matches!(write, Write::Update(.., Some(_)) | Write::Delete(_, Some(_))));
        for (index, write) in candidates {
            let (key, value) = write.change();
            let fits = match known {
                Some(change) => change == (key, value),
                None => value.is_none_or(|value| !self.seen_values.contains(&value)),
            };
            if fits && write.refusal(&point.objects).is_none() && tried.insert((key, value.is_some())) {
                self.guesses += 1;
                let mut after = point.clone();
                after.maybe.swap_remove(index);
                after.apply(write);
                if self.guesses <= MAX_GUESSES && self.finishes(after) {
                    return true;
                }
            }
        }
        false
    }

    fn stuck(&mut self, Point { version, objects, open, .. }: &Point) -> bool {
        if *version >= self.furthest.0 {
            let next = self.known.get(&(version + 1));
            let why =
                format!("not linearizable at version {version}, with {objects:?}\nnext: {next:?}\nopen: {open:#?}");
            self.furthest = (*version, why);
        }
        false
    }
}
