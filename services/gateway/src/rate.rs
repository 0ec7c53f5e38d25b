//! The limit on each user's rate of requests.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use muster_objects::{ApiError, Reason};
use tokio::time::Instant;

/// A hundred times what kubectl and most controllers allow themselves.
const PER_SECOND: u32 = 5000;
const BURST: u32 = 10_000;
const SPACING: Duration = Duration::from_nanos(1_000_000_000 / PER_SECOND as u64);

/// When each user's allowance will be whole again. Only those of the last seconds need an entry.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<Box<str>, Instant>>);

impl Rates {
    pub fn admit(&self, user: &str) -> Result<(), ApiError> {
        let (mut users, now) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let Some(whole_at) = users.get_mut(user) else {
            if users.len() == users.capacity() {
                users.retain(|_, whole_at| *whole_at > now);
            }
            users.insert(user.into(), now + SPACING);
            return Ok(());
        };
        let later = now.max(*whole_at) + SPACING;
        if later > now + SPACING * BURST {
            let message = format!("User {user:?} sends more than {PER_SECOND} requests a second");
            return Err(ApiError::new(Reason::TooManyRequests, message));
        }
        *whole_at = later;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_user_gets_a_burst_and_then_a_steady_rate_whatever_others_do() {
        let rates = Rates::default();
        let admitted = |user| (0..2 * BURST).filter(|_| rates.admit(user).is_ok()).count();
        assert_eq!([admitted("flood"), admitted("flood"), admitted("other")], [10_000, 0, 10_000]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(admitted("flood"), 5000);
    }

    #[tokio::test(start_paused = true)]
    async fn users_who_have_gone_are_forgotten() {
        let rates = Rates::default();
        for user in 0..1000 {
            rates.admit(&user.to_string()).unwrap();
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert!(rates.0.lock().unwrap().len() < 10);
    }
}
