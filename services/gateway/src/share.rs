//! Something scarce, of which no one user can take all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_objects::{ApiError, Reason};

pub struct Pool(Arc<Inner>);

struct Inner {
    /// What is counted, for the refusal.
    what: &'static str,
    for_one: usize,
    for_all: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_user: HashMap<Arc<str>, usize>,
}

/// What one request holds, until this is dropped.
pub struct Share {
    pool: Arc<Inner>,
    user: Arc<str>,
    amount: usize,
}

impl Pool {
    pub fn new(what: &'static str, for_one: usize, for_all: usize) -> Self {
        Self(Arc::new(Inner { what, for_one, for_all, taken: Mutex::default() }))
    }

    /// An empty one.
    pub fn share(&self, user: &str) -> Share {
        Share { pool: self.0.clone(), user: user.into(), amount: 0 }
    }
}

impl Inner {
    fn taken(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Share {
    pub fn grow(&mut self, more: usize) -> Result<(), ApiError> {
        let (Inner { what, for_one, for_all, .. }, mut taken) = (&*self.pool, self.pool.taken());
        let own = taken.by_user.get(&self.user).copied().unwrap_or(0) + more;
        let refusal = |message| Err(ApiError::new(Reason::TooManyRequests, message));
        if own > *for_one {
            return refusal(format!("User {:?} would have more than {for_one} {what}", self.user));
        }
        if taken.total + more > *for_all {
            return refusal(format!("this gateway would have more than {for_all} {what}"));
        }
        if more > 0 {
            taken.by_user.insert(self.user.clone(), own);
            taken.total += more;
            self.amount += more;
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut taken = self.pool.taken();
        taken.total -= self.amount;
        match taken.by_user.get_mut(&self.user) {
            Some(own) if *own > self.amount => *own -= self.amount,
            _ => drop(taken.by_user.remove(&self.user)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_user_leaves_room_for_others_and_all_is_given_back() {
        let pool = Pool::new("things", 6, 10);
        let [mut first, mut second, mut other] = ["a", "a", "b"].map(|user| pool.share(user));
        assert!(first.grow(4).is_ok() && second.grow(3).is_err() && second.grow(2).is_ok());
        assert!(other.grow(5).is_err() && other.grow(4).is_ok());
        drop(first);
        assert!(second.grow(4).is_ok());
        drop((second, other));
        assert!(pool.0.taken().total == 0 && pool.0.taken().by_user.is_empty());
    }
}
