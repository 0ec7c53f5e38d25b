//! The running usage of one quota. It charges each slot once, for the most that any of its objects takes.

use std::collections::HashMap;

use super::{Charge, Quota};

/// An object's UID, and its share of each limit.
type Member = (Box<str>, Box<[i128]>);

pub struct Tally {
    used: Box<[i128]>,
    slots: HashMap<Box<str>, Box<[Member]>>,
}

impl Tally {
    pub fn new(quota: &Quota) -> Self {
        Self { used: vec![0; quota.hard.len()].into(), slots: HashMap::new() }
    }

    /// A tally of changes to this one. Each of its calls must be given this one as `base`.
    pub fn layer(&self) -> Self {
        Self { used: self.used.clone(), slots: HashMap::new() }
    }

    /// In thousandths, and in the order of the limits' names.
    pub fn used(&self) -> &[i128] {
        &self.used
    }

    /// By how much usage would change if this became the object's charge.
    pub fn growth(&self, base: Option<&Self>, quota: &Quota, charge: &Charge) -> Vec<i128> {
        let (members, share) = (self.members(base, charge.slot()), quota.share_of(charge));
        let at = |share: &[i128], index| share.get(index).copied().unwrap_or(0);
        let growth = |index| {
            let before = members.iter().map(|(_, share)| at(share, index)).max().unwrap_or(0);
            let others = members.iter().filter(|(uid, _)| *uid != charge.uid).map(|(_, share)| at(share, index));
            others.fold(at(&share, index), i128::max) - before
        };
        (0..self.used.len()).map(growth).collect()
    }

    /// Makes this the object's charge, in place of any earlier one.
    pub fn set(&mut self, base: Option<&Self>, quota: &Quota, charge: &Charge) {
        let growth = self.growth(base, quota, charge);
        self.used.iter_mut().zip(growth).for_each(|(used, growth)| *used = used.saturating_add(growth));
        let others = self.members(base, charge.slot()).iter().filter(|(uid, _)| *uid != charge.uid).cloned();
        let own = Some((charge.uid.clone(), quota.share_of(charge))).filter(|(_, share)| !share.is_empty());
        let members: Box<[_]> = others.chain(own).collect();
        // In a layer, an empty slot hides the base's.
        if members.is_empty() && base.is_none() {
            self.slots.remove(charge.slot());
        } else {
            self.slots.insert(charge.slot().into(), members);
        }
    }

    fn members<'a>(&'a self, base: Option<&'a Self>, slot: &str) -> &'a [Member] {
        self.slots.get(slot).or_else(|| base?.slots.get(slot)).map_or(&[], |members| members)
    }
}
