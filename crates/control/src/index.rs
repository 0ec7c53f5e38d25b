//! Finding objects by something other than their key, such as their owner or node.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use muster_objects::Key;

use crate::Change;

/// Sets of members, in order, by term.
pub struct Index<T, M = Key>(HashMap<T, BTreeSet<M>>);

impl<T, M> Default for Index<T, M> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Hash + Eq, M: Ord> Index<T, M> {
    pub fn insert(&mut self, term: T, member: M) {
        self.0.entry(term).or_default().insert(member);
    }

    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, term: &Q, member: &M)
    where
        T: Borrow<Q>,
    {
        if let Some(members) = self.0.get_mut(term)
            && members.remove(member)
            && members.is_empty()
        {
            self.0.remove(term);
        }
    }

    pub fn get<'a, Q: Hash + Eq + ?Sized>(&'a self, term: &Q) -> impl Iterator<Item = &'a M> + use<'a, T, M, Q>
    where
        T: Borrow<Q>,
    {
        self.0.get(term).into_iter().flatten()
    }
}

impl<T: Hash + Eq> Index<T> {
    /// Follows a mirror's change, given the term under which a view belongs, if any.
    pub fn follow<V>(&mut self, change: &Change<V>, term_of: impl Fn(&V) -> Option<T>) {
        let (old, new) = (change.old.as_deref().and_then(&term_of), change.new.as_deref().and_then(&term_of));
        if old != new {
            if let Some(term) = old {
                self.remove(&term, &change.key);
            }
            if let Some(term) = new {
                self.insert(term, change.key.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn an_object_moves_between_terms_and_leaves_nothing_behind() {
        let (mut index, key) = (Index::<u8>::default(), Key::new("n", "a"));
        let change = |old: Option<u8>, new: Option<u8>| Change {
            key: key.clone(),
            old: old.map(Arc::new),
            new: new.map(Arc::new),
        };
        index.follow(&change(None, Some(1)), |view| Some(*view));
        index.follow(&change(Some(1), Some(2)), |view| Some(*view));
        assert_eq!((index.get(&1).next(), index.get(&2).next()), (None, Some(&key)));
        index.follow(&change(Some(2), None), |view| Some(*view));
        assert!(index.0.is_empty());
    }
}
