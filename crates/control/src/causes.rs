//! Which trace each planned write continues, so that no planner needs to know about traces.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use muster_objects::Key;
use muster_proto::v1::Write;
use muster_telemetry::span;
use muster_telemetry::trace::parent_text;
use tracing::Span;

/// For each key that waits to be planned. The scheduler has one key for all its pods.
const MAX_CAUSES: usize = 1024;

/// A traced write that a feed has delivered.
#[derive(Clone)]
pub(crate) struct Cause {
    pub resource: String,
    pub key: Key,
    pub traceparent: String,
}

tokio::task_local! {
    static DELIVERED: RefCell<Vec<Cause>>;
}

/// Called by a feed as it hands over an update.
pub(crate) fn deliver(causes: impl Iterator<Item = Cause>) {
    let _ = DELIVERED.try_with(|delivered| delivered.borrow_mut().extend(causes));
}

/// The result of `observing`, and the causes that its feeds delivered meanwhile.
pub(crate) async fn collect<T>(observing: impl Future<Output = T>) -> (T, Vec<Cause>) {
    DELIVERED.scope(RefCell::default(), async { (observing.await, DELIVERED.with(RefCell::take)) }).await
}

/// What woke each key since it was last planned.
pub(crate) struct Causes<K>(HashMap<K, VecDeque<Cause>>);

impl<K: Hash + Eq + Clone> Causes<K> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// All of one observation's causes belong to one trace, so where it wakes many keys one of them speaks for all.
    pub fn note(&mut self, keys: &[K], causes: &[Cause]) {
        let causes = if keys.len() > 1 { &causes[..causes.len().min(1)] } else { causes };
        for key in keys.iter().filter(|_| !causes.is_empty()) {
            let known = self.0.entry(key.clone()).or_default();
            known.extend(causes.iter().cloned());
            known.drain(..known.len().saturating_sub(MAX_CAUSES));
        }
    }

    pub fn take(&mut self, key: &K) -> VecDeque<Cause> {
        self.0.remove(key).unwrap_or_default()
    }
}

/// Gives each write of a plan a span, which lasts until the write is answered.
pub(crate) fn trace(writes: &mut [Write], causes: &VecDeque<Cause>, main_resource: &str) -> Vec<Span> {
    let start = |write: &mut Write| {
        let span =
            span!(parent_of(write, causes, main_resource), format_args!("{} {}", write.verb(), write.resource()));
        write.traceparent = parent_text(&span);
        span
    };
    writes.iter_mut().map(start).collect()
}

/// The latest change to the object written, or else to the controller's main resource, or else to anything.
fn parent_of<'a>(write: &Write, causes: &'a VecDeque<Cause>, main_resource: &str) -> &'a str {
    let is_written = |cause: &&Cause| {
        write.target().is_some_and(|target| {
            (&*target.resource, &*target.namespace, &*target.name)
                == (&*cause.resource, &*cause.key.namespace, &*cause.key.name)
        })
    };
    let of_main_resource = || causes.iter().rfind(|cause| cause.resource == main_resource);
    causes.iter().rfind(is_written).or_else(of_main_resource).or(causes.back()).map_or("", |cause| &cause.traceparent)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::writes;

    #[test]
    fn a_write_continues_the_trace_nearest_to_it() {
        let cause = |resource: &str, name: &str| Cause {
            resource: resource.into(),
            key: Key::new("n", name),
            traceparent: name.into(),
        };
        let causes = VecDeque::from([cause("sets", "web"), cause("pods", "a"), cause("pods", "b")]);
        let (bind, create) = (writes::bind(&Key::new("n", "a"), "", "node"), writes::create("pods", "n", &()));
        assert_eq!(parent_of(&bind, &causes, "sets"), "a");
        assert_eq!(parent_of(&create, &causes, "sets"), "web");
        assert_eq!(parent_of(&create, &causes, "nodes"), "b");
    }
}
