//! Holds back a list that is older than what the node already knows, since it may lack pods that exist. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_control::Update;
use muster_objects::Key;
use tokio::time::Instant;

/// A store that answers and stays behind for this long has really gone back, as when its files were replaced by a copy.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Gate<V>(Option<Held<V>>);

struct Held<V> {
    objects: BTreeMap<Key, V>,
    version: u64,
    /// Unset while the store does not answer.
    until: Option<Instant>,
}

impl<V> Gate<V> {
    pub fn new() -> Self {
        Self(None)
    }

    /// What to act on now. `known` is the version of the last update that was acted on.
    pub fn pass(&mut self, update: Update<V>, known: u64, now: Instant) -> Option<Update<V>> {
        match (update, &mut self.0) {
            (Update::Listed { objects, version }, _) => self.0 = Some(Held { objects, version, until: None }),
            (Update::Changed { changes, version }, Some(held)) => {
                for (key, object) in changes {
                    match object {
                        Some(object) => held.objects.insert(key, object),
                        None => held.objects.remove(&key),
                    };
                }
                held.version = version;
            }
            (update, held) => {
                held.iter_mut().for_each(|held| held.until = None);
                return Some(update);
            }
        }
        let held = self.0.as_mut()?;
        held.until.get_or_insert(now + PATIENCE);
        if held.version >= known { self.release() } else { None }
    }

    /// When to [`Self::release`] what is held.
    pub fn deadline(&self) -> Option<Instant> {
        self.0.as_ref()?.until
    }

    pub fn release(&mut self) -> Option<Update<V>> {
        self.0.take().map(|Held { objects, version, .. }| Update::Listed { objects, version })
    }
}

#[cfg(test)]
mod tests {
    use muster_objects::ApiError;

    use super::*;

    fn listed(names: &[&str], version: u64) -> Update<()> {
        Update::Listed { objects: names.iter().map(|name| (Key::new("shop", name), ())).collect(), version }
    }

    fn changed(name: &str, object: Option<()>, version: u64) -> Update<()> {
        Update::Changed { changes: vec![(Key::new("shop", name), object)], version }
    }

    #[test]
    fn an_old_list_counts_only_once_its_watch_has_caught_up() {
        let (mut gate, now) = (Gate::new(), Instant::now());
        assert_eq!(gate.pass(listed(&["deleted"], 5), 9, now), None);
        assert_eq!(gate.pass(changed("deleted", None, 7), 9, now), None);
        assert_eq!(gate.pass(changed("running", Some(()), 9), 9, now), Some(listed(&["running"], 9)));
        assert_eq!(gate.pass(changed("running", None, 10), 9, now), Some(changed("running", None, 10)));
        assert_eq!((gate.pass(listed(&[], 10), 10, now), gate.deadline()), (Some(listed(&[], 10)), None));
    }

    #[test]
    fn a_store_that_stays_behind_is_believed_only_while_it_answers() {
        let (mut gate, now) = (Gate::new(), Instant::now());
        gate.pass(listed(&["old"], 5), 9, now);
        assert_eq!(gate.deadline(), Some(now + PATIENCE));
        assert!(gate.pass(Update::Interrupted(ApiError::unavailable("down")), 9, now).is_some());
        assert_eq!(gate.deadline(), None);
        gate.pass(Update::Changed { changes: Vec::new(), version: 5 }, 9, now + PATIENCE);
        assert_eq!((gate.deadline(), gate.release()), (Some(now + 2 * PATIENCE), Some(listed(&["old"], 5))));
    }
}
