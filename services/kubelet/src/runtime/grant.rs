//! What device plugins give a container.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    pub env: BTreeMap<String, String>,
    /// By the path in the container: the path on the node, and whether it is read-only.
    pub mounts: BTreeMap<String, (String, bool)>,
    /// By the path in the container: the path on the node, and the cgroup's permissions.
    pub devices: BTreeMap<String, (String, String)>,
    pub annotations: BTreeMap<String, String>,
    /// Names in the Container Device Interface.
    pub cdi_devices: Vec<String>,
}

impl Grant {
    pub fn extend(&mut self, other: Self) {
        self.env.extend(other.env);
        self.mounts.extend(other.mounts);
        self.devices.extend(other.devices);
        self.annotations.extend(other.annotations);
        self.cdi_devices.extend(other.cdi_devices);
    }

    /// The container's own variables come last, and so win.
    pub fn with_env(&self, own: Vec<(String, String)>) -> Vec<(String, String)> {
        let unset = self.env.iter().filter(|(name, _)| own.iter().all(|(taken, _)| taken != *name));
        let mut all: Vec<_> = unset.map(|(name, value)| (name.clone(), value.clone())).collect();
        all.extend(own);
        all
    }

    /// The first thing that a command on the host would not find where the plugin put it.
    pub fn needs_container(&self) -> Option<&String> {
        let mounts = self.mounts.iter().map(|(inside, (outside, _))| (inside, outside));
        let mut paths = mounts.chain(self.devices.iter().map(|(inside, (outside, _))| (inside, outside)));
        paths.find(|(inside, outside)| inside != outside).map(|(inside, _)| inside).or(self.cdi_devices.first())
    }
}
