//! Keeps one copy of what many pods have in common.

use std::cell::RefCell;
use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

const FIRST_SWEEP: usize = 64;

pub struct Pool<T: ?Sized>(RefCell<(HashSet<Arc<T>>, usize)>);

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self(RefCell::new((HashSet::new(), FIRST_SWEEP)))
    }
}

impl<T: ?Sized + Hash + Eq> Pool<T> {
    /// Values that nobody uses are dropped whenever the pool has doubled.
    pub fn share(&self, value: impl std::borrow::Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        let (values, sweep_at) = &mut *self.0.borrow_mut();
        if let Some(known) = values.get::<T>(value.borrow()) {
            return known.clone();
        }
        if values.len() >= *sweep_at {
            values.retain(|value| Arc::strong_count(value) > 1);
            *sweep_at = FIRST_SWEEP.max(values.len() * 2);
        }
        let value = value.into();
        values.insert(value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_it_is_used_and_then_forgotten() {
        let pool = Pool::<usize>::default();
        let kept = pool.share(0_usize);
        (1..1000_usize).for_each(|value| drop(pool.share(value)));
        assert!(Arc::ptr_eq(&kept, &pool.share(0_usize)) && pool.0.borrow().0.len() <= FIRST_SWEEP);
    }
}
