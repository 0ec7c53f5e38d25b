//! A pod's requests and limits as they are written. Quotas and limit ranges tell a stated zero from no statement.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::resources::{CPU, MEMORY};
use crate::{Quantity, Resources, pod};

pub type Amounts = BTreeMap<Box<str>, Quantity>;

/// A slim view of a pod's `spec`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SpecDemand {
    pub containers: Vec<StatedDemand>,
    pub init_containers: Vec<StatedDemand>,
    pub overhead: Resources,
}

/// A slim view of a container.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatedDemand {
    pub name: Box<str>,
    pub resources: Requirements,
    restart_policy: Option<Box<str>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Requirements {
    pub requests: Amounts,
    pub limits: Amounts,
}

impl SpecDemand {
    /// Init containers too.
    pub fn containers(&self) -> impl Iterator<Item = &StatedDemand> {
        self.containers.iter().chain(&self.init_containers)
    }

    pub fn requests(&self) -> Resources {
        let mut requests = self.peak(|resources| &resources.requests);
        requests.add(&self.overhead);
        requests
    }

    /// The overhead raises only what is limited at all.
    pub fn limits(&self) -> Resources {
        let mut limits = self.peak(|resources| &resources.limits);
        for (name, overhead) in self.overhead.iter() {
            if limits.get(name) > 0 {
                limits.set(name, limits.get(name).saturating_add(overhead));
            }
        }
        limits
    }

    pub fn is_best_effort(&self) -> bool {
        let mut stated = self.containers().flat_map(|it| it.resources.requests.iter().chain(&it.resources.limits));
        !stated.any(|(name, amount)| [CPU, MEMORY].contains(&&**name) && amount.millis() > 0)
    }

    /// The most of one list that ever runs at once.
    pub fn peak(&self, list: impl Fn(&Requirements) -> &Amounts) -> Resources {
        let amounts = |container: &StatedDemand| {
            Resources::from_quantities(list(&container.resources).iter().map(|(name, amount)| (&**name, *amount)))
        };
        let init = self.init_containers.iter().map(|it| (amounts(it), it.restart_policy.as_deref()));
        pod::peak(self.containers.iter().map(amounts), init)
    }
}
