//! Amounts of what a node has and a pod takes, as the scheduler and the kubelet both count them.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::Quantity;

pub const CPU: &str = "cpu";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
/// Followed by the size of a page.
pub const HUGE_PAGES: &str = "hugepages-";
pub const MEMORY: &str = "memory";
pub const PODS: &str = "pods";

/// Amounts by resource: thousandths for CPU, and whole units for everything else. An absent one is zero.
///
/// They are 128 bits wide so that any number of the largest quantities add up, and subtract again, exactly.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub cpu_millis: i128,
    pub memory: i128,
    pub ephemeral_storage: i128,
    pub pods: i128,
    /// Huge pages and extended resources, without zeros.
    others: BTreeMap<Box<str>, i128>,
}

impl Resources {
    pub fn from_quantities<'a>(quantities: impl IntoIterator<Item = (&'a str, Quantity)>) -> Self {
        let mut resources = Self::default();
        for (name, quantity) in quantities {
            resources.set(name, if name == CPU { quantity.millis() } else { quantity.units() }.into());
        }
        resources
    }

    pub fn get(&self, name: &str) -> i128 {
        match name {
            CPU => self.cpu_millis,
            MEMORY => self.memory,
            EPHEMERAL_STORAGE => self.ephemeral_storage,
            PODS => self.pods,
            other => self.others.get(other).copied().unwrap_or(0),
        }
    }

    pub fn set(&mut self, name: &str, amount: i128) {
        match name {
            CPU => self.cpu_millis = amount,
            MEMORY => self.memory = amount,
            EPHEMERAL_STORAGE => self.ephemeral_storage = amount,
            PODS => self.pods = amount,
            other if amount == 0 => drop(self.others.remove(other)),
            other => drop(self.others.insert(other.into(), amount)),
        }
    }

    /// The amounts that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i128)> {
        let standard = [
            (PODS, self.pods),
            (CPU, self.cpu_millis),
            (MEMORY, self.memory),
            (EPHEMERAL_STORAGE, self.ephemeral_storage),
        ];
        let others = self.others.iter().map(|(name, amount)| (&**name, *amount));
        standard.into_iter().chain(others).filter(|(_, amount)| *amount != 0)
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, i128::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, i128::saturating_sub);
    }

    /// Raises each amount to at least the other's.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, i128::max);
    }

    /// The resources of this request that exceed what is left of `allocatable` after `used`.
    pub fn shortfalls<'a>(&'a self, allocatable: &'a Self, used: &'a Self) -> impl Iterator<Item = &'a str> {
        self.iter().filter(|(name, wanted)| *wanted > allocatable.get(name) - used.get(name)).map(|(name, _)| name)
    }

    fn combine(&mut self, other: &Self, operation: fn(i128, i128) -> i128) {
        for (name, amount) in other.iter() {
            self.set(name, operation(self.get(name), amount));
        }
    }
}

/// Reads a Kubernetes resource list, such as `status.allocatable`.
impl<'de> Deserialize<'de> for Resources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let quantities = BTreeMap::<String, Quantity>::deserialize(deserializer)?;
        Ok(Self::from_quantities(quantities.iter().map(|(name, quantity)| (name.as_str(), *quantity))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resources(json: &str) -> Resources {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn a_request_falls_short_only_in_what_it_asks_for() {
        let allocatable = resources(r#"{"cpu":"2","memory":"1Gi"}"#);
        let used = resources(r#"{"cpu":"1500m","memory":"2Gi"}"#);
        let request = resources(r#"{"cpu":"501m","example.com/gpu":"1"}"#);
        assert_eq!(request.shortfalls(&allocatable, &used).collect::<Vec<_>>(), ["cpu", "example.com/gpu"]);
        assert_eq!(resources(r#"{"cpu":"500m"}"#).shortfalls(&allocatable, &used).count(), 0);
    }

    #[test]
    fn huge_amounts_add_and_subtract_exactly() {
        let (huge, mut sum) = (resources(r#"{"memory":"8Ei","a/b":"8Ei"}"#), resources(r#"{"memory":"1"}"#));
        (0..3).for_each(|_| sum.add(&huge));
        (0..3).for_each(|_| sum.subtract(&huge));
        assert_eq!(sum, resources(r#"{"memory":"1"}"#));
    }
}
