//! The watch over one node: from answering to silent to lost, and back.

use std::time::Duration;

use super::inquiry::{Finding, Inquiry, Question, Testimony};
use super::{Climate, Loss, Marks, Standing, Verdict};
use crate::fleet::Name;

/// For a node that has never answered, or that has no address.
const FIRST_ANSWER: Duration = Duration::from_secs(60);
/// How long a node must be back before its marks go, by the number of its recent losses.
const SECONDS_UNTIL_STEADY: [u64; 6] = [0, 0, 5, 10, 20, 30];
/// A node that has been back for this long has no recent losses.
const LOSSES_FORGOTTEN_AFTER: Duration = Duration::from_secs(120);

pub struct Vigil {
    standing: Standing,
    has_address: bool,
    is_new: bool,
    heard_at: Duration,
    inquiry: Inquiry,
    /// Only a sign of life clears it. A spell in which nothing is known does not.
    lost_since: Option<Duration>,
    /// Since when the controller or a witness has been getting through.
    alive_since: Option<Duration>,
    recent_losses: usize,
    is_steady: bool,
}

impl Vigil {
    pub fn new(has_address: bool, is_new: bool, heard_at: Duration) -> Self {
        let (inquiry, lost_since, alive_since, recent_losses, is_steady) = Default::default();
        let standing = Standing::Awaited;
        Self { standing, has_address, is_new, heard_at, inquiry, lost_since, alive_since, recent_losses, is_steady }
    }

    pub fn standing(&self) -> Standing {
        self.standing
    }

    pub fn marks(&self) -> Marks {
        match self.standing {
            Standing::Silent(Verdict::Lost) => Marks::Set,
            _ if self.is_steady => Marks::Clear,
            _ => Marks::Keep,
        }
    }

    pub fn loss(&self, climate: &Climate) -> Option<Loss> {
        let since = self.lost_since.filter(|_| self.standing == Standing::Silent(Verdict::Lost))?;
        let fresh = self.inquiry.finding().filter(|finding| climate.clock - finding.ended_at <= climate.timing.period);
        Some(Loss { since, confirmed_at: fresh.map(|finding| finding.asked_at) })
    }

    pub fn is_overdue(&self, climate: &Climate) -> bool {
        self.time_left(climate).is_zero()
    }

    /// It missed its last probe.
    pub fn is_suspect(&self, climate: &Climate) -> bool {
        self.is_overdue(climate) || climate.clock - self.heard_at > climate.timing.period * 3 / 2
    }

    /// Whether it counts towards the brake. The silence of one that has never answered says nothing of the network.
    pub fn votes(&self) -> bool {
        self.has_address && !self.is_new
    }

    pub fn can_witness(&self, climate: &Climate) -> bool {
        self.has_address && self.standing == Standing::Answering && !self.is_suspect(climate)
    }

    pub fn needs_witnesses(&self, climate: &Climate) -> bool {
        let left = self.time_left(climate);
        let was_reached = self.inquiry.finding().is_some_and(|finding| finding.testimony == Testimony::Reached);
        let is_settled = was_reached || (left.is_zero() && !self.has_early_refusal());
        let interval = if is_settled { climate.timing.silence } else { Duration::ZERO };
        left <= climate.timing.head_start() && self.is_suspect(climate) && self.inquiry.is_due(climate.clock, interval)
    }

    /// A refusal comes at once, and a kubelet that was only restarting may be back by the time that it is overdue.
    fn has_early_refusal(&self) -> bool {
        let is_refusal = |it: Finding| it.testimony == Testimony::Unreachable && it.ended_at == it.asked_at;
        !matches!(self.standing, Standing::Silent(_)) && self.inquiry.finding().is_some_and(is_refusal)
    }

    /// Gives the witnesses to ask.
    pub fn inquire(&mut self, serial: u64, witnesses: &[Name], climate: &Climate) -> Vec<Name> {
        // No answer could be acted on, and the few kubelets that are left would be asked about all the others.
        if climate.doubtful {
            self.inquiry.forget();
            return Vec::new();
        }
        if self.has_early_refusal() {
            self.inquiry.forget();
        }
        self.inquiry.begin(serial, if self.has_address { witnesses } else { &[] }, climate.clock)
    }

    pub fn address_changed(&mut self, has_address: bool, climate: &Climate) {
        (self.has_address, self.heard_at) = (has_address, climate.clock);
        self.start_afresh(climate);
    }

    pub fn start_afresh(&mut self, climate: &Climate) {
        self.inquiry.forget();
        if matches!(self.standing, Standing::Silent(Verdict::Lost | Verdict::Reachable)) {
            self.turn(Standing::Silent(Verdict::Pending), climate);
        }
    }

    /// Like the next two, it says whether the node needs a plan.
    pub fn heard(&mut self, climate: &Climate) -> bool {
        (self.heard_at, self.is_new, self.inquiry) = (climate.clock, false, Inquiry::default());
        self.turn(Standing::Answering, climate)
    }

    pub fn witnessed(&mut self, question: &Question, testimony: Testimony, climate: &Climate) -> bool {
        // Each new confirmation may let pods be evicted.
        self.inquiry.take(question, testimony, climate.clock) && (self.judge(climate) || self.marks() == Marks::Set)
    }

    pub fn judge(&mut self, climate: &Climate) -> bool {
        let has_expired = self.inquiry.expire(climate.clock, climate.timing.witness_timeout() + climate.timing.period);
        let is_spared = climate.in_grace() && !matches!(self.standing, Standing::Silent(_));
        if !self.is_overdue(climate) || is_spared {
            return false;
        }
        let verdict = match self.inquiry.finding().map(|finding| finding.testimony) {
            _ if !self.has_address => Verdict::Unwitnessed,
            _ if climate.braked => Verdict::Braked,
            Some(Testimony::Reached) => Verdict::Reachable,
            Some(Testimony::NoAnswer) => Verdict::Unwitnessed,
            Some(Testimony::Unreachable) if climate.may_touch_pods() => Verdict::Lost,
            Some(Testimony::Unreachable) | None => Verdict::Pending,
        };
        self.turn(Standing::Silent(verdict), climate) || (has_expired && verdict == Verdict::Lost)
    }

    fn time_left(&self, climate: &Climate) -> Duration {
        let silence = climate.timing.silence;
        let patience = match self.standing {
            Standing::Silent(_) => Duration::ZERO,
            _ if self.is_new || !self.has_address => FIRST_ANSWER.max(silence),
            _ => silence,
        };
        patience.saturating_sub(climate.clock - self.heard_at)
    }

    /// Says whether the standing or the marks changed.
    fn turn(&mut self, standing: Standing, climate: &Climate) -> bool {
        let before = (std::mem::replace(&mut self.standing, standing), self.is_steady);
        if matches!(standing, Standing::Answering | Standing::Silent(Verdict::Reachable)) {
            let back_for = climate.clock - *self.alive_since.get_or_insert(climate.clock);
            if back_for >= LOSSES_FORGOTTEN_AFTER {
                self.recent_losses = 0;
            }
            let needed = SECONDS_UNTIL_STEADY.into_iter().take(self.recent_losses + 1).next_back().unwrap_or(0);
            (self.lost_since, self.is_steady) = (None, back_for >= Duration::from_secs(needed));
        } else {
            (self.alive_since, self.is_steady) = (None, false);
        }
        if standing == Standing::Silent(Verdict::Lost) && self.lost_since.is_none() {
            self.lost_since = Some(climate.next_round());
            self.recent_losses = (self.recent_losses + 1).min(SECONDS_UNTIL_STEADY.len());
        }
        before != (standing, self.is_steady)
    }
}
